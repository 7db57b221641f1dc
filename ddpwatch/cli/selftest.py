"""Test whether this machine's GPUs compute correctly, or its CPU if it has none.

Exits with 0 if every device passed, 1 if one failed and 2 if one could not be tested.
"""

import argparse
import math
from pathlib import Path

from ddpwatch.cli import fail

_SECONDS = 60.0


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seconds", type=float, default=_SECONDS, help="how long to test (default: %(default)g)"
    )
    parser.add_argument(
        "--device",
        action="append",
        help="test only these, such as cuda:3 or cpu, separated by commas (default: every GPU)",
    )


def run(arguments: argparse.Namespace) -> int:
    import torch

    from ddpwatch.compute.selftest import local_devices, self_test

    if not 0 < arguments.seconds < math.inf:
        return fail("selftest", f"--seconds must be above 0; got {arguments.seconds:g}")
    names = ",".join(arguments.device or ()).replace(",", " ").split()
    if not (names or torch.cuda.device_count()) and any(Path("/dev").glob("nvidia[0-9]*")):
        why = "this machine has a GPU, but torch cannot use it. To test the CPU, pass --device cpu"
        return fail("selftest", why)
    try:
        devices = local_devices(names)
    except ValueError as error:
        return fail("selftest", str(error))
    print(f"Testing {', '.join(map(str, devices))} for {arguments.seconds:g} s", flush=True)
    results = self_test(devices, arguments.seconds)
    for result in results:
        print(result)
    if any(result.failures for result in results):
        return 1
    return 0 if all(result.checked and not result.errors for result in results) else 2
