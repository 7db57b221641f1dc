"""Tells the rules in `sampling/progress.py` how each parameter is trained. It reads no values."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ddpwatch.compat.optimizers import Named, OptimizerView
from ddpwatch.core.report import Kind
from ddpwatch.layout.entries import Layout
from ddpwatch.layout.tracker import LiveTensors
from ddpwatch.sampling.history.plan import is_embedding
from ddpwatch.sampling.probe import CheckReadings, CheckRequest, Probe, ProbeContext, ProbeResult
from ddpwatch.sampling.progress import UNKNOWN, Parameter, Progress, StepFacts, Updater


class _ProgressResult(ProbeResult):
    """Applies the rules once the other probes' fingerprints are there."""

    def __init__(self, progress: Progress, facts: StepFacts) -> None:
        super().__init__()
        self._progress, self._facts = progress, facts

    def conclude(self, check: CheckReadings) -> None:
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
        unstepped = (self._sources[name] for name in self._sources.keys() - (stepped - {None}))
        others = (live.objects[at] for sources in unstepped for at in sources)
        with_gradient = frozenset(id(each) for each in others if each.grad is not None)
        facts = StepFacts(self._parameters, request.inputs, stepped, with_gradient, self._repairs)
        return _ProgressResult(self._progress, facts)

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
        groups = {
            id(view.groups[group]): Updater(name, group, _is_torch_own(view.places[group][0]))
            for group in view.updating_groups
        }
        # A rank that holds no part of a partitioned parameter may not know its group.
        found |= dict.fromkeys(map(id, view.tensors()), Updater(name, None, False))
        for group in view.updating_groups:
            found |= dict.fromkeys(map(id, view.held_in(group)), groups[id(view.groups[group])])
        for master in view.masters.values():
            found |= dict.fromkeys(map(id, master.parameters), groups[id(master.group)])
    return found, None if readable else UNKNOWN


def _is_torch_own(optimizer: Any) -> bool:
    return str(type(optimizer).step.__module__).startswith("torch.")
