"""Tells the rules in `sampling/progress.py` how each parameter is trained. It reads no values."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from ddpwatch.compat.optimizers import Named, OptimizerView
from ddpwatch.core.context import Diagnostics, Stage
from ddpwatch.core.report import Kind
from ddpwatch.layout.entries import Layout
from ddpwatch.layout.tracker import LiveTensors
from ddpwatch.sampling.history.plan import is_embedding
from ddpwatch.sampling.probe import CheckReadings, CheckRequest, Probe, ProbeContext, ProbeResult
from ddpwatch.sampling.progress import UNKNOWN, Parameter, Progress, StepFacts, Updater


class _ProgressResult(ProbeResult):
    """Applies the rules once the other probes' fingerprints are there."""

    def __init__(self, progress: Progress, facts: StepFacts, diagnostics: Diagnostics) -> None:
        super().__init__()
        self._progress, self._facts, self._diagnostics = progress, facts, diagnostics

    def conclude(self, check: CheckReadings) -> None:
        # An error here must not cost the comparison of the ranks.
        with self._diagnostics.guard(Stage.FINGERPRINT, "cannot tell which parameters train"):
            self._progress.observe(check, self._facts)


class ProgressProbe(Probe):
    """Takes part only in periodic checks, so the exchange thread alone writes to `Progress`."""

    follows_steps = False

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._progress, self._repairs = Progress(context.options.every), 0
        self._layout: Layout | None = None
        self._parameters: Sequence[Parameter] = ()
        self._sources: dict[str | None, list[int]] = {}
        """Where the trainable parameters are in `LiveTensors.objects`, by their optimizer."""

    @classmethod
    def applies(cls, context: ProbeContext) -> bool:
        return context.diagnostics is not None

    def take(self, request: CheckRequest) -> ProbeResult | None:
        if request.between_steps:
            return None
        if (live := request.live).layout is not self._layout:
            self._parameters, self._layout = list(self._describe(live)), live.layout
        stepped = frozenset(self.context.counter.stepped)
        # The inputs tell this of the parameters whose optimizer has stepped.
        idle = (name for name in self._sources if name is None or name not in stepped)
        others = (live.objects[at] for name in idle for at in self._sources[name])
        with_gradient = frozenset(id(each) for each in others if each.grad is not None)
        facts = StepFacts(self._parameters, request.inputs, stepped, with_gradient, self._repairs)
        assert self.context.diagnostics
        return _ProgressResult(self._progress, facts, self.context.diagnostics)

    def on_repair(self) -> None:
        self._repairs += 1

    def _describe(self, live: LiveTensors) -> Iterator[Parameter]:
        updaters, otherwise = _updaters(self.context.optimizers())
        self._sources = {}
        for place, (info, source, ref) in enumerate(self.context.tracker.checked()):
            if info.kind is Kind.BUFFER or info.master:
                continue
            tensor, wrappers = live.objects[source], ref.wrappers if ref else ()
            updater = updaters.get(id(tensor), otherwise)
            if info.trainable and updater is not UNKNOWN:
                self._sources.setdefault(updater and updater.optimizer, []).append(source)
            in_engine = any(wrapper.is_engine for wrapper in wrappers)
            dtype = getattr(torch, info.dtype)
            yield Parameter(
                info,
                place,
                id(tensor),
                updater,
                torch.finfo(dtype).eps if dtype.is_floating_point and info.trainable else 0.0,
                in_model=ref is not None,
                is_vector=ref is not None and sum(n > 1 for n in ref.whole_shape()) < 2,
                is_embedding=ref is not None and is_embedding(ref),
                zero_filled=in_engine or bool(ref and ref.owned),
                has_master=in_engine and dtype.itemsize < 4,
                may_be_unused=any(wrapper.allows_unused for wrapper in wrappers),
            )


def _updaters(optimizers: Named) -> tuple[Mapping[int, Updater], Updater | None]:
    """Returns them by each parameter's id, and what is known of any other parameter."""
    found: dict[int, Updater] = {}
    readable = bool(optimizers)
    for name, optimizer in optimizers.items():
        view = OptimizerView({name: optimizer})
        readable &= not view.obstacles
        # A rank that holds no part of a partitioned parameter may not know its group.
        found |= dict.fromkeys(map(id, view.tensors()), Updater(name, None, is_torch_own=False))
        by_group = {}
        for group in view.updating_groups:
            is_torch_own = type(view.places[group][0]).step.__module__.startswith("torch.")
            updater = by_group[id(view.groups[group])] = Updater(name, group, is_torch_own)
            found |= dict.fromkeys(map(id, view.held_in(group)), updater)
        for master in view.masters.values():
            found |= dict.fromkeys(map(id, master.parameters), by_group[id(master.group)])
    return found, None if readable else UNKNOWN
