"""Writes what goes into one optimizer's step, and what comes out, into the step's row."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ddpwatch.core import step_history as row
from ddpwatch.fingerprints.samples import Request, RowMemory
from ddpwatch.sampling.history.plan import Holder, OptimizerPlan

_NO_STATE = [None] * row.STATE_ENTRIES
_gradient_of = operator.attrgetter("grad")


class OptimizerSampler:
    """Samples one optimizer's update. Its cost grows only with the number of parameter groups."""

    def __init__(self, plan: OptimizerPlan, tensors: Sequence[Tensor], memory: RowMemory) -> None:
        self._plan, self._memory, self.bit = plan, memory, 1 << plan.bit
        self.weights: list[object] = [tensors[at] for at in plan.sentinels]
        self._trained = [tensors[at] for at in plan.with_gradient]
        self._holders = [_HolderReader(holder, tensors) for holder in plan.holders.values()]
        self._stateful: list[Callable[[], Any]] = [each.optimizer for each in self._holders]
        self._stateful += plan.partitions
        entering = [Request(row.ENTERING + at) for at in plan.sentinels]
        entering += (Request(word) for each in self._holders for word in each.state_words)
        late = [Request(row.GRADIENT + at) for at in plan.with_gradient]
        late += (request for each in self._holders for request in each.setting_requests)
        leaving = [Request(row.LEAVING + at) for at in plan.sentinels]
        self.reader = memory.reader(entering + late)
        # A closure runs the passes only within the step.
        self._before_closure = memory.reader(entering)
        self._after_closure = memory.reader(leaving + late)

    def state_size(self) -> int:
        """The number of parameters that have a state."""
        return sum([len(optimizer.state) for each in self._stateful if (optimizer := each())])

    def has_other_groups(self) -> bool:
        """Whether the script has added or removed a parameter group since the plan was made."""
        return any(len(each.optimizer().param_groups) != each.groups for each in self._holders)

    def before(self, start: int, closure: bool) -> None:
        words, values = self._memory.words, self.weights.copy()
        words[start + row.STEPPED] |= self.bit
        for holder in self._holders:
            if holder.add_state(values):
                words[start + row.RESET] |= self.bit
        if closure:
            self._before_closure.read(values, start)
        else:
            self.reader.read(self._with_late_inputs(values), start)

    def after_closure(self, start: int) -> None:
        self._after_closure.read(self._with_late_inputs(self.weights.copy()), start)

    def _with_late_inputs(self, values: list[object]) -> list[object]:
        """Adds the inputs that a closure may still change: gradients and hyperparameters."""
        adapter = self._plan.adapter
        gradient_of = adapter(self._plan.optimizer()).gradient if adapter else _gradient_of
        values += map(gradient_of, self._trained)
        for holder in self._holders:
            groups = holder.optimizer().param_groups
            for index, keys in holder.settings:
                values += map((groups[index] if index < len(groups) else {}).get, keys)
        return values


class _HolderReader:
    """Finds the state and the hyperparameters in one torch optimizer."""

    def __init__(self, holder: Holder, tensors: Sequence[Tensor]) -> None:
        self.optimizer: Callable[[], Any] = holder.optimizer
        self.state_words = [word for at in holder.with_state for word in row.state_columns(at)]
        sources = sorted(holder.settings, key=lambda each: each.group)
        self.setting_requests = [Request.value(row.SETTINGS + s.position, s.item) for s in sources]
        groups = dict.fromkeys(each.group for each in sources)
        self.settings = [(g, [each.key for each in sources if each.group == g]) for g in groups]
        self._entries: list[tuple[Tensor, list[str]]] = [
            (tensors[at], []) for at in holder.with_state
        ]
        optimizer: Any = self.optimizer()
        self.groups, self._identity = len(optimizer.param_groups), 0
        self.add_state([])

    def add_state(self, values: list[object]) -> bool:
        """Returns whether another state was loaded since the last call."""
        state = self.optimizer().state
        for parameter, names in self._entries:
            if (entries := state.get(parameter)) and isinstance(entries, dict):
                names += () if names else _sampled_entries(entries)
                values += map(entries.get, names)
            else:
                values += _NO_STATE
        was_loaded, self._identity = id(state) != self._identity, id(state)
        return was_loaded


def _sampled_entries(entries: Mapping[Any, Any]) -> list[str]:
    """Reading bitsandbytes' paged state would move it off the GPU."""
    held = (name for name, value in entries.items() if type(value) is Tensor and name != "step")
    names = sorted((name for name in held if not hasattr(entries[name], "is_paged")), key=str)
    return (names + [""] * row.STATE_ENTRIES)[: row.STATE_ENTRIES]
