"""An error on one rank reaches all, in each blocking call, and the group stays usable.

One job on three ranks runs every scene. test_check.py has the scenes of `check`.
"""

import contextlib
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ddpwatch
from ddpwatch import Status
from ddpwatch.compat.world import current_world
from ddpwatch.transport.collectives import open_transport
from ddpwatch.transport.together import RankFailedError, describe_failures, together
from tests.ranks import run_ranks
from tests.training import adam, network, train, weights

MANIFESTS, VERIFY = "ddpwatch.manifests.collective", "ddpwatch.verification.collective"
COPYING, VALUES = "ddpwatch.repair.copying", "ddpwatch.repair.nested_values"

# By scene: the function that raises, and the rank on which it does.
MANIFEST_FAULTS = {
    "reading": (f"{MANIFESTS}.contributions", 1),
    "reading on the root": (f"{MANIFESTS}.contributions", 0),
    "splitting into rounds": (f"{MANIFESTS}.wire.pack", 2),
    "assembling": (f"{MANIFESTS}.assemble", 1),
}
VERIFY_FAULTS = {
    "arguments": (f"{VERIFY}.require_optimizers", 1),
    "reading": (f"{VERIFY}.contributions", 2),
    "between the exchanges": (f"{VERIFY}.requests", 1),
    "comparing": (f"{VERIFY}.ByFingerprints", 0),
}
RESYNC_FAULTS = {
    "preparing": (f"{COPYING}._route", 1),
    "listing the tensors": ("ddpwatch.layout.LayoutTracker.live", 0),
    "a failed GPU": ("ddpwatch.fingerprints.wait_for_devices", 2),
    "collecting on the source": (f"{COPYING}._weights", 2),
    "allocating on a receiver": (f"{VALUES}._tensor", 0),
    "storing on a receiver": (f"{COPYING}._update_groups", 1),
    "master weights": (f"{COPYING}._update_masters", 0),
}


class Raised(NamedTuple):
    kind: type
    text: str


def boom(*_):
    raise OSError("boom")


def broken(target, rank):
    here = rank == dist.get_rank()
    return mock.patch(target, side_effect=OSError("boom")) if here else contextlib.nullcontext()


def attempt(call, *arguments, **options):
    try:
        return call(*arguments, **options)
    except Exception as error:
        return Raised(type(error), str(error))
    finally:
        dist.all_reduce(ones := torch.ones(1))
        assert ones.item() == 3


def steps(rank):
    transport, errors = open_transport(current_world(), None, []), []

    def step(work, decide=lambda gathered: repr(tuple(gathered)).encode(), **options):
        return attempt(together, transport, work, decide, **options)

    def own():
        return b"%d" % rank

    uneven = boom if rank == 1 else own
    yield "work fails", step(uneven)
    yield "decide fails", step(own, boom)
    yield "both fail", step(uneven, boom, on_error=lambda _: None)
    yield "tolerated", (step(uneven, on_error=errors.append), list(map(str, errors)))
    yield "other senders", step(uneven, senders=[2, 0, 2])
    yield "a sender fails", step(uneven, senders=[1, 2])
    yield "healthy", step(own)


def manifests():
    torch.manual_seed(0)
    model = network()
    saved = ddpwatch.manifest(model)
    with mock.patch(f"{MANIFESTS}.round_bytes", return_value=1000):
        for scene, fault in MANIFEST_FAULTS.items():
            with broken(*fault):
                yield f"manifest, {scene}", attempt(ddpwatch.manifest, model)
    yield "manifest afterwards", ddpwatch.manifest(model) == saved
    for scene, fault in VERIFY_FAULTS.items():
        with broken(*fault):
            yield f"verify, {scene}", attempt(ddpwatch.verify, model, saved)
    with broken(f"{MANIFESTS}.assemble", 0):
        yield "verify, assembling", attempt(ddpwatch.verify, model, saved)
    with broken(f"{VERIFY}.answer", 0):
        yield "verify, deciding", attempt(ddpwatch.verify, model, saved)
        with broken(*VERIFY_FAULTS["arguments"]):
            yield "verify, arguments and deciding", attempt(ddpwatch.verify, model, saved)
    yield "verify afterwards", ddpwatch.verify(model, saved).status


def resyncs(rank):
    """No process group has just the two replicas of the last layer, so they use `send`."""
    torch.manual_seed(0)
    model = network()
    optimizer = adam(model)
    replicas = {"2.*": [0, 2] if rank != 1 else [1]}
    train(model, optimizer, 1, stream=0)
    monitor = ddpwatch.attach(model, optimizer, replicas=replicas, report_dir=None)

    def resync(source=2):
        model[0].bias.data += rank
        before = weights(model)
        return attempt(monitor.resync, source), weights(model) == before

    for scene, fault in RESYNC_FAULTS.items():
        with broken(*fault):
            yield f"resync, {scene}", resync()
    yield "resync, other sources", resync(0 if rank else 1)
    yield "resync, bad source", resync("2" if rank == 1 else 2)
    yield "resync afterwards", resync()[0].status
    monitor.detach()


def job(rank):
    seen = {"group": dict(steps(rank))} | dict(manifests()) | dict(resyncs(rank))
    with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"):
        return seen | {"store": dict(steps(rank))}


@pytest.fixture(scope="module")
def ranks():
    return [rank.value for rank in run_ranks(job, 3)]


@pytest.fixture(params=["group", "store"])
def step(ranks, request):
    return lambda scene: [seen[request.param][scene] for seen in ranks]


def test_every_rank_gets_the_decision(step):
    assert step("healthy") == [b"({0: b'0', 1: b'1', 2: b'2'}, {})"] * 3
    assert step("other senders") == [b"({0: b'0', 2: b'2'}, {})"] * 3


@pytest.mark.parametrize("scene", ["work fails", "a sender fails"])
def test_a_failed_rank_raises_its_error_and_the_others_name_it(step, scene):
    named = RankFailedError, "OSError: boom (on rank 1)"
    assert step(scene) == [named, (OSError, "boom"), named]


@pytest.mark.parametrize("scene", ["decide fails", "both fail"])
def test_all_ranks_raise_if_the_root_cannot_decide(step, scene):
    assert step(scene) == [(RankFailedError, "OSError: boom (on rank 0)")] * 3


def test_with_on_error_the_root_decides_without_the_failed_rank(step):
    decision = b"({0: b'0', 2: b'2'}, {1: 'OSError: boom'})"
    assert step("tolerated") == [(decision, []), (decision, ["boom"]), (decision, [])]


def test_only_the_first_causes_are_quoted():
    assert describe_failures(dict(enumerate("abacde"))) == (
        "a (on ranks 0, 2); b (on rank 1); c (on rank 3); other trouble on ranks 4, 5"
    )


def assert_raised_on_all(outcomes, failed, kind):
    assert outcomes.pop(failed) == (OSError, "boom")
    for outcome in outcomes:
        assert outcome.kind is kind and f"OSError: boom (on rank {failed})" in outcome.text


@pytest.mark.parametrize("scene", MANIFEST_FAULTS)
def test_manifest_raises_on_every_rank(ranks, scene):
    outcomes = [seen[f"manifest, {scene}"] for seen in ranks]
    assert_raised_on_all(outcomes, MANIFEST_FAULTS[scene][1], ValueError)


@pytest.mark.parametrize("scene", VERIFY_FAULTS)
def test_verify_is_inconclusive_without_a_rank(ranks, scene):
    reports, failed = [seen[f"verify, {scene}"] for seen in ranks], VERIFY_FAULTS[scene][1]
    if scene == "arguments":
        assert reports.pop(failed) == (OSError, "boom")
    assert all(report == reports[0] for report in reports)
    assert (reports[0].status, reports[0].missing_ranks) == (Status.INCONCLUSIVE, (failed,))
    assert reports[0].warnings[0] == f"rank {failed} could not compare: OSError: boom"


@pytest.mark.parametrize("scene", ["assembling", "deciding", "arguments and deciding"])
def test_verify_is_inconclusive_if_the_root_fails_for_all(ranks, scene):
    first, middle, last = (seen[f"verify, {scene}"] for seen in ranks)
    assert (middle, last) == ((OSError, "boom") if "arguments" in scene else first, first)
    assert first.status is Status.INCONCLUSIVE
    assert "OSError: boom (on rank 0)" in first.warnings[-1]


@pytest.mark.parametrize("scene", RESYNC_FAULTS)
def test_resync_raises_on_every_rank(ranks, scene):
    outcomes = [seen[f"resync, {scene}"][0] for seen in ranks]
    assert_raised_on_all(outcomes, RESYNC_FAULTS[scene][1], RuntimeError)


@pytest.mark.parametrize("scene", ["preparing", "other sources", "collecting on the source"])
def test_resync_changes_no_weight_unless_the_source_sent_it(ranks, scene):
    assert all(seen[f"resync, {scene}"][1] for seen in ranks)


def test_resync_needs_the_same_source_on_every_rank(ranks):
    for seen in ranks:
        raised, _ = seen["resync, other sources"]
        assert "the same source; got 1 on rank 0, 0 on ranks 1, 2" in raised.text


def test_a_bad_source_on_one_rank_leaves_no_other_waiting(ranks):
    raised = [seen["resync, bad source"][0] for seen in ranks]
    assert [each.kind for each in raised] == [RuntimeError, TypeError, RuntimeError]
    assert "source must be a global rank; got '2' (on rank 1)" in raised[0].text


def test_each_call_works_after_its_faults(ranks):
    for seen in ranks:
        assert seen["manifest afterwards"]
        assert seen["verify afterwards"] is seen["resync afterwards"] is Status.IN_SYNC
