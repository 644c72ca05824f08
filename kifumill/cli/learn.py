"""`kifumill train`, `learner` and `test`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kifumill.cli.options import (
    AsJson,
    ConfigFile,
    EachGpu,
    Gpu,
    Overrides,
    RunDir,
    ScoreScale,
    gpu_list,
    parse_gpus,
)
from kifumill_core.system.errors import KifumillError

if TYPE_CHECKING:
    from kifumill.launch.job import Job
    from kifumill_core.run.folder import RunFolder

commands = typer.Typer()

LearnerGpus = Annotated[
    str | None,
    typer.Option(metavar="IDS", help="Visible GPUs, as in 0,1. Default: learner.gpus or .gpu."),
]


@commands.command()
def train(
    folder: RunDir,
    steps: Annotated[int, typer.Option(metavar="N", min=1, help="Further minibatches to learn.")],
    config_file: ConfigFile = None,
    data: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Learn from this hcpe, hcpe3 or PSV. May be repeated."),
    ] = None,
    score_scale: ScoreScale = None,
    gpus: LearnerGpus = None,
    gpu: EachGpu = None,
    overrides: Overrides = None,
) -> None:
    """Learn from the games that a run holds, or from files, and publish the model."""
    import msgspec

    from kifumill.monitor.boards import showing_learner
    from kifumill_core.formats.scores import check_scale
    from kifumill_core.run.folder import RunFolder

    if score_scale is not None and not data:
        raise KifumillError("--score-scale is for the files of --data: leave it out")
    job = msgspec.structs.replace(
        _learner_job(folder, config_file, gpu_list(gpus, gpu, ""), overrides),
        steps=steps,
        data=[os.fspath(path) for path in data or ()],
        score_scale=check_scale(score_scale),
    )
    run = RunFolder.create(folder) if data else RunFolder.open(folder)
    leads = job.place is None or job.place.rank == 0
    with showing_learner(run, leads and job.config.monitor.tensorboard):
        _learn(job)
    if leads:
        _print_summary(run)


@commands.command()
def learner(
    folder: RunDir,
    config_file: ConfigFile = None,
    gpus: LearnerGpus = None,
    gpu: EachGpu = None,
    overrides: Overrides = None,
) -> None:
    """Learn from a run's games as they arrive, beside a trainer whose own learner is off."""
    from kifumill_core.run.folder import RunFolder

    job = _learner_job(folder, config_file, gpu_list(gpus, gpu, ""), overrides)
    RunFolder.open(folder)
    _learn(job)


@commands.command()
def test(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX model, or a run.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="An hcpe, hcpe3 or PSV file.")],
    gpu: Gpu = -1,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """A model's policy and value accuracy on a file of positions."""
    import msgspec

    from kifumill.arena.testing import model_accuracy
    from kifumill_core.config.loading import load_config
    from kifumill_core.system.logs import start_logging

    start_logging()
    config = load_config(None, ["evaluator.precision=fp32", *(overrides or ())])
    accuracy = model_accuracy(model, file, config.evaluator, gpu)
    print(msgspec.json.encode(accuracy).decode() if as_json else accuracy)


def _learner_job(folder: Path, path: Path | None, gpus: str, overrides: list[str] | None) -> "Job":
    """Under torchrun, this process is the rank that its environment names."""
    from kifumill.launch.job import Job, Place
    from kifumill.machine.install import require_learner
    from kifumill_core.config.loading import load_config
    from kifumill_core.system.logs import start_logging

    start_logging()
    config = load_config(
        path, [*(overrides or ()), *([f"learner.gpus={parse_gpus(gpus)}"] if gpus else [])]
    )
    gpu, place = config.learner.device(-1), None
    if "TORCHELASTIC_RUN_ID" in os.environ:
        rank, ranks, local = (int(os.environ[key]) for key in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        if len(listed := config.learner.gpus or range(local + 1)) <= local:
            raise KifumillError("learner.gpus has fewer devices than this node has ranks: add some")
        gpu, place = listed[local], Place(rank, ranks, "env://")
    require_learner(config, folder, gpu, place.ranks if place else 1)
    return Job("learner", config, os.fspath(folder), gpu, place=place)


def _learn(job: "Job") -> None:
    from kifumill.launch.ranks import keep_ranks_going
    from kifumill_core.system.signals import exit_on_signals, stop_on_signals

    if job.needs_ranks:
        keep_ranks_going(job, stop_on_signals())
        return
    exit_on_signals()
    from kifumill.launch.learner import learn_here

    learn_here(job)


def _print_summary(run: "RunFolder") -> None:
    from kifumill_core.run.learner_history import read_learner_history
    from kifumill_core.run.learner_report import read_learner_report
    from kifumill_core.run.models import latest_generation

    report, generation = read_learner_report(run), latest_generation(run)
    if report is None or generation is None:
        return
    print(f"step {report.step:,}, {report.samples:,} samples")
    if report.training:
        print(f"training loss: {report.training} (at first: {report.first_training})")
    if report.held_out:
        print(f"held-out loss: {report.held_out_text} (untrained: {report.first_held_out})")
    if report.test:
        print(f"test accuracy: {report.test}")
    print(f"newest model:  {run.model(generation)}")
    is_published = any(entry.step == report.step for entry in read_learner_history(run))
    if not is_published and (challenger := run.checkpoints / "challenger.onnx").exists():
        print(f"the learner's model has not won against it, and is {challenger}")
