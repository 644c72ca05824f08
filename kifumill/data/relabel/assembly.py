"""An output's first and last steps: making room for its pieces, and giving it its name."""

import logging
import shutil
import socket
from pathlib import Path

from kifumill.data.output import sync_file
from kifumill.data.relabel.outputs import (
    Counts,
    MadePiece,
    Mark,
    Output,
    Piece,
    PieceProgress,
    Stretch,
)
from kifumill.data.relabel.provenance import check_unchanged, finished_mark, is_from_input, own_mark
from kifumill.data.stamps import Stamp, checksum, shown
from kifumill_core.formats.teacher.scale_marks import MARK_FORMAT
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import sync_folder, try_lock
from kifumill_core.system.versioned_json import write_stored

log = logging.getLogger(__name__)


def prepare(output: Output) -> None:
    """Make the folder for the pieces, and clear away outdated work. Call `check_work` first."""
    for other in output.other_work():
        log.warning("%s starts afresh: its input, model or settings changed", shown(output.path))
        shutil.rmtree(other, ignore_errors=True)
    output.work.mkdir(parents=True, exist_ok=True)
    for piece in output.pieces():
        saved = piece.saved_progress()
        if saved and not (piece.holds(saved) and is_from_input(piece, saved)):
            piece.file(".json").unlink(missing_ok=True)


def finish(output: Output, patience: float = 0.0) -> None:
    """Give the output its name and its mark, if all its pieces are done.

    If another process is seeing to that, wait for it for up to `patience` seconds.
    """
    try:
        if lock := try_lock(output.work / "finish.lock", patience):
            with lock:
                _finish(output)
    except FileNotFoundError:
        if finished_mark(output) is None:  # or another process has just done it
            raise


def _finish(output: Output) -> None:
    pieces, saved = output.pieces(), list[PieceProgress]()
    for piece in reversed(pieces):
        if not (progress := piece.progress()).done:
            return
        saved.insert(0, progress)
    made = [_made(piece, progress) for piece, progress in zip(pieces, saved, strict=True)]
    whole = pieces[0].data
    if pieces[-1].data != whole:
        whole = _join([piece.data for piece in pieces], output.work / socket.gethostname())
    check_unchanged(output)
    if own_mark(output):  # the old file goes first, or a kill could leave it under the new mark
        output.path.unlink()
        sync_folder(output.path.parent)
    origin, counts = output.origin, Counts.sum(piece.counts for piece in made)
    mark = Mark(MARK_FORMAT, origin.stamp, output.recipe, Stamp.of(whole), counts, origin, made)
    write_stored(output.mark_path, mark)
    output.path.parent.mkdir(parents=True, exist_ok=True)
    whole.replace(output.path)
    sync_folder(output.path.parent)
    clear_work(output)


def _made(piece: Piece, progress: PieceProgress) -> MadePiece:
    if not is_from_input(piece, progress):
        raise KifumillError(
            f"another relabel wrote part of {shown(piece.output.path)} from another input than "
            f"{shown(piece.output.source)}: give each its own --out"
        )
    read = progress.source_checksum
    if read is None:
        read = checksum(piece.output.source, piece.start, piece.size)
    written = Stretch(progress.written, progress.output_checksum)
    return MadePiece(Stretch(piece.size, read), written, progress.counts)


def _join(parts: list[Path], whole: Path) -> Path:
    with whole.open("wb") as target:
        for part in parts:
            with part.open("rb") as source:
                shutil.copyfileobj(source, target, 1 << 20)
        sync_file(target)
    return whole


def clear_work(output: Output) -> None:
    """Remove the pieces of a finished output."""
    shutil.rmtree(output.work, ignore_errors=True)
