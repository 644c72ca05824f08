"""The benchmarks of evaluators and devices."""

from pathlib import Path
from typing import Annotated

import typer

from kifumill.cli.bench.options import RunGames, SecondsEach, show
from kifumill.cli.options import AsJson, ConfigFile, EachGpu, Overrides, gpu_list, one_gpu
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import write_atomic
from kifumill_core.system.logs import start_logging

commands = typer.Typer()


@commands.command()
def evaluator(
    model: Annotated[
        Path | None, typer.Option(help="An ONNX model. Default: a 4x64 net with random weights.")
    ] = None,
    games: RunGames = None,
    batch_size: Annotated[int, typer.Option(min=1, max=16384)] = 16,
    seconds: Annotated[float, typer.Option(min=0.01, max=3600, help="Time in all.")] = 10.0,
    as_json: AsJson = False,
) -> None:
    """The CPU evaluator against plain fp32 ONNX Runtime, and what its integers cost in accuracy."""
    from kifumill.bench.evaluator import bench_evaluator, recent_games
    from kifumill_core.config.learning import NetworkSettings
    from kifumill_core.network.initial import random_model
    from kifumill_core.network.onnx.intake import read_model

    start_logging()
    data = read_model(model) if model else random_model(NetworkSettings(blocks=4, channels=64), 0)
    result = bench_evaluator(data, recent_games(games) if games else (), batch_size, seconds)
    text = (
        f"{result.evaluator}: {result.evals_per_second:,.0f} evaluations/s\n"
        f"plain fp32 ONNX Runtime: {result.baseline_evals_per_second:,.0f} evaluations/s\n"
        f"ratio {result.ratio:.2f} at batch size {result.batch_size}\n"
        f"against fp32: policy KL {result.policy_kl:.2g}, value error {result.value_error:.2g}\n"
        f"{result.load_seconds:.2f} s to load a model"
    )
    show(result, as_json, text)


@commands.command()
def devices(
    config: ConfigFile = None,
    overrides: Overrides = None,
    gpus: Annotated[
        str | None, typer.Option(metavar="0,1", help="-1 is the CPU. Default: it and every GPU.")
    ] = None,
    gpu: EachGpu = None,
    batch_sizes: Annotated[
        str, typer.Option(metavar="256,512", help="Default: a range that suits each device.")
    ] = "",
    seconds: SecondsEach = 1.0,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Also save as JSON.")] = None,
    compare: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Measure nothing: show saved results. May be repeated."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Evaluation and training speed of the config's network on each device, and what to use."""
    from kifumill.bench.device_report import print_reports, read_report, report_json
    from kifumill.bench.devices import bench_devices
    from kifumill_core.config.loading import load_config

    gpus = gpu_list(gpus, gpu, default="")
    if compare:
        if config or overrides or gpus or batch_sizes or save or as_json:
            raise KifumillError("--compare only prints: give --compare FILE for each file, alone")
        print_reports([read_report(path) for path in compare])
        return
    _require_folder(save)
    start_logging()
    report = bench_devices(
        load_config(config, overrides),
        _numbers("--gpus", gpus, range(-1, 1024)),
        _numbers("--batch-sizes", batch_sizes, range(1, 16385)),
        seconds,
    )
    if as_json:
        print(report_json(report).decode(), end="")
    else:
        print_reports([report])
    if save:
        write_atomic(save, report_json(report))


@commands.command()
def check(
    config: ConfigFile = None,
    overrides: Overrides = None,
    gpu: Annotated[int, one_gpu("-1 is the CPU.")] = 0,
    batch_sizes: Annotated[
        str, typer.Option(metavar="256,512", help="Default: the config's.")
    ] = "",
    seconds: SecondsEach = 2.0,
    loop_seconds: Annotated[
        float, typer.Option(min=1, max=3600, help="The longest that a run may play.")
    ] = 60.0,
    limit: Annotated[
        float, typer.Option(min=1, help="Seconds in all. A case that does not fit is a failure.")
    ] = 450.0,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="WORDS", help="The cases with all these in their names. Repeatable."),
    ] = None,
    save: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Save as JSON after each case, with a .log beside it."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Prove a device: each back end against the CPU, its speed, and the commands that use it.

    The exit status is 1 if something that is installed fails, or had to be skipped.
    """
    from kifumill.bench.check.order import Order
    from kifumill.bench.check.report import print_check
    from kifumill.bench.check.runner import run_check
    from kifumill.bench.device_report import report_json
    from kifumill_core.config.loading import load_config

    _require_folder(save)
    start_logging()
    settings, sizes = overrides or [], _numbers("--batch-sizes", batch_sizes, range(1, 16385))
    order = Order(
        load_config(config, settings), config, settings, gpu, sizes, seconds, loop_seconds
    )
    report = run_check(order, only or [], limit, save)
    if as_json:
        print(report_json(report).decode(), end="")
    else:
        print_check(report)
    if report.failures:
        raise typer.Exit(1)


def _require_folder(save: Path | None) -> None:
    if save and (save.is_dir() or not save.parent.is_dir()):
        raise KifumillError(f"cannot save to {save}: name a file in a folder that exists")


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
