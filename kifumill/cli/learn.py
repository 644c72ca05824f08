"""`kifumill train`, `learner` and `test`."""

import os
import sys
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

_MOST_EPOCHS = 1_000_000

LearnerGpus = Annotated[
    str | None,
    typer.Option(metavar="IDS", help="Visible GPUs, as in 0,1. Default: learner.gpus or .gpu."),
]


@commands.command()
def train(
    folder: RunDir,
    config_file: RunConfigFile = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Further minibatches to learn.")
    ] = None,
    epochs: Annotated[
        float | None,
        typer.Option(
            metavar="N",
            help="Passes over the data in all, with a learning rate that anneals to their end."
            " Default, without --steps: the run's own.",
        ),
    ] = None,
    data: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Learn from this hcpe, hcpe3 or PSV. May be repeated. Default: the run's own.",
        ),
    ] = None,
    score_scale: ScoreScale = None,
    fit_scale: Annotated[
        bool | None,
        typer.Option(
            "--fit-scale/--no-fit-scale",
            help="Fit each file's score scale to its results. Default: as the run last did, or no.",
            show_default=False,
        ),
    ] = None,
    gpus: LearnerGpus = None,
    gpu: EachGpu = None,
    overrides: Overrides = None,
) -> None:
    """Learn from the games that a run holds, or from files, and publish the model."""
    exit_on_signals(INTERRUPTED)
    from kifumill.launch.goals import goal_of
    from kifumill.monitor.boards import showing_learner
    from kifumill_core.run.folder import RunFolder
    from kifumill_core.run.training_files import (
        FITTED_SCALE,
        choose_files,
        refuse_scale,
        trying_files,
    )
    from kifumill_core.store.reader import read_totals

    job = _learner_job("train", folder, config_file, gpu_list(gpus, gpu, ""), overrides)
    scale, epochs = _asked_scale(score_scale, fit_scale), _asked_epochs(folder, epochs, steps)
    if not data and not (folder / "run.json").exists():
        refuse_scale(scale)
    run = RunFolder.create(folder) if data else RunFolder.open(folder)
    resumes = config_file is None
    files = choose_files(run, data or [], scale, resumes, has_games=read_totals(run).games > 0)
    if fit_scale is False and files.score_scale == FITTED_SCALE:
        files = files._replace(score_scale=None)
    job = msgspec.structs.replace(
        job, steps=steps or sys.maxsize, data=files.paths, score_scale=files.score_scale
    )
    with (
        trying_files(run, files, goal_of(run, files, epochs)) if job.leads else nullcontext(),
        showing_learner(run, job.leads and job.config.monitor.tensorboard),
    ):
        is_cut_short = _learn(job)
    if job.leads:
        _print_summary(run)
        if is_cut_short:
            work = f"all {steps:,} steps" if steps else "the epochs"
            print(f"stopped before {work} were done: the next train goes on from here")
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


def _asked_scale(score_scale: float | None, fit_scale: bool | None) -> float | None:
    from kifumill_core.formats.scores import given_scale
    from kifumill_core.run.training_files import FITTED_SCALE

    if fit_scale and score_scale is not None:
        raise KifumillError("--fit-scale and --score-scale both set the scale: leave one out")
    return FITTED_SCALE if fit_scale else given_scale(score_scale)


def _asked_epochs(folder: Path, epochs: float | None, steps: int | None) -> float | None:
    """Those given, or with no steps either the run's own."""
    from kifumill_core.run.folder import RunFolder
    from kifumill_core.run.training_files import read_job

    if epochs is not None and not 0 < epochs <= _MOST_EPOCHS:
        raise KifumillError(f"--epochs {epochs:g}: give a number above 0, up to {_MOST_EPOCHS:,}")
    if epochs or steps:
        return epochs
    if (folder / "run.json").exists():
        for asked in read_job(RunFolder.open(folder)):
            if asked and asked.epochs:
                return asked.epochs
    raise KifumillError(f"{folder} has no epochs to go on with: give --epochs or --steps")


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
    from kifumill_core.run.training_files import read_job

    report, generation = read_learner_report(run), latest_generation(run)
    if report is None or generation is None:
        return
    print(f"step {report.step:,}, {report.samples:,} samples")
    if (schedule := read_job(run)[1]) and report.samples >= schedule.first_sample:
        end = ": done. Raise --epochs to train on" * schedule.is_done(report.samples)
        print(f"epoch {schedule.epochs_done(report.samples):.2f} of {schedule.epochs:g}{end}")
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
