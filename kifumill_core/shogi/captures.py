"""The moves that the quiescence search tries, and what they gain. A pawn is worth 90.

A *candidate* is one integer, and a larger one is more promising. From the top it holds what the
move gains, how cheap its piece is, `MAY_CHECK` and the move in the mover's view. Each `add_`
function writes candidates from index `end` on, and returns the new end of the list.
"""

import numpy as np
from numba.core import types
from numpy.typing import NDArray

from kifumill_core.jit import inline, routine, signed
from kifumill_core.jit.primitives import stack_array
from kifumill_core.shogi.attacks import (
    bishop_slides,
    bit,
    forward,
    lance_slides,
    reach,
    rook_slides,
    steps,
)
from kifumill_core.shogi.bitboard import Bitboard, Bitboards, bitboard_type, lowest, without_lowest
from kifumill_core.shogi.board import Board, origin_of, piece_after, target_of
from kifumill_core.shogi.board_state import BoardState, attackers, shields
from kifumill_core.shogi.leaves import MAX_MOVES
from kifumill_core.shogi.moves import list_evasions, new_move_list, pin_room
from kifumill_core.shogi.notation import DROP, PROMOTES
from kifumill_core.shogi.pieces import BASE_KIND_MASK, ENEMY, GOLD, KIND_MASK, KING, OWN, PROMOTED

Candidates = NDArray[np.int64]

MAY_CHECK = 1 << 16
_CHEAPNESS_SHIFT, _GAIN_SHIFT, _DEAREST = 17, 32, 2047

_WORTH = np.array([0, 90, 315, 405, 495, 855, 990, 540, 0, 540, 540, 540, 540, 945, 1395, 0] * 2)
"""By piece. These are the values that Apery and YaneuraOu use."""
_SWING = _WORTH + _WORTH[np.arange(32) & BASE_KIND_MASK]
"""By piece: what its capture gains, as it leaves the board and enters a hand."""
_AT_STAKE = np.where(np.arange(32) & KIND_MASK == KING, 1 << 20, _SWING)
"""The same within an exchange, which a king can join only as the last to capture."""


def _start_of_candidate(kind: int, promotes: bool) -> int:
    """All of it that does not depend on the squares."""
    after = kind + PROMOTED if promotes and kind < GOLD else kind
    gain, cheapness = _WORTH[after] - _WORTH[kind], _DEAREST - _WORTH[after]
    return int(gain << _GAIN_SHIFT | cheapness << _CHEAPNESS_SHIFT | PROMOTES * (after != kind))


_START_OF_CANDIDATE = np.array(
    [_start_of_candidate(kind, promotes) for kind in range(16) for promotes in (False, True)]
)
_IS_IN_ZONE = np.array([square % 9 < 3 for square in range(81)], np.int64)
_MOST_PIECES = 40
_new_origins = stack_array(types.int64, _MOST_PIECES)
_new_victims = stack_array(bitboard_type, _MOST_PIECES)


@inline
def move_of(candidate: int) -> int:
    return candidate & MAY_CHECK - 1


@inline
def gain_of(candidate: int) -> int:
    """By its capture and its promotion, before any reply."""
    return candidate >> _GAIN_SHIFT


@inline
def _candidate(board: Board, kind: int, origin: int, target: int, promotes: int) -> int:
    """`promotes` is 0 or 1, and counts only for a piece that can."""
    start = _START_OF_CANDIDATE[np.uint64(2 * kind + promotes)]
    swing = _SWING[board.squares[np.uint64(target)]]
    return signed(start + (swing << _GAIN_SHIFT) | origin << 7 | target)


@inline
def _beside(squares: Bitboard) -> Bitboard:
    return squares << 9 | squares >> 9


@inline
def _stepping_captors(position: BoardState) -> Bitboard:
    """Our pieces that cannot slide, and have an enemy piece one step away."""
    enemy, king = position.enemy, bit(position.king)
    below, above = forward(ENEMY, enemy), forward(OWN, enemy)
    facing = below | _beside(below)
    return position.own & (
        position.pawns & below
        | position.knights & _beside(forward(ENEMY, below))
        | (position.silvers | king) & (facing | _beside(above))
        | (position.golds | king) & (facing | _beside(enemy) | above)
    )


@inline
def _note_captor(
    origin: int, targets: Bitboard, origins: NDArray[np.int64], victims: Bitboards, n: int
) -> int:
    origins[np.uint64(n)], victims[np.uint64(n)] = origin, targets
    return n + bool(targets)


@inline
def _list_captors(position: BoardState, origins: NDArray[np.int64], victims: Bitboards) -> int:
    """Each of our pieces that attacks any enemy pieces, with those. Gives how many."""
    squares, occupied, n = position.board.squares, position.occupied, 0
    for origin in _stepping_captors(position):
        attacked = steps(squares[np.uint64(origin)], origin)
        n = _note_captor(origin, attacked & position.enemy, origins, victims, n)
    for origin in position.lances & position.own:
        attacked = lance_slides(OWN, origin, occupied)
        n = _note_captor(origin, attacked & position.enemy, origins, victims, n)
    for origin in position.bishops & position.own:
        attacked = bishop_slides(origin, occupied) | steps(squares[np.uint64(origin)], origin)
        n = _note_captor(origin, attacked & position.enemy, origins, victims, n)
    for origin in position.rooks & position.own:
        attacked = rook_slides(origin, occupied) | steps(squares[np.uint64(origin)], origin)
        n = _note_captor(origin, attacked & position.enemy, origins, victims, n)
    return n


@inline
def add_captures(position: BoardState, least: int, candidates: Candidates, end: int) -> int:
    """Those that gain `least` or more, promoting where they may. Some may be illegal.

    One loop does all the pieces, as the CPU guesses wrong at the end of nearly every short loop.
    """
    origins, victims = _new_origins(), _new_victims()
    captor, captors = 0, _list_captors(position, origins, victims)
    while captor < captors:
        origin, targets = origins[np.uint64(captor)], victims[np.uint64(captor)]
        target, rest = lowest(targets), without_lowest(targets)
        promotes = _IS_IN_ZONE[np.uint64(origin)] | _IS_IN_ZONE[np.uint64(target)]
        kind = position.board.squares[np.uint64(origin)]
        candidate = _candidate(position.board, kind, origin, target, promotes)
        candidates[np.uint64(end)], victims[np.uint64(captor)] = candidate, rest
        end += gain_of(candidate) >= least
        captor += not rest
    return end


@routine
def add_evasions(position: BoardState, least: int, candidates: Candidates, end: int) -> int:
    """The legal answers to a check that gain `least` or more."""
    moves = new_move_list()
    for index in range(list_evasions(position, moves, MAX_MOVES)):
        move = signed(moves[np.uint64(index)])
        kind, promotes = piece_after(position.board, move & ~PROMOTES), move // PROMOTES
        candidate = _candidate(position.board, kind, origin_of(move), target_of(move), promotes)
        candidates[np.uint64(end)] = candidate
        end += gain_of(candidate) >= least
    return end


@inline
def mark_checks(position: BoardState, candidates: Candidates, first: int, end: int) -> None:
    """Give `MAY_CHECK` to each candidate that checks, and to some that do not."""
    king = position.enemy_king
    uncovering = shields(position, OWN, king)
    for index in range(first, end):
        move = move_of(candidates[np.uint64(index)])
        checking = bit(target_of(move)) & reach(ENEMY + piece_after(position.board, move), king)
        checking |= uncovering & bit(min(origin_of(move), DROP))
        candidates[np.uint64(index)] |= MAY_CHECK if checking else 0


@inline
def _cheapest(board: Board, pieces: Bitboard) -> int:
    """The square of the one that risks least, and of equals the lowest."""
    least = 1 << 62
    for square in pieces:
        least = min(least, _AT_STAKE[board.squares[np.uint64(square)]] << 7 | square)
    return least & 127


@inline
def is_winning_capture(position: BoardState, move: int) -> bool:
    """Whether a move from `add_captures` is legal, and wins the exchange on its square.

    The sides take back by turns with their cheapest pieces, and either may stop. Their pins and all
    promotions are not looked at.
    """
    taker, target = origin_of(move), target_of(move)
    if not pin_room(position, taker) & bit(target):
        return False
    squares, occupied = position.board.squares, position.occupied
    balance, side = _SWING[squares[np.uint64(target)]], ENEMY
    while True:  # `side` is to take back, and loses the exchange if it does not
        at_stake = _AT_STAKE[squares[np.uint64(taker)]]
        balance += -at_stake if side == ENEMY else at_stake
        if (balance > 0) == (side == ENEMY):  # even a capture for free does not help it
            break
        position.occupied ^= bit(taker)
        takers = attackers(position, side, target) & position.occupied
        if not takers:
            break
        taker, side = _cheapest(position.board, takers), side ^ ENEMY
    position.occupied = occupied
    return side == ENEMY
