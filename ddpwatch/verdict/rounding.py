"""Tells rounding noise from a divergence, where each replica computes a gradient for itself.

Tensor-parallel ranks that run different kernels get gradients that differ in their last bits.
"""

import math

from ddpwatch.core.records import SyncMechanism
from ddpwatch.core.report import RESOLUTION, Kind
from ddpwatch.verdict.inputs import InputDiffs
from ddpwatch.verdict.weights import WeightDifference

CURE = (
    "First see whether these ranks are always fed the same batch. If so, they may run different "
    "kernels: under torch.compile, set TORCHINDUCTOR_DETERMINISTIC=1, and otherwise use "
    "deterministic algorithms"
)

_LARGEST_NOISE = 1e-3
_UNITS = 2
"""Units in the last place, of a value just above a power of two."""
_LARGEST_ELEMENT = 8
"""The largest element that is expected, as a multiple of the tensor's root mean square."""
_LAST_PLACE = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


def _last_bits(dtype: str) -> float:
    """The drift of a few units in the dtype's last place, or the least that can be measured."""
    return max(_UNITS * _LAST_PLACE.get(dtype, 0.0), RESOLUTION)


def is_rounding_size(drift: float | None, dtype: str) -> bool:
    """Whether one step's rounding explains it. In a 16-bit dtype, a real bug can be as small."""
    return drift is not None and drift <= min(_last_bits(dtype), _LARGEST_NOISE)


def _may_be_noise(difference: WeightDifference) -> bool:
    form, drift = difference.weight.form, difference.finding.drift
    if form.sync is not SyncMechanism.MESH or form.dtype not in _LAST_PLACE or drift is None:
        return False
    if not difference.finding.index:
        return drift <= _limit(form.dtype)
    # Noise that has built up is in many elements. One that is far off is a flipped bit.
    element = _UNITS * _LAST_PLACE[form.dtype] * _LARGEST_ELEMENT / math.sqrt(math.prod(form.shape))
    return drift <= min(max(element, RESOLUTION), _limit(form.dtype))


def _gradients_are_close(difference: WeightDifference, inputs: InputDiffs) -> bool:
    distance = inputs.gradient_distance
    return distance is not None and distance <= _limit(difference.weight.form.dtype)


def is_noise(
    difference: WeightDifference, inputs: InputDiffs, *, just_equal: bool, known: bool
) -> bool:
    """`known` says that this group's earlier checks found noise."""
    form = difference.weight.form
    if not _may_be_noise(difference) or (just_equal and inputs.entering):
        return False
    if inputs.gradient_distance or inputs.gradient:
        return _gradients_are_close(difference, inputs)
    if known:
        return True
    # The gradients were not seen, or were equal in this step. An earlier step's may have differed.
    unseen_steps = not just_equal or not form.has_gradient
    finding = difference.finding
    tiny = bool(finding.index) or is_rounding_size(finding.drift, form.dtype)
    return form.inferred and form.kind is Kind.PARAMETER and unseen_steps and tiny


def _limit(dtype: str) -> float:
    return max(_last_bits(dtype), _LARGEST_NOISE)
