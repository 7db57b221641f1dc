"""The line that is logged at the end, so that silence is not taken for health."""

from collections.abc import Iterator

from ddpwatch.core.message import restart_advice, shown_step, spell_non_finite, spell_trend
from ddpwatch.core.ranks import spell
from ddpwatch.core.report import IN_GATHERS, Report, Status
from ddpwatch.core.text import counted, listed, spell_share
from ddpwatch.core.warnings import SET_UP, WarningCode
from ddpwatch.outputs.history import History
from ddpwatch.outputs.state import MonitorState

_NO_STEP = (
    "no step was seen, so all training went unchecked. Give attach() the optimizer, or call "
    "monitor.step() after each update"
)


def closing_line(state: MonitorState, history: History) -> str:
    """It leads with the worst thing that is in force, and so with "in sync" only if none is."""
    latest = history.latest or Report(Status.INCONCLUSIVE, 0)
    faults, codes = list(_faults(history)), latest.warning_codes
    warned = [f"warnings in force: {', '.join(codes)}"] * bool(codes)
    checks = [*_doubts(history), _checked(state, history)]
    leads = any(code not in SET_UP for code in codes)
    parts = [*faults, *warned, *checks] if leads else [*faults, *checks, *warned]
    if fault := history.incident or history.non_finite or history.damage:
        parts.append(restart_advice(fault))
    elif latest.status is Status.INCONCLUSIVE and latest.findings:
        parts.append(f"if the script did not change them, {restart_advice(latest)}")
    elif history.incidents:
        parts.append(f"{counted(history.incidents, 'earlier incident')} ended")
    return "; ".join(parts)


def _faults(history: History) -> Iterator[str]:
    if incident := history.incident:
        at = f"at step {shown_step(incident)}"
        if incident.from_history:
            yield f"the replicas differed as step {shown_step(incident)}, the job's last, ended"
        elif incident.cause in IN_GATHERS:
            yield f"{incident.cause} {at}, and no later gather was checked"
        else:
            trend = f", and the drift is {spell_trend(incident)}" if incident.trend else ""
            yield f"the replicas still differ {at}{trend}"
    if broken := history.non_finite:
        where = spell_non_finite(broken) if broken.non_finite else "NaN or Inf in the weights"
        yield f"{where} at step {shown_step(broken)}"
    if (damage := history.damage) and not incident:
        yield f"{damage.cause} at step {shown_step(damage)}, and its updates were not undone"


def _doubts(history: History) -> Iterator[str]:
    latest, code = history.latest, WarningCode.HYPERPARAMETERS_DIFFER
    if latest and history.had_unequal_settings and code not in latest.warning_codes:
        yield f"an earlier warning: {code}"
    if latest and latest.status is Status.INCONCLUSIVE and history.last_compared:
        if names := [finding.name for finding in latest.findings]:
            yield f"the ranks ended with different values of {listed(names)}"
        else:
            without = f", without {spell(latest.missing_ranks)}" * bool(latest.missing_ranks)
            yield f"the last check was inconclusive{without}"


def _checked(state: MonitorState, history: History) -> str:
    last, latest = history.last_compared, history.latest
    steps = max(state.steps, latest.step if latest else 0)
    if last is None:
        unchecked = f"{counted(steps, 'step')} went unchecked"
        share = spell_share((latest and latest.coverage) or 0)
        return (
            f"no parameter was compared ({share} of the model); {unchecked if steps else _NO_STEP}"
        )
    unchecked = f"{counted(max(steps - last.step, 0), 'later step')} went unchecked"
    unchecked = f"{unchecked} (every={state.every})" if steps else _NO_STEP
    if not last.healthy:
        return unchecked
    which = "the last check" if last is latest else "the last conclusive check"
    share = f"{spell_share(last.coverage or 0)} of the model"
    without = f", without {spell(last.missing_ranks)}" * bool(last.missing_ranks)
    return f"in sync at step {shown_step(last)}, {which} ({share}){without}; {unchecked}"
