"""A check that all ranks make together. A fault on one of them leaves none of them waiting."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from ddpwatch.core import codec
from ddpwatch.core.diagnostics import Journal, Stage
from ddpwatch.core.ranks import Ranks, Replicas, ranks_of, spell
from ddpwatch.core.records import Detail, Digest, Membership, Profile
from ddpwatch.core.report import Report, Status
from ddpwatch.exchange import wire
from ddpwatch.exchange.messages import Bulletin, Introduction, Post, Request
from ddpwatch.fingerprints import DeviceError
from ddpwatch.sampling.record_builder import Reading
from ddpwatch.transport.collectives import Channel
from ddpwatch.verdict.analyzer import DETAILS_PER_CHECK, Bench
from ddpwatch.verdict.report_builder import Attendance
from ddpwatch.verdict.results import Round, Ruling


@dataclass(frozen=True)
class _Sitting:
    rounds: list[Round]
    attendance: Attendance


def check_together(
    channel: Channel,
    read: Callable[[], Reading | None],
    bench: Bench,
    journal: Journal,
    proclaim: Callable[[Ruling], Ruling],
    *,
    trained: bool = False,
) -> Ruling:
    """`bench` and `proclaim` are used on the channel's root only.

    `read` returns None on a rank that takes part only so that the others need not wait. If it
    raises DeviceError, so does this, once the others have their verdict.
    """
    reading, failure = None, None
    try:
        reading = read()
    except DeviceError as error:
        failure = error
    except Exception as error:
        journal.fault(Stage.FINGERPRINT, error)
    try:
        return _confer(channel, reading, bench, journal, proclaim, trained)
    finally:
        if failure:
            raise failure


def _confer(
    channel: Channel,
    reading: Reading | None,
    bench: Bench,
    journal: Journal,
    proclaim: Callable[[Ruling], Ruling],
    trained: bool,
) -> Ruling:
    frames = b""
    with journal.guard(Stage.FINGERPRINT):
        if reading:
            frames = wire.frame(Introduction(channel.rank, 0, reading.profile))
            frames += wire.frame(Post(channel.rank, 0, reading.summary))
    gathered = channel.gather(frames)

    sitting = None
    requests: tuple[Request, ...] = ()
    if channel.rank == channel.root:
        with journal.guard(Stage.VERDICT):
            sitting = _convene(gathered, trained)
            requests = _requests(sitting, bench)
    details = {}
    for request in _announce(channel, Bulletin(requests=requests)).requests:
        data = b""
        if request.rank == channel.rank and reading:
            with journal.guard(Stage.FINGERPRINT):
                data = codec.encode(reading.detail(request.key))
        data = channel.broadcast(data, request.rank)
        if sitting and data:
            details[request] = data

    ruling = None
    if channel.rank == channel.root:
        step = reading.summary.step if reading else 0
        warning = f"an internal error on rank {channel.root} spoilt this check; see its log"
        ruling = Ruling(Report(Status.INCONCLUSIVE, step, warnings=(warning,), time=time.time()))
        with journal.guard(Stage.VERDICT):
            if sitting:
                ruling = _qualified(_rule(sitting, details, bench), sitting, channel.ranks)
        with journal.guard(Stage.OUTPUT):
            ruling = proclaim(ruling)
    ruling = _announce(channel, Bulletin(ruling=ruling)).ruling
    assert ruling is not None
    return ruling


def _announce(channel: Channel, bulletin: Bulletin) -> Bulletin:
    return codec.decode(Bulletin, channel.broadcast(codec.encode(bulletin), channel.root))


def _convene(gathered: list[bytes], trained: bool) -> _Sitting:
    profiles: dict[int, Profile] = {}
    steps: dict[int, int] = {}
    sets: dict[int, tuple[Membership, dict[int, Digest]]] = {}
    for notice in wire.unframe(b"".join(gathered)):
        if isinstance(notice, Introduction):
            profiles[notice.rank] = notice.profile
        elif isinstance(notice, Post):
            steps[notice.rank] = notice.summary.step
            for each, digest in zip(
                profiles[notice.rank].sets, notice.summary.digests, strict=True
            ):
                sets.setdefault(each.key, (each, {}))[1][notice.rank] = digest
    rounds = [
        Round(
            Replicas(membership.key, membership.ranks),
            digests,
            {rank: steps[rank] for rank in digests},
            membership.tensors,
            explicit=True,
            trained=trained,
        )
        for membership, digests in sets.values()
    ]
    # Sets whose weights differ have the first claim to details.
    rounds.sort(key=lambda round: len({d.weights for d in round.digests.values()}) == 1)
    hosts = {rank: profile.host for rank, profile in profiles.items()}
    return _Sitting(rounds, Attendance(max(steps.values(), default=0), profiles, hosts))


def _requests(sitting: _Sitting, bench: Bench) -> tuple[Request, ...]:
    requests: list[Request] = []
    for round in sitting.rounds:
        ranks = bench.wanted(round, DETAILS_PER_CHECK - len(requests))
        requests += [Request(rank, round.steps[rank], round.replicas.key) for rank in ranks]
    return tuple(requests)


def _rule(sitting: _Sitting, details: dict[Request, bytes], bench: Bench) -> Ruling:
    outcomes = []
    for round in sitting.rounds:
        own = (request for request in details if request.key == round.replicas.key)
        decoded = {request.rank: codec.decode(Detail, details[request]) for request in own}
        outcomes.append(bench.judge(round, decoded, sitting.attendance.hosts))
    return bench.rule(outcomes, sitting.attendance)


def _qualified(ruling: Ruling, sitting: _Sitting, called: Ranks) -> Ruling:
    """Whoever asks outright asks about every rank, so the agreement of some is no answer."""
    report, profiles = ruling.report, sitting.attendance.profiles
    failed = [rank for rank in called if rank not in profiles]
    expected = {rank for round in sitting.rounds for rank in round.replicas.ranks}
    idle = [rank for rank, profile in profiles.items() if rank in expected and not profile.sets]
    warnings = []
    if failed:
        warnings.append(f"{spell(failed)} met an error and gave no fingerprints; see the log there")
    if idle:
        warnings.append(
            f"{spell(idle)} had no tensor to compare with those of the others. Pass the same model "
            "or names, and the same group=, replicas= and ignore=, on each rank"
        )
    if not warnings:
        return ruling
    report = replace(
        report,
        status=report.status if report.status is Status.DIVERGED else Status.INCONCLUSIVE,
        missing_ranks=ranks_of([*report.missing_ranks, *failed]),
        warnings=(*warnings, *report.warnings),
    )
    return replace(ruling, report=report)
