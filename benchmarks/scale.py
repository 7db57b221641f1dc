"""Measures what a check costs the store and rank 0 in a large job.

The store is a real TCPStore in one process, and the coordinator and its metrics are in another.
Each simulated rank has its own connection and runs the real worker, in turn, in this process.
"""

from __future__ import annotations

import argparse
import resource

from common.harness import isolate

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1024, 16_384])
    parser.add_argument("--tensors", type=int, default=1000)
    parser.add_argument("--sharded", action="store_true", help="the model is under fully_shard")
    arguments = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < max(arguments.ranks) + 256:
        parser.error(f"each rank needs a file descriptor, and the hard limit is {most}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    isolate()

    from parts import scale_simulation  # torch reads what `isolate` sets when it is imported.

    scale_simulation.main(arguments.ranks, arguments.tensors, arguments.sharded)
