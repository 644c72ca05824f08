"""`kifumill bench learner`, `replay`, `window`, `batches` and `keep-up`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from kifumill.cli.bench.options import RunGames, SecondsFromZero, show
from kifumill.cli.options import AsJson, ConfigFile, Gpu, Overrides

commands = typer.Typer()

BatchSize = Annotated[int, typer.Option(min=2, max=65_536, help="Samples in a minibatch.")]


@commands.command()
def learner(
    blocks: Annotated[int, typer.Option(min=1, max=80, help="Blocks in the trunk.")] = 4,
    channels: Annotated[int, typer.Option(min=4, max=1024, help="Channels in each.")] = 64,
    block: Annotated[str, typer.Option(metavar="NAME", help="As network.block.")] = "residual",
    batch_size: BatchSize = 64,
    gpu: Gpu = -1,
    backend: Annotated[str, typer.Option(metavar="NAME", help="chainer or torch.")] = "chainer",
    precision: Annotated[str, typer.Option(metavar="NAME", help="As learner.precision.")] = "auto",
    cudnn: Annotated[bool, typer.Option(help="On a GPU, use cuDNN if it is there.")] = True,
    tf32: Annotated[bool, typer.Option(help="--no-tf32 is --precision fp32.")] = True,
    threads: Annotated[int, typer.Option(min=1, help="Threads for matrix products.")] = 1,
    seconds: SecondsFromZero = 5.0,
    as_json: AsJson = False,
) -> None:
    """Training speed: whole steps, from drawing a minibatch to the update."""
    from kifumill.bench.learner import training_speed
    from kifumill_core.config.loading import load_config
    from trainer.backends.registry import open_backend

    choices = [f"backend={backend}", f"batch_size={batch_size}", f"cudnn={str(cudnn).lower()}"]
    choices.append(f"precision={precision if tf32 else 'fp32'}")
    sizes = [f"network.block={block}", f"network.blocks={blocks}", f"network.channels={channels}"]
    config = load_config(None, [*sizes, *(f"learner.{choice}" for choice in choices)])
    device = open_backend(config.learner, gpu).description
    speed = training_speed(config.network, config.learner, gpu, seconds, threads)
    setup = {"device": device, "blocks": blocks, "channels": channels, "threads": threads}
    setup |= {"block": block, "batch_size": batch_size}
    text = f"{blocks}x{channels} {block}, batch {batch_size}, {device}: {speed:,.1f} samples/s"
    show({**setup, "samples_per_second": speed}, as_json, text)


@commands.command()
def replay(
    small: Annotated[int, typer.Option(min=1, help="Positions in the small window.")] = 100_000,
    large: Annotated[
        int, typer.Option(min=1, max=2**31, help="Positions in the large one, 400 bytes each.")
    ] = 10_000_000,
    batch_size: BatchSize = 64,
    seconds: SecondsFromZero = 9.0,
    as_json: AsJson = False,
) -> None:
    """Time to draw a minibatch from a large window against a small one, and against a step."""
    from kifumill.bench.learner import replay_costs

    costs = replay_costs(small, large, batch_size, seconds)
    text = (
        f"a minibatch of {batch_size} from {small:,} positions: {costs['small_ms']:.3f} ms\n"
        f"from {large:,} positions: {costs['large_ms']:.3f} ms, "
        f"{costs['large_over_small']:.2f} x as long\n"
        f"that is {costs['share_of_step']:.2%} of a 4x64 step of {costs['step_ms']:.0f} ms"
    )
    show(costs, as_json, text)


@commands.command()
def window(
    samples: Annotated[int, typer.Option(min=1000, max=10**8, help="To fill.")] = 1_000_000,
    games: RunGames = None,
    as_json: AsJson = False,
) -> None:
    """How fast one core fills the replay window from stored games."""
    from kifumill.bench.games import latest_games, random_games
    from kifumill.bench.window import fill_speed

    found = fill_speed(latest_games(games) if games else random_games(), samples)
    speed, moves = found["samples_per_second"], found["policy_moves_per_position"]
    show(found, as_json, f"{speed:,.0f} samples/s, with {moves:.1f} moves each")


@commands.command()
def batches(
    source: Annotated[
        Path | None,
        typer.Argument(metavar="[FILE]", help="A teacher file or a run. Default: a made-up file."),
    ] = None,
    kind: Annotated[
        Literal["hcpe", "hcpe3", "psv"], typer.Option("--format", help="Of the made-up file.")
    ] = "hcpe",
    positions: Annotated[
        int, typer.Option(min=1, max=10**9, metavar="N", help="About so many are in it.")
    ] = 500_000,
    batch_size: BatchSize = 256,
    as_json: AsJson = False,
) -> None:
    """Samples a second that kifumill.batches gives on one core, over one whole pass."""
    from kifumill.bench.batches import bench_batches

    speed = bench_batches(source, f".{kind}", positions, batch_size)
    text = f"{speed.samples_per_second:,.0f} samples/s on one core, of {speed.samples:,}"
    show(speed, as_json, text)


@commands.command("keep-up")
def keep_up(
    config_file: ConfigFile = None,
    device: Annotated[float, typer.Option(min=1, max=1e7, help="Its samples/s.")] = 75_000,
    arrivals: Annotated[float, typer.Option(min=1, max=1e7, help="Positions/s.")] = 125_000,
    seconds: SecondsFromZero = 30.0,
    games: RunGames = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Whether the learner keeps a simulated device busy with the newest games, as they pour in."""
    from kifumill.bench import window
    from kifumill.bench.games import latest_games, random_games
    from kifumill_core.config.loading import load_config

    config = load_config(config_file, overrides)
    played = latest_games(games) if games else random_games()
    found = window.keep_up(config, played, device, arrivals, seconds)
    text = (
        f"{found['positions_per_second']:,.0f} new positions/s, {found['models']} models\n"
        f"the device was {found['device_busy']:.1%} busy and trained for "
        f"{found['training_share']:.1%} of the time, and its newest sample was "
        f"never over {found['newest_sample_seconds']:.1f} s old"
    )
    show(found, as_json, text)
