"""Show the versions and kernels, and run each kernel's self-test."""

import argparse
import platform

from ddpwatch.core.release import version


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def run(arguments: argparse.Namespace) -> int:
    import torch

    from ddpwatch import fingerprints

    print(f"ddpwatch {version()}, torch {torch.__version__}, Python {platform.python_version()}")
    statuses = fingerprints.self_test()
    for status in statuses:
        built = "built" if status.built else "not built"
        outcome = {True: "self-test passed", False: "SELF-TEST FAILED", None: "not run"}
        print(f"  {status.name:10}{built:11}{outcome[status.passed]:18}{status.detail}")
    return int(any(status.passed is False for status in statuses))
