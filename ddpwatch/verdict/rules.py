"""The table of rules that name a cause. docs/causes.md describes each cause for users.

The same rules judge a check, the step history and faults in shards, all given as `Evidence`.
Causes take precedence in the order of `Cause`. Of one cause's rules, the first that matches counts.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ddpwatch.core.ranks import format_ranks
from ddpwatch.core.records import Channel, LeftBy, Reuse, SyncMechanism, UnitInfo
from ddpwatch.core.report import MASTER, MIN_ELEMENTS, Cause, Finding, Kind, Suspect
from ddpwatch.core.text import counted, listed, printable
from ddpwatch.verdict import rounding
from ddpwatch.verdict.evidence import Evidence, TensorEvidence
from ddpwatch.verdict.weights import by_rank, describe_counts, describe_values

_MAX_HINTS = 3
_NOISE_GROWTH = 10
"""A drift that rises by a larger factor from one check to the next has another cause."""


@dataclass(frozen=True)
class Match:
    """A rule's answer, if the evidence fits its cause."""

    evidence: str
    fix: str
    proven: bool = True
    """False if the evidence fits the cause but does not prove it."""


class Diagnosis(NamedTuple):
    """The causes that the evidence proves, and those that merely fit it."""

    proven: tuple[Suspect, ...] = ()
    hints: tuple[Suspect, ...] = ()


Rule = Callable[[Evidence], Match | None]
RULES: dict[Cause, list[Rule]] = {cause: [] for cause in Cause if cause is not Cause.UNKNOWN}


def rule(cause: Cause) -> Callable[[Rule], Rule]:
    """Enters the decorated function in the table."""

    def enter(function: Rule) -> Rule:
        RULES[cause].append(function)
        return function

    return enter


def diagnose(case: Evidence) -> Diagnosis:
    answers = ((cause, (each(case) for each in rules)) for cause, rules in RULES.items())
    matches = {cause: m for cause, found in answers if (m := next(filter(None, found), None))}
    if Cause.INITIAL_STATE in matches:  # The others are its effects.
        matches = {Cause.INITIAL_STATE: matches[Cause.INITIAL_STATE]}
    elif Cause.SKIPPED_STEP in matches and (case.out_of_step or case.samples):
        # After a skipped step the inputs come from different iterations, so they prove nothing.
        matches = {Cause.SKIPPED_STEP: matches[Cause.SKIPPED_STEP]}
    found = [(Suspect(cause, m.evidence, m.fix), m.proven) for cause, m in matches.items()]
    return Diagnosis(*(tuple(s for s, proven in found if proven is p) for p in (True, False)))


def suspects_of(case: Evidence) -> tuple[Suspect, ...]:
    """Returns the causes that fit, likeliest first. The first is `unknown` unless one is proven."""
    proven, hints = diagnose(case)
    if not proven:
        return (unknown_cause(case), *hints[:_MAX_HINTS])
    # Beside a proof, a hint counts only if the same evidence fits it.
    rivals = [Cause.GRADIENTS_MODIFIED, Cause.UNMANAGED_PARAMETER]
    if case.collectives and proven[0].cause in (Cause.NOT_WRAPPED, Cause.OPTIMIZER_STATE):
        rivals.append(Cause.OPTIMIZER_UPDATE)
    if case.closure and proven[0].cause is Cause.OPTIMIZER_UPDATE:
        rivals = [Cause.WRITTEN_OUTSIDE_STEP]
    return (*proven, *(hint for hint in hints if hint.cause in rivals))


def unknown_cause(case: Evidence) -> Suspect:
    options = case.context.options
    changes = {
        "every=1": options.every > 1,
        "parameters_only=False": options.parameters_only,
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
    return Suspect(Cause.UNKNOWN, "Nothing that was recorded proves why the replicas parted.", fix)


@rule(Cause.INITIAL_STATE)
def _initial_state(case: Evidence) -> Match | None:
    shared = case.names(lambda tensor: tensor.name in case.seeded_apart)
    if not (case.initial or shared):
        return None
    proof = f" The gradients of {listed(shared)} are equal, so the ranks share them." * bool(shared)
    if case.after_forward and not shared:
        proof = " The first forward pass had run by then, and may have written to them."
    fixes = []
    if unsaved := case.names(lambda tensor: not tensor.form.persistent):
        fixes.append(
            f"Recompute {listed(unsaved)} on every rank, from the same inputs. No checkpoint "
            "holds a non-persistent buffer, and to_empty() leaves it uninitialised."
        )
    if len(unsaved) < len(case.tensors) or not unsaved:
        fixes.append(
            "Seed every rank alike before building the model, and load a checkpoint on every rank, "
            "or before wrapping in DDP. FSDP and tensor parallelism do not broadcast the initial "
            "weights. Call attach() after wrapping and loading"
            + ", and before that pass, to tell the two apart" * case.after_forward
            + "."
        )
    evidence = f"The replicas already differed before the first watched step.{proof}"
    return Match(evidence, " ".join(fixes))


_SKIP_TOGETHER = "Skip a step on all ranks or on none: all-reduce the flag that decides it"
_SKIP_SHARDS_TOGETHER = f"{_SKIP_TOGETHER}, and under FSDP1 use ShardedGradScaler."


@rule(Cause.SKIPPED_STEP)
def _skipped_step(case: Evidence) -> Match | None:
    samples, proven = case.samples, True
    if samples and samples.skipped_on and case.joined:
        who = format_ranks(samples.skipped_on)
        evidence = f"Before step {samples.step}, {who} had made fewer steps under Join."
    elif samples and samples.skipped_on:
        made = format_ranks({*samples.parted, *samples.rest}.difference(samples.skipped_on))
        evidence = f"Step {samples.step} was made on {made}, "
        evidence += f"but skipped on {format_ranks(samples.skipped_on)}."
    elif case.counts:
        who = "Ranks that hold shards of one tensor" if case.sharded else "The ranks"
        counts = describe_counts(case.counts)
        evidence = f"{who} have made different numbers of optimizer steps: {counts}."
        # Join evens out the weights, so there the counts matter only through what it leaves.
        effects = case.hyperparameters or case.names(lambda tensor: tensor.inputs.state)
        proven = not case.joined or bool(effects)
    elif case.out_of_step:
        evidence = "The ranks made this step after different numbers of collectives."
    else:
        return None
    if case.sharded:
        return Match(evidence, _SKIP_SHARDS_TOGETHER)
    fix = (
        f"{_SKIP_TOGETHER}. Under Join, the optimizer's state and the scheduler fall behind on "
        "ranks with fewer batches; even out the batches, or call monitor.resync() after each epoch."
    )
    return Match(evidence, fix, proven)


@rule(Cause.SKIPPED_STEP)
def _unequal_counts_in_state(case: Evidence) -> Match | None:
    if not (counts := case.differing(Channel.OPTIMIZER, Kind.OPTIMIZER_STATE)):
        return None
    return Match(
        "Ranks that hold shards of one tensor count its steps differently: "
        f"{describe_values(counts[:1])}.",
        f"{_SKIP_SHARDS_TOGETHER} Load or reset the optimizer's state on every rank.",
    )


@rule(Cause.SKIPPED_STEP)
def _skipped_optimizer(case: Evidence) -> Match | None:
    if case.samples and (ranks := case.samples.optimizer_skipped_on):
        evidence = (
            f"In {case.step_name}, one of the optimizers did not step on {format_ranks(ranks)}."
        )
    elif case.one_sided and not (case.between_steps or case.joined):
        names = [name or "the first optimizer" for name in case.one_sided]
        evidence = f"Only some ranks stepped {listed(names)} in this step."
    else:
        return None
    fix = "Step every optimizer on all ranks or on none: all-reduce the flag that decides it."
    return Match(evidence, fix)


@rule(Cause.HYPERPARAMETERS)
def _hyperparameters(case: Evidence) -> Match | None:
    if not (findings := case.hyperparameters):
        return None
    evidence = describe_values(findings)
    if samples := case.samples:
        when, more = case.step_name, len(findings) - 1
        if samples.settings_until > samples.step:
            when = f"steps {samples.step} to {samples.settings_until}, at first"
        evidence = f"{printable(findings[0].name)} differed in {when}: {by_rank(findings[0])}"
        evidence += f" ({more} more differed)" * bool(more)
    elif case.sharded:
        evidence += ", so the shards of one tensor are updated differently"
    # A check pairs parameter groups by their numbers, on which pipeline stages need not agree.
    elif case.with_bad_gradient(SyncMechanism.TIED) or not case.names(lambda t: t.form.trained):
        return None
    return Match(
        f"{evidence}.",
        "Step and restore the scheduler on every rank. Give ReduceLROnPlateau a metric that was "
        "averaged over the ranks.",
    )


@rule(Cause.SINGLE_ELEMENT)
def _flipped_bit_in_replica(case: Evidence) -> Match | None:
    # A flipped bit in master weights may be copied into the model.
    masters = [each for each in case.tensors if each.name.endswith(MASTER)]
    if not 0 < len(case.tensors) <= 1 + (len(masters) == 1):
        return None
    if any(each.index is None or each.inputs.gradient for each in case.tensors):
        return None
    if math.prod((tensor := (masters or case.tensors)[0]).form.shape) < MIN_ELEMENTS:
        return None
    return Match(
        f"Exactly one element differs, {_tensors(tensor.name, tensor.index)}, as after a flipped "
        "bit.",
        f"{_suspect_hardware(case)} Restart from a checkpoint, or call monitor.resync() with a "
        "rank that you trust.",
    )


@rule(Cause.SINGLE_ELEMENT)
def _flipped_bit_before_gather(case: Evidence) -> Match | None:
    if not (case.copies_before_step and _is_one_element(case.copies)):
        return None
    fix = f"{_suspect_hardware(case)} If it recurs, look for code that writes to it."
    return Match(_computed_with_other_values(case), fix)


@rule(Cause.SINGLE_ELEMENT)
def _flipped_bit_in_frozen_shard(case: Evidence) -> Match | None:
    if not (case.fault and case.fault.cause is Cause.SINGLE_ELEMENT):
        return None
    first = case.fault.tensors[0]
    whole = f", which is {list(first.whole_index)} of the whole" if first.whole_index else ""
    return Match(
        f"Exactly one element of the frozen {printable(first.name)} has changed, as after a "
        f"flipped bit: {list(first.index or ())} of the shard on rank "
        f"{case.suspect_ranks[0]}{whole}.",
        f"{_suspect_hardware(case)} No rank holds a second copy of a shard, so it cannot be "
        "repaired. If the script writes to it, name it in ignore=.",
    )


@rule(Cause.STALE_GATHERED_WEIGHTS)
def _stale_copy(case: Evidence) -> Match | None:
    if not ((fault := case.fault) and (unit := fault.unit) and (reuse := fault.reuse)):
        return None
    name = f"the unit {printable(unit.path)}" if unit.path else "the root unit"
    more = f" and of {counted(fault.other_units, 'more unit')}" * bool(fault.other_units)
    place = f" at {printable(reuse.place)}" * bool(reuse.place)
    left = {
        LeftBy.EVALUATION: f"A forward pass{place} that had no backward pass, as in an evaluation, "
        "left it gathered",
        LeftBy.FORWARD: "A forward pass that had no backward pass left it gathered",
        LeftBy.BACKWARD: f"A backward pass under {unit.keeps_after_backward} left it gathered",
        LeftBy.UNSHARD: f"A call of unshard(){place} left it gathered",
        LeftBy.PREFETCH: "Its all-gather was started early",
        LeftBy.UNKNOWN: "It was already gathered at attach",
    }[reuse.left_by]
    if unit.on_engine and reuse.left_by is not LeftBy.EVALUATION:
        left = "ZeRO-3 had kept it gathered"
    changer = (
        "optimizer.step() or a later write"
        if reuse.stepped and not unit.on_engine
        else "a write to the weights"
    )
    return Match(
        f"A forward pass computed with an old gathered copy of {name} "
        f"({printable(unit.module_class)}){more}. {left}, and {changer} then changed the shards.",
        _how_to_reshard(unit, reuse, several=bool(fault.other_units)),
    )


def _how_to_reshard(unit: UnitInfo, reuse: Reuse, *, several: bool) -> str:
    call = f"{unit.reshard} on {printable(unit.path)}" if unit.path else f"model.{unit.reshard}"
    call += ", and the same on each other FSDP module," * several
    if unit.on_engine:
        return (
            "Change partitioned weights only inside deepspeed.zero.GatheredParameters, with "
            f"modifier_rank set. After any other write to them, call {unit.reshard}."
        )
    if reuse.left_by is LeftBy.PREFETCH:
        return (
            "Call unshard(async_op=True) after optimizer.step(), not before it. reshard() does "
            "not cancel a gather that has begun."
        )
    if reuse.left_by is LeftBy.BACKWARD:
        return (
            f"Run the last micro-batch of each step without {unit.keeps_after_backward}, or call "
            f"{call} before optimizer.step()."
        )
    when = {
        LeftBy.UNSHARD: "once you are done with the gathered weights",
        LeftBy.UNKNOWN: "after each forward pass that has no backward pass",
    }.get(reuse.left_by, "after that forward pass")
    return (
        f"Call {call} {when}, before anything changes the weights: optimizer.step(), a moving "
        "average's swap or update, or a load in place."
    )


@rule(Cause.GATHER_CORRUPTED)
def _corrupted_gather(case: Evidence) -> Match | None:
    if case.fault and case.fault.cause is Cause.GATHER_CORRUPTED:
        index, name = case.fault.tensors[0].index, case.fault.tensors[0].name
        evidence = f"The gathered copy of {_tensors(name, index, case.fault.count)} differs from "
        evidence += f"the shard that its owner holds, on {format_ranks(case.suspect_ranks)}."
    elif case.copies and not case.copies_before_step:
        index, (largest, others) = case.copies[0].index, _sides(case.copies[0])
        evidence = f"One all-gather gave {others} other values than {largest} for "
        evidence += f"{_tensors(case.copies[0].name, index, len(case.copies))}."
    else:
        return None
    fix = (
        f"{_suspect_hardware(case)} Test the interconnect too, with nccl-tests. Gradients that "
        "were computed from the bad copy have entered the weights, so restart from a checkpoint."
    )
    in_software = (
        "First look for a custom or lossy all-gather, for which tolerance= is meant, and for code "
        "that writes to the shards, or replaces their storage, while a gather is under way. "
    )
    return Match(evidence, in_software * (index is None) + fix)


_FIND_THE_WRITE = (
    "Look for code that changes weights between steps on some ranks or from local data: "
    "load_state_dict, .data assignments, Embedding(max_norm=...), or another optimizer whose "
    "gradients are not averaged."
)


@rule(Cause.WRITTEN_OUTSIDE_STEP)
def _written_between_steps(case: Evidence) -> Match | None:
    written = [t.name for t in _parameters(case) if t.inputs.entering or case.between_steps]
    if not (written and (case.just_equal or case.samples)):
        return None
    evidence = f"{listed(written)} changed between two optimizer steps."
    if samples := case.samples:
        # Where the last step's result could not be read, its update may have done it.
        changed = "changed" if case.just_equal else "may have changed"
        where = f" on {format_ranks(samples.written_on)}" * bool(samples.written_on)
        evidence = f"Between the last update and {case.step_name}, something {changed} "
        evidence += f"{listed(written)}{where}."
    return Match(evidence, _FIND_THE_WRITE, case.just_equal)


@rule(Cause.WRITTEN_OUTSIDE_STEP)
def _written_without_optimizer(case: Evidence) -> Match | None:
    if not (untrained := [t.name for t in _parameters(case) if not t.form.trained]):
        return None
    only = case.optimized and len(untrained) == len(case.tensors)
    return Match(f"No watched optimizer updates {listed(untrained)}.", _FIND_THE_WRITE, only)


@rule(Cause.WRITTEN_OUTSIDE_STEP)
def _written_before_gather(case: Evidence) -> Match | None:
    if not (case.copies and case.copies_before_step) or _is_one_element(case.copies):
        return None
    return Match(
        _computed_with_other_values(case),
        "Look for code that changes weights between steps on some ranks or from local data, such "
        "as load_state_dict or .data assignments. Each step replaces the weights with the "
        "optimizer's master weights, so load through the library's own checkpoints.",
    )


@rule(Cause.WRITTEN_OUTSIDE_STEP)
def _perhaps_written(case: Evidence) -> Match | None:
    """No gradient or state differs, and a write was not ruled out."""
    changed = [tensor for tensor in _parameters(case) if tensor.differs]
    if not changed or any(t.inputs.gradient or t.inputs.state for t in _parameters(case)):
        return None
    if case.closure and case.just_equal:
        return Match(
            "The forward pass ran within the step, in a closure or a CUDA graph, and may have "
            "changed the weights.",
            "Look for writes to weights in forward, such as Embedding(max_norm=...).",
            proven=False,
        )
    update_was_seen = any(t.form.has_gradient for t in changed) if case.samples else case.just_equal
    if update_was_seen and not case.closure:
        return None
    names = listed(sorted(tensor.name for tensor in changed))
    evidence = f"Something other than the optimizer may have changed {names}."
    return Match(evidence, _FIND_THE_WRITE, proven=False)


@rule(Cause.BUFFER_DRIFT)
def _buffer_drift(case: Evidence) -> Match | None:
    if not (buffers := case.names(lambda t: t.form.kind is Kind.BUFFER)):
        return None
    return Match(
        f"Buffers differ, and nothing synchronises them: {listed(buffers)}.",
        "All-reduce what they are updated from, or let DDP broadcast its buffers. If they are "
        "meant to be rank-local, name them in ignore=.",
    )


@rule(Cause.NOT_WRAPPED)
def _not_wrapped(case: Evidence) -> Match | None:
    fix = (
        "Wrap the model, model = DistributedDataParallel(model), and call the wrapper. If you "
        "average gradients by hand, all-reduce every one of them before each step."
    )
    if case.with_bad_gradient(SyncMechanism.NOBODY):
        evidence = (
            f"Gradients differed in {case.step_name}, and the model has no DDP or FSDP wrapper."
        )
        return Match(evidence, fix, case.gradients_certain)
    if case.between_steps and case.trained(SyncMechanism.NOBODY):
        return Match("The model has no DDP or FSDP wrapper.", fix, proven=False)
    return None


@rule(Cause.UNMANAGED_PARAMETER)
def _unmanaged_parameter(case: Evidence) -> Match | None:
    unmanaged = [tensor.name for tensor in case.with_bad_gradient(SyncMechanism.UNMANAGED)]
    if case.between_steps:
        unmanaged = case.trained(SyncMechanism.UNMANAGED)
    if not unmanaged:
        return None
    alone = not (case.between_steps or case.with_bad_gradient(SyncMechanism.WRAPPER))
    return Match(
        "Nothing averages the gradients of parameters that the wrapper does not know: "
        f"{listed(unmanaged)}.",
        "Make them part of the model, and add, replace or unfreeze them before wrapping; otherwise "
        "wrap the model again, or all-reduce their gradients yourself.",
        proven=alone and case.gradients_certain,
    )


@rule(Cause.GRADIENTS_NOT_REDUCED)
def _reducer_did_not_run(case: Evidence) -> Match | None:
    tensors = case.with_bad_gradient(SyncMechanism.WRAPPER)
    unreduced = [tensor.inputs for tensor in tensors if not tensor.inputs.reduced]
    unreduced.sort(key=lambda inputs: inputs.reduced is None)
    if not (unreduced and (reducer := unreduced[0].reducer)):
        return None
    known = unreduced[0].reduced is False
    ran = "did not run" if known else "may not have run"
    evidence = f"Gradients were not averaged in {case.step_name}: {reducer.name} {ran}."
    return Match(evidence, reducer.fix, known and case.gradients_certain)


@rule(Cause.GRADIENTS_NOT_REDUCED)
def _tied_gradients_not_summed(case: Evidence) -> Match | None:
    if not (tied := [tensor.name for tensor in case.with_bad_gradient(SyncMechanism.TIED)]):
        return None
    return Match(
        f"In {case.step_name}, the pipeline stages that share {listed(tied)} had different "
        "gradients for it.",
        "Sum them over those stages before each step, as Megatron's finalize_model_grads does: set "
        "config.finalize_model_grads_func, or call it yourself.",
        case.gradients_certain,
    )


@rule(Cause.GRADIENTS_NOT_REDUCED)
def _grown_noise(case: Evidence) -> Match | None:
    if (noise := case.noise) is None:
        return None
    noisy = set(noise.names)
    names = case.names(lambda tensor: tensor.name in noisy)
    drift = max(tensor.drift or math.inf for tensor in case.tensors)
    if not names or drift > _NOISE_GROWTH * noise.drift:
        return None
    return Match(
        f"A difference of rounding size in {listed(names)} has built up, and nothing sums their "
        "gradients.",
        f"{rounding.CURE}.",
    )


@rule(Cause.GRADIENTS_NOT_REDUCED)
def _own_gradients_differ(case: Evidence) -> Match | None:
    """Each replica computes its own, so unequal weights and gradients can each cause the other."""
    if not (names := _with_own_bad_gradient(case)):
        return None
    return Match(
        f"The replicas of {listed(names)} computed different gradients in {case.step_name}, and "
        "nothing sums them.",
        "First see whether these ranks are fed the same batch, with the same dropout seed, as "
        'tensor-parallel ranks must be: ddpwatch.check({"input": x}, group=...) tells. Only if '
        "they are, and each sees just a part of the activations, all-reduce these gradients.",
        proven=not case.samples and all(t.inputs.entering is False for t in case.tensors),
    )


@rule(Cause.GRADIENTS_NOT_REDUCED)
def _perhaps_unreduced_earlier(case: Evidence) -> Match | None:
    reducers = filter(None, (t.inputs.reducer for t in case.tensors if t.form.trained))
    fix = next((r.fix_between_checks for r in reducers if r.fix_between_checks), None)
    if case.just_equal or case.samples or fix is None:
        return None
    evidence = "Gradients may not have been averaged in a step between two checks."
    return Match(evidence, fix, proven=False)


@rule(Cause.GRADIENTS_MODIFIED)
def _gradients_modified(case: Evidence) -> Match | None:
    fix = (
        "Between backward and step, treat gradients alike on all ranks: clip by a norm that is the "
        "same everywhere, draw noise from a shared seed, and keep one loss scale. Check any "
        "communication hook too."
    )
    tensors = case.with_bad_gradient(SyncMechanism.WRAPPER)
    if any(tensor.inputs.reduced for tensor in tensors):
        evidence = f"Gradients differed in {case.step_name}, although the reducer ran"
        return Match(f"{evidence}{_against(case)}.", fix, case.gradients_certain)
    if any(t.inputs.reduced is None for t in tensors) or _with_own_bad_gradient(case):
        evidence = f"In {case.step_name}, some ranks may have changed gradients after backward."
        return Match(evidence, fix, proven=False)
    return None


@rule(Cause.OPTIMIZER_STATE)
def _optimizer_state(case: Evidence) -> Match | None:
    fix = "Load the optimizer's state_dict on every rank, and reset it on all ranks or on none."
    if (samples := case.samples) and samples.reset_on:
        evidence = (
            f"The optimizer's state was cleared or loaded on {format_ranks(samples.reset_on)}"
        )
        return Match(f"{evidence} before {case.step_name}.", fix)
    if not (
        tensors := [
            t for t in case.tensors if t.inputs.state and (samples or not t.inputs.gradient)
        ]
    ):
        return None
    if samples:
        evidence = f"As {case.step_name} began, the optimizer's state for "
        evidence += f"{listed([tensor.name for tensor in tensors])} differed{_against(case)}."
        return Match(evidence, fix, not samples.follows_unequal_gradients)
    names = [f"{t.name}.{entry}" for t in tensors for entry in t.inputs.state_entries]
    # Flat master weights hold the state, and the parameters in them the gradients.
    flat = case.names(lambda t: t.form.has_gradient) and not case.names(lambda t: t.inputs.gradient)
    proven = any(t.inputs.entering is False and (t.form.has_gradient or flat) for t in tensors)
    return Match(f"The optimizer's state differs: {listed(names)}.", fix, proven)


_FIX_COLLECTIVES = (
    "Look at the optimizer's collectives: each must include every replica, and cover every "
    "parameter. If it defers a gather to after step(), attach with optimizer=None and call "
    "monitor.step() once the gather has finished."
)
_FIX_RANDOMNESS = (
    "Give stochastic rounding and noise in the optimizer a generator that is seeded alike on all "
    "ranks, and look for settings that it keeps outside param_groups. If the ranks gather its "
    "result after step(), attach with optimizer=None and call monitor.step() after the gather."
)


@rule(Cause.OPTIMIZER_UPDATE)
def _optimizer_update(case: Evidence) -> Match | None:
    trained, samples = [tensor for tensor in case.tensors if tensor.form.trained], case.samples
    if case.hyperparameters or case.counts or (samples and samples.reset_on):
        return None
    inputs = {tensor.inputs for tensor in trained}
    ran = f"The optimizer ran {counted(case.collectives, 'collective')} in this step."
    if any(each.gradient or each.state or each.entering for each in inputs):
        # An optimizer that communicates may be the one that should have made these equal.
        matters = case.collectives and not any(each.entering for each in inputs)
        return Match(ran, _FIX_COLLECTIVES, proven=False) if matters else None
    if not (updated := [t for t in trained if t.differs and t.form.has_gradient]):
        return None
    fix = _FIX_COLLECTIVES if case.collectives else _FIX_RANDOMNESS
    if samples:
        evidence = f"In {case.step_name}, equal samples of the weights and gradients gave "
        evidence += f"different updates{_against(case)}."
        # One tensor's update may depend on its elements that are not sampled.
        return Match(evidence, fix, samples.other_inputs_equal and len(updated) > 1)
    ran = f" {ran}" * bool(case.collectives)
    if not (seen := [each for each in inputs if each.entering is False]):
        return Match(f"The optimizer may update differently from rank to rank.{ran}", fix, False)
    equal = {"weights": True, "gradients": all(each.gradient is False for each in seen)}
    if any(each.has_state or each.state is None for each in seen):
        equal["state"] = all(each.state is False for each in seen)
    equal["hyperparameters"] = case.identical_hyperparameters
    evidence = f"Equal {_and([word for word in equal if equal[word]])} gave different updates."
    if unseen := [word for word in equal if not equal[word]]:
        evidence += f" The {_and(unseen)} could not be shown to be equal, and may be the cause."
    elif not ran and all(rounding.is_rounding_size(t.drift, t.form.dtype) for t in case.tensors):
        fix += " The drift is of rounding size: if the kernels cause it, set tolerance=."
    return Match(evidence + ran, fix)


def _parameters(case: Evidence) -> list[TensorEvidence]:
    return [tensor for tensor in case.tensors if tensor.form.kind is Kind.PARAMETER]


def _with_own_bad_gradient(case: Evidence) -> list[str]:
    if case.samples and case.names(lambda tensor: tensor.inputs.entering):
        return []  # The weights differed first.
    return [t.name for t in case.with_bad_gradient(SyncMechanism.MESH, SyncMechanism.USER)]


def _is_one_element(findings: Sequence[Finding]) -> bool:
    return len(findings) == 1 and findings[0].index is not None


def _computed_with_other_values(case: Evidence) -> str:
    first = case.copies[0]
    largest, others = _sides(first)
    return (
        f"In this step, {others} computed with other values than {largest} for "
        f"{_tensors(first.name, first.index, len(case.copies))}. The step's all-gather has made "
        "them equal again."
    )


def _sides(finding: Finding) -> tuple[str, str]:
    """Names the largest cohort, and the other ranks."""
    largest = max(finding.cohorts, key=len)
    return format_ranks(largest), format_ranks(
        r for each in finding.cohorts if each is not largest for r in each
    )


def _against(case: Evidence) -> str:
    samples = case.samples
    return (
        f": {format_ranks(samples.parted)} against {format_ranks(samples.rest)}" if samples else ""
    )


def _suspect_hardware(case: Evidence) -> str:
    hosts = case.context.hosts
    named = listed([f"{hosts.get(rank, '?')} (rank {rank})" for rank in case.suspect_ranks])
    return f"Suspect the hardware of {named}: look for ECC and Xid errors, and run a memory test."


def _tensors(name: str, index: tuple[int, ...] | None, count: int = 1) -> str:
    element = f"{list(index)}" if index else ""
    return printable(name) + element + f" and {counted(count - 1, 'more tensor')}" * (count > 1)


def _and(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))
