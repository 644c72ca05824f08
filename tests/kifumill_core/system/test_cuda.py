"""Against a stand-in for the driver, which answers through pointers as the real one does."""

import ctypes
import shutil
import subprocess
import sys

import pytest

from kifumill_core.system import cuda
from kifumill_core.system.errors import KifumillError


class Driver:
    def __init__(self, gpus=2, version=12080, init_status=0):
        self.current, self.flags = None, {}
        self.cuInit = lambda flags: init_status
        self.cuDriverGetVersion = self._answering(lambda: version)
        self.cuDeviceGetCount = self._answering(lambda: gpus)
        self.cuDeviceGet = self._answering(lambda index: 10 + index)
        self.cuDeviceGetName = self._answering(lambda size, device: b"Card %d" % device)
        self.cuDeviceGetAttribute = self._answering(lambda which, device: {75: 8, 76: 6}[which])
        self.cuDeviceTotalMem_v2 = self._answering(lambda device: 24 << 30)
        self.cuDevicePrimaryCtxRetain = self._answering(lambda device: 2**40 + device)

    @staticmethod
    def _answering(answer):
        def call(pointer, *arguments):
            getattr(pointer, "_obj", pointer).value = answer(*arguments)
            return 0

        return call

    def cuDevicePrimaryCtxSetFlags_v2(self, device, flags):
        self.flags[device] = flags
        return 0

    def cuCtxSetCurrent(self, context):
        assert isinstance(context, ctypes.c_void_p)  # a bare int would be cut to 32 bits
        self.current = context.value
        return 0

    def cuGetErrorString(self, status, text):
        text._obj.value = b"system has unsupported display driver"


@pytest.fixture
def with_driver(monkeypatch):
    def install(**options):
        driver = Driver(**options)
        monkeypatch.setattr(cuda, "_driver", lambda: driver)
        return driver

    yield install
    cuda._context.cache_clear()


def test_a_gpu_is_found_by_its_index(with_driver):
    driver = with_driver()
    assert cuda.prepare_gpu(1) == cuda.Gpu("Card 11", 24576, (8, 6))
    assert driver.current is None
    cuda.use_gpu(1)
    assert driver.current == 2**40 + 11


def test_a_thread_that_waits_for_a_gpu_sleeps(with_driver):
    driver = with_driver()
    cuda.use_gpu(1)
    assert driver.flags == {11: 4}  # CU_CTX_SCHED_BLOCKING_SYNC


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"gpus": 2},
            "no GPU 2: 2 visible with CUDA_VISIBLE_DEVICES='4,5'; give an ID from 0 to 1",
        ),
        ({"init_status": 100}, "no GPU 2: 0 visible"),
        ({"init_status": 803}, "GPU 2 is not usable.*unsupported display driver"),
        ({"gpus": 3, "version": 11080}, "too old for CUDA 12"),
    ],
)
def test_an_unusable_gpu_is_explained(with_driver, monkeypatch, options, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    with_driver(**options)
    with pytest.raises(KifumillError, match=message):
        cuda.prepare_gpu(2)


@pytest.mark.skipif(not shutil.which("gcc"), reason="it needs gcc to make a library")
def test_a_library_is_found_in_nvidias_wheels_and_only_at_its_own_version(tmp_path):
    folder = tmp_path / "nvidia" / "cuda_runtime" / "lib"
    folder.mkdir(parents=True)
    link = "gcc -shared -xc /dev/null -Wl,-soname,libcudart.so.12 -o libcudart.so.12"
    subprocess.run(link.split(), cwd=folder, check=True)
    script = f"""if True:
        import site
        from kifumill_core.system.cuda import load_library
        site.getsitepackages = lambda: [{str(tmp_path)!r}]
        names = "libcudart.so.12", "libcudart.so.99", "libexample.so.12"
        print([load_library(name) is not None for name in names])"""
    found = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert found.strip() == "[True, False, False]"
