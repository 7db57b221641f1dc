"""Evidence that no recorded job gives, and the one rule for equal hyperparameters."""

import random
import struct

import pytest

from ddpwatch.core import hyperparameters
from ddpwatch.core.detail import WeightForm
from ddpwatch.core.hyperparameters import NamedValue
from ddpwatch.core.options import Options
from ddpwatch.core.records import Reducer, SyncMechanism
from ddpwatch.core.report import Kind
from ddpwatch.verdict.evidence import Evidence, Samples, TensorEvidence
from ddpwatch.verdict.inputs import InputDiffs
from ddpwatch.verdict.results import VerdictContext
from ddpwatch.verdict.rules import diagnose

SAMPLES = Samples(6, parted=(1,), rest=(0,), settings_until=6)


def tensor(sync=SyncMechanism.WRAPPER, **inputs):
    form = WeightForm(Kind.PARAMETER, (8, 8), "float32", sync, trained=True, has_gradient=True)
    return TensorEvidence("w", form, InputDiffs(**inputs), drift=0.1)


def judged(*tensors, **facts):
    return diagnose(Evidence(VerdictContext(Options()), tensors, **facts))


@pytest.mark.parametrize("samples", [None, SAMPLES])
def test_of_two_reducers_the_one_that_is_known_not_to_have_run_is_named(samples):
    unknown = tensor(gradient=True, reducer=Reducer("A", "Fix A."))
    idle = tensor(gradient=True, reduced=False, reducer=Reducer("B", "Fix B."))
    (proven,) = judged(unknown, idle, samples=samples).proven
    assert (proven.cause, proven.fix) == ("gradients_not_reduced", "Fix B.")


def test_gradients_that_follow_from_a_write_are_not_suspected():
    written = tensor(SyncMechanism.MESH, entering=True, gradient=True)
    proven, hints = judged(written, samples=SAMPLES)
    assert (proven, [hint.cause for hint in hints]) == ((), ["written_outside_step"])


def test_a_closure_does_not_hide_a_write_between_two_checks():
    hint = judged(tensor(gradient=False, state=False), closure=True).hints[0]
    assert hint.cause == "written_outside_step" and "load_state_dict" in hint.fix


def named(value):
    return NamedValue("lr", hash(repr(value)), repr(value))


@pytest.mark.parametrize(
    ("first", "second", "equal"),
    [
        (0.001, 0.001000002, False),
        (0.001, 0.001 + 1e-18, True),
        (0, -0.0, True),
        (1_000_000, 1_000_001, False),
        (20_000_000, 2e7, True),
        (float("nan"), float("nan"), True),
    ],
)
def test_a_check_the_history_and_verify_have_one_rule(first, second, equal):
    texts = {hyperparameters.comparable(named(each)) for each in (first, second)}
    assert (len(texts) == 1, hyperparameters.equal(first, second)) == (equal, equal)


def test_a_seed_is_not_rounded():
    seeds = (2**40 + 1, 2**40 + 2, -(2**40) - 1, -(2**40) - 2)
    assert len({hyperparameters.comparable(named(seed)) for seed in seeds}) == 4


def test_a_float_equals_the_float32_that_holds_it_and_prints_unlike_the_next():
    chance = random.Random(0)
    for _ in range(2000):
        value = 10 ** chance.uniform(-9, 1)
        (bits,) = struct.unpack("I", struct.pack("f", value))
        held, following = struct.unpack("2f", struct.pack("2I", bits, bits + 1))
        text = hyperparameters.format_value(held)
        assert hyperparameters.comparable(named(value)) == hyperparameters.comparable(
            NamedValue("lr", 0, text)
        )
        assert text != hyperparameters.format_value(following)
