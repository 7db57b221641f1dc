"""Layer-wise Muon of megatron-core 0.21 gathers its weights into the buffer of the gradients.

That release needs a newer Python than the stacks' tests may have, so a bucket group stands in.
"""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ddpwatch.layout.adapters.megatron import LateGathers

UPDATED = 7.0


class BucketGroup:
    intra_distributed_optimizer_instance_group = None

    def __init__(self):
        self.weights, self.gradients = torch.zeros(4), torch.ones(4)
        self.buckets = [SimpleNamespace(param_data=None, grad_data=self.gradients)]
        self.param_gather_handle, self.param_gather_dispatched = None, False

    def start_param_sync(self, force_sync=False):
        self.gradients.fill_(UPDATED)
        self.param_gather_dispatched = True
        if force_sync:
            self._post_param_sync()
        else:
            self.param_gather_handle = SimpleNamespace(wait=lambda: None)

    def _post_param_sync(self):
        self.weights.copy_(self.gradients)
        self.gradients.zero_()


@pytest.mark.parametrize(("in_flight", "gradient"), [(False, 1.0), (True, 0.0)])
def test_a_blocking_check_gets_the_final_weights_and_keeps_the_gradients(in_flight, gradient):
    group = BucketGroup()
    config = SimpleNamespace(reuse_grad_buf_for_mxfp8_param_ag=False)
    gathers = LateGathers(
        SimpleNamespace(bucket_groups=[group], expert_parallel_bucket_groups=[], ddp_config=config)
    )
    gathers.note_step(ended=True)
    if in_flight:
        group.start_param_sync()
    with mock.patch("torch.distributed.get_process_group_ranks", return_value=[0]):
        gathers.finish({0})
    assert group.weights.tolist() == [UPDATED] * 4
    assert group.gradients.tolist() == [gradient] * 4
    assert group.param_gather_dispatched == in_flight
