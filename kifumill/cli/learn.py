"""`kifumill train`."""

from typing import Annotated

import typer

from kifumill.cli.options import ConfigFile, Overrides, RunDir, one_gpu

commands = typer.Typer()


@commands.command()
def train(
    folder: RunDir,
    steps: Annotated[int, typer.Option(metavar="N", min=1, help="Further minibatches to learn.")],
    config_file: ConfigFile = None,
    gpu: Annotated[int | None, one_gpu("A visible GPU's index. Default: learner.gpu.")] = None,
    overrides: Overrides = None,
) -> None:
    """Learn from the games that a run holds, with no workers, and publish the model."""
    from kifumill.arena.gating import gating_match
    from kifumill.machine.install import require_learner
    from kifumill_core.config.loading import load_config
    from kifumill_core.run.folder import RunFolder
    from kifumill_core.run.learner_report import read_learner_report
    from kifumill_core.run.models import latest_generation
    from kifumill_core.system.logs import start_logging
    from kifumill_core.system.signals import exit_on_signals, stop_on_signals

    start_logging()
    config, run = load_config(config_file, overrides), RunFolder.open(folder)
    device = config.learner.device(-1) if gpu is None else gpu
    require_learner(config.learner, device)
    exit_on_signals()
    from trainer.learner.loop import run_learner

    stop = stop_on_signals()
    run_learner(run, config, device, stop, steps, gating_match(config, device, stop))
    report, generation = read_learner_report(run), latest_generation(run)
    if report is None or generation is None:
        return
    print(f"step {report.step:,}, {report.samples:,} samples")
    if report.training:
        print(f"training loss: {report.training} (at first: {report.first_training})")
    if report.held_out:
        print(f"held-out loss: {report.held_out} (untrained: {report.first_held_out})")
    print(f"newest model:  {run.model(generation)}")
