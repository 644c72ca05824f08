"""`export` and `import`."""

import signal
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kifumill.cli.options import RunArgument, RunDir, ScoreScale
from kifumill_core.run.folder import RunFolder
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.logs import start_logging
from kifumill_core.system.text import as_text

if TYPE_CHECKING:
    from kifumill.data.imports.report import ImportReport

commands = typer.Typer()


@commands.command()
def export(
    run: RunArgument,
    out: Annotated[
        Path,
        typer.Argument(
            metavar="OUT",
            help="Ends in .hcpe3, .hcpe, .hcp, .psv, .bin, .csa, .kif, .kifu or .sfen. KIF holds"
            " one game to a file, so with several games OUT becomes a folder.",
        ),
    ],
    generation: Annotated[
        str | None,
        typer.Option(
            metavar="RANGE", help="Only games whose newest model is in 7, 3:9, 3: or :9, say."
        ),
    ] = None,
    worker: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Only this worker's games. Takes * and ?; may be repeated."
        ),
    ] = None,
    new: Annotated[
        bool,
        typer.Option("--new", help="Only games since the last --new with this format and filters."),
    ] = False,
    score_scale: ScoreScale = None,
) -> None:
    """Write a run's games for dlshogi, YaneuraOu or a GUI."""
    from kifumill.data.exports.job import export_games
    from kifumill.data.exports.selection import Selection, parse_generations
    from kifumill_core.formats.scores import given_scale
    from kifumill_core.system.progress import progress_bar

    scale = given_scale(score_scale)
    generations = None if generation is None else parse_generations(generation)
    selection = Selection(generations, tuple(sorted(set(map(as_text, worker or ())))))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the draft is cleared away
    with progress_bar("Exporting") as on_progress:
        start_logging()
        report = export_games(
            RunFolder.open(run),
            out,
            selection,
            only_new=new,
            score_scale=scale,
            on_progress=on_progress,
        )
    where = f"the folder {out}" if out.is_dir() else out
    if report.written:
        print(f"Exported {_amount(report.games, report.positions)} to {where}.")
    for remark, games in report.remarks.items():
        print(f"{_count(games, 'game')} {remark}.")


@commands.command("import")
def import_(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="hcpe3, hcpe, PSV, .pack, CSA, KIF, KI2, JKF or SFEN files, which may be"
            " compressed; archives or folders of them; or run folders.",
        ),
    ],
    run: RunDir,
    score_scale: ScoreScale = None,
) -> None:
    """Add games, teacher positions or other runs to a run. What it has is not added again."""
    from kifumill.data.imports.job import Importer, find_sources
    from kifumill_core.formats.scores import given_scale
    from kifumill_core.run.lock_check import check_locks
    from kifumill_core.system.progress import progress_bar

    scale = given_scale(score_scale)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a stop, with the status of Ctrl-C
    passed_over = Counter[str]()
    sources = find_sources(files, run, passed_over)
    with progress_bar("Importing") as on_progress:
        start_logging()
        folder = RunFolder.create(run)
        check_locks(folder)
        report = Importer(folder, on_progress, scale).add_files(sources)
    report.passed_over += passed_over
    print(f"Imported {_amount(report.games, report.positions)} into {run}.")
    for remark in _import_remarks(report):
        print(remark)
    if report.damaged and not report.refused:
        raise KifumillError(
            f"{_name_files(report.damaged)} could not be read whole: import a sound copy"
        )
    if report.refused or not (report.sound_files or report.known_files or report.mended_files):
        failed = _name_files(report.refused or sources)
        raise KifumillError(f"could not import {failed}: correct the faults named above")


def _import_remarks(report: "ImportReport") -> Iterator[str]:
    from kifumill_core.formats.packing.folders import describe_kinds

    kinds = describe_kinds(report.passed_over)
    remarks = [
        (
            report.value_only,
            "position",
            "Found {} with no move, from which only the value is learned.",
        ),
        (report.mended_files, "file", "Mended the score scale of {} that the run already has."),
        (
            report.kept_scales,
            "file",
            "Kept the earlier scale of {}, which is not the format's: --score-scale mends it.",
        ),
        (report.known_files, "file", "Passed over {} that the run already has."),
        (report.continued_files, "file", "Went on with {} whose beginning the run already has."),
        (report.known_games, "game", "Passed over {} that the run already has."),
        (report.passed_over.total(), "file", "Passed over {} that import does not read: {kinds}."),
        (report.absent_games, "game", "Could not merge {} that the other run no longer holds."),
        (report.bad_records, "bad record", "Skipped {}."),
        (report.unread_bytes, "byte", "Because of damage, {} were not read."),
    ]
    return (text.format(_count(n, noun), kinds=kinds) for n, noun, text in remarks if n)


def _name_files(paths: list[Path]) -> str:
    return f"{paths[0]}" + (f" and {_count(len(paths) - 1, 'other file')}" if paths[1:] else "")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _amount(games: int, positions: int) -> str:
    return f"{_count(games, 'game')} ({_count(positions, 'position')})"
