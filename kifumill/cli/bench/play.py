"""`kifumill bench search`, `feed`, `usi`, `worker` and `mate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from kifumill.cli.bench.options import Seconds, show
from kifumill.cli.options import AsJson, Overrides
from kifumill.cli.play import Openings

if TYPE_CHECKING:
    from kifumill_core.config import Config
    from kifumill_core.records.game import Opening

commands = typer.Typer()


def _prepare(
    defaults: list[str], overrides: list[str] | None, openings: Path | None
) -> "tuple[Config, list[Opening]]":
    from kifumill_core.config.loading import load_config
    from kifumill_core.formats.books.openings import load_openings
    from kifumill_core.system.logs import start_logging

    start_logging()
    config = load_config(None, [*defaults, *(overrides or ())])
    source = openings or config.selfplay.openings
    return config, load_openings(source) if source else []


@commands.command()
def search(
    algorithm: Annotated[
        Literal["puct", "gumbel"],
        typer.Option(help="PUCT with 800 simulations, or the default Gumbel search."),
    ] = "puct",
    openings: Openings = None,
    threads: Annotated[int, typer.Option(min=1, max=1024, help="Search threads.")] = 1,
    dfpn: Annotated[bool, typer.Option(help="With df-pn at each root, as in self-play.")] = False,
    seconds: Seconds = 5.0,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Leaves a second from self-play with a stand-in network, mate search and cache included."""
    puct = ['search.algorithm="puct"', "search.simulations=800", "search.full_search_share=1"]
    defaults = [
        "worker.batch_size=128",
        "selfplay.random_plies=0",
        *(puct if algorithm == "puct" else ()),
        *(() if dfpn else ["search.dfpn_nodes=0"]),
    ]
    config, starts = _prepare(defaults, overrides, openings)
    from kifumill.bench.search import bench_search

    result = bench_search(config, starts, threads, seconds)
    text = (
        f"{result.algorithm} {result.simulations}, {threads} thread(s): "
        f"{result.evals_per_second:,.0f} leaves/s, {result.moves_per_leaf:.0f} moves a leaf, "
        f"{result.cache_hit_rate:.0%} cache hits besides"
    )
    show(result, as_json, text)


@commands.command()
def feed(
    openings: Openings = None,
    seconds: Seconds = 5.0,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """How busy the worker keeps a simulated device that runs at 60% of the search's rate.

    Meanwhile it loads real models, by default of 10x192, one after another.
    """
    sizes = ["worker.batch_size=512", "worker.games=2048"]
    network = ["network.blocks=10", "network.channels=192"]
    config, starts = _prepare([*sizes, *network], overrides, openings)
    from kifumill.bench.feed import bench_feed

    result = bench_feed(config, starts, seconds)
    text = (
        f"device busy {result.device_busy:.1%}, batches {result.batch_fill:.1%} full, "
        f"{result.evals_per_second:,.0f} evaluations/s of the search's "
        f"{result.search_evals_per_second:,.0f}\n{result.model_swaps} model swaps "
        f"({result.models}), longest pause {result.longest_pause_ms:.0f} ms"
    )
    if config.selfplay.opponent:
        text += f"\n{result.opponent_moves:,} moves by opponents"
    show(result, as_json, text)


@commands.command()
def usi(
    openings: Openings = None,
    seconds: Annotated[float, typer.Option(min=0.01, max=60, help="Time for each move.")] = 1.0,
    device_share: Annotated[
        float, typer.Option(min=0.01, max=100, help="The device's speed, over the search's.")
    ] = 0.6,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """The USI engine's leaves a second on a simulated device, against one thread of self-play."""
    puct = ['search.algorithm="puct"', "search.simulations=800", "selfplay.random_plies=0"]
    sizes = ["worker.batch_size=256", "worker.games=768"]
    config, starts = _prepare([*puct, *sizes], overrides, openings)
    from kifumill.bench.usi import bench_usi

    result = bench_usi(config, starts, seconds, device_share)
    text = (
        f"the engine: {result.evals_per_second:,.0f} leaves/s, {result.ratio:.0%} of self-play's "
        f"{result.selfplay_evals_per_second:,.0f} ({result.ratios[0]:.0%} to "
        f"{result.ratios[-1]:.0%}), on a device of {result.device_evals_per_second:,.0f}"
    )
    show(result, as_json, text)


@commands.command()
def worker(
    model: Annotated[
        Path | None, typer.Option(metavar="M.onnx", help="Default: 4x64 with random weights.")
    ] = None,
    openings: Openings = None,
    seconds: Seconds = 15.0,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Self-play on the CPU, records and spool included, against the bare evaluator."""
    # Short games, so that a few seconds' play finishes some and spools them.
    short = [] if openings else ["selfplay.max_plies=12"]
    config, starts = _prepare(
        ["network.blocks=4", "network.channels=64", *short], overrides, openings
    )
    from kifumill.bench.feed import bench_worker
    from kifumill_core.network.initial import random_model
    from kifumill_core.network.onnx.intake import read_model

    data = read_model(model) if model else random_model(config.network, 0)
    result = bench_worker(config, data, starts, seconds)
    text = (
        f"{result.evaluator}: {result.evals_per_second:,.0f} evaluations/s in play, "
        f"{result.ratio:.1%} of the bare {result.bare_evals_per_second:,.0f}; "
        f"{result.games_spooled} games spooled"
    )
    show(result, as_json, text)


@commands.command()
def mate(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILE...", help="Positions. Default: some from random games."),
    ] = None,
    plies: Annotated[int, typer.Option(metavar="N", help="The longest mate to look for.")] = 31,
    nodes: Annotated[int, typer.Option(metavar="N", help="The most for each position.")] = 100_000,
    confirm: Annotated[bool, typer.Option(help="Play each mate against every defence.")] = True,
    as_json: AsJson = False,
) -> None:
    """The df-pn mate search: how many positions it solves, and how fast."""
    from kifumill.bench.mate import bench_mate, random_problems
    from kifumill_core.formats.books.openings import load_openings

    problems = [each for file in files or () for each in load_openings(file)] or random_problems()
    result = bench_mate(problems, plies, nodes, confirm)
    confirmed = f" ({result.confirmed:,} confirmed)" * confirm
    text = (
        f"{result.positions:,} positions: {result.mates:,} mates{confirmed}, "
        f"{result.no_mate:,} with none, {result.out_of_nodes:,} out of nodes\n"
        f"{result.positions_per_second:,.0f} positions/s, {result.nodes:,} nodes "
        f"in {result.seconds:.2f} s"
    )
    show(result, as_json, text)
    if confirm and result.confirmed < result.mates:
        raise typer.Exit(1)
