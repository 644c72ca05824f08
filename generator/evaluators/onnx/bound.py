"""The evaluator for a wrapped model: two lanes, each with its own session, thread and buffers.

A run of ONNX Runtime blocks its thread, and takes a CUDA stream of its own, so one lane's copies
overlap the other's compute. They cannot share a session: Einsum, Expand and Softmax take scratch
memory that belongs to no stream, and the other lane could be given it while it is still in use.
"""

import functools
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import OrtDevice, OrtValueVector

from generator.evaluators.accuracy import device_failure
from generator.evaluators.host import Buffers, move_capacity, spans
from generator.evaluators.interface import IN_FLIGHT, DeviceEvaluator, Wait
from generator.evaluators.wrapper import FEATURES, LOGITS, MOVES, VALUE_LOGITS
from kifumill_core.network.onnx.intake import HISTORY
from kifumill_core.shogi.leaves import Leaves, new_leaves
from kifumill_core.system.cuda import pinned_zeros, use_gpu

_this_thread = threading.local()
"""Only its thread holds a lane, and frees it when the evaluator is dropped. Any other thread might
not have selected the GPU, and would open GPU 0 to destroy the session's stream."""


class _Lane:
    def __init__(self, session: onnxruntime.InferenceSession, gpu: int) -> None:
        shapes = {value.name: value.shape for value in session.get_inputs()}
        _, values = (value.name for value in session.get_outputs())
        self.reads_history, self._takes_sigmoid = HISTORY in shapes, values == VALUE_LOGITS
        zeros = functools.partial(pinned_zeros, gpu) if gpu >= 0 else np.zeros
        self._buffers = buffers = Buffers(shapes[FEATURES][0], zeros, self.reads_history)
        inputs = {FEATURES: buffers.features, MOVES: buffers.moves, HISTORY: buffers.history}
        options = onnxruntime.RunOptions()
        options.log_severity_level = 4  # errors reach the user as exceptions
        self._run = functools.partial(
            session.run_with_ortvaluevector,
            options,
            list(shapes),
            _in_place([inputs[name] for name in shapes]),
            [LOGITS, values],
            _in_place([buffers.logits, buffers.values]),
            [OrtDevice(OrtDevice.cpu(), OrtDevice.default_memory(), 0)] * 2,
        )

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        buffers, room = self._buffers, len(self._buffers.values)
        for first, end in spans(leaves, rows, room, move_capacity(room)):
            buffers.put_questions(leaves, first, end)
            self._run()  # returns once the outputs are here
            if self._takes_sigmoid:
                with np.errstate(over="ignore"):
                    buffers.values[:] = 1 / (1 + np.exp(-buffers.values))
            buffers.take_answers(leaves, first, end)


def _open_lane(new_session: Callable[[], onnxruntime.InferenceSession], gpu: int) -> bool:
    """Gives whether the model reads the history."""
    if gpu >= 0:
        use_gpu(gpu)
    _this_thread.lane = lane = _Lane(new_session(), gpu)
    return lane.reads_history


def _evaluate_in_lane(leaves: Leaves, rows: int) -> None:
    _this_thread.lane.evaluate(leaves, rows)


class BoundEvaluator(DeviceEvaluator):
    """With `gpu` -1 the same code runs on the CPU, which is how it is tested."""

    def __init__(
        self, new_session: Callable[[], onnxruntime.InferenceSession], gpu: int, description: str
    ) -> None:
        """Making a session holds the GIL, so the lanes open in turn, and play goes on between."""
        self.description = description
        threads = [ThreadPoolExecutor(1, "onnxruntime") for _ in range(IN_FLIGHT)]
        for thread in threads:
            self.reads_history = thread.submit(_open_lane, new_session, gpu).result()
            try:  # a lane's first run makes its stream and handles, and takes its memory
                thread.submit(_evaluate_in_lane, new_leaves(1), 1).result()
            except Exception as error:  # the runtime's errors share no base class
                raise device_failure(description, error) from error
        self._threads = itertools.cycle(threads)

    def submit(self, leaves: Leaves, rows: int) -> Wait:
        return next(self._threads).submit(_evaluate_in_lane, leaves, rows).result


def _in_place(arrays: list[np.ndarray]) -> OrtValueVector:
    """The runtime reads and writes these arrays' own memory."""
    values = OrtValueVector()
    for array in arrays:
        values.push_back(onnxruntime.OrtValue.ortvalue_from_numpy(array)._get_c_value())
    return values
