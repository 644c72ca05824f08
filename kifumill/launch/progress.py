"""What the launcher shows: a live panel on a terminal, plain lines elsewhere, then a summary."""

import logging
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.text import Text

from kifumill.monitor.status import RunStatus, as_lines, held_out_comparison, read_status
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.reports.collector import read_collector_report
from kifumill_core.run.reports.worker import WorkerReport
from kifumill_core.system.logs import start_logging

REFRESH_SECONDS = 0.5

log = logging.getLogger(__name__)


class ConsoleLog(logging.Handler):
    """Log lines that scroll past above a live display."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else "dim"
        with suppress(OSError):
            self._console.print(Text(self.format(record), style), soft_wrap=True)


def terminal_console(quiet: bool) -> Console:
    """Start logging. The console counts as a terminal only if it is to hold a live display."""
    console = Console(stderr=True)
    live = console.is_interactive and not quiet
    start_logging(ConsoleLog(console) if live else None, quiet=quiet)
    return console if live else Console(stderr=True, force_terminal=False)


class RunDisplay:
    """Shows a run. Its clock starts once it serves, or with `waits_for_play` once it plays."""

    def __init__(self, quiet: bool, waits_for_play: bool) -> None:
        console = terminal_console(quiet)
        live = Live(console=console, auto_refresh=False, transient=True)
        self._live = live if console.is_terminal else None
        self._waits_for_play = waits_for_play
        self._began: float | None = None
        self._next_refresh = self._next_line = 0.0
        self._players: list[WorkerReport] = []

    @property
    def seconds(self) -> float:
        """Time at work, which leaves out loading and compiling."""
        return 0.0 if self._began is None else time.monotonic() - self._began

    @contextmanager
    def watching(self, run: RunFolder) -> Iterator[None]:
        """Show `run` meanwhile, at each `refresh`."""
        self._run, self._launched = run, time.time()
        self._first = read_status(run)
        if self._first.games:
            log.info("resuming %s: %s", run.path, self._first.headline())
        with self._live or nullcontext():
            yield

    def refresh(self) -> None:
        if (now := time.monotonic()) < self._next_refresh:
            return
        self._next_refresh = now + REFRESH_SECONDS
        with suppress(OSError):  # neither a lost terminal nor a slow file server ends a run
            self._show(read_status(self._run, since=self._launched), now)

    def _show(self, status: RunStatus, now: float) -> None:
        self._players = status.playing or self._players
        if self._began is None and (status.playing if self._waits_for_play else status.address):
            self._began, self._next_line = now, now + 10
        if self._live is not None:
            clock = "starting" if self._began is None else _clock(self.seconds)
            self._live.update(Text(as_lines([("time", clock), *status.rows()])), refresh=True)
        elif self._began is not None and now >= self._next_line:
            self._next_line = now + (10 if self.seconds < 300 else 60)
            log.info("%s", _one_line(status))

    def summarise(self, run: RunFolder) -> None:
        """Print the closing lines."""
        status = read_status(run)
        models = "none"
        if status.generation is not None:
            models = f"generation {status.generation} is {run.models / 'latest.onnx'}"
        games = f"{status.games:,} in {run.shards}, with {status.positions:,} positions"
        if self._first.games:
            games += f" ({status.games - self._first.games:,} games are new)"
        rows = [("time", _clock(self.seconds)), ("games", games), ("models", models)]
        if (collector := read_collector_report(run)) and collector.new_positions:
            share = f"{collector.new_trainable:,} of the {collector.new_positions:,} positions"
            rows.append(("trainable", f"{share} stored since the collector started"))
        if self._players:
            rate = sum(report.mean_positions_per_second for report in self._players)
            fill = statistics.fmean(report.mean_batch_fill for report in self._players)
            rows.append(("self-play", f"{rate:,.0f} positions/s, batch fill {fill:.0%}"))
        if (learner := status.learner) is not None and learner.training is not None:
            rows.append(("learner", f"{learner.step:,} steps, {learner.samples:,} samples"))
            rows.append(("training loss", f"{learner.first_training} -> {learner.training}"))
            if learner.held_out is not None:
                rows.append(("held-out loss", held_out_comparison(learner)))
        rows.append(("log", str(run.logs / "trainer.log")))
        with suppress(OSError):
            print(f"\n{as_lines(rows)}\n\nThe same command goes on from here.", flush=True)


def _one_line(status: RunStatus) -> str:
    rate = status.positions_per_second
    line = f"{status.headline()}; {len(status.playing)} playing, {rate:,.0f} positions/s"
    if (learner := status.learner) is not None and learner.training is not None:
        line += f"; step {learner.step:,}, loss: {learner.training}"
    line += "".join(f"; {trouble.message}" for trouble in status.troubles)
    return f"{line}; paused: {status.paused}" if status.paused else line


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
