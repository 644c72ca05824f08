"""`kifumill inspect`."""

import io
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from kifumill.cli.options import AsJson
from kifumill_core.system.errors import KifumillError

commands = typer.Typer()

Files = Annotated[
    list[Path],
    typer.Argument(
        metavar="FILE...",
        help="Teacher files or game records of any format, which may be compressed; or archives or"
        " folders of them.",
    ),
]
Record = Annotated[
    int | None,
    typer.Option(
        metavar="N", min=1, max=1 << 50, help="Draw each file's record N, counted from 1, instead."
    ),
]
Move = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="If that record is a game, draw it before its move N."),
]
Page = Annotated[
    Path | None, typer.Option(metavar="PAGE", help="Also write one HTML page, with plots.")
]
Everything = Annotated[
    bool, typer.Option("--all", help="Examine every record of a huge input, and not a sample.")
]


@commands.command("inspect")
def inspect_(
    files: Files,
    as_json: AsJson = False,
    record: Record = None,
    move: Move = None,
    html: Page = None,
    everything: Everything = False,
) -> None:
    """Tell what is in files of positions or games, and what is wrong with them."""
    from kifumill.report.rendering import check_page_name
    from kifumill_core.system.logs import start_logging

    if move and not record:
        raise KifumillError("--move needs a game: give its number with --record")
    if html:
        check_page_name(html, "--html")
    start_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):  # faults quote Japanese, whatever the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    drawings = [_show_record(file, record, move or 1, as_json) for file in files] if record else []
    if html or not record:
        _show_summary(files, everything, as_json, html, drawings)


def _show_record(file: Path, number: int, move: int, as_json: bool) -> str:
    """Prints the record, and gives its drawing."""
    import msgspec

    from kifumill.data.inspect.drawing import record_text
    from kifumill.data.inspect.record import find_record
    from kifumill_core.system.progress import progress_bar

    with progress_bar("Searching") as on_progress:
        record = find_record(file, number, move, on_progress)
    drawing = record_text(record)
    print(json.dumps(msgspec.to_builtins(record)) if as_json else f"{drawing}\n")
    return drawing


def _show_summary(
    files: list[Path], everything: bool, as_json: bool, page: Path | None, drawings: list[str]
) -> None:
    """If records were drawn, the summary goes only to the page."""
    import msgspec

    from kifumill.data.inspect.job import inspect_files
    from kifumill.data.inspect.sampling import BUDGET
    from kifumill.data.inspect.screen import summary_text
    from kifumill_core.system.progress import progress_bar

    with progress_bar("Inspecting") as on_progress:
        inspection = inspect_files(files, on_progress, None if everything else BUDGET)
    summary = inspection.summary
    if summary.formats or summary.records:
        if not drawings:
            print(json.dumps(msgspec.to_builtins(summary)) if as_json else summary_text(summary))
        if page:
            from kifumill.report.inspection import write_inspection

            write_inspection(page, files, inspection, drawings)
    elif not summary.refused:  # the packing ended before its first file began
        raise KifumillError(f"{summary.damage[0].file} is truncated: fetch or copy it again")
    for message in summary.refused:
        print(f"kifumill: {message}", file=sys.stderr)
    if summary.refused:
        raise typer.Exit(2)
