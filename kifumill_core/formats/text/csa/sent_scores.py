"""Scores as an engine sent them to its server: `'* 300 -3334FU`, with one star.

Most logs put one after its move, and its line of play begins with the reply. rshogi puts it on a
line of its own above its move, and its line of play begins with that move. A reply that was
foreseen looks the same, so only the whole record can tell which it is.
"""

import re
from typing import NamedTuple

from kifumill_core.formats.text.kifu import Kifu

SENT_SCORE = re.compile(r"'\* ([+-]?\d{1,12})(?: ([+-]\d{4}[A-Z]{2})|$)")


class _Score(NamedTuple):
    next_ply: int
    value: float
    first_move: str | None
    """Of its line of play."""
    has_own_line: bool


class SentScores:
    """Gathers one record's scores, and gives them to their moves at its end."""

    def __init__(self) -> None:
        self._moves: list[str] = []
        self._scores: list[_Score] = []

    def note_move(self, text: str) -> None:
        """The next move, as CSA spells it."""
        self._moves.append(text)

    def note_score(self, found: re.Match[str], has_own_line: bool) -> None:
        """A match of `SENT_SCORE`."""
        self._scores.append(_Score(len(self._moves), float(found[1]), found[2], has_own_line))

    def place(self, kifu: Kifu) -> None:
        """A score above the ending is that of the resignation, and has no move."""
        above = self._stand_above_their_moves()
        for score in self._scores:
            ply = score.next_ply if above and score.has_own_line else score.next_ply - 1
            if ply < len(self._moves):
                (kifu.analysis if ply < 0 else kifu.scores).setdefault(ply, score.value)

    def _stand_above_their_moves(self) -> bool:
        scores = [each for each in self._scores if each.has_own_line]
        foretold = [
            each.first_move == self._moves[each.next_ply]
            for each in scores
            if each.first_move and each.next_ply < len(self._moves)
        ]
        opens_the_game = bool(scores) and scores[0].next_ply == 0
        return opens_the_game or (bool(foretold) and all(foretold))
