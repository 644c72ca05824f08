"""The `kifumill` command. A command imports what it needs when it runs, so start-up is quick."""

import sys
from inspect import getdoc
from typing import Annotated

import typer

import kifumill
from kifumill.cli import (
    book,
    convert,
    data,
    engine,
    inspect,
    launch,
    learn,
    machine,
    openings,
    play,
    relabel,
    rollback,
    shuffle,
    store,
    tournament,
    watch,
    weights,
)
from kifumill.cli.bench import book as bench_book
from kifumill.cli.bench import data as bench_data
from kifumill.cli.bench import devices as bench_devices
from kifumill.cli.bench import learn as bench_learn
from kifumill.cli.bench import play as bench_play
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.signals import interrupt_on_signals

app = typer.Typer(
    help="Self-play data generator and trainer for shogi.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's help shows every flag with a type, as `--json <bool>`
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for module in (
    launch,
    watch,
    play,
    learn,
    rollback,
    weights,
    store,
    data,
    convert,
    inspect,
    relabel,
    shuffle,
    book,
    openings,
    engine,
    tournament,
    machine,
):
    app.add_typer(module.commands)

bench = typer.Typer(help="Measure speed on this machine.", no_args_is_help=True)
for module in (bench_play, bench_learn, bench_data, bench_book, bench_devices):
    bench.add_typer(module.commands)
app.add_typer(bench, name="bench")

# The list of commands would otherwise cut each description to what fits on its line.
for group in (*app.registered_groups, *bench.registered_groups):
    for command in group.typer_instance.registered_commands if group.typer_instance else ():
        command.short_help = (getdoc(command.callback) or "").split("\n")[0]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kifumill {kifumill.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line. An error that the user can mend is one line, and status 2."""
    interrupt_on_signals()  # which ends in status 130, unless a command has its own way to stop
    try:
        app(prog_name="kifumill")
    except (KifumillError, OSError) as error:
        print(f"kifumill: {error}", file=sys.stderr)
        sys.exit(2)
