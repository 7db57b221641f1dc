"""Histories that are made up row by row, and compared without any process."""

import random
import struct
from dataclasses import replace

import pytest

from ddpwatch.core import codec
from ddpwatch.core import step_history as row
from ddpwatch.core.options import Options
from ddpwatch.core.ranks import Group, ranks_of, replicas_of
from ddpwatch.core.records import GroupInfo, RankInfo, SyncMechanism, digest_of
from ddpwatch.core.step_history import (
    Anchor,
    HistoryHeader,
    Sentinel,
    SentinelLink,
    Setting,
    StepHistory,
)
from ddpwatch.fingerprints.samples import RowMemory
from ddpwatch.sampling.history.ring import StepRing
from ddpwatch.sampling.records import last_check, sends_details
from ddpwatch.sampling.schedule import StepCounter
from ddpwatch.verdict.dating import HistoryComparison
from ddpwatch.verdict.last_check import LastComparison
from ddpwatch.verdict.onset import Scope
from ddpwatch.verdict.results import GroupState, VerdictContext

KEY, GOOD = 7, 100
STATE = GroupState(last_good=GOOD, exact=True)
CONTEXT = VerdictContext(Options())


def token(*values):
    return (hash(values) % 2**60) << row.FLAG_BITS | row.NON_ZERO | 1


def header(sync=SyncMechanism.WRAPPER):
    link = SentinelLink(KEY, "w", sync, counted=True)
    setting = Setting("param_groups[0].lr", (Anchor(KEY, "w"),))
    return HistoryHeader((Sentinel("w", (link,), 0),), (setting,))


def counter_after(iterations, *, skips=(), sends=(), clips=(), rates=(), noise=(), sync=None):
    """A rank whose one weight depends on all that went into its updates."""
    counter, memory = StepCounter(100), RowMemory()
    counter.ring = StepRing(memory, header(*filter(None, [sync])), 0, 1)
    weight = collectives = 0
    for iteration in range(1, iterations + 1):
        collectives += 2 + (iteration in sends)
        if iteration in skips:
            continue
        counter.steps += 1
        gradient, rate = token(iteration, iteration in clips), 0.5 if iteration in rates else 1.0
        entering, weight = weight, hash((weight, gradient, rate, iteration in noise))
        words = {row.STEP: counter.steps, row.COLLECTIVES: 1 + collectives, row.STEPPED: 1}
        words |= {row.BEFORE_UPDATE: 3, row.IN_BACKWARD: 3, row.GRADIENT: gradient}
        words |= {row.ENTERING: token(entering), row.LEAVING: token(weight)}
        words[row.SETTINGS] = int.from_bytes(struct.pack("<d", rate), "little")
        for word, value in words.items():
            memory.words[memory.start_of(counter.steps) + word] = value
    return counter


def dated(*counters):
    histories = {r: each.ring.history(each.steps, 10**9) for r, each in enumerate(counters)}
    scope, cohorts = Scope(KEY, GOOD, 50), [ranks_of([rank]) for rank in histories]
    found = HistoryComparison(cohorts, histories, scope, STATE, CONTEXT).first_bad_step()
    return found and (found.onset.step, [str(each.cause) for each in found.diagnosis.proven])


def at_the_end(counters, state=STATE):
    """Returns the result if it is a divergence."""
    group = Group(KEY, ranks_of(range(len(counters))))
    info = RankInfo("", 100, groups=(GroupInfo(group, True, 1),))
    lasts = {rank: last_check(rank, info, each, GOOD, None) for rank, each in enumerate(counters)}
    comparison = LastComparison(lasts, dict.fromkeys(lasts, info), CONTEXT)
    result = comparison.compare(*comparison.checks(), state)
    return result if result.status == "diverged" else None


@pytest.mark.parametrize("seed", range(20))
def test_the_first_of_any_faults_is_found_whatever_else_shifts_the_counts(seed):
    chance = random.Random(seed)
    causes = {"skips": "skipped_step", "clips": "gradients_modified", "rates": "hyperparameters"}
    steps = sorted(chance.sample(range(101, 190, 3), 3))
    kinds, plans = chance.choices(list(causes), k=3), [{}, {}, {}]
    for step, kind in zip(steps, kinds, strict=True):
        chance.choice(plans).setdefault(kind, set()).add(step)
    chance.choice(plans)["sends"] = {chance.randrange(3, 190, 3) for _ in range(3)}
    counters = [counter_after(200, **plan) for plan in plans]
    assert dated(*counters) == (steps[0], [causes[kinds[0]]])
    assert at_the_end(counters).first_bad == steps[0]


@pytest.mark.parametrize("seed", range(10))
def test_ranks_that_end_anywhere_with_any_counts_raise_no_alarm(seed):
    chance = random.Random(seed)
    sends = [set(chance.sample(range(1, 150), chance.randrange(40))) for _ in range(3)]
    assert (
        at_the_end([counter_after(chance.randrange(101, 150), sends=each) for each in sends])
        is None
    )


def test_a_fault_that_the_ring_has_forgotten_gets_no_step():
    healthy = counter_after(2300)
    assert dated(healthy, counter_after(2300, rates=range(150, 2301))) is None
    assert dated(healthy, counter_after(2300, clips={2000})) == (2000, ["gradients_modified"])
    result = at_the_end([healthy, counter_after(2300, clips={150})])
    assert (result.status, result.suspects[0].cause, result.first_bad) == (
        "diverged",
        "unknown",
        None,
    )


def test_a_setting_that_differs_right_after_unrecorded_steps_gets_no_step():
    def shard(rates):
        """It has no weights to compare, and a new optimizer made steps 140 to 149 unwatched."""
        counter = counter_after(200, rates=rates)
        ring = counter.ring = replace(counter.ring, header=replace(header(), sentinels=()))
        for step in range(140, 150):
            for word in range(row.STEP + 1, ring.header.row_words):
                ring.memory.words[ring.memory.start_of(step) + word] = 0
        return counter

    assert dated(shard(()), shard(range(140, 201))) is None
    assert dated(shard(()), shard(range(151, 201))) == (151, ["hyperparameters"])


def test_a_difference_without_a_differing_input_has_a_step_but_no_proven_cause():
    assert dated(counter_after(200), counter_after(200, noise={150})) == (150, [])


def test_tensor_parallel_replicas_need_a_cause_for_an_alarm_at_the_end():
    def result(**fault):
        return at_the_end([counter_after(150, sync=SyncMechanism.MESH, **f) for f in ({}, fault)])

    assert result(clips={120}) is None  # It may be rounding.
    assert result(rates={120}).first_bad == 120


@pytest.mark.parametrize("state", [replace(STATE, exact=False), replace(STATE, diverged=True)])
def test_replicas_that_differed_at_the_last_check_get_no_further_alarm(state):
    assert at_the_end([counter_after(150), counter_after(150, clips={120})], state) is None


def test_a_rank_that_sends_no_history_is_found_by_its_last_step():
    healthy, faulty = counter_after(150), counter_after(150, clips={120})
    late, early = (
        at_the_end([faulty if r == odd else healthy for r in range(40)]) for odd in (33, 3)
    )
    assert (list(late.outliers), late.first_bad) == ([33], None)
    assert (list(early.outliers), early.first_bad) == ([3], 120)
    assert [len(cohort) for cohort in early.findings[0].cohorts] == [39, 1]


def test_a_gpu_that_is_still_in_the_last_update_raises_no_alarm():
    healthy, behind = counter_after(150), counter_after(150)
    behind.ring.memory.words[behind.ring.memory.start_of(150) + row.LEAVING] = 0
    assert at_the_end([behind if rank in (3, 33) else healthy for rank in range(40)]) is None
    assert at_the_end([behind if rank == 33 else healthy for rank in range(40)]) is None


def test_few_ranks_of_a_large_job_send_their_histories():
    def info(rank):
        groups = range(rank - rank % 64, rank - rank % 64 + 64), range(rank % 64, 4096, 64)
        return RankInfo("", 100, groups=[GroupInfo(replicas_of(each), True, 1) for each in groups])

    senders = [rank for rank in range(4096) if sends_details(rank, info(rank))]
    assert senders == [*range(16), 64, 128, 192]


def test_no_history_is_sent_if_a_check_has_covered_the_last_step():
    info = RankInfo("", 100, groups=(GroupInfo(Group(KEY, (0, 1)), True, 1),))
    last = last_check(0, info, counter_after(GOOD), GOOD, None)
    assert (last.step, last.digests, last.details) == (GOOD, (digest_of({}),), None)


def test_a_damaged_history_is_refused():
    good = counter_after(3).ring.history(3, 3)
    assert len(codec.decode(StepHistory, codec.encode(good)).rows()) == 3
    crowded = replace(good.header, sentinels=good.header.sentinels * 99)
    huge = StepHistory.of(good.header, [bytes(8 * good.header.row_words)] * 5000)
    damaged = [replace(good, packed=good.packed[:-9]), replace(good, packed=b"text"), huge]
    for history in (*damaged, replace(good, header=crowded), StepHistory.of(good.header, [b"12"])):
        with pytest.raises(ValueError):
            history.rows()
