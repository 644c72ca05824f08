"""Streams a run's games into one of the formats, and counts what the format cannot hold."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np

from kifumill.data.exports.game_folders import write_apart
from kifumill.data.exports.selection import Selection, bookmark_path, read_bookmark, write_bookmark
from kifumill.data.exports.single_positions import can_export_in_bulk, export_in_bulk
from kifumill.data.output import write_joined
from kifumill_core.formats.teacher.base import Writer
from kifumill_core.formats.teacher.scale_marks import marked_scale
from kifumill_core.formats.teacher.table import FORMATS, POSITION_FORMATS, default_scale
from kifumill_core.formats.text.csa.writer import csa_ending, write_csa
from kifumill_core.formats.text.kif.writer import write_kif, write_kifu
from kifumill_core.formats.text.pieces import count_absent
from kifumill_core.formats.text.usi_lines import write_sfen
from kifumill_core.records.game import Game
from kifumill_core.records.game_columns import GameColumns
from kifumill_core.records.start_boards import read_boards
from kifumill_core.run.folder import RunFolder
from kifumill_core.shogi.packing import unpack_setup
from kifumill_core.shogi.sfen import Setup
from kifumill_core.store.bookmarks import resume
from kifumill_core.store.reader import Cursor, Seal, read_game_batches, read_totals
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.progress import OnProgress, no_progress

log = logging.getLogger(__name__)

_WRITERS: dict[str, Writer] = {
    **{extension: known.writer for extension, known in FORMATS.items() if known.writer},
    ".csa": write_csa,
    ".kif": write_kif,
    ".kifu": write_kifu,
    ".sfen": write_sfen,
}
_ALL_GAMES = Selection()


@dataclass
class ExportReport:
    """What an export wrote, and where in the run it ended."""

    games: int = 0
    positions: int = 0
    remarks: Counter[str] = field(default_factory=Counter)
    """How many games each applies to."""
    cursor: Cursor = field(default_factory=Cursor)
    seal: Seal | None = None
    written: bool = True
    """False if there was nothing to write, and the games already at that path were spared."""


def export_games(
    run: RunFolder,
    path: Path,
    selection: Selection = _ALL_GAMES,
    *,
    only_new: bool = False,
    score_scale: float | None = None,
    on_progress: OnProgress = no_progress,
) -> ExportReport:
    """Write the selected games to `path`, in the format that its extension names.

    `only_new` starts where the last such export of this format and selection ended. Until there
    has been one, it starts where the last plain export ended. Progress is in positions.
    """
    extension = path.suffix.lower()
    if extension not in _WRITERS:
        raise KifumillError(f"{path} names no format: end it in one of {', '.join(_WRITERS)}")
    scale = score_scale or default_scale(extension)
    if (marked := marked_scale(path)) not in (None, scale):
        raise KifumillError(
            f"{path} is marked as having a score scale of {marked:g}, at which the export would be "
            "read too: choose another name"
        )
    bookmark, report = bookmark_path(run, extension, selection), ExportReport()
    if only_new:
        if _holds_games(path):
            raise KifumillError(f"{path} exists, and --new would lose its games: give a new name")
        _resume(run, bookmark, report)
    records = _records(_batches(run, report, on_progress), selection, extension, scale, report)
    if _holds_games(path):
        if not (first := list(islice(records, 1))):
            log.warning("there is no game to export, so %s is left as it was", path)
            report.written = False
            return report
        records = chain(first, records)
    if extension in (".kif", ".kifu"):
        write_apart(path, records, run.id)
    else:
        write_joined(path, records, b"/\n" if extension == ".csa" else b"")
    try:  # after the file, so that a crash between the two repeats games and never skips any
        if only_new or not ((last := read_bookmark(bookmark)) and last.by_new):
            write_bookmark(bookmark, extension, selection, report.cursor, report.seal, only_new)
    except (KifumillError, OSError) as error:
        log.warning("cannot note where this export ended, so --new will repeat it: %s", error)
    return report


def _holds_games(path: Path) -> bool:
    return path.exists() and bool(any(path.iterdir()) if path.is_dir() else path.stat().st_size)


def _resume(run: RunFolder, bookmark: Path, report: ExportReport) -> None:
    if last := read_bookmark(bookmark):
        report.cursor, warning = resume(run, last.cursor, last.seal)
        report.seal = last.seal if report.cursor == last.cursor else None
        if warning:
            log.warning("since the last export, %s", warning)


def _batches(
    run: RunFolder, report: ExportReport, on_progress: OnProgress
) -> Iterator[GameColumns]:
    end, done = read_totals(run).positions, 0
    for batch in read_game_batches(run, report.cursor):
        yield batch.columns
        report.cursor, report.seal = batch.cursor, batch.seal
        done += batch.positions
        on_progress(done, done + max(0, end - batch.totals.positions))


def _records(
    batches: Iterator[GameColumns],
    selection: Selection,
    extension: str,
    scale: float,
    report: ExportReport,
) -> Iterator[bytes]:
    """Each is one game's, or in a binary format that of many single positions."""

    def export_game(game: Game, start: Setup, count: int) -> bytes:
        if not selection.takes(game):
            return b""
        if reason := _unfit(game, start, extension):
            report.remarks[f"left out: {reason}"] += count
            return b""
        report.remarks.update(dict.fromkeys(_caveats(game, start, extension), count))
        report.games += count
        report.positions += count * (game.trainable_positions if known else len(game))
        return _WRITERS[extension](game, start, scale)

    known = FORMATS.get(extension)
    for batch in batches:
        boards, move_numbers = read_boards(batch.start_sfens())
        if known and can_export_in_bulk(batch, known):
            found: Iterable[bytes] = [
                export_in_bulk(batch, boards, move_numbers, known, scale, export_game)
            ]
        else:
            starts = map(unpack_setup, (each.tobytes() for each in boards), move_numbers.tolist())
            found = map(export_game, batch.games(), starts, repeat(1))
        yield from filter(None, found)


def _unfit(game: Game, start: Setup, extension: str) -> str:
    """Why the format cannot hold the game at all, or nothing."""
    if game.is_value_only and extension not in POSITION_FORMATS:
        return "they have no move, which only hcpe, HCP and PSV can do without"
    if (known := FORMATS.get(extension)) is None:
        return ""
    if known.has_labels and not game.has_result:
        return "they have no result, which this format would turn into a draw"
    if known.is_for_dlshogi and not known.record_bytes and any(count_absent(start)):
        return "handicap games abort dlshogi's loader"
    return "" if game.full_search.any() else "they have no position to train on"


def _caveats(game: Game, start: Setup, extension: str) -> Iterator[str]:
    """What the format loses of a game that it does hold."""
    if extension == ".csa" and game.has_result and not csa_ending(game, start):
        yield "written without their result, as CSA cannot say that the side to move won"
    if (known := FORMATS.get(extension)) is None:
        return
    if known.is_for_dlshogi and any(count_absent(start)):
        yield "written with a handicap, which cshogi reads and dlshogi's loader does not"
    if known.is_for_dlshogi and known.has_labels and game.is_value_only:
        yield "written with a move of 0, which a policy must not be trained on"
    if known.has_labels and np.isnan(game.search_values[game.full_search]).any():
        yield "written with a score of 0 where they have no search value"
