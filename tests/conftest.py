"""Settings that shorten a run of the whole suite."""

import gc

import pytest

SLOWEST = [
    "monitor/test_faults.py",  # It mostly waits, which is cheapest beside the busiest files.
    "metrics/test_end_to_end.py",
    "history/test_jobs.py",
    "jobs/test_jobs.py",
    "fsdp/test_shards.py",
    "fingerprints/test_emulation.py",
    "history/test_truthful.py",
    "test_packaging.py",
    "fsdp/test_stale.py",
    "metrics/test_rules.py",
    "monitor/test_warnings.py",
    "fsdp/test_no_harm.py",
    "exchange/test_simulation.py",
    "monitor/test_attach.py",
    "fingerprints/test_large.py",
    "launch/test_launches.py",
    "trainers/test_transformers.py",
    "test_commands.py",
    "outputs/test_page.py",
    "progress/test_jobs.py",
    "compute/test_faulty.py",
    "stacks/test_megatron.py",
    "stacks/test_torchtitan.py",
    "stacks/test_deepspeed.py",
    "stacks/test_transformers.py",
]
"""These files run first, so that no worker is left alone with one of them at the end."""


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):  # One process gains nothing from the order.
        places = {f"tests/{file}": place for place, file in enumerate(SLOWEST)}
        items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from searching the imported modules, now and in every test."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
