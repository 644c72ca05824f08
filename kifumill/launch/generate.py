"""`generate` as a user sees it: a progress bar on a terminal, and a closing summary."""

from contextlib import nullcontext
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from generator.generate import GenerateJob, GenerateTotals
from kifumill.launch.progress import terminal_console
from kifumill_core.config import Config
from kifumill_core.system.signals import stop_on_signals


def generate_with_progress(
    config: Config,
    folder: Path,
    gpu: int,
    model: Path | None,
    games: int,
    seed: int | None,
    quiet: bool,
) -> bool:
    """Returns whether all the games were played."""
    console = terminal_console(quiet)
    job = GenerateJob(config, folder, gpu, model)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    bar = Progress(*columns, console=console, transient=True)
    task = bar.add_task("", total=games)

    def show(totals: GenerateTotals) -> None:
        rate = f"{totals.report.positions_per_second:,.0f} positions/s"
        bar.update(task, completed=totals.games + totals.repeats, description=rate)

    with bar if console else nullcontext():
        job.play(games, seed, stop_on_signals(), show)
    totals = job.totals
    print(
        f"{totals.games:,} games with {totals.positions:,} positions stored in "
        f"{job.run.shards} ({totals.report.mean_positions_per_second:,.0f} positions/s, "
        f"batch fill {totals.report.mean_batch_fill:.0%}, {totals.report.device})"
    )
    if totals.repeats:
        print(f"{totals.repeats:,} more were there already: for new games, change --seed")
    return totals.games + totals.repeats == games
