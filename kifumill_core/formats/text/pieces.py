"""Which piece stands where as a record goes on. CSA and KIF name the piece that each move moves."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kifumill_core.shogi.notation import DROP, PROMOTES
from kifumill_core.shogi.pieces import ENEMY, PROMOTED
from kifumill_core.shogi.sfen import HAND_ORDER, Setup

WHITE_PIECE = ENEMY
"""What a `Setup` adds to the kind of White's pieces."""
FULL_SET = (18, 4, 4, 4, 2, 2, 4)
"""How many there are of each kind that a hand can hold."""
FILES, RANKS = range(9, 0, -1), range(1, 10)
"""In the order in which a diagram shows them."""


class Step(NamedTuple):
    """A move as records spell it."""

    side: int
    kind: int
    """Before any promotion."""
    origin: int | None
    """None for a drop."""
    target: int
    promotes: bool

    @property
    def kind_after(self) -> int:
        """The kind that stands on the target afterwards."""
        return self.kind + PROMOTED * self.promotes

    @property
    def code(self) -> int:
        """The Apery `move16` code."""
        origin = DROP + self.kind if self.origin is None else self.origin
        return self.target | origin << 7 | (PROMOTES if self.promotes else 0)


def square_at(file: int, rank: int) -> int:
    """The square, from 0 to 80, of a file and a rank that count from 1."""
    return 9 * (file - 1) + rank - 1


def square_digits(square: int) -> str:
    """A square's file and rank, such as "76"."""
    return f"{square // 9 + 1}{square % 9 + 1}"


def row_of(setup: Setup, rank: int) -> list[int]:
    """The nine pieces of a rank, from file 9 to file 1, with 0 for an empty square."""
    return [int(setup.board[square_at(file, rank)]) for file in FILES]


def hand_of(setup: Setup, side: int) -> list[tuple[int, int]]:
    """The kinds that a side holds, rook first, each with its count."""
    counts = setup.hands[side].tolist()
    return [(kind, counts[kind - 1]) for kind in HAND_ORDER if counts[kind - 1]]


def count_absent(setup: Setup) -> list[int]:
    """By kind, from the pawn: the pieces that are neither on the board nor in a hand."""
    kinds = [piece & 7 for piece in setup.board.tolist()]
    held = setup.hands.sum(axis=0).tolist()
    return [total - held[index] - kinds.count(index + 1) for index, total in enumerate(FULL_SET)]


class Tracker:
    """Moves pieces about and knows no rules."""

    def __init__(self, start: Setup) -> None:
        self.board: list[int] = start.board.tolist()
        self.side = start.turn

    def own_kind(self, square: int) -> int:
        """The kind of the mover's piece on a square, or 0."""
        piece = self.board[square]
        return piece % WHITE_PIECE if piece // WHITE_PIECE == self.side else 0

    def play(self, step: Step) -> None:
        """Make the move, and pass the turn."""
        if step.origin is not None:
            self.board[step.origin] = 0
        self.board[step.target] = step.kind_after + WHITE_PIECE * step.side
        self.side ^= 1


def steps(start: Setup, codes: Sequence[int]) -> Iterator[Step]:
    """Spell out a legal game's moves."""
    tracker = Tracker(start)
    for code in codes:
        target, origin = code & 127, code >> 7 & 127
        if origin > DROP:
            step = Step(tracker.side, origin - DROP, None, target, False)
        else:
            step = Step(tracker.side, tracker.own_kind(origin), origin, target, code >= PROMOTES)
        tracker.play(step)
        yield step
