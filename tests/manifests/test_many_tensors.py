"""What keeps a manifest of many tensors cheap: shared forms, packed tables, no collection."""

import gc

import pytest
import torch

import ddpwatch
from ddpwatch.layout.model_tensors import held_tensors
from ddpwatch.manifests import wire
from ddpwatch.manifests.assembly import Contribution, WholeTensor, assemble
from ddpwatch.manifests.contributions import ToRead, contributions


def read(tensors):
    return contributions([ToRead(each, each.names, None) for each in held_tensors(tensors, [0])])


def like_tensors():
    return {name: torch.full((3, 5), float(n)) for n, name in enumerate("abc")}


def test_a_disagreement_is_not_passed_on_to_tensors_of_the_same_form():
    changed = like_tensors() | {"b": torch.zeros(3, 5)}
    a, b, c = assemble({0: read(like_tensors()), 1: read(changed), 2: read(like_tensors())})
    assert a.form is c.form and not a.problem and a.fingerprints != c.fingerprints
    assert [version.ranks for version in b.versions] == [(0, 2), (1,)]


def test_tables_can_be_concatenated_and_damage_is_noticed():
    given = read(like_tensors())
    received = wire.unpack(Contribution, wire.pack(given[:1]) + wire.pack(given[1:]))
    assert received[1].form is received[2].form
    packed = wire.pack(assemble({0: received}))
    expected = [each.versions for each in assemble({0: given})]
    assert [each.versions for each in wire.unpack(WholeTensor, packed)] == expected
    for damaged in (packed[:5], packed[:-1], packed[:-9] + bytes([packed[-9] ^ 1]) + packed[-8:]):
        with pytest.raises(ValueError):
            wire.unpack(WholeTensor, damaged)


@pytest.mark.parametrize("enabled", [False, True])
def test_the_garbage_collector_is_left_as_it_was(enabled, request):
    request.addfinalizer(gc.enable)
    (gc.enable if enabled else gc.disable)()
    ddpwatch.manifest(like_tensors())
    with pytest.raises(TypeError):
        ddpwatch.manifest(3)
    assert gc.isenabled() == enabled
