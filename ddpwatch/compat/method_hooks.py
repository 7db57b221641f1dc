"""Wraps the methods of other libraries, where they offer no hook.

`ddpwatch run` imports this module before the script starts, so it must not import torch.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

Hook = Callable[[], object]
_Wrapper = TypeVar("_Wrapper", bound="MethodWrapper")


class MethodWrapper:
    """Replaces a method of one object with `call`, which a subclass defines, until `remove`.

    As with torch's hooks, the object keeps its wrapper alive, and not the other way round.
    Wrappers can be stacked, also with those of other libraries, and removed in any order.
    """

    def __init__(self, owner: Any, name: str, first_argument: object = None) -> None:
        """With `first_argument`, only the calls that pass this very object first are wrapped."""
        from ddpwatch.compat import internals

        getattr(owner, name)  # Raises AttributeError if the library has renamed it.
        if first_argument is not None:
            owner, name = _Dispatcher.of(owner, name).branch(first_argument), "call"
        self.active = True
        """While it is False, `call` must do nothing but call `original`."""
        self._owner, self._name = weakref.ref(owner), name
        self._replaced: Callable[..., Any] | None = vars(owner).get(name)
        # The method may be called while the compiler is looking for frames to compile.
        for function in (type(self).call, MethodWrapper.original):
            internals.never_compile(function)
        # A bound method is quicker to call than an object with `__call__`.
        vars(owner)[name] = self.call

    @classmethod
    def of(cls: type[_Wrapper], owner: Any, name: str) -> _Wrapper:
        """Returns the method's shared wrapper of this class, and installs one if there is none."""
        if (wrapper := cls.find(owner, name)) is None:
            wrapper = vars(owner)[cls._key(name)] = cls(owner, name)
        return wrapper

    @classmethod
    def find(cls: type[_Wrapper], owner: Any, name: str) -> _Wrapper | None:
        """Returns the wrapper that `of` installed, even if another now lies on top of it."""
        wrapper: _Wrapper | None = vars(owner).get(cls._key(name))
        return wrapper if wrapper and wrapper.active else None

    def call(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def original(self) -> Callable[..., Any]:
        """Returns the method as it would be without this wrapper."""
        if self._replaced is not None:
            return self._replaced
        owner = self._owner()
        return getattr(type(owner), self._name).__get__(owner)  # type: ignore[no-any-return]

    def remove(self) -> None:
        """Restores the method. Under a later wrapper, this one stays and only passes calls on."""
        self.active, owner = False, self._owner()
        attributes = getattr(owner, "__dict__", {})
        if attributes.get(key := self._key(self._name)) is self:
            del attributes[key]
        while (top := _wrapper_behind(attributes.get(self._name))) and not top.active:
            if top._replaced is None:
                del attributes[self._name]
            else:
                attributes[self._name] = top._replaced
        if isinstance(owner, _Branch) and top is None:
            owner.dispatcher.drop(owner)

    def __getstate__(self) -> dict[str, Any]:
        """A deep copy or a pickle of the object gets an inactive wrapper of its own method."""
        return {"active": False, "_replaced": self.original()}

    @classmethod
    def _key(cls, name: str) -> str:
        return f"_ddpwatch_{cls.__name__}_{name}"


def _wrapper_behind(method: object) -> MethodWrapper | None:
    wrapper = getattr(method, "__self__", None)
    return wrapper if isinstance(wrapper, MethodWrapper) else None


class _Branch:
    """The calls of a method with one first argument. Their wrappers replace its `call`."""

    def __init__(self, dispatcher: "_Dispatcher", argument: object) -> None:
        self.dispatcher, self.argument, self.call = dispatcher, argument, dispatcher.original()


class _Dispatcher(MethodWrapper):
    """Picks the wrappers by the first argument, so that a call does not pass through hundreds."""

    def __init__(self, owner: Any, name: str) -> None:
        import torch

        self._branches: dict[int, _Branch] = {}
        self._is_compiling = torch.compiler.is_dynamo_compiling
        super().__init__(owner, name)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        dispatches = self.active and args and not self._is_compiling()
        if dispatches and (branch := self._branches.get(id(args[0]))):
            return branch.call(*args, **kwargs)
        return self.original()(*args, **kwargs)

    def branch(self, argument: object) -> _Branch:
        return self._branches.setdefault(id(argument), _Branch(self, argument))

    def drop(self, branch: _Branch) -> None:
        self._branches.pop(id(branch.argument), None)
        if not self._branches:
            self.remove()


class HookedMethod(MethodWrapper):
    """Calls hooks before and after a method. Get it with `HookedMethod.of(owner, name)`."""

    def __init__(self, owner: Any, name: str) -> None:
        self.on_entry: Callable[[Any], None] | None = None
        """It is called first, with the object, and may add hooks for the call that is beginning."""
        self._hooks: dict[object, tuple[Hook | None, Hook | None]] = {}
        super().__init__(owner, name)

    @classmethod
    def is_hooked(cls, owner: Any, name: str) -> bool:
        method = cls.find(owner, name)
        return bool(method and method._hooks)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if not self.active:
            return self.original()(*args, **kwargs)
        if self.on_entry:
            self.on_entry(self._owner())
        hooks = list(self._hooks.values())  # A callback may detach within one.
        for before, _ in hooks:
            if before:
                before()
        result = self.original()(*args, **kwargs)
        for _, after in hooks:
            if after:
                after()
        return result

    def add(self, before: Hook | None, after: Hook | None) -> Callable[[], None]:
        """Returns the function that removes the hooks. It keeps nothing alive."""
        key, held = object(), weakref.ref(self)
        self._hooks[key] = before, after
        return lambda: alive._discard(key) if (alive := held()) else None

    def _discard(self, key: object) -> None:
        del self._hooks[key]
        if not (self._hooks or self.on_entry):
            self.remove()


class CallCounter:
    """Counts the calls of a method that have returned, for as long as it lives."""

    def __init__(self, owner: Any, name: str) -> None:
        self.calls, held = 0, weakref.ref(self)

        def count() -> None:
            if counter := held():
                counter.calls += 1

        weakref.finalize(self, HookedMethod.of(owner, name).add(None, count)).atexit = False


def wrap_on_import(module: str, path: str, wrapper: Callable[..., Any]) -> None:
    """Makes a module's function call `wrapper(original, *args, **kwargs)`, for good.

    `path` is such as "Optimizer.__init__", which reaches objects that do not exist yet. This waits
    for someone else to import the module, and does nothing if the module lacks that path.
    """

    def wrap(namespace: Any) -> None:
        *parents, name = path.split(".")
        for parent in parents:
            namespace = getattr(namespace, parent, None)
        if namespace is None or (original := getattr(namespace, name, None)) is None:
            return

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(namespace, name, call)

    if module in sys.modules:
        wrap(sys.modules[module])
    else:
        sys.meta_path.insert(0, _ImportHook(module, wrap))


def before_init(module: str, kind: str, callback: Callable[[Any], None]) -> None:
    """Calls back with each new instance of the module's class, before it is initialised."""

    def tell_and_initialise(initialise: Any, self: Any, /, *args: Any, **kwargs: Any) -> None:
        callback(self)
        initialise(self, *args, **kwargs)

    wrap_on_import(module, f"{kind}.__init__", tell_and_initialise)


class _ImportHook:
    """Calls back after one module's import. It stays, as a thread may be using `sys.meta_path`."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, self._callback)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs, which then sees the real one."""

    def __init__(self, spec: ModuleSpec, callback: Callable[[ModuleType], None]) -> None:
        self._spec, self._callback = spec, callback
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)
