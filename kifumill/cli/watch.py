"""`status` and `report`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from kifumill.cli.options import AsJson, RunArgument

commands = typer.Typer()
_PIPE_WIDTH = 400


@commands.command()
def status(
    folder: RunArgument,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a run's games, models, learner and workers, and warn of trouble."""
    import msgspec
    from rich.console import Console

    from kifumill.monitor import screen
    from kifumill.monitor.overview import follow_overview, read_overview
    from kifumill_core.run.folder import RunFolder

    run, console = RunFolder.open(folder), Console()
    if not console.is_terminal:
        console.width = _PIPE_WIDTH  # one fact a line, for grep
    with suppress(KeyboardInterrupt):
        if as_json:
            for overview in follow_overview(run) if watch else [read_overview(run)]:
                print(msgspec.json.encode(overview).decode(), flush=True)
        elif watch:
            screen.watch(run, console)
        else:
            screen.show(read_overview(run), console)


@commands.command()
def report(
    folder: RunArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: RUN/report.html.")
    ] = None,
) -> None:
    """Write one self-contained HTML page about a run."""
    from kifumill.report.page import write_report
    from kifumill_core.run.folder import RunFolder
    from kifumill_core.system.text import printable

    run = RunFolder.open(folder)
    path = out or run.path / "report.html"
    write_report(run, path)
    print(printable(str(path)))
