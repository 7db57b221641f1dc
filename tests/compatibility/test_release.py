"""What worked with the release fc8ce9b, or was stored by it, must still work.

The files in fc8ce9b/ are what that release gave. If a test fails, mend the package, not them.
"""

import base64
import json
import pickle
from pathlib import Path

import pytest

import ddpwatch
from ddpwatch.cli import main
from tests.compatibility import record

RELEASE = Path(__file__).with_name("fc8ce9b")
REPORTS = ["report-first", "report-last"]


def stored(name):
    return json.loads((RELEASE / f"{name}.json").read_text())


def losses(old, new, where=""):
    """What `old` holds and `new` does not. At any depth, `new` may have further keys."""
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


def fingerprint(name):
    return ddpwatch.Fingerprint.from_bytes(base64.b64decode(stored("fingerprints")[name]["bytes"]))


def unpickled(name):
    """A pickle names the module of each class, so the class must stay importable from there."""
    return pickle.loads(base64.b64decode(stored("pickles")[name]))


@pytest.mark.parametrize("surface", stored("surface"))
def test_all_that_was_offered_still_is(surface):
    assert_kept(stored("surface")[surface], getattr(record, surface)())


@pytest.mark.parametrize("name", REPORTS)
def test_a_stored_report_opens_whole(name):
    assert_kept(stored(name), ddpwatch.Report.from_dict(stored(name)).to_dict())


@pytest.mark.parametrize("name", REPORTS)
def test_the_command_prints_a_stored_report(name, capsys):
    assert main(["report", str(RELEASE / f"{name}.json")]) == 0
    text, report = capsys.readouterr().out, stored(name)
    expected = [f"step {report['step']}", "[3, 5]"]
    # Weights are listed by layer, so only the last part of a name is whole.
    expected += [finding["name"].rpartition(".")[2] for finding in report["findings"]]
    expected += [finding["kind"] for finding in report["findings"]]
    expected += [host["name"] for host in report["hosts"]]
    expected += [left["reason"] for left in report["uncompared"]]
    assert [words for words in expected if words not in text] == []


@pytest.mark.parametrize("name", stored("fingerprints"))
def test_a_stored_fingerprint_matches_the_same_tensor_today(name):
    facts, old = stored("fingerprints")[name], fingerprint(name)
    (new,) = ddpwatch.fingerprint([record.tensors()[name]])
    assert old == new
    assert old.hash == facts["hash"]
    # Equality leaves out the sketch, whose last bits depend on the kernel.
    assert new.sketch == pytest.approx(old.sketch, abs=1e-3)
    assert old.norm() == pytest.approx(float(facts["norm"]))
    assert old.distance(fingerprint("float32")) == pytest.approx(float(facts["distance"]))


def test_a_stored_fingerprint_finds_the_element_that_has_changed_since():
    old, (new,) = fingerprint("float32"), ddpwatch.fingerprint([record.tensors()["changed"]])
    distance = float(stored("fingerprints")["changed"]["distance"])
    assert old.distance(new) == pytest.approx(distance, rel=1e-3)
    assert old.locate(new, 4) == old.locate(fingerprint("changed"), 4) == record.CHANGED_ELEMENT


def test_a_pickled_report_loads():
    report = unpickled("Report")
    assert report == ddpwatch.Report.from_dict(stored("report-last"))
    assert_kept(stored("report-last"), report.to_dict())


def test_a_pickled_error_loads():
    error = unpickled("DivergenceError")
    assert isinstance(error, ddpwatch.DivergenceError)
    assert error.report == ddpwatch.Report.from_dict(stored("report-last"))
    assert str(error) == str(error.report)


def test_a_pickled_fingerprint_loads():
    loaded = unpickled("Fingerprint")
    assert loaded == fingerprint("float32")
    assert loaded.to_bytes() == fingerprint("float32").to_bytes()
