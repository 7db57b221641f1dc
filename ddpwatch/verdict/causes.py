"""The table of causes: one small rule for each, in order of precedence. See docs/causes.md."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ddpwatch.core.records import SyncMechanism
from ddpwatch.core.report import MASTER, MIN_ELEMENTS, Cause, Kind, Suspect
from ddpwatch.core.text import counted, listed, printable
from ddpwatch.verdict import fixes, rounding
from ddpwatch.verdict.divergence import Divergence
from ddpwatch.verdict.shard_causes import spell_counts
from ddpwatch.verdict.weights import by_rank

_MAX_HINTS = 3
_NOISE_GROWTH = 10
"""From one check to the next. A drift that rises by more has another cause."""


@dataclass(frozen=True)
class Match:
    """A rule's answer, if the evidence fits its cause."""

    evidence: str
    fix: str
    proven: bool = True
    """False if the evidence fits, but could also be an effect of an earlier divergence."""


def _initial_state(case: Divergence) -> Match | None:
    shared = case.names(lambda tensor: tensor.weight.name in case.seeded_apart)
    if not (case.initial or shared):
        return None
    proof = f" The gradients of {listed(shared)} are equal, so the ranks share them." * bool(shared)
    if case.after_forward and not shared:
        proof = " The first forward pass had run by then, and may have written to them."
    return Match(
        f"The replicas already differed before the first watched step.{proof}",
        "Seed every rank alike before building the model, and load a checkpoint on every rank, "
        "or before wrapping in DDP. FSDP and tensor parallelism do not broadcast the initial "
        "weights. Call attach() after wrapping and loading"
        + ", and before that pass, to tell the two apart" * case.after_forward
        + ".",
    )


def _skipped_step(case: Divergence) -> Match | None:
    if not (case.counts or case.out_of_step):
        return _skipped_optimizer(case)
    counts = spell_counts(case.counts)
    return Match(
        f"The ranks have made different numbers of optimizer steps: {counts}."
        if case.counts
        else "The ranks made this step after different numbers of collectives.",
        fixes.SKIPPED_STEP,
        # Join evens out the weights, so there the counts matter only through what it leaves.
        proven=not case.joined
        or bool(case.hyperparameters or case.names(lambda t: t.inputs.state)),
    )


def _skipped_optimizer(case: Divergence) -> Match | None:
    if not case.one_sided or case.explicit or case.joined:
        return None
    names = [name or "the first optimizer" for name in case.one_sided]
    return Match(
        f"Only some ranks stepped {listed(names)} in this step.",
        fixes.SKIPPED_OPTIMIZER,
    )


def _hyperparameters(case: Divergence) -> Match | None:
    if not case.hyperparameters or not case.names(lambda t: t.weight.form.trained):
        return None
    if case.with_bad_gradient(SyncMechanism.TIED):  # Stages may number their groups differently.
        return None
    first, more = case.hyperparameters[0], len(case.hyperparameters) - 1
    values = f"is {by_rank(first)}" if first.values else "differs between ranks"
    return Match(
        f"{printable(first.name)} {values}{f' ({more} more differ)' if more else ''}.",
        fixes.HYPERPARAMETERS,
    )


def _single_element(case: Divergence) -> Match | None:
    # A flipped bit in master weights may be copied into the model.
    masters = [each for each in case.tensors if each.weight.name.endswith(MASTER)]
    tensor = (masters or case.tensors)[0]
    if len(case.tensors) > 1 + (len(masters) == 1):
        return None
    if any(each.finding.index is None or each.inputs.gradient for each in case.tensors):
        return None
    if math.prod(tensor.weight.form.shape) < MIN_ELEMENTS:
        return None
    hosts = listed([f"{host} (rank {rank})" for rank, host in (case.suspect_hosts or {}).items()])
    return Match(
        f"Exactly one element differs, {printable(tensor.weight.name)}"
        f"{list(tensor.finding.index or ())}, as after a flipped bit.",
        f"Suspect the hardware{f' of {hosts}' if hosts else ''}: look for ECC and Xid errors, and "
        "run a memory test. Restart from a checkpoint, or call monitor.resync() with a rank "
        "that you trust.",
    )


def _written_outside_step(case: Divergence) -> Match | None:
    parameters = [t for t in case.tensors if t.weight.form.kind is Kind.PARAMETER]
    written = [t.weight.name for t in parameters if t.inputs.entering or case.explicit]
    fix = fixes.WRITTEN
    if case.just_equal and written:
        return Match(f"{listed(written)} changed between two optimizer steps.", fix)
    if untrained := [t.weight.name for t in parameters if not t.weight.form.trained]:
        only = case.optimized and len(untrained) == len(case.tensors)
        return Match(f"No watched optimizer updates {listed(untrained)}.", fix, proven=only)
    if parameters and not (
        case.just_equal or any(t.inputs.gradient or t.inputs.state for t in parameters)
    ):
        return Match("Something may have changed the weights between steps.", fix, proven=False)
    return None


def _buffer_drift(case: Divergence) -> Match | None:
    if not (buffers := case.names(lambda t: t.weight.form.kind is Kind.BUFFER)):
        return None
    return Match(
        f"Buffers differ, and nothing synchronises them: {listed(buffers)}.",
        "All-reduce what they are updated from, or let DDP broadcast its buffers. If they are "
        "meant to be rank-local, name them in ignore=.",
    )


def _not_wrapped(case: Divergence) -> Match | None:
    unwrapped = case.trained(SyncMechanism.NOBODY)
    fix = fixes.NOT_WRAPPED
    if case.with_bad_gradient(SyncMechanism.NOBODY):
        return Match("Gradients differ, and the model has no DDP or FSDP wrapper.", fix)
    if case.explicit and unwrapped:
        return Match("The model has no DDP or FSDP wrapper.", fix, proven=False)
    return None


def _unmanaged_parameter(case: Divergence) -> Match | None:
    unmanaged = [t.weight.name for t in case.with_bad_gradient(SyncMechanism.UNMANAGED)]
    if case.explicit:
        unmanaged = case.trained(SyncMechanism.UNMANAGED)
    if not unmanaged:
        return None
    return Match(
        f"Nothing averages the gradients of parameters that the wrapper does not know: "
        f"{listed(unmanaged)}.",
        fixes.UNMANAGED,
        proven=not (case.explicit or case.with_bad_gradient(SyncMechanism.WRAPPER)),
    )


def _redundant_gradients(case: Divergence) -> tuple[list[str], bool]:
    """Where each rank computes the gradient from its own weights, either can spoil the other."""
    tensors = case.with_bad_gradient(SyncMechanism.MESH, SyncMechanism.USER)
    first = all(tensor.inputs.entering is False for tensor in case.tensors)
    return [tensor.weight.name for tensor in tensors], first


def _gradients_not_reduced(case: Divergence) -> Match | None:
    tensors = case.with_bad_gradient(SyncMechanism.WRAPPER)
    suspects = [tensor.inputs for tensor in tensors if not tensor.inputs.reduced]
    if suspects and (reducer := suspects[0].reducer):
        known = any(inputs.reduced is False for inputs in suspects)
        ran = "did not run in this step" if known else "may not have run"
        return Match(f"Gradients were not averaged: {reducer.name} {ran}.", reducer.fix, known)
    if tied := [tensor.weight.name for tensor in case.with_bad_gradient(SyncMechanism.TIED)]:
        return Match(
            f"The pipeline stages that share {listed(tied)} have different gradients for it.",
            fixes.TIED,
        )
    if grown := _grown_noise(case):
        return grown
    names, first = _redundant_gradients(case)
    if not names:
        return _unreduced_earlier(case)
    return Match(
        f"The replicas of {listed(names)} computed different gradients, and nothing sums them.",
        fixes.REDUNDANT,
        first,
    )


def _grown_noise(case: Divergence) -> Match | None:
    if (noise := case.noise) is None:
        return None
    noisy = set(noise.names)
    names = case.names(lambda tensor: tensor.weight.name in noisy)
    drift = max(tensor.finding.drift or math.inf for tensor in case.tensors)
    if not names or drift > _NOISE_GROWTH * noise.drift:
        return None
    return Match(
        f"A difference of rounding size in {listed(names)} has built up, and nothing sums their "
        "gradients.",
        f"{rounding.CURE}.",
    )


def _unreduced_earlier(case: Divergence) -> Match | None:
    reducers = filter(None, (t.inputs.reducer for t in case.tensors if t.weight.form.trained))
    fix = next((r.fix_between_checks for r in reducers if r.fix_between_checks), None)
    if case.just_equal or fix is None:
        return None
    evidence = "Gradients may not have been averaged in a step between two checks."
    return Match(evidence, fix, proven=False)


def _gradients_modified(case: Divergence) -> Match | None:
    fix = fixes.GRADIENTS_MODIFIED
    tensors = case.with_bad_gradient(SyncMechanism.WRAPPER)
    if any(tensor.inputs.reduced for tensor in tensors):
        return Match("Gradients differ although the reducer ran in this step.", fix)
    if any(t.inputs.reduced is None for t in tensors) or _redundant_gradients(case)[0]:
        return Match("Gradients may have been changed on some ranks after backward.", fix, False)
    return None


def _optimizer_state(case: Divergence) -> Match | None:
    tensors = [t for t in case.tensors if t.inputs.state and not t.inputs.gradient]
    if not tensors:
        return None
    names = [f"{t.weight.name}.{entry}" for t in tensors for entry in t.inputs.state_entries]
    # Flat master weights hold the state, and the parameters in them the gradients.
    flat = any(t.weight.form.has_gradient for t in case.tensors) and not case.names(
        lambda tensor: tensor.inputs.gradient
    )
    return Match(
        f"The optimizer's state differs: {listed(names)}.",
        fixes.OPTIMIZER_STATE,
        proven=any(
            t.inputs.entering is False and (t.weight.form.has_gradient or flat) for t in tensors
        ),
    )


def _optimizer_update(case: Divergence) -> Match | None:
    trained = [tensor for tensor in case.tensors if tensor.weight.form.trained]
    if case.hyperparameters or case.counts or not trained:
        return None
    inputs = {tensor.inputs for tensor in trained}
    ran = f"The optimizer ran {counted(case.collectives, 'collective')} in this step."
    if any(each.gradient or each.state or each.entering for each in inputs):
        # An optimizer that communicates may be the one that should have made these equal.
        matters = case.collectives and not any(each.entering for each in inputs)
        return Match(ran, _COMMUNICATION, proven=False) if matters else None
    if not any(tensor.weight.form.has_gradient for tensor in trained):
        return None
    fix = _COMMUNICATION if case.collectives else fixes.RANDOMNESS
    if not (seen := [each for each in inputs if each.entering is False]):
        evidence = "The optimizer may update differently from rank to rank."
        return Match(f"{evidence} {ran}" if case.collectives else evidence, fix, proven=False)
    equal = {"weights": True, "gradients": all(each.gradient is False for each in seen)}
    if any(each.has_state or each.state is None for each in seen):
        equal["state"] = all(each.state is False for each in seen)
    equal["hyperparameters"] = case.equal_hyperparameters
    evidence = f"Equal {_and([word for word in equal if equal[word]])} gave different updates."
    if unseen := [word for word in equal if not equal[word]]:
        evidence += f" The {_and(unseen)} could not be compared, and may be the cause."
    elif not case.collectives and all(
        rounding.is_rounding_size(t.finding.drift, t.weight.form.dtype) for t in case.tensors
    ):
        fix += " The drift is of rounding size: if the kernels cause it, set tolerance=."
    return Match(f"{evidence} {ran}" if case.collectives else evidence, fix)


def _and(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


_COMMUNICATION = (
    "Look at the optimizer's collectives: each must include every replica, and cover every "
    "parameter. If it defers a gather to after step(), attach with optimizer=None and call "
    "monitor.step() once the gather has finished."
)

_RULES: dict[Cause, Callable[[Divergence], Match | None]] = {
    Cause.INITIAL_STATE: _initial_state,
    Cause.SKIPPED_STEP: _skipped_step,
    Cause.HYPERPARAMETERS: _hyperparameters,
    Cause.SINGLE_ELEMENT: _single_element,
    Cause.WRITTEN_OUTSIDE_STEP: _written_outside_step,
    Cause.BUFFER_DRIFT: _buffer_drift,
    Cause.NOT_WRAPPED: _not_wrapped,
    Cause.UNMANAGED_PARAMETER: _unmanaged_parameter,
    Cause.GRADIENTS_NOT_REDUCED: _gradients_not_reduced,
    Cause.GRADIENTS_MODIFIED: _gradients_modified,
    Cause.OPTIMIZER_STATE: _optimizer_state,
    Cause.OPTIMIZER_UPDATE: _optimizer_update,
}

_CLOSURE = Suspect(
    Cause.WRITTEN_OUTSIDE_STEP,
    "The step ran a closure, so the forward pass may have changed the weights.",
    "Look for writes to weights in forward, such as Embedding(max_norm=...).",
)


def diagnose(case: Divergence) -> tuple[Suspect, ...]:
    """The causes that fit, likeliest first. The first is `unknown` unless one is proven."""
    matches = [(cause, match) for cause, rule in _RULES.items() if (match := rule(case))]
    if any(cause is Cause.INITIAL_STATE for cause, _ in matches):  # The rest are its effects.
        matches = [pair for pair in matches if pair[0] is Cause.INITIAL_STATE]
    elif case.out_of_step:  # The inputs come from unlike passes, so they differ anyway.
        matches = [pair for pair in matches if pair[0] is Cause.SKIPPED_STEP]
    proven, hints = (tuple(_suspects(matches, sure)) for sure in (True, False))
    if not proven:
        return (_unknown(case), *hints[:_MAX_HINTS])
    if case.closure and proven[0].cause is Cause.OPTIMIZER_UPDATE:
        return (*proven, _CLOSURE)
    # Beside a proof, a hint counts only if the same evidence fits it.
    rivals = [Cause.GRADIENTS_MODIFIED, Cause.UNMANAGED_PARAMETER]
    if case.collectives and proven[0].cause in (Cause.NOT_WRAPPED, Cause.OPTIMIZER_STATE):
        rivals.append(Cause.OPTIMIZER_UPDATE)
    return (*proven, *(hint for hint in hints if hint.cause in rivals))


def _unknown(case: Divergence) -> Suspect:
    changes = {
        "every=1": case.settings.every > 1,
        "parameters_only=False": case.settings.parameters_only,
        "the optimizer passed to attach()": not case.optimized,
    }
    if wanted := [change for change, helps in changes.items() if helps]:
        fix = (
            f"Rerun from a safe checkpoint with {' and '.join(wanted)}. The check then "
            "sees the inputs of the very step that does it. A fault that does not return may be "
            "the hardware's."
        )
    else:
        fix = (
            "Call monitor.check() at several points of the training loop, such as after backward "
            "and after each write to the weights, until the code that does it lies between two."
        )
    return Suspect(
        Cause.UNKNOWN, "Nothing that this check saw proves why the replicas parted.", fix
    )


def _suspects(matches: list[tuple[Cause, Match]], proven: bool) -> Iterator[Suspect]:
    return (Suspect(c, match.evidence, match.fix) for c, match in matches if match.proven is proven)
