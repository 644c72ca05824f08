"""Memory is used again only when nobody holds it."""

import numpy as np
import pytest

from kifumill_core.replay.recycling import Recycler


def test_a_loop_that_keeps_nothing_takes_turns_with_two_arrays():
    recycler, addresses = Recycler(np.float32), set()
    for _ in range(10):
        array = recycler.empty(1000)
        addresses.add(array.ctypes.data)
    assert len(addresses) == 2 and not any(address % 64 for address in addresses)


@pytest.mark.parametrize(
    "hold",
    [
        lambda array: array,
        lambda array: array[:-8].reshape(2, -1)[1].T,
        lambda array: array.view(np.uint8).view(np.float32),
        lambda array: memoryview(array[3:]),
        lambda array: np.from_dlpack(array[3:]),
        lambda array: pytest.importorskip("torch").as_tensor(array[3:])[2:],
    ],
)
def test_whatever_refers_to_an_array_keeps_its_content(hold):
    recycler, held = Recycler(np.float32), []
    for number in range(12):
        array = recycler.empty(100 if number < 9 else 50)
        array[:] = number
        held.append(hold(array))
        del array
    assert [set(each.tolist()) for each in held] == [{number} for number in range(12)]
