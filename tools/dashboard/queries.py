"""The dashboard's PromQL. It needs no recording rule, so it works without rules.yml."""

FILTER = 'job=~"$job", instance=~"$instance", run=~"$run"'

ENDED, IN_SYNC, WARNED, NOT_COMPARED, RANKS_MISSING, STALLED = range(6)
WRONG_COMPUTATION, FAILED_RESUME, NON_FINITE, DIVERGED = range(6, 10)


def now(metric: str, matcher: str = "") -> str:
    return f"ddpwatch_{metric}{{{', '.join(filter(None, (matcher, FILTER)))}}}"


def last(metric: str, matcher: str = "") -> str:
    """A job that raised is gone by the time that someone looks, so tables span the time range."""
    return f"last_over_time({now(metric, matcher)}[$__range])"


_EXPORTED = now("export_timestamp_seconds")

# A Pushgateway or a textfile keeps a dead job's last values forever, so every query is limited
# to one of these. `changes` keeps a live job in when its host's clock is behind.
FRESH = f"(time() - {_EXPORTED} < 180 or changes({_EXPORTED}[3m]) > 0)"
RUNNING = f"({now('running')} == 1 and {FRESH})"
IN_RANGE = f"(time() - {last('export_timestamp_seconds')} < $__range_s or {FRESH})"


def per_job(expression: str, *labels: str, among: str = IN_RANGE) -> str:
    """Keeps `labels`, and puts those that tell monitors apart into one, `name`."""
    kept = f"({expression}) and on (job, instance, run, monitor) {among}"
    joined = f'label_join({kept}, "name", " ", "instance", "run")'
    numbered = f'label_join({joined}, "name", "#", "name", "monitor")'
    trimmed = f'label_replace({numbered}, "name", "$1", "name", "(.*?)[ #]*")'
    return f"max by ({', '.join(('name', *labels))}) ({trimmed})"


def status(*, over_range: bool) -> str:
    """The worst thing that is true of each job. Only damage to the weights outlives the job."""
    read = last if over_range else now
    unproven = now("last_check_status", 'status=~"inconclusive|nothing_to_compare"')
    wrong = read("warning", 'code="wrong_computation"')
    overdue = (
        f"{_EXPORTED} - {now('last_check_timestamp_seconds')}"
        f" > 3 * {now('check_interval_seconds')} + 600"
    )
    cases = {
        DIVERGED: f"{read('diverged')} == 1",
        NON_FINITE: f"{read('non_finite_tensors')} > 0",
        FAILED_RESUME: f"{read('failed_resume')} == 1",
        WRONG_COMPUTATION: f"sum without (code) ({wrong}) > 0",
        STALLED: f"{overdue} and {RUNNING}",
        RANKS_MISSING: f"{now('missing_ranks')} > 0 and {RUNNING}",
        NOT_COMPARED: f"(sum without (status) ({unproven}) > 0 or {now('last_check_step')} < 0)"
        f" and {RUNNING}",
        WARNED: f"sum without (code) ({now('warning')}) > 0 and {RUNNING}",
        IN_SYNC: RUNNING,
        ENDED: read("running"),
    }
    return " or ".join(f"0 * ({test}) + {code}" for code, test in cases.items())


def increase(metric: str) -> str:
    """Counts in the time range, with those that a job had made before its first scrape."""
    began_in_range = f"time() - {last('attach_timestamp_seconds')} < $__range_s"
    return (
        f"round(increase({now(metric)}[$__range])) > {last(metric)}"
        f" or ({last(metric)} and on (job, instance, run, monitor) {began_in_range})"
        f" or round(increase({now(metric)}[$__range]))"
    )


def rate(metric: str) -> str:
    return f"rate({now(metric)}[$__rate_interval])"


CAUSES = f"max_over_time({now('cause')}[$__range]) == 1"
# Under FSDP an incident may end at the next check, while its updates stay in the weights.
FIRST_BAD_STEP = f"max_over_time({now('first_bad_step')}[$__range])"

# Over the job's whole life: one check can be further apart from the next than a rate's window.
_LIFETIME = f"({last('export_timestamp_seconds')} - {last('attach_timestamp_seconds')} > 0)"
OVERHEAD = f"{last('training_thread_seconds_total')} / {_LIFETIME}"
