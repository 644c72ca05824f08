"""Where games start: SFEN and USI `position` lines, HCP, CSA or KIF, in a file or a folder."""

import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from kifumill_core.formats.folders import files_under
from kifumill_core.formats.huffman import HCP, POSITION_BYTES, decode_positions
from kifumill_core.formats.kifu import Fault, Kifu, replay
from kifumill_core.formats.text_records import TEXT_READERS
from kifumill_core.formats.usi_lines import parse_usi_line, read_usi_lines
from kifumill_core.records.game import Opening
from kifumill_core.shogi.position import Position
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import open_input, read_lines

log = logging.getLogger(__name__)


def parse_position(line: str) -> Opening:
    """A USI `position` line or a bare SFEN, checked against the rules. Its game may be over."""
    position, fault = replay(parse_usi_line(line))
    if fault is not None:
        raise KifumillError(fault.cause)
    assert position is not None
    return _opening(position)


def load_openings(path: str | os.PathLike[str]) -> list[Opening]:
    """Every opening, in order. Any bad one is an error. Finished games are left out, with a count.

    The extension gives the format, and a file with any other holds SFEN or `position` lines.
    """
    source = Path(path)
    openings, finished = [], 0
    for file in files_under(source, _READERS) if source.is_dir() else [source]:
        for position in _READERS.get(file.suffix.lower(), _from_lines)(file):
            if position.outcome() is None:
                openings.append(_opening(position))
            else:
                finished += 1
    if not openings:
        what = "only games that are already over" if finished else "no position"
        raise KifumillError(f"{source} holds {what}: give openings such as 'startpos moves 7g7f'")
    if finished:
        log.warning("%s: left out %d openings in which the game is already over", source, finished)
    return openings


def _opening(position: Position) -> Opening:
    return Opening(position.start_sfen, tuple(position.move_codes))


def _last_positions(path: Path, records: Iterator[Kifu | Fault]) -> Iterator[Position]:
    for record in records:
        position, fault = (None, record) if isinstance(record, Fault) else replay(record)
        if fault is not None:
            raise KifumillError(f"{path}, {fault.place}: {fault.cause}")
        assert position is not None
        yield position


def _from_lines(path: Path) -> Iterator[Position]:
    reader = TEXT_READERS.get(path.suffix.lower(), read_usi_lines)
    return _last_positions(path, reader(read_lines(path)))


def _from_hcp(path: Path) -> Iterator[Position]:
    with open_input(path) as file:
        data = np.fromfile(file, np.uint8)
    if len(data) % POSITION_BYTES:
        raise KifumillError(
            f"{path} is not made of {POSITION_BYTES}-byte positions: it is cut short, or not HCP"
        )
    for number, sfen in enumerate(decode_positions(HCP, data.reshape(-1, POSITION_BYTES)).sfens, 1):
        try:
            if not sfen:
                raise KifumillError("these bytes are no position: check that the file is HCP")
            yield Position(sfen)
        except KifumillError as error:
            raise KifumillError(f"{path}, record {number}: {error}") from None


_READERS: dict[str, Callable[[Path], Iterator[Position]]] = {
    **dict.fromkeys(TEXT_READERS, _from_lines),
    ".hcp": _from_hcp,
}
