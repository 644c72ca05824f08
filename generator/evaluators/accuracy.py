"""The positions on which a model is tried, and how far two evaluators differ on them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from generator.evaluators.interface import Evaluator
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.network.onnx.feeding import history_of
from kifumill_core.network.onnx.intake import check_answers, random_history
from kifumill_core.records.game import Game
from kifumill_core.records.legality import pack_game
from kifumill_core.shogi.encoding import encode_positions, set_move_numbers
from kifumill_core.shogi.history import game_histories
from kifumill_core.shogi.leaves import Leaves, new_leaves
from kifumill_core.shogi.playouts import sample_leaves
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import one_line

_POOL = 4096
"""Positions to draw from, in whole games."""
_LONGEST_GAME = 512
"""Positions get any move number up to this, so that a model which reads it is tried on all."""


class Answers(NamedTuple):
    """A copy of what an evaluator gave for a batch."""

    offsets: NDArray[np.int32]
    """(rows + 1,): where each position's moves begin in `logits`, and where the last one's end."""
    logits: NDArray[np.float32]
    """One for each legal move."""
    values: NDArray[np.float32]
    """(rows,): the chance to win, from 0 to 1, for the side to move."""

    @classmethod
    def of(cls, leaves: Leaves) -> Self:
        return cls(leaves.offsets, leaves.logits[: leaves.offsets[-1]].copy(), leaves.values.copy())


class Drift(NamedTuple):
    """How far answers lie from a reference. NaN if either has a NaN."""

    policy_kl: float
    """The mean KL divergence over legal moves, from the reference, in nats."""
    value_error: float
    """The mean absolute difference of the values."""
    largest: float
    """The largest absolute difference of any logit or value."""

    def is_within(self, limits: EvaluatorSettings) -> bool:
        """False for NaN."""
        return self.policy_kl <= limits.max_policy_kl and self.value_error <= limits.max_value_error

    def __str__(self) -> str:
        return f"policy KL {self.policy_kl:.2g}, value error {self.value_error:.2g}"


def trial_leaves(games: Sequence[Game], rows: int, seed: int) -> Leaves:
    """Positions drawn from the latest games, or from random play if those have too few."""
    latest, plies = [], 0
    for game in reversed(games):
        if plies >= _POOL:
            break
        latest.append(game)
        plies += len(game)
    random = np.random.default_rng(seed)
    if plies < 2 * rows:
        leaves = sample_leaves(rows, seed)
        history_of(leaves.features)[:] = random_history(rows, random)
    else:
        leaves = _leaves_at(latest, random.choice(plies, rows, replace=False))
    set_move_numbers(leaves.features, random.integers(1, _LONGEST_GAME, rows, endpoint=True))
    return leaves


def _leaves_at(games: Sequence[Game], chosen: NDArray[np.int64]) -> Leaves:
    """The positions before the `chosen` of all these games' moves, with their histories."""
    packed, rows = list(map(pack_game, games)), len(chosen)
    positions = np.concatenate([game.positions for game in packed])
    labels = np.concatenate([game.move_labels for game in packed])
    histories = game_histories(labels, list(map(len, games)))
    leaves = new_leaves(rows)
    encode_positions(positions[chosen], np.zeros(rows, np.bool_), leaves)
    history_of(leaves.features)[:] = histories[chosen]
    return leaves


def pick_rows(leaves: Leaves, rows: NDArray[np.int64]) -> Leaves:
    """A copy of some rows, with their answers."""
    firsts, ends = leaves.offsets[rows], leaves.offsets[rows + 1]
    moves = np.concatenate(list(map(np.arange, firsts, ends)))
    picked = new_leaves(len(rows))
    picked.features[:], picked.values[:] = leaves.features[rows], leaves.values[rows]
    picked.offsets[1:] = np.cumsum(ends - firsts)
    picked.labels[: len(moves)] = leaves.labels[moves]
    picked.logits[: len(moves)] = leaves.logits[moves]
    return picked


def answer(evaluator: Evaluator, leaves: Leaves) -> Answers:
    """Evaluate every row."""
    evaluator.evaluate(leaves, len(leaves.values))
    return Answers.of(leaves)


def sound_answers(evaluator: Evaluator, trial: Leaves) -> Answers:
    """`answer`, with any failure and any unusable answer as a KifumillError."""
    try:
        answers = answer(evaluator, trial)
    except Exception as error:  # the back ends' errors share no base class
        raise device_failure(evaluator.description, error) from error
    check_answers(answers.logits, answers.values)
    return answers


def device_failure(description: str, error: Exception) -> KifumillError:
    """The error to show when the evaluator of this description raised `error`."""
    return KifumillError(f"{description} failed ({one_line(error)}): run `kifumill doctor`")


def drift(reference: Answers, other: Answers) -> Drift:
    """How far `other` lies from `reference`, on the same positions."""
    with np.errstate(invalid="ignore", over="ignore"):
        wanted, given = _log_policy(reference), _log_policy(other)
        kl = (np.exp(wanted) * (wanted - given)).sum() / len(reference.values)
        value_errors = np.abs(reference.values - other.values)
        largest = np.concatenate([np.abs(reference.logits - other.logits), value_errors]).max()
    return Drift(float(np.maximum(kl, 0)), float(value_errors.mean()), float(largest))


def _log_policy(answers: Answers) -> NDArray[np.float64]:
    moves = np.diff(answers.offsets)
    logits = answers.logits.astype(np.float64)
    totals = np.logaddexp.reduceat(logits, answers.offsets[:-1][moves > 0])
    return logits - np.repeat(totals, moves[moves > 0])
