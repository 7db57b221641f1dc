import sys
import threading

import pytest
from torch import nn

from ddpwatch.compat.heap import instances


class Needle(nn.Module):
    pass


class Bent(Needle):
    pass


def test_finds_instances_of_subclasses_too():
    needles = [Needle(), Bent()]
    assert set(instances(Needle)) == set(needles)


@pytest.mark.parametrize("item", [0, Needle])
def test_spares_a_tuple_that_another_thread_is_filling(item):
    done, errors = threading.Event(), []

    def fill():
        try:
            while not done.is_set():
                tuple(item for _ in range(5000))
        except SystemError as error:
            errors.append(error)

    thread, interval = threading.Thread(target=fill), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        for _ in range(10):
            instances(Needle)
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert not errors
