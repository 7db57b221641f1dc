"""The walk over an optimizer's nested state."""

import torch

import ddpwatch
from ddpwatch.compat.optimizers import state_leaves


def test_each_leaf_has_its_keys_and_a_sequence_of_scalars_is_one_leaf():
    state = {"betas": (0.9, 0.99), "blocks": [{"rank": 2}, {3: None}]}
    assert dict(state_leaves(state)) == {
        ("betas",): (0.9, 0.99),
        ("blocks", 0, "rank"): 2,
        ("blocks", 1, 3): None,
    }


def test_a_manifest_lists_nested_state_once_even_if_it_holds_itself():
    model = torch.nn.Linear(2, 2, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    state = optimizer.state[model.weight]
    state.update(factors=[torch.ones(2), torch.zeros(3)], parent=state)
    made = ddpwatch.manifest(model, optimizer)
    assert set(made) == {"weight", *(f"optimizer.state.weight.factors.{n}" for n in (0, 1))}
