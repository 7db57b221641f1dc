"""`ddpwatch alerts`."""

import json

import yaml

from ddpwatch import alerting, cli
from ddpwatch.core.options import Options
from tests.metrics.servers import promtool


def test_it_writes_files_that_prometheus_accepts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["alerts"]) == 0
    folder = tmp_path / "ddpwatch-alerts"
    assert sorted(path.name for path in folder.iterdir()) == sorted(alerting.FILES)
    assert "ddpwatch-alerts/rules.yml: Prometheus alerting rules" in capsys.readouterr().out
    assert "1 rule files found" in promtool("check", "config", folder / "prometheus.yml")
    assert json.loads((folder / "dashboard.json").read_text())["uid"] == "ddpwatch"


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
