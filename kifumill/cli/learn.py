"""`kifumill train`, `learner` and `test`."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from kifumill.cli.options import (
    AsJson,
    EachGpu,
    Gpu,
    Overrides,
    RunConfigFile,
    RunDir,
    ScoreScale,
    gpu_list,
    parse_gpus,
)
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.logs import start_logging
from kifumill_core.system.signals import INTERRUPTED, exit_on_signals, stop_on_signals

if TYPE_CHECKING:
    from kifumill.launch.job import Job
    from kifumill_core.run.folder import RunFolder
    from kifumill_core.run.settings_history import Command

commands = typer.Typer()

LearnerGpus = Annotated[
    str | None,
    typer.Option(metavar="IDS", help="Visible GPUs, as in 0,1. Default: learner.gpus or .gpu."),
]


@commands.command()
def train(
    folder: RunDir,
    steps: Annotated[int, typer.Option(metavar="N", min=1, help="Further minibatches to learn.")],
    config_file: RunConfigFile = None,
    data: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Learn from this hcpe, hcpe3 or PSV. May be repeated. Default: the run's own.",
        ),
    ] = None,
    score_scale: ScoreScale = None,
    gpus: LearnerGpus = None,
    gpu: EachGpu = None,
    overrides: Overrides = None,
) -> None:
    """Learn from the games that a run holds, or from files, and publish the model."""
    exit_on_signals(INTERRUPTED)
    from kifumill.monitor.boards import showing_learner
    from kifumill_core.formats.scores import given_scale
    from kifumill_core.run.folder import RunFolder
    from kifumill_core.run.training_files import choose_files, trying_files
    from kifumill_core.store.reader import read_totals

    job = _learner_job("train", folder, config_file, gpu_list(gpus, gpu, ""), overrides)
    scale = given_scale(score_scale)
    if scale is not None and not data and not (folder / "run.json").exists():
        raise KifumillError("--score-scale is for the files of --data: leave it out")
    run = RunFolder.create(folder) if data else RunFolder.open(folder)
    resumes = config_file is None
    files = choose_files(run, data or [], scale, resumes, has_games=read_totals(run).games > 0)
    job = msgspec.structs.replace(job, steps=steps, data=files.paths, score_scale=files.score_scale)
    with (
        trying_files(run, files) if job.leads else nullcontext(),
        showing_learner(run, job.leads and job.config.monitor.tensorboard),
    ):
        is_cut_short = _learn(job)
    if job.leads:
        _print_summary(run)
        if is_cut_short:
            print(f"stopped before all {steps:,} steps were done: the next train goes on from here")
    if is_cut_short:
        raise typer.Exit(INTERRUPTED)


@commands.command()
def learner(
    folder: RunDir,
    config_file: RunConfigFile = None,
    gpus: LearnerGpus = None,
    gpu: EachGpu = None,
    overrides: Overrides = None,
) -> None:
    """Learn from a run's games as they arrive, beside a trainer whose own learner is off."""
    exit_on_signals()
    from kifumill.launch.recording import recorded_start
    from kifumill_core.run.folder import RunFolder

    job = _learner_job("learner", folder, config_file, gpu_list(gpus, gpu, ""), overrides)
    run = RunFolder.open(folder)
    with recorded_start(run, job.config, "learner") if job.leads else nullcontext():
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
    from kifumill.arena.testing import model_accuracy
    from kifumill_core.config.loading import load_config

    start_logging()
    config = load_config(None, ["evaluator.precision=fp32", *(overrides or ())])
    accuracy = model_accuracy(model, file, config.evaluator, gpu)
    print(msgspec.json.encode(accuracy).decode() if as_json else accuracy)


def _learner_job(
    command: "Command", folder: Path, path: Path | None, gpus: str, overrides: list[str] | None
) -> "Job":
    """Under torchrun, this process is the rank that its environment names."""
    from kifumill.api.own_settings import config_for
    from kifumill.launch.job import Job, Place
    from kifumill.machine.install import require_learner
    from kifumill_core.config.loading import config_from
    from kifumill_core.run.settings_history import config_values

    start_logging()
    config, ids = config_for(command, folder, path, overrides), parse_gpus(gpus) if gpus else []
    # Checked as the setting is, but kept out of the config, which the run remembers.
    placed = config_from(config_values(config) | {"learner.gpus": ids}) if ids else config
    gpu, ranks, place = placed.learner.device(-1), len(placed.learner.gpus) or 1, None
    if "TORCHELASTIC_RUN_ID" in os.environ:
        rank, ranks, local = (int(os.environ[key]) for key in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        if len(listed := placed.learner.gpus or range(local + 1)) <= local:
            raise KifumillError("learner.gpus has fewer devices than this node has ranks: add some")
        gpu, place = listed[local], Place(rank, ranks, "env://")
    require_learner(config, folder, gpu, ranks)
    return Job("learner", config, os.fspath(folder), gpu, gpus=ids, place=place)


def _learn(job: "Job") -> bool:
    """Returns whether a signal stopped it short of its steps."""
    if job.needs_ranks:
        from kifumill.launch.ranks import keep_ranks_going

        return keep_ranks_going(job, stop_on_signals())
    from kifumill.launch.learner import learn_here

    return learn_here(job)


def _print_summary(run: "RunFolder") -> None:
    from kifumill.monitor.status import held_out_comparison
    from kifumill_core.run.learner_history import read_learner_history
    from kifumill_core.run.models import latest_generation, model_record
    from kifumill_core.run.reports.learner import read_learner_report

    report, generation = read_learner_report(run), latest_generation(run)
    if report is None or generation is None:
        return
    print(f"step {report.step:,}, {report.samples:,} samples")
    if report.training:
        print(f"training loss: {report.training} (at first: {report.first_training})")
    if report.held_out:
        print(f"held-out loss: {held_out_comparison(report)}")
    if report.test:
        print(f"test accuracy: {report.test}")
    if model_record(run, generation).origin == "random":
        print("no trained model has been published")
        return
    print(f"newest model:  {run.model(generation)}")
    is_published = any(entry.step == report.step for entry in read_learner_history(run))
    if not is_published and (challenger := run.checkpoints / "challenger.onnx").exists():
        print(f"the learner's model has not won against it, and is {challenger}")
