"""Whether a file's move fields hold moves, which `--skip-captures` relies on."""

from kifumill.data.shuffle.inputs import Block
from kifumill_core.formats.teacher.positions import HCPE, PSV, holds_moves
from kifumill_core.system.errors import KifumillError

_FEW = 10  # so many illegal moves prove nothing about a large file


def check_moves(block: Block) -> None:
    """Refuse a block whose moves are mostly illegal. A dual-label PSV has second scores there."""
    layout = PSV if block.format.name == "PSV" else HCPE
    records = block.entries.bytes[: block.records, : layout.itemsize].copy().view(layout)[:, 0]
    # Equal squares mean no move: a pass, a resignation or a declaration.
    sample = records[records["move"] >> 7 != records["move"] & 127]
    if len(sample) > min(_FEW, block.records // 2) and not holds_moves(sample):
        raise KifumillError(
            f"{block.label} begins with mostly illegal moves, as a file with second scores in "
            "their place does: leave out --skip-captures"
        )
