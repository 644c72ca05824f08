"""The PyTorch evaluator. On a GPU a batch is one launch, and a new model is one copy.

All of a process's models of one shape share two lanes. A lane has a stream, pinned buffers, a set
of weights, and for a few batch sizes a CUDA graph that uploads, unpacks, evaluates, gathers and
downloads. A model keeps its own weights on the device, and they are copied over a lane's whenever
that lane last ran another model. So a swap captures nothing, and the model before stays ready.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable

import msgspec
import numpy as np
import torch
from torch import Tensor

from generator.evaluators.accuracy import device_failure
from generator.evaluators.host import Buffers, move_capacity, spans
from generator.evaluators.interface import IN_FLIGHT, DeviceEvaluator, Evaluator, Wait
from generator.evaluators.torch.device import Stream, kernel_choice
from generator.evaluators.torch.network import TorchNetwork
from generator.evaluators.torch.plan import Plan
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.network.torch.convolution import Convolver
from kifumill_core.shogi.leaves import Leaves

_SIZE_DIVISORS = 1, 2, 4, 16

_shared: "weakref.WeakValueDictionary[object, _Lanes]" = weakref.WeakValueDictionary()
_loading = threading.Lock()  # PyTorch's choice of kernels is one setting for the whole process


def open_with_torch(
    plan: Plan, weights: np.ndarray, settings: EvaluatorSettings, gpu: int, batch_size: int
) -> Evaluator:
    """`weights` is the flat array that came with the plan. `settings` name the precision."""
    torch.set_num_threads(settings.cpu_threads)
    flat = torch.from_numpy(weights)
    if gpu < 0:
        return _OnCpu(plan, flat, batch_size)
    kind, precision = settings.convolutions, settings.precision
    if kind == "triton" and precision not in ("fp16", "int8"):
        kind = "fused"
    description = f"PyTorch on GPU {gpu}, {kind} convolutions, {precision}"
    form = kind, precision, gpu, batch_size
    key = msgspec.msgpack.encode(plan), form
    try:
        with _loading:
            lanes = _shared.get(key) or _Lanes(plan, flat.dtype, *form)
            _shared[key] = lanes
            return _OnGpu(lanes, lanes.upload(flat), description, plan.spec.reads_history)
    except Exception as error:  # PyTorch's and Triton's errors share no base class
        raise device_failure(description, error) from error


def graph_sizes(plan: Plan, batch_size: int) -> list[int]:
    """Largest first."""
    sizes = {-(-batch_size // divisor) for divisor in _SIZE_DIVISORS}
    return [plan.spec.fixed_batch] if plan.spec.fixed_batch else sorted(sizes, reverse=True)


class _OnCpu(Evaluator):
    description = "PyTorch on the CPU, fp32"

    def __init__(self, plan: Plan, flat: Tensor, batch_size: int) -> None:
        self.reads_history, self._fixed_batch = plan.spec.reads_history, plan.spec.fixed_batch
        self._network = TorchNetwork(plan, flat, Convolver())
        self._buffers = Buffers(self._fixed_batch or batch_size, np.zeros, self.reads_history)

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        buffers = self._buffers
        for first, end in spans(leaves, rows, len(buffers.values), len(buffers.moves)):
            buffers.put_questions(leaves, first, end)
            sizes = range(self._fixed_batch or end - first, len(buffers.values) + 1)
            with torch.inference_mode():
                self._network.run(buffers, _smallest(sizes, leaves, first, end))
            buffers.take_answers(leaves, first, end)


class _Lane:
    def __init__(self, plan: Plan, dtype: torch.dtype, gpu: int, rows: int) -> None:
        self.stream = Stream(gpu)
        with self.stream.active():
            self.flat = torch.zeros(plan.size, dtype=dtype, device=self.stream.device)
            self.buffers = Buffers(rows, self.stream.pinned_zeros, plan.spec.reads_history)
        self.graphs: dict[int, Callable[[], None]] = {}
        self.holds: Tensor | None = None
        """The model's weights that `flat` is a copy of."""
        self.run: _Run | None = None

    def start(self, weights: Tensor, leaves: Leaves, first: int, end: int) -> "_Run":
        if self.run:
            self.run.wait()  # its answers are still in the buffers
        self.buffers.put_questions(leaves, first, end)
        with self.stream.active():
            if self.holds is not weights:
                self.flat.copy_(weights)
                self.holds = weights
            self.graphs[_smallest(sorted(self.graphs), leaves, first, end)]()
        self.run = _Run(self.stream, self.buffers, leaves, first, end)
        return self.run


class _Run:
    """Rows on their way through a lane. Whoever needs them or the lane first takes the answers."""

    def __init__(
        self, stream: Stream, buffers: Buffers, leaves: Leaves, first: int, end: int
    ) -> None:
        self._stream, self._lock = stream, threading.Lock()
        self._take = functools.partial(buffers.take_answers, leaves, first, end)
        self.done = False

    def wait(self) -> None:
        with self._lock:
            if not self.done:
                self._stream.wait()
                self._take()
                self.done = True


class _Lanes:
    def __init__(
        self, plan: Plan, dtype: torch.dtype, kind: str, precision: str, gpu: int, batch_size: int
    ) -> None:
        sizes, convolver = graph_sizes(plan, batch_size), Stream.convolver(kind)
        self._lanes = [_Lane(plan, dtype, gpu, sizes[0]) for _ in range(IN_FLIGHT)]
        """The one that was started longest ago comes first."""
        self._rows, self._lock, self._uploads = sizes[0], threading.Lock(), Stream(gpu)
        self._uploads.release_unused_memory()
        self._networks = []  # the graphs read their tensors
        for lane in self._lanes:
            with lane.stream.active():
                self._networks.append(network := TorchNetwork(plan, lane.flat, convolver))
                for size in sizes:
                    with kernel_choice(precision, timed=size == sizes[0]), torch.no_grad():
                        run = functools.partial(network.run, lane.buffers, size)
                        lane.graphs[size] = lane.stream.capture(run)
        self._uploads.release_unused_memory()

    def upload(self, flat: Tensor) -> Tensor:
        """Beside play: on a stream of its own, and without the GIL."""
        with self._uploads.active():
            weights = flat.to(self._uploads.device)
        self._uploads.wait()
        return weights

    def submit(self, weights: Tensor, leaves: Leaves, rows: int) -> list[_Run]:
        runs = []
        for first, end in spans(leaves, rows, self._rows, move_capacity(self._rows)):
            with self._lock:
                idle = [lane for lane in self._lanes if lane.run is None or lane.run.done]
                lane = min(idle or self._lanes[:1], key=lambda lane: lane.holds is not weights)
                self._lanes.remove(lane)
                self._lanes.append(lane)
                runs.append(lane.start(weights, leaves, first, end))
        return runs


class _OnGpu(DeviceEvaluator):
    def __init__(self, lanes: _Lanes, weights: Tensor, description: str, history: bool) -> None:
        self._lanes, self._weights = lanes, weights
        self.description, self.reads_history = description, history

    def submit(self, leaves: Leaves, rows: int) -> Wait:
        runs = self._lanes.submit(self._weights, leaves, rows)

        def wait() -> None:
            for run in runs:
                run.wait()

        return wait


def _smallest(sizes: Iterable[int], leaves: Leaves, first: int, end: int) -> int:
    """The first batch size with room for a run's rows and moves."""
    moves = leaves.offsets[end] - leaves.offsets[first]
    return next(size for size in sizes if size >= end - first and move_capacity(size) >= moves)
