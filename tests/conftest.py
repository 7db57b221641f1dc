"""Settings that shorten a run of the whole suite."""

import gc

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from searching the imported modules, now and in every test."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
