"""A check that all ranks make together. A fault on one of them leaves none of them waiting."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ddpwatch.core import codec
from ddpwatch.core.detail import Detail
from ddpwatch.core.diagnostics import Diagnostics, Stage
from ddpwatch.core.ranks import Ranks, ReplicaGroup, ranks_of, spell
from ddpwatch.core.records import CheckSummary, Digest, GroupInfo, RankInfo
from ddpwatch.core.report import Report, Status
from ddpwatch.core.warnings import JobWarning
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
from ddpwatch.verdict.participants import Participants
from ddpwatch.verdict.results import GroupCheck, Verdict, is_same_batch


@dataclass(frozen=True)
class _Gathered:
    """The digests of all ranks, by replica group."""

    checks: list[GroupCheck]
    participants: Participants


@dataclass(frozen=True)
class BlockingCheck:
    """One check over collectives. Only the root rank uses `analyzer` and `publish`."""

    transport: CollectiveTransport
    analyzer: Analyzer
    diagnostics: Diagnostics
    publish: Callable[[Verdict], Verdict] = lambda verdict: verdict
    trained: bool = False

    def run(self, read: Callable[[], CheckRecords | None]) -> Verdict:
        """`read` returns None on a rank that takes part only so that the others need not wait.

        If it raises DeviceError, so does this, once the others have their verdict.
        """
        records, failure = None, None
        try:
            records = read()
        except DeviceError as error:
            failure = error
        except Exception as error:
            self.diagnostics.fault(Stage.FINGERPRINT, error)
        try:
            return self._compare(records)
        finally:
            if failure:
                raise failure

    def _compare(self, records: CheckRecords | None) -> Verdict:
        transport, guard, frames = self.transport, self.diagnostics.guard, b""
        with guard(Stage.FINGERPRINT):
            if records:
                frames = wire.frame(RankInfoMessage(transport.rank, 0, records.info))
                frames += wire.frame(DigestMessage(transport.rank, 0, records.summary))
        everyone = transport.gather(frames)
        if transport.rank != transport.root:
            self._fetch_details((), records)
            return self._broadcast_verdict(None)

        gathered, call = None, self.diagnostics.verdict_thread.call
        requests: tuple[DetailRequest, ...] = ()
        with guard(Stage.VERDICT):
            gathered = matched = _match_digests(everyone, transport.ranks, self.trained)
            requests = call(lambda: _requests(matched, self.analyzer))
        details = self._fetch_details(requests, records)
        warning = f"an internal error on rank {transport.root} spoilt this check; see its log"
        step = records.summary.step if records else 0
        verdict = Verdict(
            Report(Status.INCONCLUSIVE, step, warnings=(warning,)),
            warnings=(JobWarning("spoilt", warning),),
        )
        with guard(Stage.VERDICT):
            if gathered:
                found = call(lambda: _conclude(gathered, details, self.analyzer))
                verdict = _qualified(found, gathered, transport.ranks)
        with guard(Stage.OUTPUT):
            verdict = self.publish(verdict)
        return self._broadcast_verdict(verdict)

    def _fetch_details(
        self, requests: tuple[DetailRequest, ...], records: CheckRecords | None
    ) -> dict[DetailRequest, bytes]:
        transport, details = self.transport, {}
        message = self._broadcast(CoordinatorMessage(detail_requests=requests))
        for request in message.detail_requests:
            data = b""
            if request.rank == transport.rank and records:
                with self.diagnostics.guard(Stage.FINGERPRINT):
                    data = bytes(records.detail(request.key, request.history))
            if (data := transport.broadcast(data, request.rank)) and requests:
                details[request] = data
        return details

    def _broadcast_verdict(self, verdict: Verdict | None) -> Verdict:
        verdict = self._broadcast(CoordinatorMessage(verdict=verdict)).verdict
        assert verdict is not None
        return verdict

    def _broadcast(self, message: CoordinatorMessage) -> CoordinatorMessage:
        data = self.transport.broadcast(codec.encode(message), self.transport.root)
        return codec.decode(CoordinatorMessage, data)


def _match_digests(gathered: list[bytes], callers: Ranks, trained: bool) -> _Gathered:
    infos: dict[int, RankInfo] = {}
    summaries: dict[int, CheckSummary] = {}
    replica_groups: dict[int, tuple[GroupInfo, dict[int, Digest]]] = {}
    for message in wire.unframe(b"".join(gathered)):
        if isinstance(message, RankInfoMessage):
            infos[message.rank] = message.info
        elif isinstance(message, DigestMessage):
            summaries[message.rank] = message.summary
            own = infos[message.rank].replica_groups
            for each, digest in zip(own, message.summary.digests, strict=True):
                replica_groups.setdefault(each.key, (each, {}))[1][message.rank] = digest
    checks = [
        GroupCheck(
            ReplicaGroup(group_info.key, group_info.ranks),
            digests,
            {rank: summaries[rank].step for rank in digests},
            group_info.tensors,
            explicit=True,
            trained=trained,
            sharded=group_info.sharded,
            same_batch=is_same_batch([summaries[rank].batch for rank in digests]),
        )
        for group_info, digests in replica_groups.values()
    ]
    # Groups whose weights differ are the first to be asked for details.
    checks.sort(key=lambda check: len({d.weights for d in check.digests.values()}) == 1)
    hosts = {rank: info.host for rank, info in infos.items()}
    step = max((summary.step for summary in summaries.values()), default=0)
    return _Gathered(checks, Participants(step, infos, hosts, explicit=True, callers=callers))


def _requests(gathered: _Gathered, analyzer: Analyzer) -> tuple[DetailRequest, ...]:
    requests: list[DetailRequest] = []
    for check in gathered.checks:
        ranks = analyzer.wanted(check, DETAILS_PER_CHECK - len(requests))
        key, steps = check.replicas.key, analyzer.history_steps(check)
        requests += [DetailRequest(rank, check.steps[rank], key, steps) for rank in ranks]
    return tuple(requests)


def _conclude(
    gathered: _Gathered, details: dict[DetailRequest, bytes], analyzer: Analyzer
) -> Verdict:
    results = []
    for check in gathered.checks:
        own = (request for request in details if request.key == check.replicas.key)
        decoded = {request.rank: Detail(details[request]) for request in own}
        results.append(analyzer.compare_group(check, decoded, gathered.participants.hosts))
    return analyzer.conclude(results, gathered.participants)


def _qualified(verdict: Verdict, gathered: _Gathered, callers: Ranks) -> Verdict:
    """The caller asks about every rank, so agreement among some of them is inconclusive."""
    report, infos = verdict.report, gathered.participants.infos
    failed = [rank for rank in callers if rank not in infos]
    expected = {rank for check in gathered.checks for rank in check.replicas.ranks}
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
        coverage=report.coverage if report.status is Status.DIVERGED else 0.0,
        missing_ranks=ranks_of([*report.missing_ranks, *failed]),
        warnings=(*warnings, *report.warnings),
    )
    unheard = (JobWarning("unheard", warning) for warning in warnings)
    return replace(verdict, report=report, warnings=(*unheard, *verdict.warnings))
