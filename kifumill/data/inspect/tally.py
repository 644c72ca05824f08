"""The running counts of an inspection. Their size does not depend on the input's."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill.data.inspect.damage import DamageLog
from kifumill.data.inspect.kernels import traits_of
from kifumill.data.inspect.repeats import RepeatCounter
from kifumill_core.formats.scale_fit import ScoreTable
from kifumill_core.formats.scores import CERTAIN
from kifumill_core.formats.teacher.entering import entered_boards
from kifumill_core.shogi.packing import Boards

BATCH_ROWS = 1 << 15

_POINTS = np.array([[0.5, 1, 0, np.nan], [0.5, 0, 1, np.nan]])  # by side to move, then winner
_MOST_PARTS = 512
_MOST_NOTES = 20


class Positions(NamedTuple):
    """n legal positions, in the same terms whatever their format. Each field is (n,)."""

    boards: Boards
    """Each turned to face its side to move."""
    scores: NDArray[Any]
    """For the side to move. NaN where there is none."""
    winners: NDArray[Any]
    """0 for a draw, 1 for Black, 2 for White, or `NO_WINNER`."""
    move_numbers: NDArray[Any]
    """0 where there is none."""
    policy_sizes: NDArray[Any]
    """The moves that have visits, or else 1 for the move that was played. 0 with neither."""


class Histogram:
    """How often each of 65,536 whole numbers occurs. Larger ones count as the largest."""

    def __init__(self, lowest: int = 0) -> None:
        self._lowest, self._counts = lowest, np.zeros(0, np.int64)

    def add(self, numbers: NDArray[Any]) -> None:
        places = np.minimum(numbers.astype(np.int64) - self._lowest, (1 << 16) - 1)
        counts = np.bincount(places, minlength=len(self._counts))
        counts[: len(self._counts)] += self._counts
        self._counts = counts

    def occurring(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The numbers that occur, in rising order, and how often each does."""
        places = np.flatnonzero(self._counts)
        return places + self._lowest, self._counts[places]


class Tally:
    """Of the records that were examined. Call `flush` before reading the counts of positions."""

    def __init__(self) -> None:
        self.records = 0
        self.damage = DamageLog()
        self.notes: list[str] = []
        """What is odd about a file without being damage."""
        self.shares = Counter[str]()
        """How many positions are of each kind."""
        self.results, self.game_results = np.zeros((2, 4), np.int64)
        """By winner."""
        self.scores = Histogram(lowest=-CERTAIN)
        """Without the mates."""
        self.move_numbers, self.policy_sizes, self.game_lengths = (Histogram() for _ in range(3))
        self.score_table, self.repeats = ScoreTable(), RepeatCounter()
        self.foretold = np.zeros((2, 2), np.int64)
        """By side to move: the won or lost positions whose score's sign is wrong, and right."""
        self._waiting: list[Positions] = []
        self._waiting_rows = 0

    def note(self, text: str) -> None:
        if len(self.notes) < _MOST_NOTES:
            self.notes.append(text)
        else:
            self.notes[_MOST_NOTES:] = ["More files have such notes, which are not listed."]

    def add_games(self, plies: NDArray[Any], winners: NDArray[Any]) -> None:
        """Both are (games,). Their positions are added by themselves."""
        self.game_lengths.add(plies)
        self.game_results += np.bincount(winners, minlength=4)

    def add(self, positions: Positions) -> None:
        """Small parts wait for each other, since counting has a cost for each call."""
        self._waiting.append(positions)
        self._waiting_rows += len(positions.boards)
        if self._waiting_rows >= BATCH_ROWS // 2 or len(self._waiting) == _MOST_PARTS:
            self.flush()

    def flush(self) -> None:
        parts, self._waiting, self._waiting_rows = self._waiting, [], 0
        if len(parts) > 1:
            boards, *others = zip(*parts, strict=True)
            # As bytes, because NumPy joins records field by field.
            joined = np.concatenate([each.view(np.uint8) for each in boards]).view(boards[0].dtype)
            parts = [Positions(joined, *map(np.concatenate, others))]
        for part in parts:
            self._count_boards(part.boards)
            self._count_labels(part)

    def _count_boards(self, boards: Boards) -> None:
        traits = traits_of(boards)
        self.repeats.add(traits.keys)
        self._count_kinds(
            in_check=traits.in_check, handicap=traits.handicap, entered_king=entered_boards(boards)
        )

    def _count_labels(self, positions: Positions) -> None:
        boards, scores, winners, move_numbers, policy_sizes = positions
        self.results += np.bincount(winners, minlength=4)
        self.scores.add(scores[np.abs(scores) < CERTAIN])
        self.move_numbers.add(move_numbers[move_numbers > 0])
        self.policy_sizes.add(policy_sizes[policy_sizes > 0])
        self._count_kinds(
            mate_scores=np.abs(scores) >= CERTAIN,
            without_score=np.isnan(scores),
            without_policy=policy_sizes == 0,
        )
        turns = boards["turn"].copy()
        points = _POINTS[turns, winners]
        self.score_table.add(scores, points)
        leads = scores * (points - 0.5)  # above 0 where the score's sign names the winner
        cases = (2 * turns + (leads > 0))[np.abs(leads) > 0]
        self.foretold += np.bincount(cases, minlength=4).reshape(2, 2)

    def _count_kinds(self, **kinds: NDArray[np.bool_]) -> None:
        self.shares.update({kind: int(np.count_nonzero(each)) for kind, each in kinds.items()})
