"""The lines of game records, each up to the given ply."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from kifumill.data.openings.lines import Line, replayed
from kifumill.data.positions.blocks import Block, Place, Reader, Reading
from kifumill.data.positions.kinds import KINDS
from kifumill.data.positions.scales import Scales
from kifumill.data.positions.sources import Source
from kifumill_core.formats.teacher.screening import decode_sfens
from kifumill_core.system.errors import KifumillError


def require_move_numbers(sources: Sequence[Source], plies: int) -> None:
    """A single position without a move number can only count as a start, at ply 0."""
    for source in sources:
        if plies and source.kind.single and not source.head.has_numbers:
            raise KifumillError(
                f"{source.label} has no move numbers, so ply {plies} cannot be found in it: give "
                "whole games or PSV, or --plies 0 to choose among all of its positions"
            )


def recorded_lines(sources: Sequence[Source], plies: int, counts: Counter[str]) -> Iterator[Line]:
    """In the files' order. `counts` is filled as by `Reader`, which may be a block ahead."""
    target = KINDS[".hcp"]
    reading = Reading(target, Scales(target.scale, None, [1.0] * len(sources)), lambda _: False)
    for block in Reader(sources, reading, counts).blocks(Place()):
        yield from _lines_in(block, plies)


def _lines_in(block: Block, plies: int) -> Iterator[Line]:
    """A record either begins at the ply, or has a move that leads there, maybe as its last."""
    rows = block.plies
    numbers = np.maximum(rows.numbers, 1)
    leads_there = (numbers == plies) & (rows.moves != 0) & (block.source.kind.single is None)
    found = np.flatnonzero(block.sound & (leads_there | rows.begins_game & (numbers == plies + 1)))
    firsts = np.flatnonzero(rows.begins_game)[rows.begins_game.cumsum()[found] - 1]
    sfens = decode_sfens(block.codec, rows.positions[firsts], numbers[firsts].tolist())
    for sfen, first, end in zip(sfens, firsts, found + leads_there[found], strict=True):
        yield Line.of(replayed(sfen, rows.moves[first:end].tolist()))
