"""Hooks on the methods of a training library's objects, and the versions that are accepted."""

import copy
import functools
import gc
import itertools
import pickle
import sys
import weakref
from types import SimpleNamespace

import pytest

from ddpwatch.compat.method_hooks import CallCounter, HookedMethod, MethodWrapper
from ddpwatch.compat.stacks import Stack


class Engine:
    def __init__(self):
        self.calls = []

    def step(self, value=None):
        self.calls.append("step")
        return value


def hook(engine, name, calls):
    return HookedMethod.of(engine, "step").add(
        lambda: calls.append(name), lambda: calls.append(name.upper())
    )


@pytest.mark.parametrize("order", [1, -1])
def test_hooks_run_around_the_call_and_leave_nothing_behind(order):
    engine = Engine()
    removers = [hook(engine, name, engine.calls) for name in "ab"]
    assert engine.step(value=3) == 3 and engine.calls == ["a", "b", "step", "A", "B"]
    for remove in removers[::order]:
        remove()
    assert vars(engine).keys() == {"calls"}


def test_the_wrappers_of_others_are_kept():
    engine = Engine()
    engine.step = earlier = lambda: engine.calls.append("earlier")
    hook(engine, "a", engine.calls)()
    assert engine.step is earlier
    remove = hook(engine, "a", engine.calls)
    engine.step = lambda ours=engine.step: (engine.calls.append("later"), ours())
    remove()
    engine.step()
    assert engine.calls == ["later", "earlier"] and not HookedMethod.is_hooked(engine, "step")


def test_a_hook_that_is_added_on_entry_sees_that_call():
    engine = Engine()
    HookedMethod.of(engine, "step").on_entry = lambda owner: hook(owner, "a", owner.calls)
    engine.step()
    assert engine.calls == ["a", "step", "A"]


def test_hooks_do_not_keep_their_object_alive():
    gc.disable()
    try:
        remove, alive = hook(engine := Engine(), "a", []), weakref.ref(engine)
        del engine
        assert alive() is None
        remove()
    finally:
        gc.enable()


class Noting(MethodWrapper):
    def __init__(self, engine, label, first_argument=None):
        self.label, self.calls = label, engine.calls
        super().__init__(engine, "step", first_argument)

    def call(self, *args, **kwargs):
        if self.active:
            self.calls.append(self.label)
        return self.original()(*args, **kwargs)


@pytest.mark.parametrize("argument", [None, "unit"])
@pytest.mark.parametrize("order", list(itertools.permutations("abc")), ids="".join)
def test_stacked_wrappers_are_removed_in_any_order(order, argument):
    engine = Engine()
    wrappers = {label: Noting(engine, label, argument) for label in "abc"}
    for label in order:
        wrappers.pop(label).remove()
        engine.calls.clear()
        assert engine.step(argument) == argument
        assert engine.calls == [*reversed(wrappers), "step"]
    assert vars(engine).keys() == {"calls"}


def test_a_wrapper_for_one_argument_sees_no_other_call():
    engine, first, second = Engine(), [], []
    wrappers = Noting(engine, "first", first), Noting(engine, "second", second)
    for arguments in ([first], [second], [[]], []):
        engine.step(*arguments)
    wrappers[0].remove()
    engine.step(first)
    engine.step(second)
    assert " ".join(engine.calls) == "first step second step step step step second step"


def test_a_later_wrapper_that_copies_our_attributes_is_not_taken_for_ours():
    wrapper = Noting(engine := Engine(), "a")
    engine.step = later = functools.wraps(engine.step)(lambda ours=engine.step: ours())
    wrapper.remove()
    engine.step()
    assert engine.step is later and engine.calls == ["step"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_runs_its_own_method_without_the_wrappers(duplicate):
    hook(engine := Engine(), "a", engine.calls)
    Noting(engine, "b")
    Noting(engine, "c", "unit")
    twin = duplicate(engine)
    twin.step("unit")
    assert (engine.calls, twin.calls) == ([], ["step"])
    remove = hook(twin, "d", twin.calls)
    twin.step()
    remove()
    twin.step()
    assert (engine.calls, twin.calls) == ([], ["step", "d", "step", "D", "step"])


def test_a_counter_unhooks_as_it_is_freed():
    counter = CallCounter(engine := Engine(), "step")
    engine.step()
    assert counter.calls == 1
    del counter
    assert vars(engine).keys() == {"calls"}


@pytest.mark.parametrize(
    ("version", "known"),
    [
        ("0.16.0", True),
        ("0.20.3+a1b2c3", True),
        ("0.20rc1", True),
        ("0.2.0", False),
        ("0.21.0", False),
        ("1.16", False),
        ("unknown", False),
        (None, False),
    ],
)
def test_versions_are_compared_as_numbers(monkeypatch, version, known):
    monkeypatch.setitem(sys.modules, "library", SimpleNamespace(__version__=version))
    stack = Stack("Library", "library", (0, 16), (0, 20))
    assert stack.is_tested == known
