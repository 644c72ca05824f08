"""Arguments that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from kifumill_core.system.errors import KifumillError, brief

ConfigFile = Annotated[
    Path | None,
    typer.Argument(metavar="CONFIG", help="A TOML config. Default: each setting's own."),
]
ConfigOption = Annotated[
    Path | None, typer.Option("--config", metavar="CONFIG", help="A TOML config.")
]
RunConfigFile = Annotated[
    Path | None,
    typer.Argument(
        metavar="CONFIG",
        help="A TOML config. Default: the run's own settings, or in a new run those for a CPU.",
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Override a setting. May be repeated."),
]
RunDir = Annotated[Path, typer.Option("--dir", metavar="RUN", help="The run's folder.")]
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder.")]
ScoreScale = Annotated[
    float | None,
    typer.Option(
        "--score-scale",
        metavar="N",
        help="A score s means a chance to win of 1 / (1 + exp(-s / N)). Default: a relabelled"
        " file's own, 600 for PSV, .bin and .pack, and otherwise dlshogi's 756.09.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def one_gpu(description: str) -> Any:
    """The option of a command that uses one device. It answers to `--gpu` and to `--gpus`."""
    return typer.Option("--gpu", "--gpus", metavar="ID", parser=_parse_gpu, help=description)


def _parse_gpu(text: str | int) -> int:
    try:
        first, *others = parse_gpus(str(text))
    except KifumillError:
        raise typer.BadParameter(f"{text} is not a GPU's ID: give 0 or more, or -1") from None
    if others:
        raise typer.BadParameter("this command uses one GPU, so start one for each")
    return first


def parse_gpus(text: str) -> list[int]:
    """The IDs in text such as "0,1", in order and with any repeats."""
    ids = [part.strip() for part in text.split(",")]
    if not all(re.fullmatch(r"-1|\+?\d{1,4}", part) for part in ids):
        raise KifumillError(
            f"--gpus {text}: give GPU IDs with commas, as in 0,1, or -1 for the CPU"
        )
    return [int(part) for part in ids]


def gpu_list(gpus: str | None, gpu: list[str] | None, default: str = "-1") -> str:
    """The text of `--gpus`, which a command that uses several devices also takes as `--gpu`."""
    if gpus is not None and gpu:
        raise KifumillError("give either --gpus or --gpu, not both")
    return ",".join(gpu) if gpu else default if gpus is None else gpus


def parse_part(text: str) -> tuple[int, int]:
    """I and N from `--part I/N`."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if match is None or int(match[1]) >= int(match[2]):
        raise KifumillError(
            f"--part {brief(text)}: write I/N, where I counts from 0, such as 0/4 to 3/4"
        )
    return int(match[1]), int(match[2])


Part = Annotated[
    str, typer.Option("--part", metavar="I/N", help="Be job I of N that share the work, from 0.")
]
Gpu = Annotated[int, one_gpu("A visible GPU's index; -1 is the CPU.")]
Gpus = Annotated[
    str | None, typer.Option(metavar="IDS", help="One process on each, as in 0,1. -1: the CPU.")
]
EachGpu = Annotated[
    list[str] | None, typer.Option("--gpu", metavar="ID", help="--gpus, one ID at a time.")
]
