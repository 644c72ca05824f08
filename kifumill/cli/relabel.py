"""`kifumill relabel`."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from kifumill.cli.options import (
    AsJson,
    ConfigOption,
    EachGpu,
    Gpus,
    Overrides,
    Part,
    ScoreScale,
    gpu_list,
    parse_gpus,
    parse_part,
)
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.signals import INTERRUPTED, exit_on_signals

if TYPE_CHECKING:
    from kifumill.data.relabel.summary import Summary

commands = typer.Typer()

Simulations = Annotated[
    int,
    typer.Option(metavar="N", min=0, max=100_000, help="Search each position. 0: the net alone."),
]
Leaves = Annotated[
    Literal["replace", "label"] | None,
    typer.Option(
        help="Play out the captures first. replace: write the position that is left."
        " label: take only its score."
    ),
]

_NAMED = 8


@commands.command()
def relabel(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="PSV, hcpe, hcpe3 or .pack files, or archives or folders of them.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets a file for each input.")],
    model: Annotated[
        list[str],
        typer.Option(
            metavar="M.onnx",
            help="Or a run folder; repeat it for the mean of several. Or an engine, usi:COMMAND.",
        ),
    ],
    simulations: Simulations = 0,
    go: Annotated[
        str | None, typer.Option(metavar="LIMIT", help="An engine's limit. Default: 'nodes 1000'.")
    ] = None,
    leaves: Leaves = None,
    expand: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE", help="Also write the child of each move with more of the policy."
        ),
    ] = None,
    keep_entering_king: Annotated[
        bool,
        typer.Option("--keep-entering-king", help="Keep the old score where a king has entered."),
    ] = False,
    output_format: Annotated[
        Literal["hcpe3", "scores"] | None,
        typer.Option(
            "--format",
            help="hcpe3: with new policies as well as new scores. scores: only NAME.scores.i16.",
        ),
    ] = None,
    score_scale: ScoreScale = None,
    blend: Annotated[
        float, typer.Option(metavar="SHARE", help="The new score's share. The rest is the old.")
    ] = 1.0,
    clip: Annotated[
        int, typer.Option(metavar="N", min=1, max=30_000, help="Keep new scores within -N to N.")
    ] = 30_000,
    gpus: Gpus = None,
    gpu: EachGpu = None,
    part: Part = "0/1",
    config_file: ConfigOption = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Give stored positions a model's scores. The same command goes on after a kill."""
    exit_on_signals(INTERRUPTED)
    devices, share = parse_gpus(gpu_list(gpus, gpu)), parse_part(part)
    if not 0 <= blend <= 1:
        raise KifumillError(f"--blend {blend:g} is no share: give a number from 0 to 1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    from msgspec.structs import asdict

    from generator.labelling.labeller import labelling_config
    from kifumill.data.relabel import job
    from kifumill.data.relabel.engine_choice import choose_engine
    from kifumill_core.formats.scores import given_scale
    from kifumill_core.system.logs import start_logging
    from kifumill_core.system.progress import progress_bar

    config = labelling_config(config_file, overrides or (), max(devices))
    engine = choose_engine(model, go, config.selfplay)
    order = job.Relabel(
        *(files, out, config, simulations, output_format == "hcpe3"),
        *(given_scale(score_scale), blend, clip, share),
        leaves=leaves,
        expand=expand,
        as_side_file=output_format == "scores",
        keeps_entering_king=keep_entering_king,
        engine=engine,
    )
    with progress_bar("Relabelling") as show:
        start_logging()
        summary = job.relabel(order, [] if engine else list(map(Path, model)), devices, show)
    counts = summary.counts
    if as_json:
        totals = {name: value for name, value in vars(summary).items() if name != "counts"}
        print(json.dumps(totals | asdict(counts)))
    else:
        print("\n".join(_describe(summary, out, order.as_hcpe3)))
    if summary.damaged or counts.unscored:
        raise typer.Exit(1)


def _describe(summary: "Summary", out: Path, as_hcpe3: bool) -> list[str]:
    from kifumill_core.system.text import as_text

    counts, lines = summary.counts, []
    if summary.finished or summary.waiting:
        lines.append(
            f"Relabelled {summary.new_positions:,} positions into {as_text(str(out))} in "
            f"{summary.seconds:,.0f} s."
        )
    remarks = {
        "Positions done earlier or by other parts": max(
            0, counts.positions - summary.new_positions
        ),
        "Files finished": summary.finished,
        "Files skipped, as they were finished with this model and these settings": summary.skipped,
        "Files that wait for other parts": summary.waiting,
        "Mate scores kept": counts.mates_kept,
        "Scores kept where a king has entered": counts.entering_kings_kept,
        "Positions whose leaf is another position": counts.leaves,
        "Positions whose leaf is a mate, which stay and score as mates": counts.leaf_mates,
        "Searches for a leaf that were cut short": counts.leaf_searches_cut,
        "Children added": counts.children,
        "Children left out, as they are mated or a king has entered": counts.children_left_out,
        f"Bad records, {'left out' if as_hcpe3 else 'not relabelled'}": counts.bad_records,
        "Bytes that could not be read, left out": counts.unread_bytes,
        "Records without a legal move, which got the model's": counts.moves_supplied,
        "Positions whose game is over, left out": counts.without_moves,
        "Handicap records, left out as they abort dlshogi's loader": counts.handicaps,
    }
    lines += (f"{words}: {number:,}." for words, number in remarks.items() if number)
    lines = lines or ["This part has no share of the work: there are more parts than pieces."]
    if summary.parts_left:
        lines.append(
            f"The set is not whole yet. Parts with work left: {_some(summary.parts_left)}."
        )
    if counts.unscored:
        lines.append(
            f"The engine gave no score to {counts.unscored:,} positions, which keep their old "
            "ones: turn off its book, or give it another --go."
        )
    if summary.damaged:
        lines.append(
            f"Too much is damaged in {_some(summary.damaged)}: put a sound copy in its place, and "
            "run the command again."
        )
    return lines


def _some(items: Sequence[object]) -> str:
    more = f" and {len(items) - _NAMED:,} more" if items[_NAMED:] else ""
    return ", ".join(map(str, items[:_NAMED])) + more
