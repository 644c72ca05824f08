"""`generate` as a user sees it: a progress bar on a terminal, and a closing summary."""

from contextlib import nullcontext
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from generator.generate import Generation, Tally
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
    generation = Generation(config, folder, gpu, model)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    bar = Progress(*columns, console=console, transient=True)
    task = bar.add_task("", total=games)

    def show(tally: Tally) -> None:
        rate = f"{tally.report.positions_per_second:,.0f} positions/s"
        bar.update(task, completed=tally.games + tally.repeats, description=rate)

    with bar if console else nullcontext():
        generation.play(games, seed, stop_on_signals(), show)
    tally = generation.tally
    print(
        f"{tally.games:,} games with {tally.positions:,} positions stored in "
        f"{generation.run.shards} ({tally.report.mean_positions_per_second:,.0f} positions/s, "
        f"batch fill {tally.report.mean_batch_fill:.0%}, {tally.report.device})"
    )
    if tally.repeats:
        print(f"{tally.repeats:,} more were there already: for new games, change --seed")
    return tally.games + tally.repeats == games
