"""The CUDA kernels, compiled as plain C++ and run a thread at a time."""

import ctypes
import functools
import shutil
import subprocess

import numpy as np
import pytest

from kifumill_core.network.chainer.columns import BLOCK, checked
from tests.learning import needs_chainer
from tests.twins import SIZES, assert_kernels_match_twins

pytestmark = needs_chainer
WITHOUT_CUDA = """
#include <math.h>
#define __global__
#define __launch_bounds__(...)
extern "C" { struct Index { unsigned x; } blockIdx, threadIdx; }
"""


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")

    @functools.cache
    def library(source):
        path = tmp_path_factory.mktemp("kernels") / "kernels.so"
        command = ["g++", "-w", "-shared", "-fPIC", "-x", "c++", "-", "-o", path]
        subprocess.run(command, input=WITHOUT_CUDA + source, text=True, check=True)
        return ctypes.CDLL(path)

    def run(kernel, count, channels, operands):
        built = library(kernel.source)
        block, thread = (ctypes.c_uint.in_dll(built, name) for name in ("blockIdx", "threadIdx"))
        words = [
            ctypes.c_int64(each.ctypes.data if isinstance(each, np.ndarray) else int(each))
            for each in checked(count, channels, *operands)
        ]
        for index in range(-(-count // BLOCK) * BLOCK):
            block.value, thread.value = divmod(index, BLOCK)
            getattr(built, kernel.name)(*words)

    return run


@pytest.mark.parametrize("size", SIZES)
def test_each_kernel_does_what_its_twin_does(launch, size):
    assert_kernels_match_twins(launch, size)
