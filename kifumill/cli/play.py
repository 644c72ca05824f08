"""`worker` and `generate`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from kifumill.cli.options import ConfigFile, Gpu, Overrides, Part, RunConfigFile, RunDir, parse_part
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.signals import INTERRUPTED, exit_now, exit_on_signals, stop_on_signals

commands = typer.Typer()

Keys = Annotated[
    Path | None, typer.Option(metavar="DIR", help="A folder from `kifumill keys`, to encrypt with.")
]
Insecure = Annotated[
    bool, typer.Option("--insecure", help="Without keys, allow any address and any user.")
]
Quiet = Annotated[
    bool, typer.Option("--quiet", help="Show only warnings and errors while running.")
]
Openings = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Start positions: SFEN or USI lines, HCP, hcpe, PSV, a .db or .ybb book, CSA or KIF.",
    ),
]
Positions = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Play until N positions can be trained on."),
]


@commands.command()
def worker(
    connect: Annotated[
        str, typer.Option(metavar="ADDRESS|RUN", help="tcp://HOST:PORT, or the run's folder.")
    ],
    config_file: ConfigFile = None,
    gpu: Gpu = -1,
    spool: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where games wait. Default: an orphaned or a new spool."),
    ] = None,
    games: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Exit once N games are acknowledged.")
    ] = None,
    positions: Positions = None,
    openings: Openings = None,
    keys: Keys = None,
    insecure: Insecure = False,
    quiet: Quiet = False,
    overrides: Overrides = None,
) -> None:
    """Play games for a trainer, with its models and its search settings."""
    exit_on_signals(0 if games is None and positions is None else INTERRUPTED)
    from kifumill_core.config.loading import load_config
    from kifumill_core.system.logs import start_logging

    start_logging(quiet=quiet)
    config = load_config(config_file, access_overrides(overrides, keys, insecure))
    _limit_blas_threads(config.evaluator.cpu_threads)
    from generator.worker import run_worker
    from kifumill_core.formats.books.openings import OpeningBook

    book = OpeningBook(openings) if openings else None
    stop = stop_on_signals()
    done = run_worker(
        config, connect, gpu, stop, spool_folder=spool, games=games, positions=positions, book=book
    )
    exit_now(0 if done else INTERRUPTED)


@commands.command()
def generate(
    folder: RunDir,
    config_file: RunConfigFile = None,
    games: Annotated[int | None, typer.Option(metavar="N", min=1, help="Games to play.")] = None,
    positions: Positions = None,
    part: Part = "0/1",
    model: Annotated[
        Path | None,
        typer.Option(metavar="M.onnx", help="Default: the run's newest model, or random weights."),
    ] = None,
    openings: Openings = None,
    seed: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, max=2**64 - 1, help="The same seed gives the same games."),
    ] = None,
    gpu: Gpu = -1,
    quiet: Quiet = False,
    overrides: Overrides = None,
) -> None:
    """Play games into a run's shards, with no trainer."""
    exit_on_signals(INTERRUPTED)
    from kifumill.api.own_settings import config_for

    named = [*(overrides or ()), *_path("selfplay.openings", openings)]
    config = config_for("generate", folder, config_file, named)
    _limit_blas_threads(config.evaluator.cpu_threads)
    share = parse_part(part)
    if games is None and positions is None and config.selfplay.opening_order != "once":
        raise KifumillError("say how much to play: give --games N or --positions N")
    from kifumill.launch.generate import generate_with_progress

    if not generate_with_progress(
        config,
        folder,
        gpu,
        model,
        games=games,
        positions=positions,
        part=share,
        seed=seed,
        quiet=quiet,
    ):
        raise typer.Exit(INTERRUPTED)


def access_overrides(overrides: list[str] | None, keys: Path | None, insecure: bool) -> list[str]:
    """--keys and --insecure are short for two settings."""
    allowance = ["delivery.insecure=true"] if insecure else []
    return [*(overrides or ()), *_path("delivery.keys", keys), *allowance]


def _path(key: str, path: Path | None) -> list[str]:
    return [f"{key}={json.dumps(str(path), ensure_ascii=False)}"] if path else []


def _limit_blas_threads(threads: int) -> None:
    """Before NumPy loads: otherwise each of a node's workers starts a thread for every core."""
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
