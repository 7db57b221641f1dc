"""What a release's docs showed, and what its users stored, must still work.

Each folder here holds what one release gave. If a test fails, mend the package, not those files,
unless CHANGELOG.md lists the change with an upgrade step.
"""

import base64
import functools
import json
import pickle
from pathlib import Path

import pytest
import torch

import ddpwatch
from tests.compatibility import record

HERE = Path(__file__).parent
RELEASES = sorted(path.parent.name for path in HERE.glob("*/surface.json"))
REPORTS = ["report-first", "report-last"]
CHANGED = {
    f"ddpwatch.{trainer}.DDPWatchCallback(manifests)": "keyword-only, default True"
    for trainer in ("lightning", "transformers")
}
"""What has changed on purpose. CHANGELOG.md has the upgrade step of each."""


@pytest.fixture(params=RELEASES)
def release(request):
    return HERE / request.param


@pytest.fixture(params=sorted(HERE.glob("*/manifest.json")), ids=lambda path: path.parent.name)
def manifest(request):
    return request.param


def stored(release, name):
    return json.loads((release / f"{name}.json").read_text())


def losses(old, new, where=""):
    """Yields what `old` holds and `new` does not. At any depth, `new` may have further keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            name = f"{where} {key}".strip()
            yield from losses(value, new[key], name) if key in new else [f"{name} is gone"]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from losses(*pair, f"{where}[{index}]")
    elif old != new:
        yield f"{where} was {old!r}, and is {new!r}"


def assert_kept(old, new):
    lost = list(losses(old, new))
    assert not lost, "\n".join(lost)


def fingerprint(release, name):
    data = base64.b64decode(stored(release, "fingerprints")[name]["bytes"])
    return ddpwatch.Fingerprint.from_bytes(data)


def unpickled(release, name):
    """A pickle names the module of each class, so the class must stay importable from there."""
    return pickle.loads(base64.b64decode(stored(release, "pickles")[name]))


@functools.cache
def offered_today(surface):
    return surface()


@pytest.mark.parametrize("surface", record.SURFACES)
def test_all_that_the_docs_showed_is_still_offered(release, surface):
    old = stored(release, "surface")[surface.__name__]
    assert_kept(
        {name: CHANGED.get(name, each) for name, each in old.items()}, offered_today(surface)
    )


@pytest.mark.parametrize("name", REPORTS)
def test_a_stored_report_opens_whole(release, name):
    data = stored(release, name)
    report = ddpwatch.Report.from_dict(data)
    assert_kept(data, report.to_dict())
    for field in ("suspects", "outliers", "hosts", "uncompared", "drift_history"):
        for row, loaded in zip(data[field], getattr(report, field), strict=True):
            assert [key for key in row if not hasattr(loaded, key)] == []


@pytest.mark.parametrize("trend", ["growing", "steady", "shrinking"])
def test_a_stored_report_opens_with_any_trend(release, trend):
    data = stored(release, "report-last") | {"trend": trend}
    assert ddpwatch.Report.from_dict(data).trend == trend


@pytest.mark.parametrize("name", REPORTS)
def test_the_command_prints_a_stored_report(release, name, capsys):
    assert record.command("report", release / f"{name}.json") == 0
    text, report = capsys.readouterr().out, stored(release, name)
    expected = [f"step {report['step']}", "[3, 5]"]
    # Weights are listed by layer, so only the last part of a name is whole.
    expected += [finding["name"].rpartition(".")[2] for finding in report["findings"]]
    expected += [finding["kind"] for finding in report["findings"]]
    expected += [host["name"] for host in report["hosts"]]
    expected += [left["reason"] for left in report["uncompared"]]
    assert [words for words in expected if words not in text] == []


@pytest.mark.parametrize("name", record.tensors())
def test_a_stored_fingerprint_matches_the_same_tensor_today(release, name):
    facts, old = stored(release, "fingerprints")[name], fingerprint(release, name)
    (new,) = ddpwatch.fingerprint([record.tensors()[name]])
    assert old == new
    assert old.hash == facts["hash"]
    base, distance = fingerprint(release, "float32"), float(facts["distance"])
    assert old.norm() == pytest.approx(float(facts["norm"]))
    assert old.distance(base) == pytest.approx(distance)
    # Equality leaves out the estimates, whose last bits depend on the kernel.
    assert (new.norm(), new.distance(base)) == pytest.approx((old.norm(), distance), abs=1e-3)


def test_a_stored_fingerprint_finds_the_element_that_has_changed_since(release):
    old, changed = fingerprint(release, "float32"), fingerprint(release, "changed")
    (new,) = ddpwatch.fingerprint([record.tensors()["changed"]])
    distance = float(stored(release, "fingerprints")["changed"]["distance"])
    assert old.distance(new) == pytest.approx(distance, rel=1e-3)
    assert old.locate(new, 4) == old.locate(changed, 4) == record.CHANGED_ELEMENT


def test_a_pickled_report_loads(release):
    report = unpickled(release, "Report")
    assert report == ddpwatch.Report.from_dict(stored(release, "report-last"))
    assert_kept(stored(release, "report-last"), report.to_dict())
    error = pickle.loads(pickle.dumps(ddpwatch.DivergenceError(report)))
    assert error.report == report and str(error).startswith(str(report).splitlines()[0])


def test_a_pickled_fingerprint_loads(release):
    loaded, expected = unpickled(release, "Fingerprint"), fingerprint(release, "float32")
    assert loaded == expected
    assert loaded.to_bytes() == expected.to_bytes()


def test_a_stored_manifest_opens_whole(manifest):
    data, loaded = json.loads(manifest.read_text()), ddpwatch.Manifest.load(manifest)
    assert_kept(data, loaded.to_dict())
    assert loaded == ddpwatch.Manifest.from_dict(data)
    assert (list(loaded), loaded.ignored) == (list(data["tensors"]), ("cache",))
    assert loaded == ddpwatch.manifest(*record.trained(), ignore=["cache"])


def test_a_stored_manifest_verifies_its_model_and_finds_a_change(manifest):
    model, optimizer = record.trained()
    report = ddpwatch.verify(model, manifest, optimizer=optimizer)
    assert (report.status, report.optimizer_compared) == ("in_sync", True)
    assert [name for left in report.uncompared for name in left.examples] == ["cache"]

    model[1].bias.data[3] += 1
    optimizer.state[model[0].weight]["momentum_buffer"][3, 5] += 1
    report = ddpwatch.verify(model, manifest, optimizer=optimizer)
    assert {finding.name: finding.index for finding in report.findings} == {
        "1.bias": (3,),
        "optimizer.state.0.weight.momentum_buffer": (3, 5),
    }


def test_the_command_compares_a_stored_manifest_with_a_checkpoint(manifest, tmp_path, capsys):
    state, checkpoint = record.trained()[0].state_dict(), tmp_path / "model.pt"
    torch.save(state, checkpoint)
    assert record.command("diff", manifest, checkpoint) == 0

    state["1.bias"][3] += 1
    torch.save(state, checkpoint)
    capsys.readouterr()
    assert record.command("diff", "--json", manifest, checkpoint) == 1
    (comparison,) = json.loads(capsys.readouterr().out)["comparisons"]
    assert [difference["name"] for difference in comparison["differences"]] == ["1.bias"]
