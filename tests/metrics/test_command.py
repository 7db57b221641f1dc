"""`ddpwatch alerts`."""

import json

import pytest
import yaml

from ddpwatch import alerting, cli
from ddpwatch.core.options import Options
from tests.metrics.servers import promtool


def test_it_writes_files_that_prometheus_accepts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["alerts"]) == 0
    folder = tmp_path / "ddpwatch-alerts"
    assert {str(path.relative_to(folder)) for path in folder.rglob("*.*")} == set(alerting.FILES)
    assert "ddpwatch-alerts/rules.yml: Prometheus alerting rules" in capsys.readouterr().out
    assert "1 rule files found" in promtool("check", "config", folder / "prometheus.yml")
    assert json.loads((folder / "dashboard.json").read_text())["uid"] == "ddpwatch"


def test_the_links_can_point_to_a_published_runbook(tmp_path, capsys):
    url = "https://wiki.example/a%20b/runbook.html?v=1&x=2"
    assert cli.main(["alerts", str(tmp_path), "--runbook-url", f" {url}#top "]) == 0
    [group] = yaml.safe_load((tmp_path / "rules.yml").read_text())["groups"]
    for rule in (rule for rule in group["rules"] if "alert" in rule):
        assert rule["annotations"]["runbook"] == f"{url}#{rule['alert'].lower()}"
    assert "--web.user-assets" not in capsys.readouterr().out


@pytest.mark.parametrize("url", ["", "wiki/runbook.html", "https://a/'b", "https://a/{{ 1 }}"])
def test_a_url_that_would_break_the_rules_is_refused(tmp_path, capsys, url):
    with pytest.raises(SystemExit):
        cli.main(["alerts", str(tmp_path), "--runbook-url", url])
    assert "give a whole URL" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_the_scrape_config_fits_the_defaults():
    config, defaults = yaml.safe_load(alerting.read("prometheus.yml")), Options()
    [static] = config["scrape_configs"][0]["static_configs"]
    assert static["targets"] == [f"{defaults.address}:{defaults.port}"]
    assert 2 * int(config["global"]["scrape_interval"].removesuffix("s")) < defaults.scrape_wait


def test_an_edited_file_is_kept_unless_forced(tmp_path, capsys):
    (tmp_path / "prometheus.yml").write_text("mine")
    assert cli.main(["alerts", str(tmp_path)]) == 2
    assert "a different prometheus.yml, so nothing was written" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert cli.main(["alerts", str(tmp_path), "--force"]) == 0
    assert (tmp_path / "prometheus.yml").read_bytes() == alerting.read("prometheus.yml")
    assert cli.main(["alerts", str(tmp_path)]) == 0


def test_a_file_in_the_way_is_named(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert cli.main(["alerts", str(tmp_path / "file")]) == 2
    assert capsys.readouterr().err == f"ddpwatch alerts: {tmp_path}/file is not a folder\n"
    assert cli.main(["alerts", str(tmp_path / "file" / "below")]) == 2
    assert "Not a directory" in capsys.readouterr().err
