"""A GPU's memory and load, from NVML, the driver's library behind `nvidia-smi`.

The figures are the whole device's, because a virtual machine may give none for each process.
Starting `nvidia-smi` for each reading would disturb the work that is being timed.
"""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kifumill_core.system.cuda import bus_id, visible_gpus
from kifumill_core.system.errors import KifumillError

_POLL_SECONDS = 0.1


class Gauge:
    """Its readings are None on the CPU, and where the driver gives none."""

    def __init__(self, gpu: int) -> None:
        self._nvml: ctypes.CDLL | None = None
        self._device = ctypes.c_void_p()
        if gpu >= 0:
            with suppress(OSError, AttributeError, KifumillError):
                visible_gpus()  # it starts the driver, which `bus_id` asks
                nvml, place = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.byref(self._device)
                find = nvml.nvmlDeviceGetHandleByPciBusId_v2
                if not (nvml.nvmlInit_v2() or find(bus_id(gpu).encode(), place)):
                    self._nvml = nvml

    def memory_mb(self) -> int | None:
        memory = (ctypes.c_ulonglong * 3)()  # bytes: total, free, used
        if self._nvml is None or self._nvml.nvmlDeviceGetMemoryInfo(self._device, memory):
            return None
        return memory[2] >> 20

    def utilisation(self) -> float | None:
        """The share of the last moment for which a kernel of any process ran."""
        rates = (ctypes.c_uint * 2)()  # percent: kernels, memory
        if self._nvml is None or self._nvml.nvmlDeviceGetUtilizationRates(self._device, rates):
            return None
        return rates[0] / 100

    @contextmanager
    def watching_memory(self) -> Iterator[list[int]]:
        """A list to which another thread adds readings in MB."""
        readings: list[int] = []
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_POLL_SECONDS):
                if (used := self.memory_mb()) is not None:
                    readings.append(used)

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield readings
        finally:
            done.set()
