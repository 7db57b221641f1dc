"""The line that is logged at the end, so that silence is not taken for health."""

from ddpwatch.core.message import shown_step, spell_trend
from ddpwatch.core.ranks import spell
from ddpwatch.core.report import IN_GATHERS, Report, Status
from ddpwatch.core.text import counted, spell_share
from ddpwatch.outputs.history import History
from ddpwatch.outputs.state import MonitorState

_NO_STEP = (
    "no step was seen, so all training went unchecked. Give attach() the optimizer, or call "
    "monitor.step() after each update"
)
_ORPHANED = (
    ". The optimizer was freed, so further training is NOT CHECKED; to follow a new optimizer, "
    "keep the monitor that attach() returns"
)


def closing_line(state: MonitorState, history: History, *, orphaned: bool) -> str:
    last, latest = history.last_compared, history.latest
    steps = max(state.steps, latest.step if latest else 0)
    if last is None:
        unchecked = f"{counted(steps, 'step')} went unchecked"
        share = spell_share((latest and latest.coverage) or 0)
        text = (
            f"no parameter was compared ({share} of the model); {unchecked if steps else _NO_STEP}"
        )
    elif last.from_history:
        text = f"the replicas differed as step {shown_step(last)}, the job's last, ended"
    elif steps == 0:
        text = f"{_result(last, history)}; {_NO_STEP}"
    else:
        unchecked = counted(max(steps - last.step, 0), "later step")
        text = f"{_result(last, history)}; {unchecked} went unchecked (every={state.every})"
    if latest and latest.warning_codes:
        text += f"; warnings in force: {', '.join(latest.warning_codes)}"
    return text + _ORPHANED * orphaned


def _result(last: Report, history: History) -> str:
    which = "the last check" if last is history.latest else "the last conclusive check"
    at = f"at step {shown_step(last)}, {which} ({spell_share(last.coverage or 0)} of the model)"
    if (incident := history.incident) and incident.cause in IN_GATHERS:
        return f"{incident.cause} at step {shown_step(incident)}, and no later gather was checked"
    if incident or last.status is Status.DIVERGED:
        trend = f", and the drift is {spell_trend(incident)}" if incident and incident.trend else ""
        return f"the replicas still differ {at}{trend}"
    return f"in sync {at}" + f", without {spell(last.missing_ranks)}" * bool(last.missing_ranks)
