"""A game in progress, for Python callers. Everything that it passes to a kernel is checked."""

from collections import Counter
from copy import deepcopy
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kifumill_core.jit import kernel
from kifumill_core.shogi.board import BOARD, board_key, oriented, play
from kifumill_core.shogi.board_state import may_declare, new_board_state, set_state
from kifumill_core.shogi.dfpn import MATE
from kifumill_core.shogi.encoding import PACKED_BYTES, encode_positions, unpack_planes
from kifumill_core.shogi.endings import (
    COLOURS,
    PLAYING,
    TRAIL,
    explain,
    repetition,
    ruling,
)
from kifumill_core.shogi.leaves import (
    BOARD_PLANES,
    ENTERING_KING_HAND_PLANES,
    HAND_PLANES,
    MAX_MOVES,
    new_leaves,
)
from kifumill_core.shogi.mate import find_mate
from kifumill_core.shogi.mate_search import MateSearch, check_limits
from kifumill_core.shogi.moves import list_moves, new_move_list
from kifumill_core.shogi.notation import START_SFEN, move_from_usi, move_to_usi
from kifumill_core.shogi.packing import Boards, read_board, unpack_setup
from kifumill_core.shogi.results import Colour, Ending
from kifumill_core.shogi.sfen import Setup, format_sfen
from kifumill_core.system.errors import KifumillError

_EXACT_MATE_PLIES = 5


class Outcome(NamedTuple):
    """How a game has ended. `winner` is None for a draw."""

    winner: Colour | None
    ending: Ending


@kernel
def _advance(boards: Boards, code: int, codes: Any) -> tuple[int, int, bool, bool]:
    """Play `code` unless it is 0. List the legal moves; give their number, key, check and claim."""
    board, position = boards[0], new_board_state()
    if code:
        play(board, oriented(code, board.turn), board)
    set_state(board, position)
    n = list_moves(position, codes)
    for index in range(n):
        codes[index] = oriented(codes[index], board.turn)
    return n, board_key(board), bool(position.checkers), may_declare(position)


@kernel
def _repetition(trail: Any) -> int:
    return repetition(trail, len(trail) - 1)


@kernel
def _ruling(move_count: int, repeated: int, declares: bool, at_move_limit: bool) -> int:
    return ruling(move_count, repeated, declares, at_move_limit)


@kernel
def _mate(boards: Boards, plies: int) -> int:
    position = new_board_state()
    set_state(boards[0], position)
    move = find_mate(position, plies)
    return oriented(move, boards[0].turn) if move else move


@kernel
def _perft(boards: Boards, moves: Any, left: Any) -> int:
    """`boards[0]` is the root. All three arrays have one entry for each ply of depth."""
    position, last_moves = new_board_state(), new_move_list()
    total, ply, last = 0, 0, len(boards) - 1
    while True:
        set_state(boards[ply], position)
        if ply == last:
            total += list_moves(position, last_moves)
        else:
            left[ply] = list_moves(position, moves[ply])
        while left[ply] == 0:
            if ply == 0:
                return total
            ply -= 1
        left[ply] -= 1
        play(boards[ply], moves[ply, left[ply]], boards[ply + 1])
        ply += 1


class Position:
    """A shogi position and the moves that led to it.

    With `max_plies`, the game is drawn once that many moves have been pushed. A bad SFEN or move
    raises a ValueError that names what is wrong.
    """

    def __init__(self, sfen: str = START_SFEN, max_plies: int | None = None) -> None:
        if not isinstance(sfen, str):
            raise KifumillError(f"an SFEN is text, not {type(sfen).__name__}")
        if max_plies is not None and max_plies < 1:
            raise KifumillError(f"max_plies is {max_plies}: give 1 or more, or None for no limit")
        self._boards, self._first_move_number = read_board(sfen)
        self._max_plies = max_plies
        self._trail: list[tuple[int, bool]] = []
        self._occurrences: Counter[int] = Counter()
        self.move_codes: list[int] = []
        self._advance(0)
        self.start_sfen = self.sfen()

    def _advance(self, code: int) -> None:
        codes = np.empty(MAX_MOVES, np.uint16)
        n, key, in_check, self._can_declare = _advance(self._boards, code, codes)
        self._legal: list[int] = codes[:n].tolist()
        self._trail.append((key, in_check))
        self._occurrences[key] += 1
        fourth = self._occurrences[key] == 4
        self._repeated = _repetition(self.trail()) if fourth else PLAYING

    def __repr__(self) -> str:
        return f"Position({self.sfen()!r})"

    def copy(self) -> Self:
        """A position of its own, with the same history."""
        return deepcopy(self)

    __copy__ = copy

    @property
    def turn(self) -> Colour:
        """The side to move."""
        return COLOURS[self._boards.tobytes()[-1]]

    def setup(self) -> Setup:
        """The board, hands, turn and move number, in real coordinates."""
        return unpack_setup(self._boards.tobytes(), self._first_move_number + len(self.move_codes))

    def sfen(self) -> str:
        """With the move number."""
        return format_sfen(self.setup())

    def in_check(self) -> bool:
        """Whether the side to move is in check."""
        return self._trail[-1][1]

    def can_declare(self) -> bool:
        """Whether the side to move may claim a win by the 27-point rule."""
        return self._can_declare

    def legal_codes(self) -> list[int]:
        """As Apery `move16` codes in real coordinates, in the order of `legal_moves`."""
        return list(self._legal)

    def legal_moves(self) -> list[str]:
        """In USI notation, declined promotions included."""
        return [move_to_usi(code) for code in self._legal]

    def push(self, move: str) -> None:
        """Play a legal move, given in USI notation."""
        self.push_code(move_from_usi(move))

    def push_code(self, code: int) -> None:
        """Play one of `legal_codes`."""
        code = int(code)
        if outcome := self.outcome():
            raise KifumillError(
                f"{move_to_usi(code)} comes after the game ended by {outcome.ending}"
            )
        if code not in self._legal:
            raise KifumillError(f"{move_to_usi(code)} is illegal in {self.sfen()}")
        self.move_codes.append(code)
        self._advance(code)

    def outcome(self, declare: bool = False) -> Outcome | None:
        """How the rules have ended the game, if they have.

        Declaring is a choice. With `declare`, a side that may claim the win does so.
        """
        declares, at_limit = declare and self._can_declare, len(self.move_codes) == self._max_plies
        verdict = _ruling(len(self._legal), self._repeated, declares, at_limit)
        if verdict == PLAYING:
            return None
        ending, winner = explain(verdict, COLOURS.index(self.turn))
        return Outcome(winner, ending)

    def perft(self, depth: int) -> int:
        """The number of move sequences of that length, with no regard to repetition."""
        if depth < 0:
            raise KifumillError(f"the depth is {depth}: give 0 or more")
        if depth == 0:
            return 1
        boards = np.zeros(depth, BOARD)
        boards[0] = self._boards[0]
        return _perft(boards, np.zeros((depth, MAX_MOVES), np.uint16), np.zeros(depth, np.int64))

    def find_mate(self, plies: int = 3, nodes: int = 100_000) -> str | None:
        """The first move of a mate by continuous checks within `plies`, or None if none is found.

        Up to 5 plies the search is exact, and the mate is a shortest one. A longer mate is looked
        for by df-pn, which gives up after `nodes`, and may find one that is not the shortest.
        """
        check_limits(plies, nodes)
        code = _mate(self._boards, min(int(plies), _EXACT_MATE_PLIES))
        if not code and plies > _EXACT_MATE_PLIES:
            search = MateSearch(plies, nodes)
            if search.solve(self._boards, self.trail()) == MATE:
                code = search.line(self._boards)[0]
        return move_to_usi(code) if code else None

    @property
    def boards(self) -> Boards:
        """The position as kernels take it: an array of one board, which they must not change."""
        return self._boards

    def trail(self) -> NDArray[Any]:
        """The positions so far as kernels take them, by ply."""
        return np.array(self._trail, TRAIL)

    def features(
        self, entering_king: bool = False
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """dlshogi's inputs: (62, 9, 9) and (57, 9, 9), or (119, 9, 9) with `entering_king`."""
        leaves = new_leaves(1)
        packed = self._boards.view(np.uint8).reshape(1, PACKED_BYTES)
        encode_positions(packed, np.zeros(1, np.bool_), leaves)
        hand_planes = ENTERING_KING_HAND_PLANES if entering_king else HAND_PLANES
        input1, input2 = (np.empty((1, n, 9, 9), np.float32) for n in (BOARD_PLANES, hand_planes))
        unpack_planes(leaves.features, input1, input2)
        return input1[0], input2[0]
