"""Compiles the layers and records a gradient's work as a CUDA graph, where either can be done.

Layers are compiled one kind at a time, not as a whole pass. So the wait does not grow with the
depth, a network that gains blocks compiles nothing new, and a stop is seen between two kinds.
"""

import gc
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Protocol

import torch
from torch import Tensor

from kifumill_core.network.torch.resnet import RunLayer, convolution_layer
from kifumill_core.system.errors import brief, is_out_of_memory
from trainer.backends.torch.device import TorchDevice

Work = Callable[[], None]

_MOST_PROGRAMS = 256
"""PyTorch's own limit is 8, and each width of a growing network has about six kinds of layer."""

log = logging.getLogger(__name__)


class Graphs(Protocol):
    """The calls to CUDA that recording makes. The tests put a stand-in in their place."""

    def aside(self) -> AbstractContextManager[None]:
        """Within it, work goes to the stream that captures, in order with what is outside."""

    def capture(self, work: Work) -> Work:
        """Record work that has been done once `aside`, and give the call that queues it."""


class _StoppedError(Exception):
    pass


class Recorder:
    """For all the networks of one learner. `compiler` is a back end of `torch.compile`, or None."""

    def __init__(self, graphs: Graphs, compiler: str | None, stop: threading.Event) -> None:
        self._graphs, self._compiler, self._stop = graphs, compiler, stop

    def record(self, work: Callable[[RunLayer], None], tidy: Work) -> Work | None:
        """Gives the call that does `work` again, or None if the caller must do it the plain way.

        It tries the work out, and then calls `tidy` to free what that left. Of all the ways to
        fail, only a want of memory raises.
        """
        while not self._stop.is_set():
            is_warm = False
            try:
                with self._graphs.aside(), self._layers() as run_layer:
                    work(run_layer)  # kernels are compiled and chosen now
                    tidy()
                    is_warm = True
                    return self._graphs.capture(lambda: work(run_layer))
            except _StoppedError:
                break
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                if is_warm or not self._compiler:
                    log.warning("the learner goes on without a CUDA graph: %s", _reason(error))
                    break
                log.warning(
                    "the learner goes on uncompiled, since compiling failed "
                    "(it needs Triton, a C compiler and Python's headers): %s",
                    _reason(error),
                )
                self._compiler = None
        return None

    @contextmanager
    def _layers(self) -> Iterator[RunLayer]:
        if not self._compiler:
            yield convolution_layer
            return
        # These take seconds to import.
        from torch._dynamo import config as tracing
        from torch._functorch import config as gradients
        from torch._inductor import config as kernels

        kernels.compile_threads = 1  # otherwise a process for each core stays behind
        # PyTorch keeps the programs with the function, so the trial step's serve the later ones.
        compiled = torch.compile(
            convolution_layer, backend=self._compiler, dynamic=False, fullgraph=True
        )

        def run_layer(*operands: Any) -> Tensor:
            if self._stop.is_set():
                raise _StoppedError
            return compiled(*operands)

        with (
            tracing.patch(recompile_limit=_MOST_PROGRAMS),
            gradients.patch(force_non_lazy_backward_lowering=True),  # while a stop is looked for
        ):
            yield run_layer


class CudaGraphs:
    """`Graphs` on one stream, since PyTorch keeps memory for each stream that was ever used."""

    def __init__(self, place: torch.device) -> None:
        self._gpu, self._stream = place.index, torch.cuda.Stream(place)

    @contextmanager
    def aside(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream(self._gpu))
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._stream.synchronize()

    def capture(self, work: Work) -> Work:
        # Not `torch.cuda.graph`: it waits for the whole GPU, which would break a match's capture.
        self._stream.synchronize()
        gc.collect()  # to free another graph in the middle would break this one
        torch.cuda.empty_cache()  # the graph's pool cannot use what the trial run took
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                _broken_graphs.append(graph)
                with suppress(RuntimeError):  # until this, PyTorch would give no memory back
                    torch._C._cuda_endAllocateToPool(self._gpu, pool)
                    torch._C._cuda_releasePool(self._gpu, pool)
                raise
        return graph.replay


_broken_graphs: list[torch.cuda.CUDAGraph] = []
"""PyTorch's allocators may still point to a graph whose capture did not end well."""


def recorder_for(device: TorchDevice, stop: threading.Event) -> Recorder | None:
    """None for the CPU."""
    return Recorder(CudaGraphs(device.place), "inductor", stop) if device.on_gpu else None


def _reason(error: Exception) -> str:
    return brief(" ".join(f"{type(error).__name__}: {error}".split()), 200)
