"""Whether a file's move fields hold moves, which `--skip-captures` relies on."""

import numpy as np

from kifumill.data.shuffle.inputs import Block
from kifumill_core.formats.huffman import POSITION_BYTES, decode_positions
from kifumill_core.formats.screening import ILLEGAL, judge
from kifumill_core.formats.teacher import from_yaneuraou
from kifumill_core.system.errors import KifumillError

_MOVE = slice(POSITION_BYTES + 2, POSITION_BYTES + 4)
_FEW = 10  # so many illegal moves prove nothing about a large file


def check_moves(block: Block) -> None:
    """Refuse a block whose moves are mostly illegal. A dual-label PSV has second scores there."""
    rows = block.entries.bytes[: block.records]
    moves = rows[:, _MOVE].copy().view(np.uint16)[:, 0]
    # Equal squares mean no move: a pass, a resignation or a declaration.
    asked = (moves >> 7 != moves & 127).nonzero()[0]
    moves = from_yaneuraou(moves[asked]) if block.format.name == "PSV" else moves[asked]
    positions = decode_positions(block.format.codec, rows[asked, :POSITION_BYTES])
    illegal = int(np.count_nonzero(judge(positions, moves)[0] == ILLEGAL))
    if 2 * illegal > len(asked) and illegal > min(_FEW, block.records // 2):
        raise KifumillError(
            f"{block.label} has no moves to judge: {illegal:,} of its first {len(asked):,} are "
            "illegal, as in a file with second scores in their place. Leave out --skip-captures"
        )
