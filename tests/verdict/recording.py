"""Records what rank 0's Analyzer is given in real jobs, so that tests can replay it in one process.

`python -m tests.verdict.recording MODULE...` runs those modules' jobs on real ranks, or all jobs,
and rewrites `recorded/`. Run it when a job is added or the records that ranks exchange change.
With `--verdicts`, it only replays the stored inputs. Either way, read the diff of `verdicts.txt`.
"""

import contextlib
import dataclasses
import enum
import functools
import gc
import importlib
import json
import lzma
import sys
from pathlib import Path
from unittest import mock

from ddpwatch.core.detail import Detail
from ddpwatch.verdict.analyzer import Analyzer
from ddpwatch.verdict.results import GroupResult, Verdict

INPUTS = Path(__file__).parent / "recorded" / "inputs.json.xz"
VERDICTS = INPUTS.with_name("verdicts.txt")

TABLES = [
    ("tests.jobs.test_jobs", "ON_TWO", 2),
    ("tests.jobs.test_jobs", "ON_THREE", 3),
    ("tests.jobs.test_jobs", "ON_FOUR", 4),
    ("tests.history.jobs", "JOBS", 3),
    ("tests.history.jobs", "ON_FOUR", 4),
    ("tests.history.test_truthful", "JOBS", 3),
    ("tests.fsdp.test_corruption", "JOBS", 4),
    ("tests.fsdp.test_healthy", "ON_THREE", 3),
    ("tests.fsdp.test_healthy", "ON_FOUR", 4),
    ("tests.fsdp.test_shards", "JOBS", 4),
    ("tests.fsdp.test_stale", "TWO_RANKS", 2),
    ("tests.fsdp.test_stale", "FOUR_RANKS", 4),
]
_METHODS = ("wanted", "history_steps", "compare_group", "conclude", "conclude_job")
_METHODS += ("forget_unraised",)


def _dump(value, results):
    """Returns JSON values. A GroupResult is written as the number of the call that returned it."""
    dump = functools.partial(_dump, results=results)
    kind = type(value).__name__
    if isinstance(value, GroupResult):
        return {"result": results[id(value)][0]}
    if isinstance(value, Detail):
        return {"Detail": dump(bytes(value.rows.obj))}
    if isinstance(value, enum.Enum):
        return {kind: {"value": value.value}}
    if dataclasses.is_dataclass(value):
        return {kind: {f.name: dump(getattr(value, f.name)) for f in dataclasses.fields(value)}}
    if hasattr(value, "_asdict"):
        return {kind: {name: dump(each) for name, each in value._asdict().items()}}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, dict):
        return {"dict": [dump(pair) for pair in value.items()]}
    if isinstance(value, frozenset):
        return {"frozenset": sorted(map(dump, value))}
    return list(map(dump, value)) if isinstance(value, tuple | list) else value


@functools.cache
def _class(name):
    prefixes = ("ddpwatch.core.", "ddpwatch.verdict.")
    modules = [module for path, module in sys.modules.items() if path.startswith(prefixes)]
    (found,) = {vars(module)[name] for module in modules if name in vars(module)}
    return found


def _load(data, results):
    load = functools.partial(_load, results=results)
    if not isinstance(data, dict):
        return tuple(map(load, data)) if isinstance(data, list) else data
    ((kind, content),) = data.items()
    match kind:
        case "result":
            return results[content]
        case "Detail":
            return Detail(load(content))
        case "bytes":
            return bytes.fromhex(content)
        case "dict":
            return dict(load(content))
        case "frozenset":
            return frozenset(load(content))
    return _class(kind)(**{name: load(each) for name, each in content.items()})


@contextlib.contextmanager
def recording():
    """Yields a list that receives the calls of all Analyzers, each as [method, arguments]."""
    calls, results, active = [], {}, []

    def recorded(name):
        real = getattr(Analyzer, name)

        def method(self, *arguments, **keywords):
            if active:
                return real(self, *arguments, **keywords)
            active.append(name)
            try:
                result = real(self, *arguments, **keywords)
            finally:
                active.clear()
            # The callbacks that follow the options and the prior state only affect wording.
            kept = arguments[:2] if name == "__init__" else arguments
            results[id(result)] = len(calls), result
            calls.append([name, _dump(kept, results)])
            return result

        return method

    with mock.patch.multiple(Analyzer, **{n: recorded(n) for n in ("__init__", *_METHODS)}):
        yield calls


def _results(calls):
    results = []
    for name, arguments in calls:
        if name == "__init__":
            analyzer = result = Analyzer(*_load(arguments, results))
        else:
            result = getattr(analyzer, name)(*_load(arguments, results))
        results.append(result)
    return results


def replay(calls):
    """Returns the verdicts that a new Analyzer makes of these calls."""
    return [result for result in _results(calls) if isinstance(result, Verdict)]


@functools.cache
def inputs():
    """Returns the calls of each job, by its name."""
    return json.loads(lzma.decompress(INPUTS.read_bytes()))


def describe(verdicts):
    """Returns a line for each verdict, with the fields that users act on and no wording."""
    lines = []
    for verdict in verdicts:
        report = verdict.report
        fields = {
            "causes": [str(each.cause) for each in report.suspects],
            "first_bad": report.first_bad_step,
            "last_good": report.last_good_step,
            "safe": report.safe_step,
            "tensors": report.diverged_tensors or None,
            "outliers": [each.rank for each in report.outliers],
            "missing": list(report.missing_ranks),
            "codes": list(report.warning_codes),
            "new": verdict.new_incident or None,
            "damaged": report.damaged_shards or None,
        }
        shown = (f"{name}={value}" for name, value in fields.items() if value not in (None, []))
        lines.append(" ".join([f"{report.step} {report.status}", *shown]).replace("'", ""))
    return lines


def _record(job):
    from tests.fsdp.jobs import watched

    gc.collect()  # An earlier job's wrappers and averagers must be gone.
    with recording() as calls:
        outcome = watched(job, timeout=8)
    # A job that plants an error in ddpwatch, or has several monitors, cannot be replayed.
    starts = [at for at, (name, _) in enumerate(calls) if name == "__init__"]
    return _shortened(calls) if starts == [0] and not outcome.errors else None


def _shortened(calls):
    """Leaves out the details that change no verdict, and an incident's checks after its second."""
    results = _results(calls)
    verdicts = [(at, each) for at, each in enumerate(results) if isinstance(each, Verdict)]
    repeats = [
        at for at, each in verdicts if each.report.status == "diverged" and not each.new_incident
    ]
    others = [at for at, _ in verdicts if at not in repeats]
    if end := next((at for at in repeats if at > others[-1]), None):
        return calls[: end + 1]
    shorter = json.loads(json.dumps(calls), object_hook=lambda o: None if "LastDetails" in o else o)
    return shorter if _results(shorter)[-1] == results[-1] else calls


def _record_all(modules):
    from tests.fsdp.jobs import outcomes

    found = json.loads(lzma.decompress(INPUTS.read_bytes())) if modules else {}
    for module, table, world in (each for each in TABLES if each[0] in modules or not modules):
        for name, ranks in outcomes(module, table, world, _record).items():
            words = " ".join(map(str, name)) if isinstance(name, tuple) else name
            if ranks[0]:
                found[f"{module.removeprefix('tests.')}: {words}"] = ranks[0]
    INPUTS.write_bytes(lzma.compress(json.dumps(found).encode(), preset=9))


def main():
    if sys.argv[1:] != ["--verdicts"]:
        _record_all(sys.argv[1:])
    jobs = ("\n  ".join([name, *describe(replay(calls))]) for name, calls in inputs().items())
    VERDICTS.write_text("\n".join(jobs) + "\n")


if __name__ == "__main__":
    importlib.import_module("tests.verdict.recording").main()  # Ranks import it by this name.
