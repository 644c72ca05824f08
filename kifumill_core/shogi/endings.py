"""How the rules end a game. Verdicts are for the side to move."""

from typing import Any

import numpy as np

from kifumill_core.jit import routine
from kifumill_core.shogi.results import Colour, Ending

TRAIL = np.dtype([("key", np.int64), ("in_check", np.bool_)], align=True)
"""What the repetition rule needs to know of each position that a game has passed through."""
Trail = Any

PLAYING, MATED, REPEATED, CHECKED_FOREVER, CHECKING_FOREVER = range(5)
OUT_OF_MOVES, DECLARED, RESIGNED = range(5, 8)
COLOURS: tuple[Colour, Colour] = ("black", "white")

# The winner is 0 for the side to move and 1 for the other.
_MEANINGS: dict[int, tuple[Ending, int | None]] = {
    MATED: ("mate", 1),
    REPEATED: ("repetition", None),
    CHECKED_FOREVER: ("perpetual_check", 0),
    CHECKING_FOREVER: ("perpetual_check", 1),
    OUT_OF_MOVES: ("move_limit", None),
    DECLARED: ("declaration", 0),
    RESIGNED: ("resign", 1),
}


def explain(verdict: int, turn: int) -> tuple[Ending, Colour | None]:
    """The ending and the winner."""
    ending, winner = _MEANINGS[verdict]
    return ending, None if winner is None else COLOURS[turn ^ winner]


@routine
def repetition(trail: Trail, ply: int) -> int:
    """A position's fourth occurrence is a draw, but a side that checked throughout loses."""
    occurrences, checked, checking = 1, True, True
    for earlier in range(ply - 2, -1, -2):
        checked &= trail[earlier + 2].in_check
        checking &= trail[earlier + 1].in_check
        if trail[earlier].key == trail[ply].key:
            occurrences += 1
            if occurrences == 4:
                return CHECKED_FOREVER if checked else CHECKING_FOREVER if checking else REPEATED
    return PLAYING
