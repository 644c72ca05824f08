"""How the rules end a game. Verdicts are for the side to move."""

from typing import Protocol

from kifumill_core.jit import inline, routine
from kifumill_core.jit.records import Bool, Int64, Records, record_dtype
from kifumill_core.shogi.results import Colour, Ending


class TrailEntry(Protocol):
    """What the repetition rule needs to know of a position that a game has passed through."""

    key: Int64
    in_check: Bool


TRAIL = record_dtype(TrailEntry)
Trail = Records[TrailEntry]
"""A game's positions, by ply."""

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
    """The ending and the winner, given the verdict and the colour to move (0 for Black)."""
    ending, winner = _MEANINGS[verdict]
    return ending, None if winner is None else COLOURS[turn ^ winner]


@inline
def ruling(move_count: int, repeated: int, declares: bool, at_move_limit: bool) -> int:
    """The verdict on a position: every game that kifumill plays or checks ends by this.

    `repeated` is what `repetition` gives. `declares` says that the mover may declare and does.
    """
    if move_count == 0:
        return MATED
    if repeated != PLAYING:
        return repeated
    if declares:
        return DECLARED
    return OUT_OF_MOVES if at_move_limit else PLAYING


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
