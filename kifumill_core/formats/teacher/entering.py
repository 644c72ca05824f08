"""Whether a king has entered: either side's king stands in the three ranks farthest from its home.

It does not matter whose move it is, or whether that side could declare a win. rshogi's tools call
the same positions "entered".
"""

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.teacher.huffman import Bytes
from kifumill_core.jit import inline, signed
from kifumill_core.shogi.packing import Boards
from kifumill_core.shogi.pieces import ENEMY, KING

_ZONE_RANKS = 3


@inline
def has_entered_king(row: Bytes) -> bool:
    """For kernels. `row` begins with an HCP or a PackedSfen, which store the kings alike."""
    black_king, white_king = signed(row[0]) >> 1, signed(row[1]) & 127
    return black_king % 9 < _ZONE_RANKS or white_king % 9 >= 9 - _ZONE_RANKS


def entered_rows(rows: Bytes) -> NDArray[np.bool_]:
    """(n,): the same for n rows, each of which begins with a packed position."""
    black_king, white_king = rows[:, 0] >> 1, rows[:, 1] & 127
    return (black_king % 9 < _ZONE_RANKS) | (white_king % 9 >= 9 - _ZONE_RANKS)


def entered_boards(boards: Boards) -> NDArray[np.bool_]:
    """(n,): the same for n boards, each turned to face its side to move."""
    files = boards["squares"].reshape(-1, 9, 9)
    own, enemy = files[:, :, :_ZONE_RANKS] == KING, files[:, :, -_ZONE_RANKS:] == ENEMY + KING
    return (own | enemy).any(axis=(1, 2))
