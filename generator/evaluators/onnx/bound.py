"""The evaluator for a wrapped model: two runs of one session at a time, each on its own buffers.

A run of ONNX Runtime blocks its thread, and takes a CUDA stream of its own. So each of two lanes
has a thread, and one lane's copies overlap the other's compute.
"""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import OrtDevice, OrtValueVector

from generator.evaluators.host import Buffers, move_capacity, spans
from generator.evaluators.interface import IN_FLIGHT, Wait
from generator.evaluators.wrapper import FEATURES, LOGITS, MOVES, VALUES
from kifumill_core.model.intake import HISTORY
from kifumill_core.shogi.leaves import Leaves, new_leaves
from kifumill_core.system.cuda import pinned_zeros, use_gpu


class _Lane:
    def __init__(self, session: onnxruntime.InferenceSession, gpu: int) -> None:
        shapes = {value.name: value.shape for value in session.get_inputs()}
        zeros = functools.partial(pinned_zeros, gpu) if gpu >= 0 else np.zeros
        self._buffers = buffers = Buffers(shapes[FEATURES][0], zeros, HISTORY in shapes)
        inputs = {FEATURES: buffers.features, MOVES: buffers.moves, HISTORY: buffers.history}
        options = onnxruntime.RunOptions()
        options.log_severity_level = 4  # errors reach the user as exceptions
        self._run = functools.partial(
            session.run_with_ortvaluevector,
            options,
            list(shapes),
            _in_place([inputs[name] for name in shapes]),
            [LOGITS, VALUES],
            _in_place([buffers.logits, buffers.values]),
            [OrtDevice(OrtDevice.cpu(), OrtDevice.default_memory(), 0)] * 2,
        )
        select_device = functools.partial(use_gpu, gpu) if gpu >= 0 else None
        self.thread = ThreadPoolExecutor(1, "onnxruntime", select_device)

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        buffers, room = self._buffers, len(self._buffers.values)
        for first, end in spans(leaves, rows, room, move_capacity(room)):
            buffers.put_questions(leaves, first, end)
            self._run()  # returns once the outputs are here
            buffers.take_answers(leaves, first, end)


class BoundEvaluator:
    """With `gpu` -1 the same code runs on the CPU, which is how it is tested."""

    def __init__(self, session: onnxruntime.InferenceSession, gpu: int, description: str) -> None:
        self.description = description
        self.reads_history = any(value.name == HISTORY for value in session.get_inputs())
        self._lanes = itertools.cycle([_Lane(session, gpu) for _ in range(IN_FLIGHT)])

    def warm_up(self) -> None:
        """Each lane's first run makes its stream and handles, and takes its memory."""
        for wait in [self.submit(new_leaves(1), 1) for _ in range(IN_FLIGHT)]:
            wait()

    def submit(self, leaves: Leaves, rows: int) -> Wait:
        lane = next(self._lanes)
        return lane.thread.submit(lane.evaluate, leaves, rows).result

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        self.submit(leaves, rows)()


def _in_place(arrays: list[np.ndarray]) -> OrtValueVector:
    """The runtime reads and writes these arrays' own memory."""
    values = OrtValueVector()
    for array in arrays:
        values.push_back(onnxruntime.OrtValue.ortvalue_from_numpy(array)._get_c_value())
    return values
