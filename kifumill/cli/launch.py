"""`run` and `trainer`."""

import re
from typing import Annotated

import typer

from kifumill.cli.options import (
    EachGpu,
    Overrides,
    RunConfigFile,
    RunDir,
    gpu_list,
    one_gpu,
    parse_gpus,
)
from kifumill.cli.play import Insecure, Keys, Quiet, access_overrides
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.signals import INTERRUPTED

commands = typer.Typer()

Bind = Annotated[
    str, typer.Option(metavar="ADDRESS", help="Where workers connect. Port * is any free one.")
]
Duration = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="Stop after this long at work: 90s, 10m, 1h30m or 2d."),
]
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


@commands.command()
def run(
    folder: RunDir,
    config_file: RunConfigFile = None,
    gpus: Annotated[
        str | None,
        typer.Option(metavar="IDS", help="One worker for each, as in 0,1. Default: -1, the CPU."),
    ] = None,
    gpu: EachGpu = None,
    duration: Duration = None,
    bind: Bind = "tcp://127.0.0.1:*",
    keys: Keys = None,
    insecure: Insecure = False,
    quiet: Quiet = False,
    overrides: Overrides = None,
) -> None:
    """Run a trainer and one worker for each GPU. --dir alone resumes the run."""
    from kifumill.api.own_settings import config_for
    from kifumill.launch.launcher import Plan, launch

    config = config_for("run", folder, config_file, access_overrides(overrides, keys, insecure))
    ids = parse_gpus(gpu_list(gpus, gpu))
    learner_gpu = config.learner.device(ids[0])
    if launch(Plan(config, folder, bind, learner_gpu, ids, parse_duration(duration)), quiet):
        raise typer.Exit(INTERRUPTED)


@commands.command()
def trainer(
    folder: RunDir,
    config_file: RunConfigFile = None,
    gpu: Annotated[int | None, one_gpu("The learner's GPU. Default: learner.gpu, or CPU.")] = None,
    duration: Duration = None,
    bind: Bind = "tcp://127.0.0.1:5555",
    keys: Keys = None,
    insecure: Insecure = False,
    quiet: Quiet = False,
    overrides: Overrides = None,
) -> None:
    """Collect games from workers, learn from them, and serve the models."""
    from kifumill.api.own_settings import config_for
    from kifumill.launch.launcher import Plan, launch

    config = config_for("trainer", folder, config_file, access_overrides(overrides, keys, insecure))
    learner_gpu = config.learner.device(-1) if gpu is None else gpu
    if launch(Plan(config, folder, bind, learner_gpu, (), parse_duration(duration)), quiet):
        raise typer.Exit(INTERRUPTED)


def parse_duration(text: str | None) -> float | None:
    """Seconds, which is also the unit of a bare number."""
    if text is None:
        return None
    part = r"(\d+(?:\.\d+)?) ?([smhd]) ?"
    spelled = f"{text}s" if text.isdecimal() else text.lower()
    seconds = sum(float(count) * _UNITS[unit] for count, unit in re.findall(part, spelled))
    if not re.fullmatch(f"(?:{part})+", spelled) or seconds == 0:
        raise KifumillError(f"--duration {text}: give a time above zero, as in 90s, 10m or 1h30m")
    return seconds
