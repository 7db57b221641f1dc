"""Counts the backward passes since the last step, to tell a rank that skips from one that waits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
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
        self._every = every
        self._hooks: list[_PassCounter] = []
        self._installed = GradientHooks()
        self._passes = self._longest = 0.0
        self._usual = 1.0
        self._blind = False
        """Steps have ended, and no hook has ever run. FSDP1 runs none of a parameter's hooks."""

    @property
    def ran(self) -> bool:
        """Whether a pass has run since the last step. True if that cannot be seen."""
        return self._passes > 0 or self._blind or not self._hooks

    def watch(self, parameters: Sequence[Tensor], *, accumulating: bool = False) -> None:
        """`accumulating` says that gradients add up elsewhere than in `.grad`."""
        usable = [p for p in parameters if p.is_leaf and not _is_offloaded(p)]
        chosen = {id(p): p for p in usable[:1] + usable[len(usable) // 2 :][:1] + usable[-1:]}
        if self._installed.renew(list(chosen)):
            self._hooks = [_PassCounter(self._count, self.on_fault, accumulating) for _ in chosen]
            for parameter, hook in zip(chosen.values(), self._hooks, strict=True):
                self._installed.hook_parameter(parameter, hook.run)

    def unwatch(self) -> None:
        self._hooks = []
        self._installed.close()

    def reset(self) -> None:
        """Call as each step ends."""
        if passes := self._passes:
            self._usual, self._longest = max(passes, 1.0), max(passes, self._longest)
            self._passes = 0.0
            for hook in self._hooks:
                hook.reset()
        self._blind = not self._longest
        if self.skipping:
            self.skipping = self.stalled = False
            self.on_change()

    def _count(self, passes: float, trains: bool) -> None:
        self._passes = max(passes, self._passes)
        if passes > _FEWEST_SKIPPED and not self.stalled:
            self.stalled = trains and passes >= max(STALLED_PASSES, 4 * self._longest)
            skipping = self.stalled or passes > (self._every + 1) * self._usual
            if self.stalled or skipping > self.skipping:
                self.skipping = True
                self.on_change()


class _PassCounter:
    """Counts the passes that have reached one parameter."""

    def __init__(
        self,
        count: Callable[[float, bool], None],
        on_fault: Callable[[Exception], None],
        accumulating: bool,
    ) -> None:
        self.passes, self._accumulating = 0.0, accumulating
        self._count, self._on_fault = count, on_fault
        self._version = self._weight_version = -1
        self._readings: list[Pending] = []
        """The first and the latest fingerprints of the weight and its gradient since a step."""
        self._next_reading = _PASSES_PER_READING

    def reset(self) -> None:
        self.passes, self._readings, self._next_reading = 0.0, [], _PASSES_PER_READING

    def run(self, parameter: Tensor) -> None:
        if torch.compiler.is_compiling():  # Compiled autograd then finds nothing to guard on.
            return
        try:
            self._note_pass(parameter)
        except Exception as error:
            self._on_fault(error)

    def _note_pass(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        version = 0 if gradient is None else internals.version_of(gradient)
        weight_version = internals.version_of(parameter)
        adds = version > self._version and weight_version == self._weight_version
        self.passes += _ACCUMULATED if self.passes and (adds or self._accumulating) else 1
        self._version, self._weight_version = version, weight_version
        self._count(self.passes, self.passes >= _PASSES_PER_READING and self._trains(parameter))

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
