"""The evidence and the fix for each fault in shards. See docs/causes.md."""

from collections.abc import Mapping, Sequence

from ddpwatch.core.ranks import Ranks, spell
from ddpwatch.core.report import Cause, Finding, Suspect
from ddpwatch.core.shard_faults import LeftBy, Reuse, ShardFault, UnitInfo
from ddpwatch.core.text import counted, listed, printable
from ddpwatch.verdict import fixes
from ddpwatch.verdict.cohorts import outliers_of
from ddpwatch.verdict.weights import by_rank

_NO_COPY = "No rank holds a second copy of a shard, so it cannot be repaired."


def spell_counts(counts: Sequence[tuple[int, Ranks]]) -> str:
    return "; ".join(f"{steps} on {spell(ranks)}" for steps, ranks in counts[:4])


def unequal_steps(counts: Sequence[tuple[int, Ranks]], states: Sequence[Finding]) -> Suspect:
    fix = (
        "Skip a step on all ranks or on none: all-reduce the flag that decides it, and under FSDP1 "
        "use ShardedGradScaler."
    )
    if counts:
        made = spell_counts(counts)
        evidence = (
            f"Ranks that hold shards of one tensor have made unequal numbers of steps: {made}."
        )
    else:
        first = states[0]
        values = f"is {by_rank(first)}" if first.values else "differs between the ranks"
        evidence = f"The optimizer's {printable(first.name)} {values}, which hold its shards."
        fix += " Load or reset the optimizer's state on every rank."
    return Suspect(Cause.SKIPPED_STEP, evidence, fix)


def unequal_hyperparameters(findings: Sequence[Finding]) -> Suspect:
    return Suspect(
        Cause.HYPERPARAMETERS,
        f"{spell_settings(findings)}, so the shards of one tensor are updated differently.",
        fixes.HYPERPARAMETERS,
    )


def spell_settings(findings: Sequence[Finding]) -> str:
    first, more = findings[0], len(findings) - 1
    values = f"is {by_rank(first)}" if first.values else "differs between ranks"
    return f"{printable(first.name)} {values}" + f" ({more} more differ)" * bool(more)


def unequal_before_step(findings: Sequence[Finding], hosts: Mapping[int, str]) -> Suspect:
    first = findings[0]
    largest, others, suspected = _sides(first)
    evidence = (
        f"In this step, {spell(others)} computed with other values than {spell(largest)} for "
        f"{_tensors(first.name, first.index, len(findings))}. The step's all-gather has made them "
        "equal again."
    )
    if len(findings) == 1 and first.index is not None:
        fix = (
            f"{_hardware(sorted(suspected), hosts)} If it recurs, look for code that writes to it."
        )
        return Suspect(Cause.SINGLE_ELEMENT, evidence, fix)
    return Suspect(
        Cause.WRITTEN_OUTSIDE_STEP,
        evidence,
        "Look for code that changes weights between steps on some ranks or from local data, such "
        "as load_state_dict or .data assignments. Each step replaces the weights with the "
        "optimizer's master weights, so load through the library's own checkpoints.",
    )


def unequal_copies(findings: Sequence[Finding], hosts: Mapping[int, str]) -> Suspect:
    first = findings[0]
    largest, others, suspected = _sides(first)
    return Suspect(
        Cause.GATHER_CORRUPTED,
        f"One all-gather gave {spell(others)} other values than {spell(largest)} for "
        f"{_tensors(first.name, first.index, len(findings))}.",
        _bad_gather(sorted(suspected), hosts, single=first.index is not None),
    )


def of_fault(fault: ShardFault, ranks: Ranks, hosts: Mapping[int, str]) -> Suspect:
    """`fault` is the first of those that these ranks have found with one cause."""
    first = fault.tensors[0]
    if fault.unit and fault.reuse:
        return _stale(fault, fault.unit, fault.reuse)
    if fault.cause is Cause.GATHER_CORRUPTED:
        return Suspect(
            fault.cause,
            f"The gathered copy of {_tensors(first.name, first.index, fault.count)} differs from "
            f"the shard that its owner holds, on {spell(ranks)}.",
            _bad_gather(ranks, hosts, single=first.index is not None),
        )
    whole = f", which is {list(first.whole_index)} of the whole" if first.whole_index else ""
    return Suspect(
        fault.cause,
        f"Exactly one element of the frozen {printable(first.name)} has changed, as after a "
        f"flipped bit: {list(first.index or ())} of the shard on rank {ranks[0]}{whole}.",
        f"{_hardware(ranks, hosts)} {_NO_COPY} If the script writes to it, name it in ignore=.",
    )


def _sides(finding: Finding) -> tuple[Ranks, list[int], list[int]]:
    """The largest cohort, the other ranks, and the suspects: without a majority, all of them."""
    largest = max(finding.cohorts, key=len)
    others = [rank for cohort in finding.cohorts if cohort is not largest for rank in cohort]
    return largest, others, list(outliers_of([finding]))


def _stale(fault: ShardFault, unit: UnitInfo, reuse: Reuse) -> Suspect:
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
    return Suspect(
        fault.cause,
        f"A forward pass computed with an old gathered copy of {name} "
        f"({printable(unit.module_class)}){more}. {left}, and {changer} then changed the shards.",
        _reshard(unit, reuse, several=bool(fault.other_units)),
    )


def _reshard(unit: UnitInfo, reuse: Reuse, *, several: bool) -> str:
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


def _tensors(name: str, index: tuple[int, ...] | None, count: int) -> str:
    element = f"{list(index)}" if index else ""
    return printable(name) + element + f" and {counted(count - 1, 'more tensor')}" * (count > 1)


def _bad_gather(ranks: Sequence[int], hosts: Mapping[int, str], *, single: bool) -> str:
    fix = (
        f"{_hardware(ranks, hosts)} Test the interconnect too, with nccl-tests. Gradients that "
        "were computed from the bad copy have entered the weights, so restart from a checkpoint."
    )
    if single:
        return fix
    return (
        "First look for a custom or lossy all-gather, for which tolerance= is meant, and for code "
        f"that writes to the shards, or replaces their storage, while a gather is under way. {fix}"
    )


def _hardware(ranks: Sequence[int], hosts: Mapping[int, str]) -> str:
    named = listed([f"{hosts.get(rank, '?')} (rank {rank})" for rank in ranks])
    return f"Suspect the hardware of {named}: look for ECC and Xid errors, and run a memory test."
