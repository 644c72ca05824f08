"""The field's three formats of single positions: hcpe, PSV and HCP."""

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.scores import PSV_SCALE
from kifumill_core.formats.teacher.huffman import HCP, PACKED_SFEN
from kifumill_core.formats.teacher.records import POSITION_FIELD, PositionFormat
from kifumill_core.shogi.notation import DROP, PROMOTES

_COMMON = [POSITION_FIELD, ("score", "<i2"), ("move", "<u2")]
HCPE = np.dtype([*_COMMON, ("result", "u1"), ("padding", "u1")])
PSV = np.dtype([*_COMMON, ("ply", "<u2"), ("result", "i1"), ("padding", "u1")])

_YANEURAOU_DROP, _YANEURAOU_PROMOTES = 1 << 14, 1 << 15


def to_yaneuraou(codes: NDArray[np.uint16]) -> NDArray[np.uint16]:
    """Apery move codes in the form that PSV has."""
    plain, promoting = codes & (PROMOTES - 1), codes >= PROMOTES
    on_board = np.where(promoting, plain | _YANEURAOU_PROMOTES, plain)
    return np.where(plain >> 7 > DROP, (plain - (DROP << 7)) | _YANEURAOU_DROP, on_board)


HCPE_FORMAT = PositionFormat(
    name="hcpe",
    extensions=(".hcpe",),
    layout=HCPE,
    codec=HCP,
    is_for_dlshogi=True,
    result_flags=0b11100,  # dlshogi's hcpe2 has the same size, and keeps hcpe3's flags here
)
PSV_FORMAT = PositionFormat(
    name="PSV",
    extensions=(".psv", ".bin"),  # YaneuraOu's gensfen names them .bin
    layout=PSV,
    codec=PACKED_SFEN,
    scale=PSV_SCALE,
    counts_mate_plies=True,
    encode_moves=to_yaneuraou,
    result_codes=(0, 1, -1),
    result_is_for_mover=True,
)
HCP_FORMAT = PositionFormat(
    name="HCP",
    extensions=(".hcp",),
    layout=np.dtype([POSITION_FIELD]),
    codec=HCP,
    is_for_dlshogi=True,
)

write_hcpe, write_psv = HCPE_FORMAT.write, PSV_FORMAT.write
