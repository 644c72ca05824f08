"""Exact search for a mate by continuous checks, to 1, 3 or 5 plies."""

from collections.abc import Callable

from kifumill_core.jit import inline, routine, signed
from kifumill_core.jit.primitives import stack_array
from kifumill_core.shogi.attacks import (
    EVERYWHERE,
    NOWHERE,
    approach,
    attacks,
    between,
    bishop_slides,
    bit,
    ray,
    ray_through,
    reach,
    rook_slides,
    steps,
)
from kifumill_core.shogi.bitboard import Bitboard, Bitboards, bitboard_type, lowest, without_lowest
from kifumill_core.shogi.board import NO_MOVE, origin_of, piece_after, target_of
from kifumill_core.shogi.board_state import (
    BoardState,
    new_board_state,
    set_state_after,
    shields,
    slid_on,
    stepped_on,
)
from kifumill_core.shogi.leaves import MAX_MOVES
from kifumill_core.shogi.moves import (
    MoveList,
    add_targets,
    king_escapes,
    list_evasions,
    living_room,
    new_move_list,
    pawn_drops,
    pin_room,
    promotion_room,
)
from kifumill_core.shogi.notation import DROP, PROMOTES
from kifumill_core.shogi.pieces import (
    BISHOP,
    DOWN,
    DRAGON,
    ENEMY,
    GOLD,
    HORSE,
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

_new_kind_table = stack_array(bitboard_type, KIND_MASK + 1)


@inline
def _find_check_squares(position: BoardState, squares: Bitboards) -> None:
    """For each kind, the squares from which it would attack the enemy king."""
    king = position.enemy_king
    diagonal, straight = (
        bishop_slides(king, position.occupied),
        rook_slides(king, position.occupied),
    )
    squares[PAWN], squares[LANCE] = steps(ENEMY + PAWN, king), straight & ray(DOWN, king)
    squares[KNIGHT], squares[SILVER] = steps(ENEMY + KNIGHT, king), steps(ENEMY + SILVER, king)
    squares[BISHOP], squares[HORSE] = diagonal, diagonal | steps(KING, king)
    squares[ROOK], squares[DRAGON] = straight, straight | steps(KING, king)
    squares[KING] = squares[KIND_MASK] = NOWHERE
    squares[GOLD] = gold = steps(ENEMY + GOLD, king)
    for kind in range(PAWN, SILVER + 1):
        squares[kind + PROMOTED] = gold


@inline
def _possible_checkers(position: BoardState) -> Bitboard:
    king = position.enemy_king
    return position.own & (
        position.pawns & approach(PAWN, king)
        | position.lances & approach(LANCE, king)
        | position.knights & approach(KNIGHT, king)
        | position.silvers & approach(SILVER, king)
        | position.golds & approach(GOLD, king)
        | position.bishops
        | position.rooks
    )


@inline
def _answering_room(position: BoardState) -> Bitboard:
    """The targets on which a piece other than the king leaves no check standing."""
    if not position.checkers:
        return EVERYWHERE ^ position.own
    if without_lowest(position.checkers):
        return NOWHERE
    return position.checkers | between(position.king, lowest(position.checkers))


@routine
def list_checks(position: BoardState, moves: MoveList) -> int:
    """Every legal move that gives check. The mover may be in check too."""
    check_squares = _new_kind_table()
    _find_check_squares(position, check_squares)
    room, n = _answering_room(position), 0

    empty = room & ~position.occupied
    for kind in range(GOLD, PAWN, -1):
        if position.board.hand[kind - 1]:
            n = add_targets(moves, n, DROP + kind << 7, check_squares[kind] & empty)
    if position.board.hand[PAWN - 1] and check_squares[PAWN] & empty:
        n = add_targets(
            moves, n, DROP + PAWN << 7, pawn_drops(position, check_squares[PAWN] & empty)
        )

    uncovering = shields(position, OWN, position.enemy_king) & position.own
    for origin in _possible_checkers(position) | uncovering:
        kind = position.board.squares[origin]
        if kind == KING:
            targets = king_escapes(position)
        else:
            targets = attacks(kind, origin, position.occupied) & room & pin_room(position, origin)
        uncovers = NOWHERE
        if uncovering & bit(origin):
            uncovers = ~ray_through(position.enemy_king, origin)
        promoting = promotion_room(kind, origin) & (check_squares[kind | PROMOTED] | uncovers)
        n = add_targets(moves, n, origin << 7 | PROMOTES, targets & promoting)
        plain = living_room(kind) & (check_squares[kind] | uncovers)
        n = add_targets(moves, n, origin << 7, targets & plain)
    return n


@routine
def _pick_mate(position: BoardState, checks: MoveList, n: int) -> int:
    """The first of the checks that mates at once. Most fail a cheap test and are never played."""
    king = position.enemy_king
    around = steps(KING, king)
    slid = slid_on(position, OWN, position.occupied ^ bit(king), around)
    escapes = around & ~position.enemy & ~stepped_on(position, OWN) & ~slid
    after, answers = new_board_state(), new_move_list()
    for index in range(n):
        move = checks[index]
        origin = origin_of(move)
        # At most these squares can be newly attacked: the piece's own, and those on a line that
        # its leaving opens for a slider.
        covered = reach(piece_after(position.board, move), target_of(move))
        if origin <= DROP and slid & bit(origin):
            covered |= reach(BISHOP, origin) | reach(ROOK, origin)
        if not escapes & ~covered:
            set_state_after(position.board, move, after)
            if not list_evasions(after, answers, 1):
                return move
    return NO_MOVE


@routine
def _mate_in_1(position: BoardState) -> int:
    checks = new_move_list()
    n = list_checks(position, checks)
    return _pick_mate(position, checks, n) if n else NO_MOVE


def _two_plies_deeper(
    shorter: Callable[[BoardState], int], name: str
) -> Callable[[BoardState], int]:
    """Make a search that finds a check after which every answer allows the `shorter` mate."""

    def search(position: BoardState) -> int:
        checks, answers = new_move_list(), new_move_list()
        checked, answered = new_board_state(), new_board_state()
        n = list_checks(position, checks)
        mate = _pick_mate(position, checks, n) if n else NO_MOVE
        if mate:
            return mate
        for index in range(n):
            set_state_after(position.board, checks[index], checked)
            # The first answer nearly always refutes the check, so the rest are listed only then.
            tried, listed = 0, list_evasions(checked, answers, 1)
            while tried < listed:
                set_state_after(checked.board, answers[tried], answered)
                if not shorter(answered):
                    break
                tried += 1
                if tried == 1:
                    listed = list_evasions(checked, answers, MAX_MOVES)
            if tried == listed:
                return signed(checks[index])
        return NO_MOVE

    search.__qualname__ = name  # compiled code is linked by name
    return routine(search)


_mate_in_3 = _two_plies_deeper(_mate_in_1, "_mate_in_3")
_mate_in_5 = _two_plies_deeper(_mate_in_3, "_mate_in_5")


@routine
def find_mate(position: BoardState, plies: int) -> int:
    """The first move of a shortest mate within `plies`, or NO_MOVE."""
    if plies < 3:
        return _mate_in_1(position) if plies > 0 else NO_MOVE
    move = _mate_in_3(position)
    return _mate_in_5(position) if plies >= 5 and not move else move
