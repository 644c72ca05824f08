"""`kifumill bench relabel`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from kifumill.cli.bench.play import Seconds
from kifumill.cli.options import AsJson, Gpu, Overrides
from kifumill.cli.relabel import Simulations

commands = typer.Typer()


@commands.command()
def relabel(
    model: Annotated[
        Path | None,
        typer.Option(metavar="M.onnx", help="Also time it bare. Default: a stand-in network."),
    ] = None,
    simulations: Simulations = 0,
    gpu: Gpu = -1,
    seconds: Seconds = 5.0,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Positions of an hcpe file that are relabelled in a second, from file to file."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    from generator.labelling.labeller import labelling_config
    from kifumill.bench.relabel import bench_relabel
    from kifumill_core.system.logs import start_logging

    start_logging()
    config = labelling_config(None, overrides or (), gpu)
    result = bench_relabel(config, model, gpu, simulations, seconds)
    if as_json:
        print(json.dumps(result._asdict()))
        return
    text = f"{result.evaluator}: {result.positions_per_second:,.0f} positions/s"
    if result.ratio is not None:
        text += f", {result.ratio:.1%} of the bare {result.bare_evals_per_second:,.0f}"
    print(text)
