"""Choosing the games that `--validation` holds out.

Files of single positions do not mark their games, and many skip some positions or have no moves.
So a row of records counts as a game while each is a few moves from the one before.
"""

import numpy as np

from kifumill.data.positions.blocks import Block
from kifumill.data.positions.identity import POSITIVE, position_keys
from kifumill_core.formats.teacher.huffman import Bytes, Codec, decode_row, new_hands, new_room
from kifumill_core.formats.teacher.plies import Flags, Plies
from kifumill_core.formats.teacher.records import PositionFormat, Records
from kifumill_core.jit import kernel

# Neighbours may be the quiescence leaves of two different lines of captures. Boards from the
# middle of different games are nearly always farther apart than this.
_NEAR_SQUARES = 20
_NEAR_PLIES = 32
_LONGEST_GAME = 1024


def held_out(share: float, seed: int, block: Block) -> Flags:
    """(n,): whether each position's game is held out. The block holds whole games.

    A game's last position decides, so the copies of a game, or of a lone position, stay together.
    """
    content = block.content
    if isinstance(content, Plies):
        begins = _joined_beginnings(block.codec, content)
    else:
        begins = _game_beginnings(*content)
    lasts = np.flatnonzero(np.roll(begins, -1))
    chosen = position_keys(block.identities[lasts], ~seed) < share * POSITIVE
    return chosen.repeat(np.diff(lasts, prepend=-1))


def last_game(known: PositionFormat, records: Records) -> int:
    """The index at which the last game begins, or at which one that is too long is cut."""
    tail = records[-_LONGEST_GAME:]
    return len(records) - len(tail) + int(np.flatnonzero(_game_beginnings(known, tail))[-1])


def _joined_beginnings(codec: Codec, plies: Plies) -> Flags:
    """Single positions become games of one move in hcpe3, so a row of those may be one game."""
    is_alone = plies.begins_game & np.roll(plies.begins_game, -1)
    if not is_alone.any():
        return plies.begins_game
    _clear_near(codec, plies.positions, new_hands(), is_far := np.ones_like(is_alone))
    return np.where(is_alone & np.roll(is_alone, 1), is_far, plies.begins_game)


def _game_beginnings(known: PositionFormat, records: Records) -> Flags:
    begins = np.ones(len(records), np.bool_)
    _clear_near(known.codec, known.rows(records), new_hands(), begins)
    if known.has("ply"):
        begins[1:] |= np.abs(np.diff(records["ply"].astype(np.int64))) > _NEAR_PLIES
    return begins


@kernel
def _clear_near(codec: Codec, rows: Bytes, hands: Bytes, begins: Flags) -> None:
    """Clear `begins` where a board is near the sound one before it, and for junk."""
    board, before, has_before = new_room(), new_room(), False
    for index in range(len(rows)):
        if not decode_row(codec, rows[index], board, hands):
            begins[index] = index == 0
            continue
        changed = 0
        for square in range(81):
            changed += board[square] != before[square]
            before[square] = board[square]
        begins[index], has_before = not has_before or changed > _NEAR_SQUARES, True
