"""The benchmarks of evaluators and devices."""

from pathlib import Path
from typing import Annotated

import typer

from kifumill.cli.options import AsJson, ConfigFile, Overrides
from kifumill_core.errors import KifumillError

commands = typer.Typer()


@commands.command()
def evaluator(
    model: Annotated[
        Path | None, typer.Option(help="An ONNX model. Default: a 4x64 net with random weights.")
    ] = None,
    games: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="Take positions from this run. Default: random play."),
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, max=16384)] = 16,
    seconds: Annotated[float, typer.Option(min=0.01, max=3600, help="Time in all.")] = 10.0,
    as_json: AsJson = False,
) -> None:
    """The CPU evaluator against plain fp32 ONNX Runtime, and what int8 costs in accuracy."""
    import msgspec

    from kifumill.bench.evaluator import bench_evaluator, recent_games
    from kifumill_core.config.learning import NetworkSettings
    from kifumill_core.logs import start_logging
    from kifumill_core.network.initial import random_model
    from kifumill_core.network.intake import read_model

    start_logging()
    data = read_model(model) if model else random_model(NetworkSettings(blocks=4, channels=64), 0)
    result = bench_evaluator(data, recent_games(games) if games else (), batch_size, seconds)
    if as_json:
        print(msgspec.json.encode(result).decode())
        return
    print(f"{result.evaluator}: {result.evals_per_second:,.0f} evaluations/s")
    print(f"plain fp32 ONNX Runtime: {result.baseline_evals_per_second:,.0f} evaluations/s")
    print(f"ratio {result.ratio:.2f} at batch size {result.batch_size}")
    print(f"against fp32: policy KL {result.policy_kl:.2g}, value error {result.value_error:.2g}")
    print(f"{result.load_seconds:.2f} s to load a model")


@commands.command()
def devices(
    config: ConfigFile = None,
    overrides: Overrides = None,
    gpus: Annotated[
        str, typer.Option(metavar="0,1", help="-1 is the CPU. Default: it and every visible GPU.")
    ] = "",
    batch_sizes: Annotated[
        str, typer.Option(metavar="256,512", help="Default: a range that suits each device.")
    ] = "",
    seconds: Annotated[float, typer.Option(min=0.01, max=3600, help="Time for each figure.")] = 1.0,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Also save as JSON.")] = None,
    compare: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Measure nothing: show saved results. May be repeated."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Evaluation and training speed of the config's network on each device, and what to use."""
    import msgspec

    from kifumill.bench.device_report import print_reports, read_report
    from kifumill.bench.devices import bench_devices
    from kifumill_core.config.loading import load_config
    from kifumill_core.files import write_atomic
    from kifumill_core.logs import start_logging

    if compare:
        if config or overrides or gpus or batch_sizes or save or as_json:
            raise KifumillError("--compare only prints: give --compare FILE for each file, alone")
        print_reports([read_report(path) for path in compare])
        return
    if save and (save.is_dir() or not save.parent.is_dir()):
        raise KifumillError(f"cannot save to {save}: name a file in a folder that exists")
    start_logging()
    report = bench_devices(
        load_config(config, overrides),
        _numbers("--gpus", gpus, range(-1, 1024)),
        _numbers("--batch-sizes", batch_sizes, range(1, 16385)),
        seconds,
    )
    text = msgspec.json.format(msgspec.json.encode(report))
    if as_json:
        print(text.decode())
    else:
        print_reports([report])
    if save:
        write_atomic(save, text + b"\n")


def _numbers(option: str, text: str, allowed: range) -> list[int]:
    try:
        numbers = [int(word) for word in text.replace(",", " ").split()]
    except ValueError:
        numbers = [allowed.stop]
    if any(number not in allowed for number in numbers):
        raise KifumillError(
            f"{option} {text}: give numbers from {allowed[0]} to {allowed[-1]}, with commas between"
        )
    return list(dict.fromkeys(numbers))
