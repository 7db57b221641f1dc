"""A check that all ranks make together. A fault on one of them leaves none of them waiting."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from ddpwatch.core import codec
from ddpwatch.core.diagnostics import Diagnostics, Stage
from ddpwatch.core.ranks import Ranks, ReplicaGroup, ranks_of, spell
from ddpwatch.core.records import Detail, Digest, GroupInfo, RankInfo
from ddpwatch.core.report import Report, Status
from ddpwatch.exchange import wire
from ddpwatch.exchange.messages import (
    CoordinatorMessage,
    DetailRequest,
    DigestMessage,
    RankInfoMessage,
)
from ddpwatch.fingerprints import DeviceError
from ddpwatch.sampling.record_builder import CheckRecords
from ddpwatch.transport.collectives import CollectiveTransport
from ddpwatch.verdict.analyzer import DETAILS_PER_CHECK, Analyzer
from ddpwatch.verdict.report_builder import Participants
from ddpwatch.verdict.results import GroupCheck, Verdict


@dataclass(frozen=True)
class _Gathered:
    checks: list[GroupCheck]
    participants: Participants


def check_together(
    transport: CollectiveTransport,
    read: Callable[[], CheckRecords | None],
    analyzer: Analyzer,
    diagnostics: Diagnostics,
    publish: Callable[[Verdict], Verdict],
    *,
    trained: bool = False,
) -> Verdict:
    """`analyzer` and `publish` are used on the channel's root only.

    `read` returns None on a rank that takes part only so that the others need not wait. If it
    raises DeviceError, so does this, once the others have their verdict.
    """
    records, failure = None, None
    try:
        records = read()
    except DeviceError as error:
        failure = error
    except Exception as error:
        diagnostics.fault(Stage.FINGERPRINT, error)
    try:
        return _exchange_results(transport, records, analyzer, diagnostics, publish, trained)
    finally:
        if failure:
            raise failure


def _exchange_results(
    transport: CollectiveTransport,
    records: CheckRecords | None,
    analyzer: Analyzer,
    diagnostics: Diagnostics,
    publish: Callable[[Verdict], Verdict],
    trained: bool,
) -> Verdict:
    frames = b""
    with diagnostics.guard(Stage.FINGERPRINT):
        if records:
            frames = wire.frame(RankInfoMessage(transport.rank, 0, records.info))
            frames += wire.frame(DigestMessage(transport.rank, 0, records.summary))
    gathered = transport.gather(frames)

    gathered_checks = None
    requests: tuple[DetailRequest, ...] = ()
    if transport.rank == transport.root:
        with diagnostics.guard(Stage.VERDICT):
            gathered_checks = _match_digests(gathered, trained)
            requests = _requests(gathered_checks, analyzer)
    details = {}
    for request in _announce(transport, CoordinatorMessage(requests=requests)).requests:
        data = b""
        if request.rank == transport.rank and records:
            with diagnostics.guard(Stage.FINGERPRINT):
                data = codec.encode(records.detail(request.key))
        data = transport.broadcast(data, request.rank)
        if gathered_checks and data:
            details[request] = data

    verdict = None
    if transport.rank == transport.root:
        step = records.summary.step if records else 0
        warning = f"an internal error on rank {transport.root} spoilt this check; see its log"
        verdict = Verdict(Report(Status.INCONCLUSIVE, step, warnings=(warning,), time=time.time()))
        with diagnostics.guard(Stage.VERDICT):
            if gathered_checks:
                verdict = _qualified(
                    _rule(gathered_checks, details, analyzer), gathered_checks, transport.ranks
                )
        with diagnostics.guard(Stage.OUTPUT):
            verdict = publish(verdict)
    verdict = _announce(transport, CoordinatorMessage(verdict=verdict)).verdict
    assert verdict is not None
    return verdict


def _announce(transport: CollectiveTransport, message: CoordinatorMessage) -> CoordinatorMessage:
    return codec.decode(
        CoordinatorMessage, transport.broadcast(codec.encode(message), transport.root)
    )


def _match_digests(gathered: list[bytes], trained: bool) -> _Gathered:
    infos: dict[int, RankInfo] = {}
    steps: dict[int, int] = {}
    replica_groups: dict[int, tuple[GroupInfo, dict[int, Digest]]] = {}
    for message in wire.unframe(b"".join(gathered)):
        if isinstance(message, RankInfoMessage):
            infos[message.rank] = message.info
        elif isinstance(message, DigestMessage):
            steps[message.rank] = message.summary.step
            for each, digest in zip(
                infos[message.rank].replica_groups, message.summary.digests, strict=True
            ):
                replica_groups.setdefault(each.key, (each, {}))[1][message.rank] = digest
    checks = [
        GroupCheck(
            ReplicaGroup(group_info.key, group_info.ranks),
            digests,
            {rank: steps[rank] for rank in digests},
            group_info.tensors,
            explicit=True,
            trained=trained,
        )
        for group_info, digests in replica_groups.values()
    ]
    # Sets whose weights differ have the first claim to details.
    checks.sort(key=lambda check: len({d.weights for d in check.digests.values()}) == 1)
    hosts = {rank: info.host for rank, info in infos.items()}
    return _Gathered(checks, Participants(max(steps.values(), default=0), infos, hosts))


def _requests(gathered_checks: _Gathered, analyzer: Analyzer) -> tuple[DetailRequest, ...]:
    requests: list[DetailRequest] = []
    for check in gathered_checks.checks:
        ranks = analyzer.wanted(check, DETAILS_PER_CHECK - len(requests))
        requests += [DetailRequest(rank, check.steps[rank], check.replicas.key) for rank in ranks]
    return tuple(requests)


def _rule(
    gathered_checks: _Gathered, details: dict[DetailRequest, bytes], analyzer: Analyzer
) -> Verdict:
    results = []
    for check in gathered_checks.checks:
        own = (request for request in details if request.key == check.replicas.key)
        decoded = {request.rank: codec.decode(Detail, details[request]) for request in own}
        results.append(analyzer.compare_group(check, decoded, gathered_checks.participants.hosts))
    return analyzer.conclude(results, gathered_checks.participants)


def _qualified(verdict: Verdict, gathered_checks: _Gathered, position_requests: Ranks) -> Verdict:
    """Whoever asks outright asks about every rank, so the agreement of some is no answer."""
    report, infos = verdict.report, gathered_checks.participants.infos
    failed = [rank for rank in position_requests if rank not in infos]
    expected = {rank for check in gathered_checks.checks for rank in check.replicas.ranks}
    idle = [rank for rank, info in infos.items() if rank in expected and not info.replica_groups]
    warnings = []
    if failed:
        warnings.append(f"{spell(failed)} met an error and gave no fingerprints; see the log there")
    if idle:
        warnings.append(
            f"{spell(idle)} had no tensor to compare with those of the others. Pass the same model "
            "or names, and the same group=, replicas= and ignore=, on each rank"
        )
    if not warnings:
        return verdict
    report = replace(
        report,
        status=report.status if report.status is Status.DIVERGED else Status.INCONCLUSIVE,
        missing_ranks=ranks_of([*report.missing_ranks, *failed]),
        warnings=(*warnings, *report.warnings),
    )
    return replace(verdict, report=report)
