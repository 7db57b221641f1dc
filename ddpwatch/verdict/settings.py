"""Hyperparameters that differ where no difference between replicas shows it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from ddpwatch.core import hyperparameters
from ddpwatch.core.detail import Detail, NamedValue, ShardSettings
from ddpwatch.core.report import Finding, Kind
from ddpwatch.verdict.cohorts import Cohorts, column
from ddpwatch.verdict.results import GroupCheck


def differ(check: GroupCheck) -> bool:
    return len({digest.settings for digest in check.digests.values()}) > 1


def of_replicas(check: GroupCheck, details: Mapping[int, Detail]) -> tuple[Finding, ...]:
    cohorts = Cohorts(check, details, lambda digest: digest.settings)
    tables = [{named.name: named for named in d.header.settings} for d in cohorts.details]
    found = (_finding(cohorts, Kind.HYPERPARAMETER, held) for held in column(tables).values())
    return tuple(filter(None, found))


def of_shards(cohorts: Cohorts) -> list[Finding]:
    """Tensor by tensor, since ranks may number their parameter groups differently."""
    tables = [{n: s for s in d.header.shards for n in s.tensors} for d in cohorts.details]
    alike = {tuple(map(id, held)): (name, held) for name, held in column(tables).items()}
    findings = (each for name, held in alike.values() for each in _of_tensor(cohorts, name, held))
    return list({finding.name: finding for finding in findings}.values())


def _of_tensor(
    cohorts: Cohorts, name: str, held: Sequence[ShardSettings | None]
) -> Iterator[Finding]:
    tables = [_by_key(each.hyperparameters if each else ()) for each in held]
    for values in column(tables).values():
        yield from filter(None, [_finding(cohorts, Kind.HYPERPARAMETER, values)])
    steps = [each.step if each else None for each in held]
    yield from filter(None, [_finding(cohorts, Kind.OPTIMIZER_STATE, steps, f"{name}.")])


def _by_key(values: Iterable[NamedValue]) -> dict[str, NamedValue]:
    return {hyperparameters.key_of(named.name): named for named in values}


def _finding(
    cohorts: Cohorts, kind: Kind, held: Sequence[NamedValue | None], prefix: str = ""
) -> Finding | None:
    if (split := cohorts.split(held, hyperparameters.comparable)) is None:
        return None
    texts = tuple(named.text for named in split.held)
    values = texts if all(texts) else ()
    return Finding(kind, prefix + split.held[0].name, split.cohorts, values=values)
