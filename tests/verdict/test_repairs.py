"""The refusals of a repair that real ranks show only with timeouts. See tests/recovery/ too."""

from dataclasses import replace

import pytest

from ddpwatch.core.ranks import ranks_of
from ddpwatch.core.records import RankInfo
from ddpwatch.verdict.repairs import with_repair
from ddpwatch.verdict.results import Participants, Verdict
from tests.metrics import states

FLIP = states.diverged().incident
SOUND, NAN = RankInfo("host", 1), RankInfo("host", 1, non_finite=("head.weight",))


@pytest.mark.parametrize(
    ("infos", "changes", "reason"),
    [
        ([SOUND] * 4, {}, None),
        ([SOUND] * 3 + [NAN], {}, None),
        ([NAN] * 4, {}, "NaN or Inf has spread to other ranks"),
        ([SOUND] * 4, {"missing_ranks": ranks_of([4])}, "rank 4 took no part in the check"),
        ([SOUND] * 4, {"unexamined_ranks": ranks_of([2])}, "no majority of the replicas agrees"),
    ],
)
def test_a_flip_on_rank_3(infos, changes, reason):
    participants = Participants(200, dict(enumerate(infos)), dict.fromkeys(range(4), "host"))
    verdict = with_repair(Verdict(replace(FLIP, **changes)), participants, set())
    assert (verdict.report.not_repaired, verdict.repair_from) == (reason, None if reason else 0)
