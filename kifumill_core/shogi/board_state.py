"""A board with its bitboards, checks and pins worked out. It lives on a kernel's stack."""

from collections.abc import Callable
from typing import Protocol, get_type_hints

from numba.core import types

from kifumill_core.jit import inline, routine
from kifumill_core.jit.primitives import stack_record, struct_type
from kifumill_core.shogi.attacks import (
    EVERYWHERE,
    FAR_ZONE,
    HOME_ZONE,
    NOWHERE,
    between,
    bishop_slides,
    bit,
    forward,
    lance_slides,
    reach,
    rook_slides,
    steps,
)
from kifumill_core.shogi.bitboard import Bitboard, bitboard_type, count, lowest, without_lowest
from kifumill_core.shogi.board import BOARD, Board, board_type, copy_board, play, squares_where
from kifumill_core.shogi.pieces import (
    BASE_KIND_MASK,
    BISHOP,
    EMPTY,
    ENEMY,
    GOLD,
    KIND_MASK,
    KING,
    KNIGHT,
    LANCE,
    OWN,
    PAWN,
    PROMOTED,
    ROOK,
    SILVER,
)


class BoardState(Protocol):
    """`own` is the side to move. The bitboard of a kind holds both sides' pieces."""

    board: Board
    own: Bitboard
    enemy: Bitboard
    occupied: Bitboard
    pawns: Bitboard
    lances: Bitboard
    knights: Bitboard
    silvers: Bitboard
    golds: Bitboard  # and whatever moves like one
    bishops: Bitboard  # promoted or not
    rooks: Bitboard  # promoted or not
    crowned: Bitboard  # whatever steps like a king: kings, horses and dragons
    checkers: Bitboard  # enemy pieces that attack our king
    pinned: Bitboard  # our pieces that alone shield our king
    king: int
    enemy_king: int


_LAYOUTS = {
    Board: (board_type, BOARD.itemsize),
    Bitboard: (bitboard_type, 16),
    int: (types.int64, 8),
}
_MEMBERS = [(name, *_LAYOUTS[kind]) for name, kind in get_type_hints(BoardState).items()]
new_board_state: Callable[[], BoardState] = stack_record(struct_type(_MEMBERS))

DECLARATION_PIECES = 10
BLACK_DECLARATION_POINTS = 28
"""White needs one fewer."""


@inline
def pieces_of(position: BoardState, side: int) -> Bitboard:
    """The squares of OWN or ENEMY."""
    return position.enemy if side else position.own


@inline
def _steppers(position: BoardState, side: int, square: int) -> Bitboard:
    """The pieces of OWN or ENEMY that attack a square in one step."""
    other = side ^ ENEMY
    return pieces_of(position, side) & (
        steps(other + PAWN, square) & position.pawns
        | steps(other + KNIGHT, square) & position.knights
        | steps(other + SILVER, square) & position.silvers
        | steps(other + GOLD, square) & position.golds
        | steps(KING, square) & position.crowned
    )


@inline
def _snipers(position: BoardState, side: int, square: int) -> Bitboard:
    """The sliders of OWN or ENEMY that would attack a square if nothing stood between."""
    return pieces_of(position, side) & (
        reach((side ^ ENEMY) + LANCE, square) & position.lances
        | reach(BISHOP, square) & position.bishops
        | reach(ROOK, square) & position.rooks
    )


@inline
def attackers(position: BoardState, side: int, square: int) -> Bitboard:
    """The pieces of OWN or ENEMY that attack a square, pinned or not."""
    found = _steppers(position, side, square)
    for sniper in _snipers(position, side, square):
        if not between(square, sniper) & position.occupied:
            found |= bit(sniper)
    return found


@inline
def shields(position: BoardState, side: int, square: int) -> Bitboard:
    """The pieces of either side that alone stand between a square and a slider of `side`."""
    found = NOWHERE
    for sniper in _snipers(position, side, square):
        blockers = between(square, sniper) & position.occupied
        found |= NOWHERE if without_lowest(blockers) else blockers
    return found


@inline
def stepped_on(position: BoardState, side: int) -> Bitboard:
    """Every square that OWN or ENEMY attacks without sliding."""
    pieces = pieces_of(position, side)
    straight = (position.golds | position.crowned) & pieces
    diagonal = (position.silvers | position.crowned) & pieces
    ahead = forward(side, straight | diagonal)
    jumps = forward(side, forward(side, position.knights & pieces))
    level = ahead | jumps | straight | forward(side ^ ENEMY, diagonal)
    same_file = ahead | forward(side, position.pawns & pieces) | forward(side ^ ENEMY, straight)
    return (same_file | level << 9 | level >> 9) & EVERYWHERE


@inline
def slid_on(position: BoardState, side: int, occupied: Bitboard, region: Bitboard) -> Bitboard:
    """What the sliders of OWN or ENEMY attack, leaving out those that point away from `region`."""
    pieces, found = pieces_of(position, side), NOWHERE
    for square in position.lances & pieces:
        found |= lance_slides(side, square, occupied)
    for square in position.bishops & pieces:
        if reach(BISHOP, square) & region:
            found |= bishop_slides(square, occupied)
    for square in position.rooks & pieces:
        if reach(ROOK, square) & region:
            found |= rook_slides(square, occupied)
    return found


@routine
def _fill(position: BoardState) -> None:
    board = position.board
    occupied = squares_where(board, KIND_MASK, EMPTY) ^ EVERYWHERE
    enemy = squares_where(board, ENEMY, ENEMY)
    pawns, lances = squares_where(board, KIND_MASK, PAWN), squares_where(board, KIND_MASK, LANCE)
    knights = squares_where(board, KIND_MASK, KNIGHT)
    silvers = squares_where(board, KIND_MASK, SILVER)
    bishops = squares_where(board, BASE_KIND_MASK, BISHOP)
    rooks = squares_where(board, BASE_KIND_MASK, ROOK)
    kings = squares_where(board, KIND_MASK, KING)
    promoted = squares_where(board, PROMOTED, PROMOTED)

    position.occupied, position.own, position.enemy = occupied, occupied ^ enemy, enemy
    position.pawns, position.lances, position.knights = pawns, lances, knights
    position.silvers, position.bishops, position.rooks = silvers, bishops, rooks
    position.golds = occupied ^ (pawns | lances | knights | silvers | bishops | rooks | kings)
    position.crowned = kings | (bishops | rooks) & promoted
    king = lowest(kings & ~enemy)
    position.king, position.enemy_king = king, lowest(kings & enemy)

    checkers, pinned = _steppers(position, ENEMY, king), NOWHERE
    for sniper in _snipers(position, ENEMY, king):
        blockers = between(king, sniper) & occupied
        checkers |= NOWHERE if blockers else bit(sniper)
        pinned |= NOWHERE if without_lowest(blockers) else blockers
    position.checkers, position.pinned = checkers, pinned & ~enemy


@inline
def set_state(board: Board, position: BoardState) -> None:
    """Fill `position` from a board."""
    copy_board(board, position.board)
    _fill(position)


@routine
def set_state_after(board: Board, move: int, after: BoardState) -> None:
    """Fill `after` from the board after a legal move, seen by the side that moves next."""
    play(board, move, after.board)
    _fill(after)


@inline
def entering_king(position: BoardState, side: int) -> tuple[bool, int, int]:
    """For OWN or ENEMY: whether its king has entered, and the pieces and points it still lacks."""
    zone = HOME_ZONE if side else FAR_ZONE
    king = bit(position.enemy_king if side else position.king)
    entered = pieces_of(position, side) & zone & ~king
    hand = position.board.enemy_hand if side else position.board.hand
    points = count(entered) + 4 * count(entered & (position.bishops | position.rooks))
    for kind in range(PAWN, GOLD + 1):
        points += hand[kind - 1] * (5 if BISHOP <= kind <= ROOK else 1)
    needed = BLACK_DECLARATION_POINTS - (position.board.turn ^ (1 if side else 0))
    return bool(king & zone), DECLARATION_PIECES - count(entered), needed - points


@inline
def may_declare(position: BoardState) -> bool:
    """The 27-point rule."""
    if not bit(position.king) & FAR_ZONE or position.checkers:
        return False
    _, pieces_lacking, points_lacking = entering_king(position, OWN)
    return pieces_lacking <= 0 and points_lacking <= 0
