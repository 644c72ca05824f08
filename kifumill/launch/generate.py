"""`generate` as a user sees it: a progress bar on a terminal, and a closing summary."""

from pathlib import Path

from generator.generate import GenerateJob, GenerateTotals
from kifumill.launch.progress import terminal_console
from kifumill_core.config import Config
from kifumill_core.system.progress import progress_bar
from kifumill_core.system.signals import stop_on_signals

_LINE_SECONDS = 60.0
_STEPS = 10**9


def generate_with_progress(
    config: Config,
    folder: Path,
    gpu: int,
    model: Path | None,
    *,
    games: int | None,
    positions: int | None,
    part: tuple[int, int],
    seed: int | None,
    quiet: bool,
) -> bool:
    """Play as `GenerateJob.play` does. False if a signal stopped it early."""
    console = terminal_console(quiet)
    job = GenerateJob(config, folder, gpu, model)
    with progress_bar("generating", _LINE_SECONDS, console) as bar:

        def show(totals: GenerateTotals) -> None:
            note = f"{totals.games:,} games, {totals.report.positions_per_second:,.0f} positions/s"
            bar(round(totals.share_done * _STEPS), _STEPS, note)

        job.play(games, seed, stop_on_signals(), show, positions=positions, part=part)
    _summarise(job.totals, job.run.shards, " in this part" if part[1] > 1 else "")
    return job.totals.is_complete


def _summarise(totals: GenerateTotals, shards: Path, scope: str) -> None:
    report = totals.report
    print(
        f"{totals.games:,} games with {totals.positions:,} positions stored in {shards} "
        f"({report.mean_positions_per_second:,.0f} positions/s, "
        f"batch fill {report.mean_batch_fill:.0%}, {report.device})\n"
        f"{totals.trainable:,} of those positions are trainable"
    )
    if report.against_engines:
        print(report.against_engines)
    if report.opponent_games_missed:
        print("The engines did not keep up with their share: raise worker.opponent_processes")
    if totals.repeats:
        print(f"{totals.repeats:,} more games were there already: for new ones, change --seed")
    if totals.roots_left is not None:
        print(f"{totals.roots_left:,} start positions are left{scope}")
    if totals.roots_with_workers:
        print(
            f"{totals.roots_with_workers:,} more are with a trainer's workers, which may play them"
        )
