"""Why a model may not hold its checkpoint: a table of rules, the most specific first."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ddpwatch.core.ranks import Ranks, ranks_of, spell
from ddpwatch.core.report import MIN_ELEMENTS, WEIGHTS, Cause, Kind, Suspect
from ddpwatch.core.state_names import is_state
from ddpwatch.core.text import counted, listed, printable
from ddpwatch.verification.records import Mismatch, MismatchKind, RankResult

RESTORE_HYPERPARAMETERS = (
    "Build the scheduler first, and then load both its state and the optimizer's. Name a "
    'hyperparameter that was changed on purpose in ignore=, as in ignore=["*lr"].'
)


@dataclass(frozen=True)
class Mismatches:
    """All ranks' results, for the rules to go by."""

    results: Mapping[int, RankResult]
    """By rank. At least one has a mismatch."""

    @property
    def mismatches(self) -> list[Mismatch]:
        return [mismatch for result in self.results.values() for mismatch in result.mismatches]

    @property
    def wrong(self) -> Ranks:
        return ranks_of(rank for rank, result in self.results.items() if result.differing)

    @property
    def right(self) -> Ranks:
        return ranks_of(r for r, a in self.results.items() if a.conclusive and not a.differing)

    @property
    def source(self) -> str:
        manifest = any(result.from_manifest for result in self.results.values())
        return "manifest" if manifest else "checkpoint"

    def first(self, how: MismatchKind) -> Mismatch | None:
        return next((mismatch for mismatch in self.mismatches if mismatch.how is how), None)

    def names(self, how: MismatchKind) -> list[str]:
        return list(dict.fromkeys(m.name for m in self.mismatches if m.how is how))


def diagnose(case: Mismatches) -> Suspect:
    return next(filter(None, (rule(case) for rule in _RULES)), None) or _nobody(case)


def _shapes(case: Mismatches) -> Suspect | None:
    if not (names := case.names(MismatchKind.SHAPE)):
        return None
    return Suspect(
        Cause.INITIAL_STATE,
        f"The model and the {case.source} have different shapes for {listed(names)}.",
        "Build the model with the configuration that the checkpoint was saved from. Name tensors "
        "that were resized on purpose in ignore=.",
    )


def _no_values(case: Mismatches) -> Suspect | None:
    if not (names := case.names(MismatchKind.NO_VALUES)):
        return None
    return Suspect(
        Cause.INITIAL_STATE,
        f"The model has no memory for {listed(names)}, so nothing was loaded there.",
        "Load into a lazy module before verifying it. On the meta device, call "
        "model.to_empty(device=...) before loading, or load_state_dict(..., assign=True).",
    )


def _pieces(case: Mismatches) -> Suspect | None:
    if not (first := case.first(MismatchKind.PIECES)):
        return None
    return Suspect(
        Cause.INITIAL_STATE,
        f"The ranks do not hold all of {printable(first.name)} once: {first.words}.",
        "Pass every piece, each as a LocalShard with its offset in the whole tensor, and call "
        "verify on all ranks that hold one.",
    )


def _swapped(case: Mismatches) -> Suspect | None:
    if not (first := case.first(MismatchKind.SWAPPED)):
        return None
    return Suspect(
        Cause.INITIAL_STATE,
        f"Tensors were swapped: {printable(first.name)} holds {first.words}.",
        "Check how the loader maps names, and the order of the parts of a fused tensor.",
    )


def _reordered(case: Mismatches) -> Suspect | None:
    if not (names := case.names(MismatchKind.REORDERED)):
        return None
    return Suspect(
        Cause.INITIAL_STATE,
        f"The right values are probably there, but in another order, in {listed(names)}.",
        "Look for shards that went to the wrong ranks, swapped halves, interleaved heads or a "
        "transpose.",
    )


def _stale(case: Mismatches) -> Suspect | None:
    if not (names := case.names(MismatchKind.STALE)):
        return None
    return Suspect(
        Cause.STALE_GATHERED_WEIGHTS,
        f"The shards of {listed(names)} hold the {case.source}'s values, but FSDP has kept a "
        "gathered copy with other values, which the next forward pass will use.",
        "Call model.reshard() before you write to the weights in place. With FSDP1, call "
        "model._handle.reshard(True).",
    )


def _hyperparameters(case: Mismatches) -> Suspect | None:
    if any(mismatch.kind is not Kind.HYPERPARAMETER for mismatch in case.mismatches):
        return None
    evidence = f"The tensors match, but {case.mismatches[0].words}."
    return Suspect(Cause.HYPERPARAMETERS, evidence, RESTORE_HYPERPARAMETERS)


def _optimizer(case: Mismatches) -> Suspect | None:
    if any(mismatch.kind in WEIGHTS for mismatch in case.mismatches):
        return None
    if all(mismatch.how is MismatchKind.NOT_SAVED for mismatch in case.mismatches):
        return Suspect(
            Cause.OPTIMIZER_STATE,
            f"The weights match, but optimizer state is missing from the {case.source}.",
            f"Make the {case.source} with the optimizer's state, or verify without optimizer=.",
        )
    return Suspect(
        Cause.OPTIMIZER_STATE,
        "The weights match, but the optimizer's state was not restored, or has changed since.",
        "Load the optimizer's state on every rank, after wrapping the model. A distributed "
        "checkpoint fills only the keys that it is given, so use get_state_dict and "
        "set_state_dict.",
    )


def _missing(case: Mismatches) -> Suspect | None:
    sides = {case.source: MismatchKind.NOT_SAVED, "model": MismatchKind.NOT_HELD}
    lacks = {side: [n for n in case.names(how) if not is_state(n)] for side, how in sides.items()}
    if not (words := [f"from the {side}: {listed(n)}" for side, n in lacks.items() if n]):
        return None
    return Suspect(
        Cause.INITIAL_STATE,
        f"Tensors are missing {'; and '.join(words)}.",
        "Look for a tensor that the save or the load skipped or renamed. Name tensors that are "
        "left out on purpose in ignore=.",
    )


def _single_element(case: Mismatches) -> Suspect | None:
    first, *others = case.mismatches
    if others or first.index is None or first.elements < MIN_ELEMENTS:
        return None
    host = printable(case.results[case.wrong[0]].info.host)
    return Suspect(
        Cause.SINGLE_ELEMENT,
        f"Only element {list(first.index)} of {printable(first.name)} differs, on "
        f"{spell(case.wrong)} ({host}).",
        "Load again. If no code writes that element and the difference comes back, test that "
        "host's memory and its copy of the file.",
    )


def _rounded(case: Mismatches) -> Suspect | None:
    # Tiny tensors can be rounded too, with too few changed elements to show it.
    telling = [m for m in case.mismatches if m.how is MismatchKind.ROUNDED or m.index is None]
    if not telling or any(m.how is not MismatchKind.ROUNDED for m in telling):
        return None
    return Suspect(
        Cause.INITIAL_STATE,
        f"The difference is one of precision: {telling[0].words}.",
        "Look for a cast between the model and the file, such as half(), to(dtype) or a "
        "loader's dtype argument.",
    )


def _buffers(case: Mismatches) -> Suspect | None:
    if any(mismatch.kind is not Kind.BUFFER for mismatch in case.mismatches):
        return None
    return Suspect(
        Cause.BUFFER_DRIFT,
        "The parameters match, and only buffers differ.",
        "Load the buffers too, and verify before a forward pass in training mode updates them. "
        "Name buffers that are rank-local on purpose in ignore=.",
    )


def _some_ranks(case: Mismatches) -> Suspect | None:
    if not case.right:
        return None
    return Suspect(
        Cause.INITIAL_STATE,
        f"The {case.source}'s values are on {spell(case.right)}, but not on {spell(case.wrong)}.",
        "Load on every rank, or before wrapping in DDP, which copies rank 0's weights only when it "
        "is built. FSDP does not copy them by default: there, load or seed all ranks alike. "
        "If you have just saved, the replicas differed and the file has only one.",
    )


def _nobody(case: Mismatches) -> Suspect:
    differing = max(result.differing for result in case.results.values())
    who = "The model does not hold" if len(case.results) == 1 else "No rank holds"
    return Suspect(
        Cause.INITIAL_STATE,
        f"{who} the {case.source}'s values in {counted(differing, 'tensor')}: they were not "
        "loaded or not saved, or something has changed the model since.",
        "After a load or a transfer, look for keys that were skipped, which load_state_dict "
        "reports only with strict=True, and verify before any initialisation or step. After a "
        "save, the file may be at fault: check that it is the one just written, and complete.",
    )


_RULES: tuple[Callable[[Mismatches], Suspect | None], ...] = (
    _shapes,
    _no_values,
    _pieces,
    _swapped,
    _reordered,
    _missing,
    _single_element,
    _stale,
    _hyperparameters,
    _optimizer,
    _rounded,
    _buffers,
    _some_ranks,
)
