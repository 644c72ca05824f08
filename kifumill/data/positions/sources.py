"""A first look at the inputs, so that whatever cannot work is refused before any work is done."""

import io
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kifumill.data.positions.kinds import KINDS, Kind
from kifumill.data.stamps import Origin, shown
from kifumill_core.formats.packing.archives import members
from kifumill_core.formats.packing.folders import describe_kinds, files_under
from kifumill_core.formats.teacher.files import checked
from kifumill_core.formats.teacher.game_files import GameBlock, GameFormat
from kifumill_core.formats.teacher.huffman import HCP, POSITION_BYTES
from kifumill_core.formats.teacher.plies import are_at_start
from kifumill_core.formats.teacher.records import FEW, TRIAL_RECORDS
from kifumill_core.formats.teacher.screening import judge
from kifumill_core.shogi.board import NO_MOVE
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.progress import OnProgress, no_progress
from kifumill_core.system.text import open_input

_LEAST_TEXT_BYTES = 4  # of a move
_VISIT_BYTES = 4

log = logging.getLogger(__name__)


class Head(NamedTuple):
    """What the first records of a file show."""

    has_numbers: bool = True
    """Whether its positions have move numbers."""
    has_false_moves: bool = False
    """Whether most of its moves are illegal."""
    is_dual_label: bool = False
    """Whether that is because second scores are in their place."""


class Source(NamedTuple):
    """A plain or compressed file, or one member of an archive."""

    path: Path
    origin: Origin
    """From before it was looked at."""
    member: int
    """Its place among all the file's members, from 0."""
    label: str
    kind: Kind
    head: Head
    positions: int
    """At most so many. 0 if it was not counted."""
    visits: int
    """At most so many rows of visits, where a played move counts as one."""

    def check_unchanged(self) -> None:
        if Origin.of(self.path) != self.origin:
            raise self.changed()

    def changed(self) -> KifumillError:
        return KifumillError(f"{shown(self.path)} changed while it was read: run the command again")


def files_in(paths: Sequence[Path], command: str) -> list[Path]:
    """Each folder gives way to the files of positions or games at any depth in it."""
    files, others = list[Path](), Counter[str]()
    for path in paths:
        files += files_under(path, KINDS, others) if path.is_dir() else [path]
    if others:
        log.warning("passed over files that %s does not read: %s", command, describe_kinds(others))
    return files


def require_out_apart(out: Path, files: Sequence[Path]) -> None:
    """Refuse an output that would replace one of the `files`."""
    if any(path.resolve().is_relative_to(out.resolve()) for path in files):
        raise KifumillError(f"{shown(out)} is or holds an input: choose another name for --out")


def survey(
    paths: Sequence[Path],
    kinds: Mapping[str, Kind],
    counts: bool,
    on_progress: OnProgress = no_progress,
) -> list[Source]:
    """The sources of these kinds, by extension. To count one, it may have to be read through."""
    sources: list[Source] = []
    for done, path in enumerate(paths, 1):
        sources += _sources_in(path, kinds, counts)
        on_progress(done, len(paths))
    return sources


def require_unchanged(sources: Iterable[Source]) -> None:
    """For sources that have been read whole, and so may have been deleted to make room."""
    for source in sources:
        with suppress(FileNotFoundError):
            source.check_unchanged()


def _sources_in(path: Path, kinds: Mapping[str, Kind], counts: bool) -> Iterator[Source]:
    open_input(path).close()  # for its message, if the file cannot be read
    origin, found, others = Origin.of(path), False, Counter[str]()
    for number, member in enumerate(members(path)):
        if (kind := kinds.get(member.extension)) is None:
            others[member.extension] += 1
            continue
        stream = checked(member, kind.binary).stream if kind.binary else member.stream
        head, found = _head(kind, stream), True
        sizes = _count(kind, stream) if counts else (0, 0)
        yield Source(path, origin, number, member.label, kind, head, *sizes)
    if not found:
        takes_text = any(kind.binary is None for kind in kinds.values())
        fix = "check its name" if takes_text else "turn it into one with `kifumill convert`"
        raise KifumillError(
            f"{shown(path)} is not a {', '.join(kinds)} file, or an archive of any: {fix}"
        )
    if others:
        message = "%s also holds files that are passed over: %s"
        log.warning(message, shown(path), describe_kinds(others))


def _head(kind: Kind, stream: io.BufferedReader) -> Head:
    if kind.binary is None or len(data := stream.peek()) < POSITION_BYTES:
        return Head()
    if (known := kind.single) is None:
        start = np.frombuffer(data, np.uint8, POSITION_BYTES)[None]
        return Head(kind.has_numbers or bool(are_at_start(judge(HCP, start).boards)[0]))
    records = known.whole_records(data)[:TRIAL_RECORDS]
    has_numbers = kind.has_numbers and 2 * np.count_nonzero(records["ply"]) >= len(records)
    moving = records[known.moves(records) != NO_MOVE]
    is_false = len(moving) > min(FEW, len(records) // 2) and not known.holds_moves(moving)
    return Head(bool(has_numbers), is_false, is_false and known.is_dual_label(records))


def _count(kind: Kind, stream: io.BufferedReader) -> tuple[int, int]:
    """`Source.positions` and `visits`."""
    if isinstance(kind.binary, GameFormat):
        positions = size = 0
        for block in kind.binary.blocks(stream, enough=1 << 14):
            if isinstance(block, GameBlock):
                positions, size = positions + len(block.places), size + len(block.data)
        return positions, size // _VISIT_BYTES if kind.has_visits else positions
    if stream.seekable():
        size = stream.seek(0, os.SEEK_END)
    else:
        size = sum(map(len, iter(partial(stream.read, 1 << 20), b"")))
    positions = size // (kind.single.record_bytes if kind.single else _LEAST_TEXT_BYTES)
    return positions, positions
