"""Runs the test computation on this machine's devices, outside any job."""

import contextlib
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import torch

from ddpwatch import fingerprints
from ddpwatch.compute import likeness
from ddpwatch.compute.cases import Cases
from ddpwatch.compute.repeats import Repeats, isolated
from ddpwatch.core.computations import DeviceTest, Disagreement, disagreements
from ddpwatch.core.text import counted, describe_error

_WEIGHTS = ((2048, 1024), (768, 1024), (2048, 768))
_ALONE = "There was no like device, so an error that is the same each time would go unseen."


class Tested:
    """One device, and what the test has shown of it."""

    def __init__(self, device: torch.device) -> None:
        self.checked, self.compared = 0, False
        self.failures = Counter[str]()
        self.errors: dict[str, str] = {}
        """Why some computations could not run, by their names."""
        self.test: DeviceTest | None = None
        self._device, self._repeats = device, Repeats()
        self._cases: Cases | None = None
        self.broken = False

    def start(self, seed: int) -> None:
        with isolated():
            self._cases = self._cases or Cases(self._device, _WEIGHTS, ())
            self._repeats = Repeats(self.errors)
            self._cases.run([seed], self._repeats)
            self._repeats.flush()

    def finish(self) -> tuple[DeviceTest, bytes]:
        """Waits for the device, and returns its test and its hashes."""
        assert self._cases
        fingerprints.wait_for_devices([self._device])
        self.test = self.test or self._cases.describe(likeness.flags(self._device))
        checked, hashes, mismatches = self._repeats.outcome(len(self.test.cases))
        self.checked += checked
        self.errors |= {case.name: describe_error(error) for case, error in self._repeats.errors}
        for each in mismatches:
            self.failures[f"{each.computation} did not repeat its result"] += each.count
        return self.test, hashes

    def note_disagreement(self, found: Disagreement) -> None:
        assert self.test
        others = f"{found.majority} like devices" if found.majority else "a like device"
        self.failures[f"{self.test.cases[found.case]} gave another result than on {others}"] += 1

    @contextlib.contextmanager
    def until_it_raises(self) -> Iterator[None]:
        """A device that has computed and then raises has failed. One that never did is untested."""
        try:
            yield
        except RuntimeError as error:
            self.broken = True
            if self.checked and not isinstance(error, torch.OutOfMemoryError):
                self.failures[f"the device raised {describe_error(error)}"] += 1
            else:
                self.errors["the test"] = describe_error(error)

    def __str__(self) -> str:
        uuid = f" ({self.test.uuid})" if self.test and self.test.uuid else ""
        checked = counted(self.checked, "computation")
        lines = [f"{counted(n, 'time')}: {what}" for what, n in self.failures.most_common()]
        lines += (f"{name} could not run: {why}" for name, why in self.errors.items())
        if self.failures:
            result = f"FAILED in {self.failures.total():,} of {checked}"
        elif self.errors or not self.checked:
            result, lines = "NOT FULLY TESTED", lines or ["it has no free memory"]
        else:
            result, lines = f"passed {checked}", [] if self.compared else [_ALONE]
        return "\n  ".join([f"{self._device}{uuid}: {result}", *lines])


def local_devices(names: Sequence[str]) -> list[torch.device]:
    """Returns the named devices, or else every GPU, or else the CPU. Raises ValueError."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    known = {"cpu": [torch.device("cpu")], "cuda": gpus}
    known |= {name: [gpu] for gpu in gpus for name in (str(gpu), str(gpu.index))}
    if unknown := [name for name in names if not known.get(name.lower())]:
        present = ", ".join(map(str, ["cpu", *gpus]))
        raise ValueError(f"there is no device {unknown[0]}; this machine has {present}")
    named = (device for name in names for device in known[name.lower()])
    return list(dict.fromkeys(named)) or gpus or known["cpu"]


def self_test(devices: Sequence[torch.device], seconds: float) -> list[Tested]:
    """All devices run the same seeds at the same time, so that their results can be compared."""
    tested = list(map(Tested, devices))
    _run_round(tested, 0)  # It loads the kernels, which can take seconds.
    deadline, seeds = time.monotonic() + seconds, itertools.count(1)
    while time.monotonic() < deadline and not all(each.broken for each in tested):
        _run_round(tested, next(seeds))
    return tested


def _run_round(tested: Sequence[Tested], seed: int) -> None:
    for each in (each for each in tested if not each.broken):
        with each.until_it_raises():
            each.start(seed)
    like: dict[int, dict[int, bytes]] = defaultdict(dict)
    for place, each in ((place, each) for place, each in enumerate(tested) if not each.broken):
        with each.until_it_raises():
            test, hashes = each.finish()
            like[test.likeness][place] = hashes
    for results in (results for results in like.values() if len(results) > 1):
        for place in results:
            tested[place].compared = True
        for found in disagreements(results):
            for place in (*found.alone, *found.undecided):
                tested[place].note_disagreement(found)
