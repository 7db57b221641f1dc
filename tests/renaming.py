"""Makes a real library look like a later release, which has renamed an attribute."""

import contextlib
import inspect
import sys
from unittest import mock

_NOTHING = object()


class _Renamed:
    """The library and the job still find the value, under another key. ddpwatch does not."""

    def __init__(self, name, inherited):
        self.name, self.key, self.inherited = name, f"renamed_{name}", inherited

    def __get__(self, instance, kind):
        if instance is None:
            return self
        value = vars(instance).get(self.key, self.inherited)
        if value is _NOTHING or sys._getframe(1).f_globals["__name__"].startswith("ddpwatch."):
            raise AttributeError(f"'{kind.__name__}' object has no attribute '{self.name}'")
        binds = value is self.inherited and hasattr(value, "__get__")
        return value.__get__(instance, kind) if binds else value

    def __set__(self, instance, value):
        vars(instance)[self.key] = value


@contextlib.contextmanager
def renamed(name, *instances):
    """The instances are all those of their classes that the block uses."""
    instances = list({id(each): each for each in instances}.values())
    with contextlib.ExitStack() as stack:
        for kind in set(map(type, instances)):
            inherited = inspect.getattr_static(kind, name, _NOTHING)
            stack.enter_context(
                mock.patch.object(kind, name, _Renamed(name, inherited), create=True)
            )
        for attributes in map(vars, instances):
            if name in attributes:
                attributes[f"renamed_{name}"] = attributes.pop(name)
        yield
    for attributes in map(vars, instances):
        if f"renamed_{name}" in attributes:
            attributes[name] = attributes.pop(f"renamed_{name}")


def assert_stood_down(outcome, *words, coverage=0.0):
    """The last report and the log say what was not read, and nothing is called a divergence."""
    last = outcome.reports[-1]
    assert outcome.first is None and "not_fully_checked" in last.warning_codes, outcome.text
    (line,) = [line for line in outcome.log if line.endswith("[not_fully_checked]")]
    assert all(word in line for word in words), line
    assert last.coverage == coverage and (last.status == "in_sync") == bool(coverage), last
