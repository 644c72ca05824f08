"""Replay a recorded game by the rules, in one kernel call."""

from typing import Any, NamedTuple

import numpy as np
from numba.core import types
from numpy.typing import NDArray

from kifumill_core.jit import kernel, routine, signed
from kifumill_core.jit.primitives import stack_array
from kifumill_core.records.game import Game
from kifumill_core.shogi.board import BOARD, board_key, copy_board, oriented
from kifumill_core.shogi.board_state import may_declare, new_board_state, set_state, set_state_after
from kifumill_core.shogi.encoding import PACKED_BYTES, label_of
from kifumill_core.shogi.endings import (
    COLOURS,
    DECLARED,
    PLAYING,
    TRAIL,
    explain,
    repetition,
    ruling,
)
from kifumill_core.shogi.handicap import white_may_declare
from kifumill_core.shogi.moves import list_moves, new_move_list
from kifumill_core.shogi.notation import move_to_usi
from kifumill_core.shogi.packing import Boards, read_board, unpack_setup
from kifumill_core.shogi.sfen import format_sfen
from kifumill_core.system.errors import KifumillError

WHOLE, _ILLEGAL_MOVE, _ILLEGAL_TARGET, _BAD_OFFSETS, _PAST_THE_END = range(5)
_CODES = 1 << 15
new_code_set = stack_array(types.boolean, _CODES)


class PackedGame(NamedTuple):
    """A replayed game's positions and labels, each from the side to move's point of view."""

    positions: NDArray[np.uint8]  # (plies, PACKED_BYTES): the position before each move
    move_labels: NDArray[np.uint16]
    policy_labels: NDArray[np.uint16]  # in step with the game's policy_codes
    turns: NDArray[np.uint8]  # (plies,): 0 where Black moves


@routine
def replay_moves(
    boards: Boards,
    trail: Any,
    codes: Any,
    offsets: Any,
    policy_codes: Any,
    move_labels: Any,
    policy_labels: Any,
    legal: Any,
) -> tuple[int, int, int]:
    """Fill `boards` from the first on. Gives a fault or WHOLE, the ply, and a code or verdict.

    `legal` is from `new_code_set`. It must be all False, and is so again after a whole game.
    """
    position, moves = new_board_state(), new_move_list()
    set_state(boards[0], position)
    ply = 0
    while True:
        copy_board(position.board, boards[ply])
        trail[ply].key, trail[ply].in_check = board_key(position.board), bool(position.checkers)
        n, turn = list_moves(position, moves), position.board.turn
        last = ply == len(codes)
        verdict = ruling(n, repetition(trail, ply), last and may_declare(position), False)
        if last:
            return WHOLE, ply, verdict
        if verdict:
            return _PAST_THE_END, ply, verdict
        if not offsets[ply] <= offsets[ply + 1] <= len(policy_codes):
            return _BAD_OFFSETS, ply, 0

        for index in range(n):
            moves[index] = oriented(moves[index], turn)
        for index in range(n):
            legal[moves[index]] = True
        code = signed(codes[ply])
        if code >= _CODES or not legal[code]:
            return _ILLEGAL_MOVE, ply, code
        for entry in range(np.uint32(offsets[ply]), np.uint32(offsets[ply + 1])):
            target = signed(policy_codes[entry])
            if target >= _CODES or not legal[target]:
                return _ILLEGAL_TARGET, ply, target
            legal[target] = False  # so a move cannot be listed twice
            policy_labels[entry] = label_of(oriented(target, turn))
        for index in range(n):
            legal[moves[index]] = False

        move_labels[ply] = label_of(oriented(code, turn))
        set_state_after(boards[ply], oriented(code, turn), position)
        ply += 1


@kernel
def _replay(
    boards: Boards,
    trail: Any,
    codes: Any,
    offsets: Any,
    policy_codes: Any,
    move_labels: Any,
    policy_labels: Any,
) -> tuple[int, int, int]:
    legal = new_code_set()
    legal[:] = False
    return replay_moves(
        boards, trail, codes, offsets, policy_codes, move_labels, policy_labels, legal
    )


def _read_only(array: NDArray[Any], dtype: type) -> NDArray[Any]:
    """One array type whatever the caller holds, so that one compiled kernel serves all."""
    view: NDArray[Any] = np.ascontiguousarray(array, dtype).view()
    if not view.flags.aligned:
        view = view.copy()
    view.flags.writeable = False
    return view


def _check_shapes(game: Game) -> None:
    per_move = (game.move_codes, game.search_values, game.full_search, game.models)
    offsets = game.policy_offsets
    if (
        any(column.shape != (len(game),) for column in per_move)
        or offsets.shape != (len(game) + 1,)
        or offsets[0] != 0
        or not game.policy_codes.shape == game.policy_weights.shape == (offsets[-1],)
    ):
        raise KifumillError("the game's columns differ in length")


def _check_ending(game: Game, verdict: int, turn: int) -> None:
    if game.winner is not None and (not game.has_result or game.winner not in COLOURS):
        raise KifumillError(f"the game's winner is {game.winner!r}, with no result to match")
    if game.ending == "unknown":
        return
    claimed = (game.ending, game.winner)
    possible: list[tuple[str, str | None]] = [explain(verdict, turn)] if verdict else []
    if verdict in (PLAYING, DECLARED):
        possible += [("move_limit", None), ("resign", "black"), ("resign", "white")]
    if claimed not in possible or not game.has_result:
        truth = "{} with winner {}".format(*possible[0]) if verdict else "a game still in play"
        raise KifumillError(
            f"the record says {game.ending} with winner {game.winner}, but the rules give {truth}"
        )


def _check_value_only(game: Game, verdict: int) -> None:
    if len(game.policy_codes) or game.ending != "unknown" or verdict not in (PLAYING, DECLARED):
        raise KifumillError("a position without a move has a policy or an ending, or is mate")


def pack_game(game: Game) -> PackedGame:
    """The game's positions and labels. Raises KifumillError if it breaks a rule anywhere."""
    _check_shapes(game)
    start, move_number = read_board(game.start_sfen)
    packed = np.empty((len(game) + 1, PACKED_BYTES), np.uint8)
    packed[0] = start.view(np.uint8)
    move_labels = np.zeros(len(game), np.uint16)
    policy_labels = np.empty(len(game.policy_codes), np.uint16)
    trail = np.empty(len(packed), TRAIL)
    fault, ply, detail = _replay(
        np.frombuffer(packed.data, BOARD),
        trail,
        _read_only(game.move_codes[: 0 if game.is_value_only else None], np.uint16),
        _read_only(game.policy_offsets, np.int32),
        _read_only(game.policy_codes, np.uint16),
        move_labels,
        policy_labels,
    )
    turn = int(packed[ply, -1])
    if fault == WHOLE:
        if game.is_value_only:
            _check_value_only(game, detail)
        if game.ending == "declaration" and detail == PLAYING:  # it may be a handicap game
            last = unpack_setup(packed[ply].tobytes(), move_number + ply)
            detail = DECLARED if white_may_declare(last, trail["in_check"][ply]) else PLAYING
        _check_ending(game, detail, turn)
        return PackedGame(packed[:-1], move_labels, policy_labels, packed[:-1, -1])
    if fault == _BAD_OFFSETS:
        raise KifumillError(f"the policy offsets of move {ply + 1} are out of order")
    if fault == _PAST_THE_END:
        raise KifumillError(f"move {ply + 1} comes after the end by {explain(detail, turn)[0]}")
    sfen = format_sfen(unpack_setup(packed[ply].tobytes(), move_number + ply))
    if fault == _ILLEGAL_MOVE:
        raise KifumillError(f"move {ply + 1}, {move_to_usi(detail)}, is illegal in {sfen}")
    raise KifumillError(
        f"the policy of move {ply + 1} has {move_to_usi(detail)}, illegal or listed twice: {sfen}"
    )


def check_game(game: Game) -> None:
    """Raise KifumillError unless the start, moves, policy moves and ending hold by the rules."""
    pack_game(game)
