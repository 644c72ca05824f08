"""The `kifumill` command. A command imports what it needs when it runs, so start-up is quick."""

import sys

import typer

from kifumill.cli import data, engine, launch, learn, machine, play, store, watch
from kifumill.cli.bench import devices as bench_devices
from kifumill.cli.bench import learn as bench_learn
from kifumill.cli.bench import play as bench_play
from kifumill.cli.bench import store as bench_store
from kifumill_core.system.errors import KifumillError

app = typer.Typer(
    help="Self-play data generator and trainer for shogi.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for module in (launch, watch, play, learn, store, data, engine, machine):
    app.add_typer(module.commands)

bench = typer.Typer(help="Measure speed on this machine.", no_args_is_help=True)
for module in (bench_play, bench_learn, bench_store, bench_devices):
    bench.add_typer(module.commands)
app.add_typer(bench, name="bench")


def main() -> None:
    try:
        app(prog_name="kifumill")
    except (KifumillError, OSError) as error:
        print(f"kifumill: {error}", file=sys.stderr)
        sys.exit(2)
