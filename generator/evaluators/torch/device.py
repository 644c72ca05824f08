"""The calls to CUDA that the PyTorch evaluator makes. The tests put a stand-in in their place."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from kifumill_core.network.torch.convolution import convolver_of
from kifumill_core.system.errors import KifumillError

_spare_streams: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)
"""By GPU. PyTorch keeps memory for each stream that was ever used, so a new `Stream` reuses one."""


class Stream:
    """A queue of work on a GPU, which overlaps with that of other streams."""

    convolver = staticmethod(convolver_of)

    def __init__(self, gpu: int) -> None:
        if gpu >= torch.cuda.device_count():
            raise KifumillError(
                f"PyTorch {torch.__version__} cannot use GPU {gpu}: "
                "run `kifumill setup --gpu --torch`"
            )
        self.device = torch.device("cuda", gpu)
        torch.cuda.set_device(self.device)
        spare = _spare_streams[gpu]
        self._stream = spare.pop() if spare else torch.cuda.Stream()
        weakref.finalize(self, spare.append, self._stream)
        self._done = torch.cuda.Event(blocking=True)  # a waiting thread sleeps
        self._pool = torch.cuda.graph_pool_handle()  # its graphs never run at the same time

    def release_unused_memory(self) -> None:
        """PyTorch holds the pools of freed graphs, and what warming up took, until it is told."""
        with self.active():
            torch.cuda.empty_cache()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Direct this thread's work to the stream, for `wait` to wait for."""
        torch.cuda.set_device(self.device)  # for good: going back to GPU 0 would open it
        with torch.cuda.stream(self._stream):
            yield
            self._done.record(self._stream)

    def wait(self) -> None:
        self._done.synchronize()

    def pinned_zeros(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        return torch.from_numpy(np.zeros(shape, dtype)).pin_memory().numpy()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record work as a CUDA graph, and give the call that queues it again. Be `active`."""
        work()  # cuDNN chooses its kernels now, and remembers them for this thread alone
        self._stream.synchronize()
        # Not `torch.cuda.graph`, whose garbage collection would hold the GIL beside play.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
        return graph.replay


@contextmanager
def kernel_choice(precision: str, timed: bool) -> Iterator[None]:
    """Set how kernels are chosen, and put back what a learner in this process had set."""
    cudnn, products = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.allow_tf32, products.allow_tf32, cudnn.benchmark
    cudnn.allow_tf32 = products.allow_tf32 = precision != "fp32"
    cudnn.benchmark = timed
    try:
        yield
    finally:
        cudnn.allow_tf32, products.allow_tf32, cudnn.benchmark = before
