"""`kifumill book`."""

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
from kifumill_core.system.signals import INTERRUPTED, exit_now, stop_on_signals

if TYPE_CHECKING:
    from kifumill.data.book.job import BookOrder, Summary

commands = typer.Typer()

SIMULATIONS = 800
_SHOWN_PLIES = 16


@commands.command()
def book(
    model: Annotated[Path, typer.Option(metavar="M.onnx", help="Or a run folder.")],
    out: Annotated[Path, typer.Option(metavar="BOOK.db", help="The book to write.")],
    positions: Annotated[
        int,
        typer.Option(
            metavar="N", min=0, max=100_000_000, help="How many to search, beside those of --from."
        ),
    ],
    simulations: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=100_000, help=f"For each position. Default: {SIMULATIONS}."
        ),
    ] = None,
    given: Annotated[
        Path | None,
        typer.Option("--from", metavar="BOOK.db", help="A book to grow. It is only read."),
    ] = None,
    openings: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Grow from these positions, not the start position."),
    ] = None,
    score_scale: Annotated[
        float,
        typer.Option(metavar="N", help="A score s means a chance of 1 / (1 + exp(-s / N))."),
    ] = 600.0,
    gpus: Gpus = None,
    gpu: EachGpu = None,
    config_file: ConfigOption = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Grow an opening book by search. The same command goes on after a kill."""
    devices = parse_gpus(gpu_list(gpus, gpu))
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    from generator.labelling.labeller import labelling_config
    from kifumill.data.book.job import BookOrder, make_book
    from kifumill_core.formats.scores import given_scale
    from kifumill_core.system.logs import start_logging
    from kifumill_core.system.progress import progress_bar

    given_scale(score_scale)
    # A config's own simulations are those of self-play, which are too few for a book.
    settings = [f"search.simulations={SIMULATIONS}", *(overrides or ())]
    settings += [f"search.simulations={simulations}"] if simulations else []
    config = labelling_config(config_file, settings, max(devices))
    order = BookOrder(model, out, positions, config, given, openings, devices, score_scale)
    start_logging()
    summary = make_book(order, stop_on_signals, progress_bar)
    print(json.dumps(summary._asdict()) if as_json else "\n".join(_describe(summary, order)))
    if summary.stopped:
        exit_now(INTERRUPTED)


def _describe(summary: "Summary", order: "BookOrder") -> list[str]:
    from kifumill.data.stamps import shown

    lines = [f"Wrote {summary.positions:,} positions to {shown(order.out)}."]
    if not summary.positions:
        lines = ["Wrote no book, as no position has been searched."]
    if summary.searched_now != summary.positions:
        earlier = summary.searched - summary.searched_now
        lines.append(f"Searched now: {summary.searched_now:,}. Searched earlier: {earlier:,}.")
    if summary.main_line:
        more = " ..." if summary.main_line[_SHOWN_PLIES:] else ""
        moves = " ".join(summary.main_line[:_SHOWN_PLIES])
        lines.append(f"Best play scores {summary.score:+} for the side to move: {moves}{more}")
    if summary.stopped:
        lines.append("It was stopped early. The same command goes on.")
    elif summary.searched < order.positions:
        lines.append(f"It cannot reach {order.positions:,}, as no line is left that is undecided.")
    elif summary.roots_left_out:
        lines.append(f"Roots without a score yet: {summary.roots_left_out:,}. Raise --positions.")
    return lines
