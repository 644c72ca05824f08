"""`kifumill verify` and `kifumill keys`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from kifumill.cli.options import AsJson, RunArgument

commands = typer.Typer()


@commands.command()
def verify(
    run: RunArgument,
    repair: Annotated[
        bool, typer.Option("--repair", help="Move what is damaged to RUN/set-aside.")
    ] = False,
    as_json: AsJson = False,
    write_off: Annotated[
        bool, typer.Option("--write-off", help="Accept that the games that are gone stay gone.")
    ] = False,
) -> None:
    """Check every checksum and replay every game. Exit status 1 if a problem remains."""
    from kifumill_core.run.folder import RunFolder
    from kifumill_core.run.lock_check import check_locks
    from kifumill_core.store.verify import Verifier

    folder = RunFolder.open(run)
    if repair or write_off:
        check_locks(folder)
    verifier = Verifier(folder, repair, write_off)
    problems = []
    for problem in verifier.problems():
        problems.append(problem)
        if not as_json:
            done = f" (moved to {problem.set_aside_as})" if problem.set_aside_as else ""
            done += " (written off)" if problem.written_off else ""
            print(f"{problem.path}: offset {problem.offset}: {problem.reason}{done}")
    for remark in verifier.remarks:
        print(f"warning: {remark}", file=sys.stderr)
    left = sum(problem.is_left for problem in problems)
    sound = {"games": verifier.games, "positions": verifier.positions, "shards": verifier.shards}
    if as_json:
        print(json.dumps({**sound, "problems": [each._asdict() for each in problems]}, default=str))
    else:
        counts = "{games:,} games, {positions:,} positions; shards: {shards:,}".format(**sound)
        print(f"{'readable' if left else 'sound'}: {counts}")
        if problems:
            hint = "; --repair sets damaged parts aside, --write-off accepts a loss" if left else ""
            print(f"problems: {len(problems):,} found, {left:,} left{hint}")
    raise typer.Exit(1 if left else 0)


@commands.command()
def keys(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder for the keys.")],
    trainer: Annotated[
        Path | None,
        typer.Option(metavar="KEYS", help="Make only a worker's key, and list it in these keys."),
    ] = None,
) -> None:
    """Make the CURVE keys that a trainer and its workers need beyond loopback."""
    from kifumill_core.transport.keys import create_keys, create_worker_keys

    if trainer:
        entry = create_worker_keys(folder, trainer)
        print(f"Start workers with --keys {folder}. To shut them out again, delete {entry}.")
    else:
        create_keys(folder)
        print(f"Start the trainer and its workers with --keys {folder}.")
        print("A worker's machine needs only trainer.key and worker.key_secret.")
