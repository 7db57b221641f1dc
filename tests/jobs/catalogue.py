"""Training jobs, each with what a monitor must conclude about it.

A job is a function of its rank and of `watch`, which it calls as it would `ddpwatch.attach`.
"""

from collections.abc import Callable
from dataclasses import dataclass

STEPS = 12


@dataclass(frozen=True)
class Job:
    function: Callable
    world: int
    status: str
    cause: str | None = None
    step: int | None = None
    tensor: str | None = None
    cohorts: list[list[int]] | None = None
    index: list[int] | None = None
    says: str | None = None
    """A part of rank 0's log. Without one, a healthy job logs nothing after the first line."""
    codes: tuple[str, ...] = ()
    """The coded warnings of a healthy job."""
    never_says: str | None = None
    between_checks: str | None = None
    """The cause at every=3, if it is not `cause`."""

    def check_divergence(self, report, every):
        """Asserts that this is the report of the job's fault."""
        found = report.to_dict()
        assert found["cause"] == ((every > 1 and self.between_checks) or self.cause)
        if self.step is not None:
            assert self.step <= found["step"] < self.step + every
        named = [
            f for f in found["findings"] if f["name"] == self.tensor and f["kind"] != "gradient"
        ]
        assert self.cohorts in [finding["cohorts"] for finding in named]
        assert self.index in (None, named[0]["index"])


JOBS: dict[str, Job] = {}


def _register(**fields):
    def decorate(function):
        assert function.__name__ not in JOBS
        JOBS[function.__name__] = Job(function, **fields)
        return function

    return decorate


def healthy(world=2, status="in_sync", says=None, codes=()):
    return _register(world=world, status=status, says=says, codes=codes)


def faulty(cause, *, step, tensor="0.weight", cohorts=None, world=2, index=None, **words):
    """`step` is None where the ranks count differently."""
    cohorts = cohorts or [[rank] for rank in range(world)]
    return _register(
        world=world,
        status="diverged",
        cause=cause,
        step=step,
        tensor=tensor,
        cohorts=cohorts,
        index=index,
        **words,
    )
