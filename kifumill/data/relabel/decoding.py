"""The kernels between a file's bytes and the boards and labels of the search.

An hcpe3 game is a header of 18 words, of which the last two are its length and its result. Each
move then has its code, its score and a count, and then that many pairs of a move and its visits.
"""

import numpy as np
from numba.core import types
from numpy.typing import NDArray

from generator.labelling.blocks import LONGEST_HISTORY, Labels, Roots
from generator.selfplay.targets import write_target
from kifumill_core.formats.teacher.huffman import (
    POSITION_BYTES,
    Bytes,
    Codec,
    decode_row,
    encode_row,
)
from kifumill_core.formats.teacher.screening import is_possible
from kifumill_core.jit import inline, kernel, routine, signed
from kifumill_core.jit.primitives import stack_array
from kifumill_core.shogi.board import Board, copy_board, new_board, oriented, turn_round
from kifumill_core.shogi.board_state import BoardState, new_board_state, set_state, set_state_after
from kifumill_core.shogi.leaves import MAX_MOVES
from kifumill_core.shogi.moves import list_moves, new_move_list
from kifumill_core.shogi.packing import Boards

Words = NDArray[np.uint16]

HEADER_WORDS, MOVE_WORDS, VISIT_WORDS = 18, 3, 2
_LENGTH = 16  # in a header
SOUND, UNREADABLE, IMPOSSIBLE, ILLEGAL_MOVE, TOO_LONG, NO_RESULT = range(6)
"""Verdicts on a record."""
_new_squares = stack_array(types.uint8, 81)


@inline
def _load(codec: Codec, row: Bytes, hands: Bytes, board: Board, position: BoardState) -> int:
    """Put the 32 bytes that `row` starts with into `board` and `position`. Gives the verdict."""
    if not decode_row(codec, row, board.squares, hands):
        return UNREADABLE
    for kind in range(7):
        board.hand[kind], board.enemy_hand[kind] = hands[0, kind], hands[1, kind]
    board.turn = 0
    if row[0] & 1:
        turn_round(board, board)
    set_state(board, position)
    return SOUND if is_possible(position) else IMPOSSIBLE


@kernel
def decode_records(
    codec: Codec, rows: Bytes, hands: Bytes, verdicts: Bytes, boards: Boards
) -> None:
    """Judge the records whose verdict is still SOUND, and list the sound ones' boards."""
    position, sound = new_board_state(), 0
    for index in range(len(rows)):
        verdict = _load(codec, rows[index], hands, boards[sound], position)
        if verdict != SOUND:
            verdicts[index] = verdict
        sound += verdicts[index] == SOUND


@kernel
def write_hcp(
    codec: Codec, hcp: Codec, rows: Bytes, chosen: NDArray[np.int64], hands: Bytes, headers: Bytes
) -> None:
    """Start each of the zeroed `headers` with the position of a chosen, sound record."""
    squares = _new_squares()
    for place in range(len(chosen)):
        row = rows[chosen[place]]
        decode_row(codec, row, squares, hands)
        encode_row(hcp, squares, hands, row[0] & 1, headers[place])


@routine
def _end_of_game(words: Words, start: int) -> int:
    """Past `words` if the game is not all there, and -1 if it is not hcpe3."""
    at = start + HEADER_WORDS
    if at > len(words):
        return at
    for _ in range(words[start + _LENGTH]):
        at += MOVE_WORDS
        if at > len(words):
            return at
        if words[at - 1] > MAX_MOVES:
            return -1
        at += VISIT_WORDS * signed(words[at - 1])
    return at


@kernel
def measure_games(words: Words, enough: int) -> tuple[int, int, int, bool]:
    """Count whole games until they and their moves are `enough` together.

    Gives the games, their moves, their words, and whether what follows them is not hcpe3.
    """
    games, plies, at = 0, 0, 0
    while games + plies < enough:
        end = _end_of_game(words, at)
        if not 0 <= end <= len(words):
            return games, plies, at, end < 0
        games, plies, at = games + 1, plies + signed(words[at + _LENGTH]), end
    return games, plies, at, False


@routine
def _replay(
    words: Words,
    start: int,
    position: BoardState,
    roots: Roots,
    first: int,
    places: NDArray[np.int64],
) -> int:
    """Make a root of each of a game's positions, from root `first` on. Gives the verdict."""
    moves, at = new_move_list(), start + HEADER_WORDS
    if words[start + _LENGTH] > LONGEST_HISTORY:
        return TOO_LONG
    for ply in range(signed(words[start + _LENGTH])):
        root, turn, legal = first + ply, position.board.turn, False
        for index in range(list_moves(position, moves)):
            legal |= oriented(moves[index], turn) == words[at]
        if not legal:
            return ILLEGAL_MOVE
        copy_board(position.board, roots.boards[root])
        copy_board(roots.boards[first], roots.starts[root])
        roots.codes[root], roots.firsts[root], roots.plies[root] = words[at], first, ply
        set_state_after(roots.boards[root], oriented(words[at], turn), position)
        places[root] = at + 1
        at += MOVE_WORDS + VISIT_WORDS * signed(words[at + 2])
    return SOUND


@kernel
def replay_games(
    hcp: Codec,
    words: Words,
    as_bytes: Bytes,
    hands: Bytes,
    verdicts: Bytes,
    headers: Words,
    roots: Roots,
    places: NDArray[np.int64],
) -> int:
    """Judge whole games, and copy their headers. Gives the number of roots in the sound ones.

    `places` gets the place in `words` of each root's score.
    """
    board, position, at, count = new_board(), new_board_state(), 0, 0
    for game in range(len(verdicts)):
        for word in range(HEADER_WORDS):
            headers[game, word] = words[at + word]
        start = as_bytes[2 * at : 2 * at + POSITION_BYTES]
        verdict = _load(hcp, start, hands, board, position)
        if verdict == SOUND:
            verdict = _replay(words, at, position, roots, count, places)
        if verdict == SOUND:
            count += signed(words[at + _LENGTH])
        verdicts[game], at = verdict, _end_of_game(words, at)
    return count


@kernel
def write_games(
    headers: Words, moves: Words, scores: Words, labels: Labels, tail: float, out: Words
) -> tuple[int, int, int]:
    """Write hcpe3 with the labels' policies, which are used up, in place of visit counts.

    A game of one move gets the label's best move if its own is not legal, and is left out if the
    label has none. Gives the words written, and how often each of the two happened.
    """
    codes, weights = new_move_list(), new_move_list()
    at, root, supplied, left_out = 0, 0, 0, 0
    for game in range(len(headers)):
        plies = signed(headers[game, _LENGTH])
        if plies == 1 and labels.counts[root] == 0:
            root, left_out = root + 1, left_out + 1
            continue
        for word in range(HEADER_WORDS):
            out[at + word] = headers[game, word]
        at += HEADER_WORDS
        for _ in range(plies):
            legal, policy, count = labels.codes[root], labels.policies[root], labels.counts[root]
            is_legal = count == 0  # the game went on where a search would have ended it
            for index in range(count):
                is_legal |= legal[index] == moves[root]
            length = write_target(legal, policy, count, 0, tail, codes, weights) if count else 0
            out[at] = moves[root] if is_legal else labels.moves[root]
            out[at + 1], out[at + 2] = scores[root], length
            at, root, supplied = at + MOVE_WORDS, root + 1, supplied + (not is_legal)
            for index in range(length):
                out[at], out[at + 1] = codes[index], weights[index]
                at += VISIT_WORDS
    return at, supplied, left_out
