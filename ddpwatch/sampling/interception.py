"""Wraps the method by which one unit gathers, on that instance alone.

No public hook will do. `set_custom_all_gather` never sees a copy that is reused, late module hooks
are not called inside compiled blocks, and a dispatch mode leaves those blocks uncompiled.
"""

from collections.abc import Callable
from types import SimpleNamespace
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
        method: str,
        listener: Callable[[Pass, Origin], None],
        on_fault: Callable[[Exception], None],
    ) -> None:
        owner, self._router = unit.owner, None
        if unit.subject is not None:
            self._router = _Router.of(owner, method)
            owner, method = self._router.route(unit.subject), "call"
        self._owner, self._method, self._active = owner, method, True
        self._replaced = vars(owner).get(method)
        original, classify = getattr(owner, method), unit.classify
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
        setattr(owner, method, gather)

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
        if self._router:
            self._router.release(self._owner)


class _Router:
    """Wraps a method that serves many units, and gives each its own place to be intercepted."""

    def __init__(self, owner: Any, method: str) -> None:
        self._attributes, self._method = vars(owner), method
        self._replaced, self._original = vars(owner).get(method), getattr(owner, method)
        self._routes: dict[int, SimpleNamespace] = {}

    @classmethod
    def of(cls, owner: Any, method: str) -> "_Router":
        if not isinstance(router := vars(owner).get(method), cls):
            internals.never_compile(cls.__call__)
            router = vars(owner)[method] = cls(owner, method)
        return router

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (
            args
            and not torch.compiler.is_dynamo_compiling()
            and (route := self._routes.get(id(args[0])))
        ):
            return route.call(*args, **kwargs)
        return self._original(*args, **kwargs)

    def route(self, subject: object) -> SimpleNamespace:
        new = SimpleNamespace(call=self._original, subject=subject)
        return self._routes.setdefault(id(subject), new)

    def release(self, route: SimpleNamespace) -> None:
        if route.call is self._original:
            self._routes.pop(id(route.subject), None)
        if not self._routes and self._attributes.get(self._method) is self:
            del self._attributes[self._method]
            if self._replaced:
                self._attributes[self._method] = self._replaced


def _interception_of(method: object) -> Interception | None:
    interception, wrapper = getattr(method, _MARK, (None, None))
    return interception if wrapper is method else None
