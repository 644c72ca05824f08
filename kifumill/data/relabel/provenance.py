"""Whether what lies in `--out` was made from this input, and so may be skipped, resumed or redone.

A file or unfinished work belongs to an input if it was made from a file at the same path, or from
one with the same content. Anything else is someone's work, and the command is refused. Content is
read only when the file system no longer vouches for it.

Other parts of the job may be finishing the same outputs meanwhile.
"""

import io
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from msgspec.structs import replace

from kifumill.data.relabel.chunks import Chunk, read_chunks
from kifumill.data.relabel.outputs import (
    Mark,
    Output,
    Piece,
    PieceProgress,
    Stretch,
    read_mark,
    read_progress,
)
from kifumill.data.stamps import Origin, Stamp, checksum, shown
from kifumill_core.formats.teacher.base import TeacherFormat
from kifumill_core.formats.teacher.files import MemberFinder
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import is_locked
from kifumill_core.system.versioned_json import write_stored

_COMPARED_POSITIONS, _COMPARED_BYTES = 1024, 1 << 20
_WAY_OUT = "give another --out, or move that file away"

log = logging.getLogger(__name__)


def own_mark(output: Output) -> Mark | None:
    """The mark of the file that has the output's name, or None if there is no such file.

    Raises `KifumillError` unless that file was made from this input, and is as it was made.
    """
    path = output.path
    if path.is_dir():
        raise KifumillError(f"{shown(path)} is a folder: give another --out")
    if not os.path.lexists(path):
        return None
    stamp, mark = _stamp(path), read_mark(output.mark_path)
    if mark is None or not _is_as_made(path, stamp, mark):
        if not os.path.lexists(path) or _stamp(path) != stamp:  # another part has just replaced it
            return own_mark(output)
        cause = "has changed since relabel made it" if mark else "was not made by relabel"
        raise KifumillError(f"{shown(path)} {cause}, and would be lost: {_WAY_OUT}")
    if not (_has_same_path(output, mark.origin) or _has_same_content(output, mark)):
        source = shown(mark.origin.name) if mark.origin else "another input"
        raise KifumillError(
            f"{shown(path)} was made from {source}, and {shown(output.source)} would replace it: "
            f"{_WAY_OUT}"
        )
    return mark


def finished_mark(output: Output) -> Mark | None:
    """As `own_mark`, but None unless the file is just what this job would make."""
    mark = own_mark(output)
    is_current = mark and mark.recipe == output.recipe and _has_same_content(output, mark)
    return mark if is_current else None


def renew_mark(output: Output, mark: Mark) -> None:
    """Note where the files of a `finished_mark` are now, so that they need not be read again."""
    if mark.origin is None:
        return
    is_moved = _has_same_path(output, mark.origin) or not mark.origin.path.exists()
    origin = output.origin if is_moved else mark.origin
    renewed = replace(mark, source=origin.stamp, origin=origin, output=Stamp.of(output.path))
    if renewed != mark:
        with suppress(OSError):  # a finished folder may well be read-only
            write_stored(output.mark_path, renewed)


def check_work(output: Output) -> None:
    """Refuse if unfinished work under the output's name is in use, or is another input's."""
    with suppress(FileNotFoundError):  # another part has just cleared it away
        for other in output.other_work():
            if any(map(is_locked, other.glob("*.lock"))):
                raise KifumillError(
                    f"another relabel is writing {shown(output.path)} from another input or with "
                    "other settings: stop it, or give another --out"
                )
            saved = [each for path in other.glob("*.json") if (each := read_progress(path))]
            if not all(_has_same_path(output, each.origin) for each in saved):
                first = read_progress(other / "0.json")
                if not (first and _begins_alike(output, 0, other / "0.data", 0, first.written)):
                    raise _others_work(output, other)
        for piece in output.pieces() if output.work.exists() else ():
            progress = piece.progress()
            if not (_has_same_path(output, progress.origin) or is_from_input(piece, progress)):
                raise _others_work(output, output.work)


def _others_work(output: Output, folder: Path) -> KifumillError:
    return KifumillError(
        f"{shown(output.path)} is half made from another input than {shown(output.source)}: give "
        f"another --out, or delete {shown(folder)} to give up that work"
    )


def is_from_input(piece: Piece, progress: PieceProgress) -> bool:
    """Whether what a piece has written so far comes from the input as it is now."""
    output = piece.output
    if progress.origin is None:
        return _begins_alike(output, piece.start, piece.data, piece.data_start, progress.written)
    stretch = Stretch(piece.size, progress.source_checksum)
    return progress.origin == output.origin or _holds(output.origin, piece.start, (stretch,))


def check_unchanged(output: Output) -> None:
    """Refuse an input that has been written to, or replaced, since the job began."""
    if Origin.of(output.source) != output.origin:
        raise KifumillError(
            f"{shown(output.source)} changed while it was relabelled: run the command again"
        )


def _stamp(path: Path) -> Stamp | None:
    with suppress(FileNotFoundError):
        return Stamp.of(path) if path.is_file() else None
    return None


def _is_as_made(path: Path, stamp: Stamp | None, mark: Mark) -> bool:
    if stamp is None or stamp == mark.output:
        return stamp is not None
    stretches = tuple(piece.output for piece in mark.pieces)
    with suppress(FileNotFoundError):
        is_comparable = bool(stretches) and stamp.size == mark.output.size
        return is_comparable and _holds(Origin.of(path), 0, stretches)
    return False


def _has_same_path(output: Output, origin: Origin | None) -> bool:
    return origin is not None and origin.name == output.origin.name


def _has_same_content(output: Output, mark: Mark) -> bool:
    if mark.origin is None:
        is_stamped_alike = mark.source == output.origin.stamp
        return is_stamped_alike and _begins_alike(output, 0, output.path, 0, mark.output.size)
    if mark.origin == output.origin:
        return True
    stretches = tuple(piece.source for piece in mark.pieces)
    return mark.source.size == output.origin.stamp.size and _holds(output.origin, 0, stretches)


@lru_cache(maxsize=1 << 16)
def _holds(origin: Origin, start: int, stretches: tuple[Stretch, ...]) -> bool:
    """Whether a file has these stretches, one after another from `start` on."""
    if start == 0:
        log.info("reading %s, to see whether it is the same file as before", shown(origin.name))
    for stretch in stretches:
        if checksum(origin.path, start, stretch.size) != stretch.checksum:
            return False
        start += stretch.size
    return True


def _begins_alike(output: Output, start: int, made: Path, made_start: int, size: int) -> bool:
    """Whether `size` bytes of `made` begin with the positions that the input has from `start` on.

    This is the test where no checksum applies. Some of the input's positions may be left out.
    """
    if not size:
        return True
    if output.recipe.writes_side_file:  # which holds no positions to tell by
        return False
    with made.open("rb") as file:
        file.seek(made_start)
        data = file.read(min(size, _COMPARED_BYTES))
    stream: io.BufferedReader = io.BufferedReader(io.BytesIO(data))
    written = _first_boards(stream, output.format, _COMPARED_POSITIONS)
    source = (_finder := MemberFinder()).open(output.source, output.member).stream
    if start:
        source.seek(start)
    read = iter(_first_boards(source, output.source_format, 8 * _COMPARED_POSITIONS))
    return all(board in read for board in written)  # in the same order


def _first_boards(stream: io.BufferedReader, known: TeacherFormat, count: int) -> Iterable[bytes]:
    first = next(read_chunks(known, stream, None, count, False), None)
    return [board.tobytes() for board in first.roots.boards] if isinstance(first, Chunk) else []
