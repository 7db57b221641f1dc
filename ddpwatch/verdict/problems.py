"""Words the problems that ranks find in their own parameters, as one warning for each code."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from ddpwatch.core.problems import SHOWN_PATTERNS, Problem, ProblemKind
from ddpwatch.core.records import RankInfo
from ddpwatch.core.text import counted, format_share, listed, printable
from ddpwatch.core.warnings import MAY_BE_IDLE, JobWarning, WarningCode

_NOT_TRAINING = WarningCode.PARAMETERS_NOT_TRAINING
_WORDS: dict[ProblemKind, tuple[str, str]] = {
    ProblemKind.NO_OPTIMIZER: (
        _NOT_TRAINING,
        "NOT TRAINING: {names}. These parameters get gradients, but no watched optimizer holds "
        "them{left}. Build the optimizer last, from all parameters that should train, and call "
        "step() on each optimizer. Freeze the others with requires_grad_(False)",
    ),
    ProblemKind.OPTIMIZER_NEVER_STEPS: (
        _NOT_TRAINING,
        "NOT TRAINING: {names}. These parameters get gradients, but their optimizer has never "
        "stepped. Call step() on each optimizer",
    ),
    ProblemKind.NO_GRADIENT: (
        _NOT_TRAINING,
        "NOT TRAINING: {names}. These parameters get no gradient, or only zeros. Under activation "
        "checkpointing, pass use_reentrant=False. Otherwise look for detach(), no_grad(), a loss "
        "that is multiplied by 0 or a module that is never called. Freeze what is unused with "
        "requires_grad_(False), or name it in ignore=",
    ),
    ProblemKind.UPDATES_ROUND_AWAY: (
        _NOT_TRAINING,
        "NOT TRAINING: {names}. These parameters get gradients, but at a learning rate of "
        "{amount:.2g} each update is below the spacing of their dtype's values, and rounds away. "
        "Keep the weights in float32, and cast them for the passes with autocast or FSDP's mixed "
        "precision. If they are float32 already, raise the rate",
    ),
    ProblemKind.MAY_BE_IDLE: (
        MAY_BE_IDLE,
        "cannot tell why these trainable parameters do not change, while others do: {names}. That "
        "is expected of an unused layer, an idle expert or a part that trains seldom. Otherwise "
        "look at their gradients and their optimizer",
    ),
    ProblemKind.FROZEN_CHANGED: (
        WarningCode.FROZEN_WEIGHTS_CHANGED,
        "frozen parameters have CHANGED, with a drift of {amount:.2g} by step {step}: {names}. "
        "That is expected of a moving average, such as a teacher. Otherwise a saved adapter will "
        "not reproduce this model. Merging and unmerging an adapter rounds the base weights, so "
        "restore them from a copy after each merge",
    ),
    ProblemKind.STALE_MASTERS: (
        WarningCode.STALE_MASTER_WEIGHTS,
        "the optimizer's master weights do not round to the model's weights: {names}. The "
        "optimizer's next step copies them into the model, and DISCARDS WHAT WAS LOADED. Load the "
        "weights before deepspeed.initialize, or call optimizer.refresh_fp32_params() after the "
        "load. Under Megatron, call optimizer.reload_model_params()",
    ),
}


def about_problems(
    infos: Mapping[int, RankInfo], shown: Callable[[int], int] = int, *, diverged: bool = False
) -> Iterator[JobWarning]:
    """If the ranks have `diverged`, a frozen parameter that changed may be that very fault."""
    by_kind = defaultdict(list)
    for rank in sorted(rank for rank, info in infos.items() if info.problems):
        for problem in infos[rank].problems:
            by_kind[problem.kind].append(problem)
    texts = defaultdict(list)
    for kind, (topic, words) in _WORDS.items():
        if (found := by_kind[kind]) and not (diverged and kind is ProblemKind.FROZEN_CHANGED):
            amount, step = max(each.amount for each in found), shown(found[0].step)
            left = f", and it holds {counted(int(amount), 'tensor')} that the model no longer has"
            names = _describe(found, len(infos))
            text = words.format(names=names, amount=amount, step=step, left=left * bool(amount))
            texts[topic].append(text)
    return (JobWarning(topic, ". Also ".join(each)) for topic, each in texts.items())


def _describe(found: Sequence[Problem], ranks: int) -> str:
    """Writes "blocks.*.norm.weight (such as blocks.0.norm.weight; 2% of the model)"."""
    patterns = list(dict.fromkeys(pattern for each in found for pattern in each.patterns))
    names = listed(patterns[:SHOWN_PATTERNS], SHOWN_PATTERNS)
    notes = [f"such as {printable(found[0].example)}"] * (found[0].example not in patterns)
    if found[0].kind is not ProblemKind.STALE_MASTERS:  # Each rank has only a part of those.
        notes.append(f"{format_share(sum(each.share for each in found) / ranks)} of the model")
    return (
        names
        + " and more" * (len(patterns) > SHOWN_PATTERNS)
        + f" ({'; '.join(notes)})" * bool(notes)
    )
