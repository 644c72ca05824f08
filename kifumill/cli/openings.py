"""`kifumill openings`."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kifumill.cli.options import (
    AsJson,
    ConfigOption,
    EachGpu,
    Gpus,
    Overrides,
    gpu_list,
    parse_gpus,
)
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.signals import INTERRUPTED, exit_on_signals

if TYPE_CHECKING:
    from kifumill.data.openings.job import OpeningsOrder, Summary

commands = typer.Typer()

_TEMPERATURES = (0.1, 100.0)


@commands.command()
def openings(
    model: Annotated[Path, typer.Option(metavar="M.onnx", help="Or a run folder.")],
    out: Annotated[
        Path,
        typer.Option(
            metavar="ROOTS.sfen",
            help="Ends in .sfen, .usi, .csa, .kif, .kifu, .hcpe3, .hcpe, .hcp, .psv, .bin or .db.",
        ),
    ],
    count: Annotated[
        int, typer.Option(metavar="N", min=1, max=10_000_000, help="How many are wanted.")
    ],
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[FILE...]",
            help="Game records, or archives or folders of them. Default: the model's own play.",
        ),
    ] = None,
    plies: Annotated[
        int, typer.Option(metavar="N", min=0, max=1000, help="Moves that lead to each position.")
    ] = 24,
    max_score: Annotated[
        int,
        typer.Option(metavar="N", min=0, max=29_999, help="Keep those that score from -N to N."),
    ] = 100,
    simulations: Annotated[
        int, typer.Option(metavar="N", min=1, max=100_000, help="To judge each position.")
    ] = 400,
    temperature: Annotated[
        float, typer.Option(metavar="T", help="Above 1, the model's own play is more varied.")
    ] = 1.0,
    seed: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, max=2**63 - 1, help="For the model's play."),
    ] = None,
    gpus: Gpus = None,
    gpu: EachGpu = None,
    config_file: ConfigOption = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Make distinct, balanced start positions. The same command goes on after a kill."""
    exit_on_signals(INTERRUPTED)
    devices = parse_gpus(gpu_list(gpus, gpu))
    least, most = _TEMPERATURES
    if not least <= temperature <= most:
        raise KifumillError(f"--temperature {temperature:g}: give {least:g} to {most:g}")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    from msgspec.structs import asdict

    from generator.labelling.labeller import labelling_config
    from kifumill.data.openings.job import OpeningsOrder, make_openings
    from kifumill.data.openings.scout import Method
    from kifumill_core.system.logs import start_logging
    from kifumill_core.system.progress import progress_bar

    config = labelling_config(config_file, overrides or (), max(devices))
    method = Method(plies, simulations, temperature)
    order = OpeningsOrder(model, out, count, max_score, method, config, files or (), seed, devices)
    start_logging()
    summary = make_openings(order, progress_bar)
    if as_json:
        totals = {name: value for name, value in summary._asdict().items() if name != "tally"}
        print(json.dumps(totals | asdict(summary.tally) | {"tried": summary.tally.tried}))
    else:
        print("\n".join(_describe(summary, order)))
    if summary.written < count:
        typer.echo(f"kifumill: {_shortfall(summary, order)}", err=True)
        raise typer.Exit(1)


def _describe(summary: "Summary", order: "OpeningsOrder") -> list[str]:
    from kifumill.data.stamps import shown

    tally = summary.tally
    lines = [f"Wrote {summary.written:,} openings to {shown(order.out)}."]
    if not summary.written:
        lines = ["Wrote nothing."]
    source = f"play with seed {summary.seed}"
    if order.files:
        source = f"{summary.records:,} records that were read"
    lines.append(f"Tried {tally.tried:,} positions at ply {order.method.plies}, from {source}.")
    remarks = {
        f"Left out for a score beyond {order.max_score:,}": tally.unbalanced,
        "Left out as repeats": tally.repeats,
        "Left out as the game is over": tally.over,
        "Damaged records": summary.damaged,
    }
    return lines + [f"{words}: {number:,}." for words, number in remarks.items() if number]


def _shortfall(summary: "Summary", order: "OpeningsOrder") -> str:
    from kifumill.data.openings.job import PATIENCE

    found = f"found only {summary.written:,} of the {order.count:,} openings that were asked for"
    if not order.files:
        cause, fix = f"the last {PATIENCE:,} lines gave none", "raise --temperature or --plies"
        if summary.tally.unbalanced > summary.tally.repeats:
            fix = "raise --max-score"
    elif summary.tally.tried:
        cause, fix = "the records have no more", "give more of them, or raise --max-score"
    elif summary.damaged == summary.records:
        cause, fix = "the files hold no sound record", "give others"
    else:
        cause, fix = f"no record has ply {order.method.plies}", "give another --plies"
    return f"{found}, as {cause}: {fix}"
