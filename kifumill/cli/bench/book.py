"""The benchmarks of opening books: `book` and `book-search`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from kifumill.cli.bench.options import show
from kifumill.cli.book import SIMULATIONS
from kifumill.cli.options import AsJson, Overrides

commands = typer.Typer()


@commands.command()
def book(
    positions: Annotated[
        int, typer.Option(min=1, max=10**8, metavar="N", help="In the made-up book.")
    ] = 1_000_000,
    as_json: AsJson = False,
) -> None:
    """The time and the memory that it takes to back up and write a book."""
    from kifumill.bench.book import bench_writing

    speed = bench_writing(positions)
    text = (
        f"{speed.positions:,} positions with {speed.moves:,} moves and {speed.transpositions:,} "
        f"transpositions: {speed.seconds:.1f} s, of which {speed.cpu_seconds:.1f} on one core, "
        f"and at most {speed.peak_mb:,.0f} MB"
    )
    show(speed, as_json, text)


@commands.command("book-search")
def book_search(
    model: Annotated[
        Path | None, typer.Option(metavar="M.onnx", help="Default: one with random weights.")
    ] = None,
    positions: Annotated[
        int, typer.Option(min=1, max=10**6, metavar="N", help="To search in all.")
    ] = 1000,
    simulations: Annotated[int, typer.Option(min=1, max=100_000, metavar="N")] = SIMULATIONS,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Evaluations a second while a book grows on the CPU, against self-play's."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    from generator.labelling.labeller import labelling_config
    from kifumill.bench.book import bench_growth
    from kifumill_core.network.initial import random_model
    from kifumill_core.network.onnx.trial import read_model_to_play
    from kifumill_core.run.models import find_model

    config = labelling_config(None, [f"search.simulations={simulations}", *(overrides or ())], -1)
    data = read_model_to_play(find_model(model))[0] if model else random_model(config.network, 0)
    speed = bench_growth(config, data, positions)
    text = (
        f"{speed.evaluator}: {speed.evals_per_second:,.0f} evaluations/s, {speed.ratio:.1%} "
        f"of self-play's {speed.self_play_evals_per_second:,.0f}"
    )
    show(speed, as_json, text)
