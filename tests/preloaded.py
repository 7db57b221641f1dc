"""Imported by the fork server of tests/ranks.py, so that no rank pays for these imports."""

import contextlib
import gc
import importlib

MODULES = [
    "torch._dynamo.testing",
    "torch._functorch.aot_autograd",
    "torch._inductor.lowering",
    "torch._subclasses.schema_check_mode",
    "torch.distributed._composable",
    "torch.distributed.algorithms.ddp_comm_hooks",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "torch.distributed.run",
    "torch.distributed.tensor.experimental",
    "torch.distributed.tensor.parallel",
    "torch.export._trace",
    "torch.profiler._cupti_monitor",
    "pytest",
    "tests.ranks",
    "tests.training",
]

gc.disable()  # Imports leave little garbage, and the search for it is a third of their time.
for name in MODULES:
    with contextlib.suppress(ImportError):  # Not every version of torch has them all.
        importlib.import_module(name)
ddpwatch = importlib.import_module("ddpwatch")
for name in ddpwatch.__all__:
    getattr(ddpwatch, name)
gc.freeze()  # Or a rank's first collection would copy every page that holds an object.
gc.enable()
