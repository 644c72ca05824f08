"""The evaluator for a wrapped model: its buffers are bound once and serve every batch."""

import numpy as np
import onnxruntime

from generator.evaluators.host import history_of, index_moves, spans
from generator.evaluators.wrapper import FEATURES, LOGITS, MOVES, VALUES
from kifumill_core.leaves import FEATURE_BYTES, HISTORY_PLIES, MAX_MOVES, Leaves
from kifumill_core.network.cuda import use_gpu
from kifumill_core.network.intake import HISTORY

_MOVES_A_ROW = 160  # real games average about 90


def move_capacity(rows: int) -> int:
    """Room for the legal moves of nearly any batch. One that has more takes a second run."""
    return rows * _MOVES_A_ROW + MAX_MOVES


class BoundEvaluator:
    """With `gpu` -1 the same code runs on the CPU, which is how it is tested."""

    def __init__(self, session: onnxruntime.InferenceSession, gpu: int, description: str) -> None:
        self.description = description
        self._session, self._gpu = session, gpu
        shapes = {value.name: value.shape for value in session.get_inputs()}
        self.reads_history = HISTORY in shapes
        rows, moves = shapes[FEATURES][0], shapes[MOVES][0]
        self._features = np.zeros((rows, FEATURE_BYTES), np.uint8)
        self._moves = np.zeros(moves, np.int32)
        self._history = np.zeros((rows, HISTORY_PLIES), np.int32)
        self._logits = np.zeros(moves, np.float32)
        self._values = np.zeros(rows, np.float32)
        self._select_device()
        self._binding = session.io_binding()
        inputs = {FEATURES: self._features, MOVES: self._moves, HISTORY: self._history}
        self._uploads = [(self._bind_input(name, inputs[name]), inputs[name]) for name in shapes]
        for name, host in ((LOGITS, self._logits), (VALUES, self._values)):
            self._binding.bind_output(name, "cpu", 0, np.float32, host.shape, host.ctypes.data)

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        self._select_device()
        for first, end in spans(leaves, rows, len(self._values), len(self._moves)):
            # What a short run leaves of the run before it is evaluated again and ignored.
            self._features[: end - first] = leaves.features[first:end]
            if self.reads_history:
                self._history[:] = history_of(self._features)
            index_moves(leaves, first, end, self._moves)
            for on_device, host in self._uploads:
                on_device.update_inplace(host)
            self._session.run_with_iobinding(self._binding)  # returns once the outputs are here
            logits = leaves.logits[leaves.offsets[first] : leaves.offsets[end]]
            logits[:] = self._logits[: len(logits)]
            leaves.values[first:end] = self._values[: end - first]

    def _select_device(self) -> None:
        if self._gpu >= 0:
            use_gpu(self._gpu)

    def _bind_input(self, name: str, host: np.ndarray) -> onnxruntime.OrtValue:
        device = ("cuda", self._gpu) if self._gpu >= 0 else ("cpu", 0)
        value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(host.shape, host.dtype, *device)
        self._binding.bind_ortvalue_input(name, value)
        return value
