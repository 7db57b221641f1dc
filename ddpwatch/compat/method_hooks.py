"""Gives hooks to a method of a training library's object, on that instance alone."""

import weakref
from collections.abc import Callable
from typing import Any

from ddpwatch.compat import internals

Hook = Callable[[], object]


class HookedMethod:
    """Stands in for the method. As with torch's hooks, the object keeps its hooks alive."""

    def __init__(self, owner: Any, name: str) -> None:
        self.on_entry: Callable[[Any], None] | None = None
        """It is given the object, and may add hooks for the call that is beginning."""
        self._owner, self._name = weakref.ref(owner), name
        self._replaced = vars(owner).get(name)
        self._hooks: dict[object, tuple[Hook | None, Hook | None]] = {}

    @classmethod
    def of(cls, owner: Any, name: str) -> "HookedMethod":
        attributes = vars(owner)
        if (mark := f"_ddpwatch_{name}") not in attributes:
            getattr(owner, name)  # Raises AttributeError if the library has renamed it.
            internals.never_compile(cls.__call__)
            attributes[mark] = attributes[name] = cls(owner, name)
        return attributes[mark]  # type: ignore[no-any-return]

    @staticmethod
    def is_hooked(owner: Any, name: str) -> bool:
        method = vars(owner).get(f"_ddpwatch_{name}")
        return bool(method and method._hooks)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner: Any = self._owner()
        if self.on_entry:
            self.on_entry(owner)
        hooks = list(self._hooks.values())  # A callback may detach within one.
        for before, _ in hooks:
            if before:
                before()
        method = self._replaced or getattr(type(owner), self._name).__get__(owner)
        result = method(*args, **kwargs)
        for _, after in hooks:
            if after:
                after()
        return result

    def add(self, before: Hook | None, after: Hook | None) -> Callable[[], None]:
        """Returns the function that removes the hooks. It keeps nothing alive."""
        key, held = object(), weakref.ref(self)
        self._hooks[key] = before, after
        return lambda: alive._remove(key) if (alive := held()) else None

    def _remove(self, key: object) -> None:
        """Under a later wrapper, it stays and only passes calls on."""
        del self._hooks[key]
        attributes = getattr(self._owner(), "__dict__", {})
        if not (self._hooks or self.on_entry) and attributes.get(self._name) is self:
            del attributes[self._name], attributes[f"_ddpwatch_{self._name}"]
            if self._replaced:
                attributes[self._name] = self._replaced


class CallCounter:
    """Counts the calls of a method that have returned, for as long as it lives."""

    def __init__(self, owner: Any, name: str) -> None:
        self.calls, held = 0, weakref.ref(self)

        def count() -> None:
            if counter := held():
                counter.calls += 1

        weakref.finalize(self, HookedMethod.of(owner, name).add(None, count)).atexit = False
