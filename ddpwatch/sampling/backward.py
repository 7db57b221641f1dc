"""Counts the backward passes since the last step, to tell a rank that skips from one that waits."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from ddpwatch import fingerprints
from ddpwatch.compat import internals
from ddpwatch.compat.method_hooks import HookedMethod
from ddpwatch.fingerprints import Pending

STALLED_PASSES = 200
_PASSES_PER_READING = STALLED_PASSES // 2
_FEWEST_SKIPPED = 8
_ACCUMULATED = 1 / 20
"""What a pass counts for if it adds to the last one's gradient, as a micro-batch does."""


class GradientHooks:
    """A set of hooks that run during backward passes. It keeps no parameter alive."""

    def __init__(self) -> None:
        self._key: object = None
        self._handles: list[RemovableHandle] = []
        self._undo: list[Callable[[], object]] = []

    def renew(self, key: object) -> bool:
        """Removes the hooks and returns True, unless they were made for this `key` and still work.

        Hooking the same parameters anew would make compiled autograd compile again.
        """
        if key == self._key and all(handle.hooks_dict_ref() for handle in self._handles):
            return False
        self.close()
        self._key = key
        return True

    def hook_parameter(self, parameter: Tensor, hook: Callable[[Tensor], None]) -> None:
        self._handles.append(handle := parameter.register_post_accumulate_grad_hook(hook))
        self._undo.append(handle.remove)

    def hook_gradient(self, leaf: Tensor, hook: Callable[[Tensor], None]) -> None:
        """The hook gets each pass's gradient, before any wrapper does."""
        self._handles.append(handle := leaf.register_hook(hook))
        self._undo.append(handle.remove)

    def hook_method(self, owner: object, name: str, hook: Callable[[], None]) -> None:
        self._undo.append(HookedMethod.of(owner, name).add(hook, None))

    def close(self) -> None:
        undo, self._undo, self._handles, self._key = self._undo, [], [], None
        for call in undo:
            call()


class BackwardCounter:
    """Hooks a few parameters, since any one may be unused. Other threads read its flags."""

    def __init__(self, every: int) -> None:
        self.skipping = False
        """True once the passes without a step are enough to have missed a check."""
        self.stalled = False
        """True after STALLED_PASSES backward passes without a step, if the weights change."""
        self.on_change: Callable[[], None] = lambda: None
        self.on_fault: Callable[[Exception], None] = lambda error: None
        self.reached: set[_PassCounter] = set()
        """The counters that have had a pass since the last step."""
        self.counting: set[_PassCounter] = set()
        """Those that have had more than one."""
        self.accumulates = True
        """Recent steps had several passes, so the first must read the versions for the second."""
        self._passes = 1.0
        self._every = every
        self._hooked = False
        self._installed = GradientHooks()
        self._replays: dict[int, _PassCounter] = {}
        """By the id of each graph that was replayed since the last step."""
        self._longest = 0.0
        self._usual = 1.0
        self._blind = False
        """Steps have ended, and no hook has ever run. FSDP1 runs none of a parameter's hooks."""

    @property
    def ran(self) -> bool:
        """Whether a pass has run since the last step. True if that cannot be seen."""
        return bool(self.reached) or self._blind or not self._hooked

    def watch(self, parameters: Sequence[Tensor], *, accumulating: bool = False) -> None:
        """`accumulating` says that gradients add up elsewhere than in `.grad`."""
        usable = [p for p in parameters if p.is_leaf and not _is_offloaded(p)]
        chosen = {id(p): p for p in usable[:1] + usable[len(usable) // 2 :][:1] + usable[-1:]}
        if self._installed.renew(list(chosen)):
            self._hooked = bool(chosen)
            for parameter in chosen.values():
                self._installed.hook_parameter(parameter, _PassCounter(self, accumulating).run)

    def unwatch(self) -> None:
        self._hooked = False
        self._installed.close()

    def count_replay(self, graph: int, parameter: Tensor) -> None:
        """Counts a pass that a CUDA graph makes without the hooks. Any trained tensor will do."""
        if not self.reached:
            self._replays.clear()
        if graph not in self._replays:
            self._replays[graph] = _PassCounter(self, accumulating=False)
        self._replays[graph].run(parameter)

    @contextlib.contextmanager
    def paused(self) -> Iterator[Callable[[], bool]]:
        """Leaves out the block's passes. It yields a function that tells whether there was one."""
        before = self.reached, self.counting, self._passes
        self.reached, self.counting = set(), set()
        try:
            yield lambda: bool(self.reached)
        finally:
            self.reached, self.counting, self._passes = before

    def reset(self) -> None:
        """Call as each step ends."""
        if not (self.counting or self.accumulates) and self.reached:  # The usual single pass.
            return self.reached.clear()
        if self.reached:
            self._usual, self._longest = self._passes, max(self._passes, self._longest)
            self.accumulates, self._passes = bool(self.counting), 1.0
            self.reached, self.counting = set(), set()
        self._blind = not self._longest
        if self.skipping:
            self.skipping = self.stalled = False
            self.on_change()

    def count(self, passes: float, trains: bool) -> None:
        self._passes = max(passes, self._passes)
        if passes > _FEWEST_SKIPPED and not self.stalled:
            self.stalled = trains and passes >= max(STALLED_PASSES, 4 * self._longest)
            skipping = self.stalled or passes > (self._every + 1) * self._usual
            if self.stalled or skipping > self.skipping:
                self.skipping = True
                self.on_change()


class _PassCounter:
    """Counts the passes that have reached one parameter."""

    def __init__(self, total: BackwardCounter, accumulating: bool) -> None:
        self.passes, self._accumulating = 0.0, accumulating
        self._total = total
        self._versions = -1, -1
        """Of the gradient and of the weight, at the last pass that read them."""
        self._readings: list[Pending] = []
        """The first and the latest fingerprints of the weight and its gradient since a step."""
        self._next_reading = _PASSES_PER_READING

    def run(self, parameter: Tensor) -> None:
        if is_dynamo_compiling():  # Compiled autograd then finds nothing to guard on.
            return
        total = self._total
        if not (total.accumulates or self in total.reached):
            return total.reached.add(self)
        try:
            self._note_pass(parameter)
        except Exception as error:
            total.on_fault(error)

    def _note_pass(self, parameter: Tensor) -> None:
        total, before, gradient = self._total, self._versions, parameter.grad
        self._versions = (
            0 if gradient is None else internals.version_of(gradient),
            internals.version_of(parameter),
        )
        if self not in total.reached:
            return total.reached.add(self)
        if self not in total.counting:
            total.counting.add(self)
            self.passes, self._readings, self._next_reading = 1.0, [], _PASSES_PER_READING
        adds = self._versions[0] > before[0] and self._versions[1] == before[1]
        self.passes += _ACCUMULATED if adds or self._accumulating else 1
        trains = self.passes >= _PASSES_PER_READING and self._trains(parameter)
        self._total.count(self.passes, trains)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _trains(self, parameter: Tensor) -> bool:
        """Whether the passes train the model, which those of an adversarial evaluation do not.

        A GradScaler that skips every step changes no weight either, but its gradients overflow.
        """
        if self.passes >= self._next_reading and not fingerprints.capturing():
            self._next_reading += _PASSES_PER_READING
            tensors = (each for each in (parameter, parameter.grad) if each is not None)
            with internals.unobserved():
                read = fingerprints.start(list(map(internals.local_tensor, tensors)))
            self._readings[1:] = [read]
        if not (self._readings and self._readings[-1].done()):
            return False
        first, latest = self._readings[0].result(), self._readings[-1].result()
        return first.hashes[0] != latest.hashes[0] or bool(latest.non_finite)


def _is_offloaded(parameter: Tensor) -> bool:
    """FSDP makes the copy of an offloaded gradient block if its parameter has a hook."""
    placed = internals.mesh_placement(parameter)
    return bool(placed and internals.local_tensor(parameter).device.type != placed.mesh.device_type)
