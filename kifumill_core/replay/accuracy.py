"""Policy and value accuracy on a file of teacher positions, by which the field compares nets."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.scores import SCALE
from kifumill_core.network.encoded import Encoded
from kifumill_core.replay.samples import encode_in_order
from kifumill_core.replay.teacher_files import TeacherFile, open_teacher_files
from kifumill_core.run.reports.learner import Accuracy
from kifumill_core.shogi.encoding import set_move_numbers
from kifumill_core.shogi.leaves import POLICY_LABELS

_BLOCKS_AT_ONCE = 256


def played_minibatches(path: Path, size: int, most: int | None = None) -> Iterator[Encoded]:
    """A file's positions with their move numbers. The policy targets are the moves played.

    Of a file with over `most`, it gives about that many, from places that are evenly spread.
    """
    files = open_teacher_files([path], SCALE, played_moves=True)  # no score is read
    plies = sum(file.plies for file in files)
    return _minibatches(files, min(most or plies, plies), plies, size)


def _minibatches(files: list[TeacherFile], wanted: int, plies: int, size: int) -> Iterator[Encoded]:
    for file in files:
        count = -(-wanted * file.blocks // plies)
        for start in range(0, count, _BLOCKS_AT_ONCE):
            numbers = np.arange(start, min(start + _BLOCKS_AT_ONCE, count))
            samples, move_numbers = file.read_numbered(numbers * file.blocks // count)
            for index, minibatch in enumerate(encode_in_order(samples, size)):
                set_move_numbers(minibatch.features, move_numbers[index * size :][:size])
                yield minibatch
        file.report_faults()


class Tally:
    """Counts a model's right answers."""

    def __init__(self) -> None:
        self._counts = np.zeros(5, np.int64)

    def add(
        self, minibatch: Encoded, logits: NDArray[np.float32], values: NDArray[np.float32]
    ) -> None:
        """`logits` are in step with `legal_indices`, and `values` are (rows,) chances to win."""
        dense = np.full(minibatch.rows * POLICY_LABELS, -np.inf, np.float32)
        dense[minibatch.legal_indices] = logits
        best = dense.reshape(-1, POLICY_LABELS).argmax(axis=1)
        has_move = minibatch.policy_weights > 0
        right_moves = has_move & (best == minibatch.policy_indices % POLICY_LABELS)
        won, lost = minibatch.results == 1, minibatch.results == 0
        right_values = np.where(values >= 0.5, won, lost)
        flags = has_move, right_moves, won | lost, right_values
        self._counts += np.array([minibatch.rows, *np.count_nonzero(flags, axis=1)])

    def accuracy(self) -> Accuracy:
        positions, moves, right_moves, decided, right_values = self._counts.tolist()
        return Accuracy(
            positions=positions,
            policy_accuracy=right_moves / moves if moves else None,
            value_accuracy=right_values / decided if decided else None,
            policy_positions=moves,
            value_positions=decided,
        )
