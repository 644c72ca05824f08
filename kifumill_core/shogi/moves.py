"""Legal move generation, in the mover's view.

Each `add_` function writes moves from index `n` on, and returns the new end of the list.
"""

import numpy as np
from numba.core import types
from numpy.typing import NDArray

from kifumill_core.jit import inline, routine
from kifumill_core.jit.primitives import stack_array
from kifumill_core.shogi.attacks import (
    EVERYWHERE,
    FAR_RANK,
    FAR_TWO_RANKS,
    FAR_ZONE,
    HOME_RANK,
    NOWHERE,
    attacks,
    between,
    bit,
    forward,
    ray_through,
    steps,
)
from kifumill_core.shogi.bitboard import Bitboard, look_up, lowest, subtract, table, without_lowest
from kifumill_core.shogi.board_state import (
    BoardState,
    attackers,
    new_board_state,
    set_state_after,
    slid_on,
    stepped_on,
)
from kifumill_core.shogi.leaves import MAX_MOVES, SLACK
from kifumill_core.shogi.notation import DROP, PROMOTES
from kifumill_core.shogi.pieces import ENEMY, GOLD, KING, KNIGHT, LANCE, OWN, PAWN

MoveList = NDArray[np.uint16]
"""Moves in the mover's view. It has room for MAX_MOVES."""
new_move_list = stack_array(types.uint16, MAX_MOVES + SLACK)

_DEAD_ENDS = {PAWN: FAR_RANK, LANCE: FAR_RANK, KNIGHT: FAR_TWO_RANKS}
_LIVING_ROOM = table(EVERYWHERE & ~_DEAD_ENDS.get(kind, NOWHERE) for kind in range(16))


@inline
def living_room(kind: int) -> Bitboard:
    """The squares from which a piece could still move."""
    return look_up(_LIVING_ROOM, kind)


@inline
def promotion_room(kind: int, origin: int) -> Bitboard:
    """The targets on which a piece may promote."""
    room = EVERYWHERE if bit(origin) & FAR_ZONE else FAR_ZONE
    return room if kind < GOLD else NOWHERE


@inline
def pin_room(position: BoardState, origin: int) -> Bitboard:
    """The targets that leave the king shielded."""
    return ray_through(position.king, origin) if position.pinned & bit(origin) else EVERYWHERE


@inline
def add_targets(moves: MoveList, n: int, start: int, targets: Bitboard) -> int:
    """`start` is a move without its target."""
    for target in targets:
        moves[np.uint64(n)] = start | target
        n += 1
    return n


@inline
def _add_piece_moves(kind: int, origin: int, targets: Bitboard, moves: MoveList, n: int) -> int:
    n = add_targets(moves, n, origin << 7 | PROMOTES, targets & promotion_room(kind, origin))
    return add_targets(moves, n, origin << 7, targets & living_room(kind))


@routine
def king_escapes(position: BoardState) -> Bitboard:
    """The king's legal targets."""
    targets = steps(KING, position.king) & ~position.own & ~stepped_on(position, ENEMY)
    if not targets:
        return targets
    return targets & ~slid_on(position, ENEMY, position.occupied ^ bit(position.king), targets)


@routine
def _add_moves_to(position: BoardState, target: int, moves: MoveList, n: int) -> int:
    """Capture or block a checker. A pinned piece never can."""
    for origin in attackers(position, OWN, target) & ~position.pinned & ~bit(position.king):
        n = _add_piece_moves(position.board.squares[origin], origin, bit(target), moves, n)
    return n


@routine
def _pawn_drop_mates(position: BoardState, target: int) -> bool:
    after = new_board_state()
    set_state_after(position.board, DROP + PAWN << 7 | target, after)
    captors = attackers(after, OWN, lowest(after.checkers)) & ~after.pinned & ~bit(after.king)
    return not captors and not king_escapes(after)


@routine
def pawn_drops(position: BoardState, targets: Bitboard) -> Bitboard:
    """Those of the empty `targets` on which a pawn may be dropped."""
    # Within each file, the subtraction borrows the home rank's bit exactly when a pawn is there.
    # An unpromoted pawn is never on the far rank, so a shift by one rank makes room for that.
    free_files = subtract(HOME_RANK, (position.pawns & position.own) >> 1) & HOME_RANK
    targets &= subtract(free_files, free_files >> 8) << 1
    check = targets & steps(ENEMY + PAWN, position.enemy_king)
    if check and _pawn_drop_mates(position, lowest(check)):
        targets ^= check
    return targets


@routine
def _add_drops(position: BoardState, targets: Bitboard, moves: MoveList, n: int) -> int:
    hand = position.board.hand
    if hand[PAWN - 1]:
        n = add_targets(moves, n, DROP + PAWN << 7, pawn_drops(position, targets))
    for kind in range(LANCE, GOLD + 1):
        if hand[kind - 1]:
            n = add_targets(moves, n, DROP + kind << 7, targets & living_room(kind))
    return n


@routine
def list_evasions(position: BoardState, moves: MoveList, enough: int) -> int:
    """The answers to a check, likeliest refutations first. Stops early once it has `enough`."""
    n, checker = 0, lowest(position.checkers)
    single = not without_lowest(position.checkers)
    if single:
        n = _add_moves_to(position, checker, moves, n)
        if n >= enough:
            return n
    n = add_targets(moves, n, position.king << 7, king_escapes(position))
    gap = between(position.king, checker)
    if n >= enough or not single or not gap:
        return n
    n = _add_drops(position, gap, moves, n)
    for target in gap:
        if n < enough:
            n = _add_moves_to(position, target, moves, n)
    return n


@routine
def _add_pawn_moves(pawns: Bitboard, blocked: Bitboard, moves: MoveList, n: int) -> int:
    targets = forward(OWN, pawns) & ~blocked
    for target in targets & FAR_ZONE:
        moves[np.uint64(n)] = target + 1 << 7 | target | PROMOTES
        n += 1
    for target in targets & ~FAR_RANK:
        moves[np.uint64(n)] = target + 1 << 7 | target
        n += 1
    return n


@routine
def list_moves(position: BoardState, moves: MoveList) -> int:
    """Every legal move, declined promotions included. Returns how many."""
    if position.checkers:
        return list_evasions(position, moves, MAX_MOVES)
    free_pawns = position.pawns & position.own & ~position.pinned
    n = _add_pawn_moves(free_pawns, position.own, moves, 0)
    for origin in position.own ^ free_pawns ^ bit(position.king):
        kind = position.board.squares[origin]
        targets = attacks(kind, origin, position.occupied) & ~position.own
        n = _add_piece_moves(kind, origin, targets & pin_room(position, origin), moves, n)
    n = add_targets(moves, n, position.king << 7, king_escapes(position))
    return _add_drops(position, position.occupied ^ EVERYWHERE, moves, n)
