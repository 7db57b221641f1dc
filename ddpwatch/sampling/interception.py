"""Wraps the method by which one unit gathers, on that instance alone.

No public hook will do. `set_custom_all_gather` never sees a copy that is reused, late module hooks
are not called inside compiled blocks, and a dispatch mode leaves those blocks uncompiled.
"""

from collections.abc import Callable
from typing import Any

import torch

from ddpwatch.compat import internals
from ddpwatch.layout.units import Origin, Pass, Unit

_MARK = "_ddpwatch_interception"


class Interception:
    """Calls `listener` after each call that gathers. No error of ours reaches the caller.

    The listener must keep the compiler from whatever it calls.
    """

    def __init__(
        self,
        unit: Unit,
        listener: Callable[[Pass, Origin], None],
        on_fault: Callable[[Exception], None],
    ) -> None:
        self._owner, self._method, self._active = unit.owner, unit.method, True
        self._replaced = vars(unit.owner).get(unit.method)
        original, classify = getattr(unit.owner, unit.method), unit.classify
        on_fault = torch.compiler.disable(on_fault)
        is_compiling = torch.compiler.is_dynamo_compiling

        def gather(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not self._active:
                return original(*args, **kwargs)
            try:
                kind, origin = classify()
            except Exception as error:
                origin = None
                on_fault(error)
            result = original(*args, **kwargs)
            if origin is not None:
                try:
                    listener(kind, origin)
                except Exception as error:
                    on_fault(error)
            return result

        # FSDP1 calls it while the compiler is looking for frames to compile.
        for function in (gather, classify, listener):
            internals.never_compile(function)
        setattr(gather, _MARK, (self, gather))  # `functools.wraps` would copy a bare mark.
        setattr(unit.owner, unit.method, gather)

    def remove(self) -> None:
        """Under a later wrapper, such as a second monitor's, it stays and only passes calls on."""
        self._active, attributes = False, vars(self._owner)
        while ours := _interception_of(attributes.get(self._method)):
            if ours._active:
                break
            if ours._replaced is None:
                del attributes[self._method]
            else:
                attributes[self._method] = ours._replaced


def _interception_of(method: object) -> Interception | None:
    interception, wrapper = getattr(method, _MARK, (None, None))
    return interception if wrapper is method else None
