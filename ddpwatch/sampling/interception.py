"""Wraps the method by which one unit gathers, on that instance alone.

No public hook will do. `set_custom_all_gather` never sees a copy that is reused, late module hooks
are not called inside compiled blocks, and a dispatch mode leaves those blocks uncompiled.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ddpwatch.compat import internals
from ddpwatch.compat.method_hooks import MethodWrapper
from ddpwatch.layout.units import Origin, Pass, Unit


class Interception(MethodWrapper):
    """Calls `listener` after each call that gathers. No error of ours reaches the caller.

    The listener must keep the compiler from whatever it calls.
    """

    def __init__(
        self,
        unit: Unit,
        method: str,
        listener: Callable[[Pass, Origin], None],
        on_fault: Callable[[Exception], None],
    ) -> None:
        self._classify, self._listener = unit.classify, listener
        self._on_fault = torch.compiler.disable(on_fault)
        # FSDP1 gathers while the compiler is looking for frames to compile.
        for function in (unit.classify, listener):
            internals.never_compile(function)
        super().__init__(unit.owner, method, unit.subject)
        self._gather = self.original()  # It runs twice in each step for each unit.

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not self.active:
            return self.original()(*args, **kwargs)
        try:
            kind, origin = self._classify()
        except Exception as error:
            origin = None
            self._on_fault(error)
        result = self._gather(*args, **kwargs)
        if origin is not None:
            try:
                self._listener(kind, origin)
            except Exception as error:
                self._on_fault(error)
        return result
