"""Writing openings, so that `--openings` reads each back as one start position."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from kifumill.data.book.writing import SEARCH_DEPTH
from kifumill.data.convert.writing import TARGETS, append_plies
from kifumill.data.openings.lines import Line, Verdict
from kifumill.data.output import sync_file
from kifumill.data.positions.kinds import Kind
from kifumill_core.formats.books import book_moves
from kifumill_core.formats.books.book_text import MoveColumns, format_entries
from kifumill_core.formats.scores import PSV_SCALE
from kifumill_core.formats.teacher.huffman import encode_positions
from kifumill_core.formats.teacher.plies import Plies, played_visits
from kifumill_core.formats.teacher.records import NO_WINNER
from kifumill_core.shogi.sfen import parse_sfen

EXTENSIONS = (*TARGETS, ".usi", book_moves.EXTENSION)
_BLOCK_OPENINGS = 1024
_DRAW = 0
_PLAYER = "opening"


def write_openings(draft: Path, verdicts: Iterable[Verdict], extension: str) -> None:
    """In the format of one of `EXTENSIONS`, for `convert`'s `publish`."""
    with draft.open("wb") as file:
        if extension == book_moves.EXTENSION:
            file.write(_book_text(verdicts))
        else:
            _append_records(file, iter(verdicts), ".sfen" if extension == ".usi" else extension)
        sync_file(file)


def _append_records(file: BinaryIO, verdicts: Iterator[Verdict], extension: str) -> None:
    while block := list(islice(verdicts, _BLOCK_OPENINGS)):
        plies = Plies.join([_plies_of(verdict, TARGETS[extension]) for verdict in block])
        append_plies(file, plies, extension, _PLAYER, Counter())


def _book_text(verdicts: Iterable[Verdict]) -> bytes:
    """Each position with the search's move and score, sorted as YaneuraOu needs them."""
    entries = sorted((_sfen_of(each.line), each.move, each.score(PSV_SCALE)) for each in verdicts)
    sfens, codes, scores = zip(*entries, strict=True)
    ones = np.ones(len(sfens), np.int64)
    moves = np.array(codes, np.uint16)
    columns = MoveColumns(
        moves, np.zeros_like(moves), np.array(scores), SEARCH_DEPTH * ones, ones, {}
    )
    return f"{book_moves.HEADER}\n".encode() + format_entries(sfens, ones.tolist(), columns, {})


def _sfen_of(line: Line) -> str:
    return f"{line.end} {int(line.sfen.split()[3]) + len(line.moves)}"


def _plies_of(verdict: Verdict, target: Kind) -> Plies:
    """A text record ends where the opening does.

    A binary record has the opening's last position, with the search's move and score, and a draw
    for a result. A format of whole games also has the moves before it, which have no visits.
    """
    line, start = verdict.line, parse_sfen(verdict.line.sfen)
    moves = np.array([*line.moves, verdict.move], np.uint16)
    index = np.arange(count := len(moves))
    is_last = index == count - 1
    plies = Plies(
        encode_positions(target.codec, start, moves),
        moves if target.binary else moves * ~is_last,
        np.where(is_last, verdict.score(target.scale), np.nan).astype(np.float32),
        np.full(count, _DRAW if target.binary else NO_WINNER, np.uint8),
        np.zeros(count, np.uint8),
        start.move_number + index,
        np.ones(count, np.bool_),
        index == 0,
        *played_visits(moves * is_last),
    )
    return plies.only(is_last) if target.single else plies
