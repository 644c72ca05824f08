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

_NEAR_SQUARES = 8  # four moves change no more
_NEAR_PLIES = 8
_LONGEST_GAME = 1024


def held_out(share: float, seed: int, block: Block) -> Flags:
    """(n,): whether each position's game is held out. The block holds whole games.

    A game's last position decides, so the copies of a game, or of a lone position, stay together.
    """
    content = block.content
    begins = content.begins_game if isinstance(content, Plies) else _game_beginnings(*content)
    lasts = np.flatnonzero(np.roll(begins, -1))
    chosen = position_keys(block.identities[lasts], ~seed) < share * POSITIVE
    return chosen.repeat(np.diff(lasts, prepend=-1))


def last_game(known: PositionFormat, records: Records) -> int:
    """The index at which the last game begins, or at which one that is too long is cut."""
    tail = records[-_LONGEST_GAME:]
    return len(records) - len(tail) + int(np.flatnonzero(_game_beginnings(known, tail))[-1])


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
