"""`kifumill bench learner` and `kifumill bench replay`."""

import json
from typing import Annotated

import typer

from kifumill.cli.options import AsJson, Gpu

commands = typer.Typer()

BatchSize = Annotated[int, typer.Option(min=2, max=65_536, help="Samples in a minibatch.")]
Seconds = Annotated[float, typer.Option(min=0, max=3600, help="Time to measure for.")]


@commands.command()
def learner(
    blocks: Annotated[int, typer.Option(min=1, max=80, help="Residual blocks.")] = 4,
    channels: Annotated[int, typer.Option(min=4, max=1024, help="Channels in each.")] = 64,
    batch_size: BatchSize = 64,
    gpu: Gpu = -1,
    backend: Annotated[str, typer.Option(metavar="NAME", help="chainer or torch.")] = "chainer",
    precision: Annotated[str, typer.Option(metavar="NAME", help="As learner.precision.")] = "auto",
    cudnn: Annotated[bool, typer.Option(help="On a GPU, use cuDNN if it is there.")] = True,
    tf32: Annotated[bool, typer.Option(help="--no-tf32 is --precision fp32.")] = True,
    threads: Annotated[int, typer.Option(min=1, help="Threads for matrix products.")] = 1,
    seconds: Seconds = 5.0,
    as_json: AsJson = False,
) -> None:
    """Training speed: whole steps, from drawing a minibatch to the update."""
    from kifumill.bench.learner import training_speed
    from kifumill_core.config.loading import load_config
    from trainer.backends.registry import open_backend

    choices = [f"backend={backend}", f"batch_size={batch_size}", f"cudnn={str(cudnn).lower()}"]
    choices.append(f"precision={precision if tf32 else 'fp32'}")
    sizes = [f"network.blocks={blocks}", f"network.channels={channels}"]
    config = load_config(None, [*sizes, *(f"learner.{choice}" for choice in choices)])
    device = open_backend(config.learner, gpu).description
    speed = training_speed(config.network, config.learner, gpu, seconds, threads)
    if as_json:
        setup = {"device": device, "blocks": blocks, "channels": channels, "threads": threads}
        print(json.dumps({**setup, "batch_size": batch_size, "samples_per_second": speed}))
    else:
        print(f"{blocks}x{channels}, batch {batch_size}, {device}: {speed:,.1f} samples/s")


@commands.command()
def replay(
    small: Annotated[int, typer.Option(min=1, help="Positions in the small window.")] = 100_000,
    large: Annotated[
        int, typer.Option(min=1, max=2**31, help="Positions in the large one, 400 bytes each.")
    ] = 10_000_000,
    batch_size: BatchSize = 64,
    seconds: Seconds = 9.0,
    as_json: AsJson = False,
) -> None:
    """Time to draw a minibatch from a large window against a small one, and against a step."""
    from kifumill.bench.learner import replay_costs

    costs = replay_costs(small, large, batch_size, seconds)
    if as_json:
        print(json.dumps(costs))
        return
    print(f"a minibatch of {batch_size} from {small:,} positions: {costs['small_ms']:.3f} ms")
    print(
        f"from {large:,} positions: {costs['large_ms']:.3f} ms, "
        f"{costs['large_over_small']:.2f} x as long"
    )
    print(f"that is {costs['share_of_step']:.2%} of a 4x64 step of {costs['step_ms']:.0f} ms")
