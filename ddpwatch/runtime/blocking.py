"""`ddpwatch.check`, and the blocking check that a monitor shares with it.

All ranks send digests, some send details, and all get one verdict.
"""

import dataclasses
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddpwatch import fingerprints
from ddpwatch.compat.world import current_world, devices_of, with_device
from ddpwatch.core import codec
from ddpwatch.core.context import Diagnostics, Stage, World
from ddpwatch.core.detail import Detail
from ddpwatch.core.options import UNSET, Options, resolve, timeout_from_environment
from ddpwatch.core.ranks import Ranks, format_ranks, ranks_of
from ddpwatch.core.records import Channel, CheckSummary, RankInfo
from ddpwatch.core.report import Cause, Report, Status, Suspect
from ddpwatch.core.warnings import JobWarning
from ddpwatch.exchange.messages import (
    CoordinatorMessage,
    DetailRequest,
    DigestMessage,
    RankInfoMessage,
    frame,
    unframe,
)
from ddpwatch.fingerprints import DeviceError
from ddpwatch.layout import (
    Declared,
    LayoutOverrides,
    LayoutTracker,
    Watchable,
    as_module,
    checked_group,
    declarations,
)
from ddpwatch.layout.tensors import tensor_refs
from ddpwatch.outputs.job_log import log_unless_in_sync
from ddpwatch.outputs.reporter import timestamped
from ddpwatch.sampling.records import CheckRecords, RecordBuilder
from ddpwatch.sampling.sampler import Sampler
from ddpwatch.transport.collectives import CollectiveTransport, open_transport
from ddpwatch.transport.roll_call import roll_call
from ddpwatch.transport.together import (
    Gathered,
    RankFailedError,
    describe_failures,
    failing,
    together,
)
from ddpwatch.verdict.analyzer import DETAILS_PER_CHECK, Analyzer
from ddpwatch.verdict.results import GroupCheck, GroupState, Participants, Verdict, group_checks

_LENGTH = struct.Struct("<Q")

_NO_HISTORY = Suspect(
    Cause.UNKNOWN,
    "The values differ, and a single comparison cannot tell since when.",
    "Compare again at earlier points, until the code that makes the difference lies between two. "
    "For a model in training, ddpwatch.attach(model, optimizer) names the cause.",
)
_OTHER_VALUES = Suspect(
    Cause.UNKNOWN,
    "The ranks hold different values under these names.",
    "To compare outputs across ranks, give every rank the same batch and the same seed.",
)


@dataclass(frozen=True)
class _Digests:
    """The digests of all ranks by replica group, and the errors of the ranks that gave none."""

    checks: list[GroupCheck]
    participants: Participants
    errors: Mapping[int, str]


class BlockingCheck:
    """One rank's part in one check. Only the root rank uses `analyzer` and `publish`."""

    _digests: _Digests
    """Set on the root rank only."""

    def __init__(
        self,
        transport: CollectiveTransport,
        analyzer: Analyzer,
        diagnostics: Diagnostics,
        publish: Callable[[Verdict], Verdict],
        *,
        trained: bool = False,
    ) -> None:
        self._transport, self._analyzer, self._diagnostics = transport, analyzer, diagnostics
        self._publish, self._trained = publish, trained
        self._records: CheckRecords | None = None
        self._requests: tuple[DetailRequest, ...] = ()
        self._to_raise: Exception | None = None

    def run(self, read: Callable[[], CheckRecords]) -> Verdict:
        """Returns the same verdict on every rank. An error on any rank makes it inconclusive.

        If `read` raises DeviceError, so does this, once the other ranks have their verdict.
        """
        try:
            answer = self._compare(read)
        except RankFailedError as error:
            answer = self._give_up(error)
        finally:
            if self._to_raise:
                raise self._to_raise
        verdict = codec.decode(CoordinatorMessage, answer).verdict
        assert verdict is not None
        return verdict

    def abstain(self, error: Exception) -> NoReturn:
        """Takes part only to tell the other ranks of `error`, and then raises it."""
        self._to_raise = error
        self.run(failing(error))
        raise error

    def _compare(self, read: Callable[[], CheckRecords]) -> bytes:
        transport, on_error = self._transport, self._on_error
        answer = together(
            transport, lambda: self._own_digests(read), self._request_details, on_error=on_error
        )
        self._requests = codec.decode(CoordinatorMessage, answer).detail_requests
        senders = [request.rank for request in self._requests]
        return together(
            transport, self._own_details, self._conclude, on_error=on_error, senders=senders
        )

    def _on_error(self, error: Exception) -> None:
        if isinstance(error, DeviceError):
            self._to_raise = error
        elif error is not self._to_raise:
            self._diagnostics.fault(Stage.FINGERPRINT, error)

    def _own_digests(self, read: Callable[[], CheckRecords]) -> bytes:
        rank, records = self._transport.rank, read()
        self._records = records
        info = frame(RankInfoMessage(rank, 0, records.info))
        return info + frame(DigestMessage(rank, 0, records.summary))

    def _request_details(self, gathered: Gathered) -> bytes:
        self._digests = digests = _match_digests(gathered, self._transport.ranks, self._trained)
        requests = self._diagnostics.verdict_thread.call(lambda: _requests(digests, self._analyzer))
        return codec.encode(CoordinatorMessage(detail_requests=requests))

    def _own_details(self) -> bytes:
        records, requests = self._records, self._requests_to(self._transport.rank)
        assert records is not None  # Only a rank that gave digests is asked.
        return _pack(bytes(records.detail(each.key, each.history)) for each in requests)

    def _requests_to(self, rank: int) -> list[DetailRequest]:
        return [request for request in self._requests if request.rank == rank]

    def _conclude(self, gathered: Gathered) -> bytes:
        details = {
            request: detail
            for rank, data in gathered.results.items()
            for request, detail in zip(self._requests_to(rank), _unpack(data), strict=True)
        }
        in_order = {request: details[request] for request in self._requests if details.get(request)}
        digests, call = self._digests, self._diagnostics.verdict_thread.call
        verdict = call(lambda: _verdict(digests, in_order, self._analyzer))
        if gathered.errors:
            warning = f"some details are lacking: {describe_failures(gathered.errors)}"
            verdict = _with_warnings(verdict, "unheard", [warning])
        return self._published(_require_every_rank(verdict, digests))

    def _give_up(self, error: RankFailedError) -> bytes:
        """The root failed to decide. It still publishes, so that the check counts as made."""

        def inconclusive(_: Gathered) -> bytes:
            self._diagnostics.fault(Stage.VERDICT, error.__cause__ or error)
            report = Report(Status.INCONCLUSIVE, self._records.summary.step if self._records else 0)
            warning = f"an internal error spoilt this check: {error}; see the log there"
            return self._published(_with_warnings(Verdict(report), "spoilt", [warning]))

        return together(self._transport, bytes, inconclusive, senders=())

    def _published(self, verdict: Verdict) -> bytes:
        with self._diagnostics.guard(Stage.OUTPUT):
            verdict = self._publish(verdict)
        return codec.encode(CoordinatorMessage(verdict=verdict))


def _pack(parts: Iterable[bytes]) -> bytes:
    return b"".join(_LENGTH.pack(len(part)) + part for part in parts)


def _unpack(data: bytes) -> Iterator[bytes]:
    end = 0
    while end < len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        yield data[start:end]


def _match_digests(gathered: Gathered, callers: Ranks, trained: bool) -> _Digests:
    infos: dict[int, RankInfo] = {}
    summaries: dict[int, CheckSummary] = {}
    for message in unframe(b"".join(gathered.results.values())):
        if isinstance(message, RankInfoMessage):
            infos[message.rank] = message.info
        elif isinstance(message, DigestMessage):
            summaries[message.rank] = message.summary
    checks = [replace(check, trained=trained) for check in group_checks(infos, summaries)]
    # Groups whose weights differ are the first to be asked for details.
    checks.sort(key=lambda check: not check.differs(Channel.WEIGHTS))
    hosts = {rank: info.host for rank, info in infos.items()}
    step = max((summary.step for summary in summaries.values()), default=0)
    errors = {
        rank: gathered.errors.get(rank, "its message could not be read")
        for rank in callers
        if rank not in infos
    }
    participants = Participants(step, infos, hosts, between_steps=True, callers=callers)
    return _Digests(checks, participants, errors)


def _requests(digests: _Digests, analyzer: Analyzer) -> tuple[DetailRequest, ...]:
    requests: list[DetailRequest] = []
    for check in digests.checks:
        ranks = analyzer.wanted(check, DETAILS_PER_CHECK - len(requests))
        key, steps = check.group.key, analyzer.history_steps(check)
        requests += [DetailRequest(rank, check.steps[rank], key, steps) for rank in ranks]
    return tuple(requests)


def _verdict(digests: _Digests, details: dict[DetailRequest, bytes], analyzer: Analyzer) -> Verdict:
    results = []
    for check in digests.checks:
        own = (request for request in details if request.key == check.group.key)
        decoded = {request.rank: Detail(details[request]) for request in own}
        results.append(analyzer.compare_group(check, decoded, digests.participants.hosts))
    return analyzer.conclude(results, digests.participants)


def _require_every_rank(verdict: Verdict, digests: _Digests) -> Verdict:
    """The caller asks about every rank, so agreement among some of them is inconclusive."""
    report, infos = verdict.report, digests.participants.infos
    expected = {rank for check in digests.checks for rank in check.group.ranks}
    idle = [rank for rank, info in infos.items() if rank in expected and not info.groups]
    warnings = []
    if digests.errors:
        warnings.append(
            f"{format_ranks(digests.errors)} met an error and gave no fingerprints: "
            f"{describe_failures(digests.errors)}; see the log there"
        )
    if idle:
        warnings.append(
            f"{format_ranks(idle)} had no tensor to compare with those of the others. Pass the "
            "same model or names, and the same group=, replicas= and ignore=, on each rank"
        )
    if not warnings:
        return verdict
    report = replace(
        report,
        status=report.status if report.status is Status.DIVERGED else Status.INCONCLUSIVE,
        coverage=report.coverage if report.status is Status.DIVERGED else 0.0,
        missing_ranks=ranks_of([*report.missing_ranks, *digests.errors]),
    )
    return _with_warnings(replace(verdict, report=report), "unheard", warnings)


def _with_warnings(verdict: Verdict, topic: str, texts: list[str]) -> Verdict:
    report = replace(verdict.report, warnings=(*texts, *verdict.report.warnings))
    added = (JobWarning(topic, text) for text in texts)
    return replace(verdict, report=report, warnings=(*added, *verdict.warnings))


def check(
    model_or_named_tensors: Watchable | Iterable[tuple[str, Tensor]],
    *,
    tolerance: float = UNSET,
    ignore: Iterable[str] = UNSET,
    group: "dist.ProcessGroup | None" = None,
    replicas: Declared | None = None,
) -> Report:
    """Compares a model, or tensors by name, across ranks. Every rank of `group` must call it."""
    world, group = current_world(), checked_group(group)
    with roll_call("ddpwatch.check()", world, group, timeout_from_environment()):
        arguments = {"tolerance": tolerance, "ignore": ignore}
        return _check(model_or_named_tensors, arguments, world, group, replicas)


def _check(
    given: object,
    arguments: Mapping[str, object],
    world: World,
    group: dist.ProcessGroup | None,
    replicas: Declared | None,
) -> Report:
    diagnostics = Diagnostics(world.rank)
    try:
        subject, options = _subject(given), resolve(arguments)
        overrides = LayoutOverrides(group, declarations(replicas, world), options.ignore)
        trained = not isinstance(subject, nn.Module) or _has_trained(subject)
    except Exception as error:
        # The other ranks may have been given good arguments, and would wait for this one.
        transport = open_transport(world, group, devices_of(given))
        BlockingCheck(transport, Analyzer(Options()), diagnostics, timestamped).abstain(error)

    devices = devices_of(subject)

    def read() -> CheckRecords:
        tracker = LayoutTracker(subject, world, overrides)
        tracker.find_enclosure()
        with fingerprints.raise_if_gpu_failed(devices):
            tracker.finish_gather(group)
            snapshot = Sampler(tracker, dict, Options()).on_demand()
            return RecordBuilder(with_device(world, subject), 1).read(snapshot, frozenset())

    is_model = isinstance(subject, nn.Module)
    # The caller wants to hear of every difference, so no tensor is taken to be rank-local.
    prior = GroupState(compared=True, same_model=not is_model)
    transport = open_transport(world, group, devices)
    analyzer = Analyzer(options, prior)
    blocking = BlockingCheck(transport, analyzer, diagnostics, timestamped, trained=trained)
    report = dataclasses.replace(blocking.run(read).report, every=None, safe_step=None)
    # With no earlier check to go by, only these two causes can be named.
    known = (Cause.INITIAL_STATE, Cause.SINGLE_ELEMENT) if is_model else ()
    if report.status is Status.DIVERGED and report.cause not in known:
        suspect = _NO_HISTORY if is_model else _OTHER_VALUES
        report = dataclasses.replace(report, cause=Cause.UNKNOWN, suspects=(suspect,))
    if transport.rank == transport.root:
        log_unless_in_sync(report)
    return report


def _subject(given: object) -> Watchable:
    if isinstance(given, nn.Module):
        return given
    if isinstance(given, list | tuple) and given and isinstance(given[0], nn.Module):
        return as_module(given)
    expected = 'ddpwatch: check() takes a module or named tensors, such as {"input": x}'
    try:
        if isinstance(given, Tensor | str) or not isinstance(given, Iterable):
            raise TypeError
        pairs = list(given.items() if isinstance(given, Mapping) else given)
        if any(isinstance(pair, Tensor) for pair in pairs):
            raise TypeError
        named = dict(pairs)
    except (TypeError, ValueError):
        raise TypeError(f"{expected}; got {type(given).__name__}") from None
    for name, value in named.items():
        if not isinstance(name, str) or not isinstance(value, torch.Tensor):
            raise TypeError(f"{expected}; got {name!r:.60}: {type(value).__name__}")
    return named


def _has_trained(model: nn.Module) -> bool:
    refs = tensor_refs(model)
    wrappers = {wrapper for ref in refs for wrapper in ref.wrappers}
    states = (wrapper.reducer_state() for wrapper in wrappers)
    reduced = any(any(state) for state in states if isinstance(state, list))
    return reduced or any(ref.tensor.is_leaf and ref.tensor.grad is not None for ref in refs)
