"""The benchmarks of moving data: `ingest`, `import`, `relabel`, `shuffle` and `openings`."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from kifumill.cli.bench.options import RunGames, Seconds, SecondsFromZero, show
from kifumill.cli.filters import MemoryMb, Unique
from kifumill.cli.options import AsJson, Gpu, Overrides
from kifumill.cli.relabel import Leaves, Simulations
from kifumill.cli.shuffle import Average

commands = typer.Typer()

Scratch = Annotated[
    Path | None,
    typer.Option("--dir", metavar="DIR", help="A folder on the disk to try. Default: $TMPDIR."),
]


@commands.command()
def ingest(
    seconds: SecondsFromZero = 5.0,
    games_from: RunGames = None,
    as_json: AsJson = False,
) -> None:
    """Positions that the collector receives, replays, stores and acknowledges in a second."""
    from kifumill.bench.games import dense_games, latest_games
    from kifumill.bench.ingest import measure_ingest

    result = measure_ingest(latest_games(games_from) if games_from else dense_games(), seconds)
    text = (
        f"{result.positions_per_second:,.0f} positions/s on one core, "
        f"{result.bytes_per_position:.0f} bytes and "
        f"{result.policy_moves_per_position:.0f} policy moves a position"
    )
    show(result, as_json, text)


@commands.command("import")
def import_(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="[FILE]", help="Any that import takes. Default: a made-up PSV."),
    ] = None,
    positions: Annotated[
        int, typer.Option(min=1, max=10**9, metavar="N", help="In the made-up file.")
    ] = 1_000_000,
    as_json: AsJson = False,
) -> None:
    """Positions a second that import checks and stores, into a temporary run."""
    from kifumill.bench.importing import bench_import

    speed = bench_import(positions, file)
    text = f"{speed.positions_per_second:,.0f} positions/s on one core, of {speed.positions:,}"
    show(speed, as_json, text)


@commands.command()
def export(
    kind: Annotated[
        Literal["hcpe", "psv", "hcpe3", "hcp", "csa", "sfen"],
        typer.Option("--format", help="The format to write."),
    ] = "hcpe",
    positions: Annotated[
        int, typer.Option(min=1, max=10**9, metavar="N", help="In the temporary run.")
    ] = 300_000,
    as_json: AsJson = False,
) -> None:
    """Positions a second that export writes, from a run of imported single positions."""
    from kifumill.bench.exporting import bench_export

    speed = bench_export(positions, f".{kind}")
    text = f"{speed.positions_per_second:,.0f} positions/s on one core, of {speed.positions:,}"
    show(speed, as_json, text)


@commands.command()
def relabel(
    model: Annotated[
        Path | None,
        typer.Option(metavar="M.onnx", help="Also time it bare. Default: a stand-in network."),
    ] = None,
    simulations: Simulations = 0,
    leaves: Leaves = None,
    positions: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="PSV, hcpe or SFENs. Default: random games, as hcpe."),
    ] = None,
    gpu: Gpu = -1,
    seconds: Seconds = 5.0,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Positions that are relabelled in a second, from file to file."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    from generator.labelling.labeller import labelling_config
    from kifumill.bench.relabel import bench_relabel
    from kifumill_core.system.logs import start_logging

    start_logging()
    config = labelling_config(None, overrides or (), gpu)
    result = bench_relabel(config, model, gpu, simulations, seconds, leaves, positions)
    text = f"{result.evaluator}: {result.positions_per_second:,.0f} positions/s"
    if result.ratio is not None:
        text += f", {result.ratio:.1%} of the bare {result.bare_evals_per_second:,.0f}"
    show(result, as_json, text)


@commands.command()
def convert(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="[FILE]", help="Any that convert takes. Default: a made-up hcpe."),
    ] = None,
    to: Annotated[str, typer.Option(metavar="EXTENSION", help="The format to write.")] = "psv",
    positions: Annotated[
        int, typer.Option(min=1, max=10**9, metavar="N", help="In the made-up file.")
    ] = 2_000_000,
    folder: Scratch = None,
    as_json: AsJson = False,
) -> None:
    """Positions a second that convert checks by the rules and writes in another format."""
    from kifumill.bench.convert import bench_convert

    speed = bench_convert(positions, file, to, folder)
    text = f"{speed.positions_per_second:,.0f} positions/s on one core, of {speed.positions:,}"
    show(speed, as_json, text)


@commands.command()
def shuffle(
    unique: Unique = False,
    average: Average = False,
    memory_mb: MemoryMb = 32,
    folder: Scratch = None,
    as_json: AsJson = False,
) -> None:
    """Records a second in a shuffle of a PSV file ten times the size of the memory allowed."""
    from kifumill.bench.shuffle import bench_shuffle

    result = bench_shuffle(memory_mb, unique, average, folder)
    text = (
        f"{result.records_per_second:,.0f} records/s on one core, file to file: "
        f"{result.records:,} records, of which {result.written:,} were written"
    )
    show(result, as_json, text)


@commands.command()
def openings(
    roots: Annotated[
        int, typer.Option(metavar="N", min=1, help="HCP roots in the large file, 32 bytes each.")
    ] = 50_000_000,
    rounds: Annotated[int, typer.Option(metavar="N", min=1, help="Turns for each file.")] = 5,
    order: Annotated[
        Literal["random", "once"], typer.Option(help="As selfplay.opening_order.")
    ] = "random",
    folder: Scratch = None,
    as_json: AsJson = False,
) -> None:
    """Time and memory for a first move from a huge file of start positions, against one root."""
    from kifumill.bench.openings import bench_openings

    result = bench_openings(roots, rounds, order, folder)
    text = (
        f"a first move from one root takes {result.one_root_seconds:.2f} s and "
        f"{result.one_root_megabytes:.0f} MB. From {result.roots:,} roots: "
        f"{result.extra_seconds:+.2f} s and {result.extra_megabytes:+.1f} MB"
    )
    show(result, as_json, text)
