"""A run's state, from the files that its processes keep. It works whether or not they are up."""

import time
from typing import Literal

import msgspec

from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import latest_generation
from kifumill_core.run.reports.collector import Sighting, WorkerContact, sight_collector
from kifumill_core.run.reports.launcher import Trouble, read_troubles
from kifumill_core.run.reports.learner import LearnerReport, read_learner_report
from kifumill_core.run.reports.worker import PLAYING, WorkerReport
from kifumill_core.store.reader import read_totals
from kifumill_core.system.files import is_locked
from kifumill_core.system.text import printable

SILENT_SECONDS = 30.0
"""A process that has not reported for this long counts as gone."""
MOST_WORKER_LINES = 16


class RunStatus(msgspec.Struct, frozen=True, kw_only=True):
    """What a run's processes report. A batch here is a game batch."""

    games: int
    positions: int
    generation: int | None
    """Of the newest model. None until there is one."""
    address: str | None = None
    """Where the collector serves. None while it does not."""
    collector: Literal["serving", "silent", "stopped"] = "stopped"
    """A silent one is alive but does not report: it is starting, suspended or hung."""
    paused: str = ""
    rejected_batches: int = 0
    missing_batches: int = 0
    """Acknowledged once, but no longer in the run."""
    refused_connections: int = 0
    workers: list[WorkerContact] = []
    """Those in contact now."""
    silent_workers: list[WorkerContact] = []
    """Those that fell silent without saying that they stop. They are listed for an hour."""
    learner: LearnerReport | None = None
    troubles: list[Trouble] = []
    """The last launcher's children that kept dying."""

    @property
    def playing(self) -> list[WorkerReport]:
        return [worker.report for worker in self.workers if worker.report.state == PLAYING]

    def headline(self) -> str:
        """The games, the positions and the newest model, in a few words."""
        model = "no model yet" if self.generation is None else f"model {self.generation}"
        return f"{self.games:,} games, {self.positions:,} positions, {model}"

    @property
    def positions_per_second(self) -> float:
        return sum(report.positions_per_second for report in self.playing)

    def trainer_rows(self) -> list[tuple[str, str]]:
        """Labels and texts for the run, the collector and the learner."""
        rows = [("run", self.headline()), ("collector", self._collector_text())]
        if self.learner is not None:
            rows += _learner_rows(self.learner)
        return rows

    def _collector_text(self) -> str:
        if self.paused:
            text = f"paused: {self.paused}"
        elif self.address:
            text = f"serving on {self.address}"
        elif self.collector == "silent":
            text = "running, but it does not report: it is starting, suspended or out of disk"
        else:
            text = "not running"
        counts = {"rejected": self.rejected_batches, "missing": self.missing_batches}
        return text + "".join(f", {n:,} batches {how}" for how, n in counts.items() if n)

    def workforce(self) -> str:
        """How many workers play, and how fast."""
        count = f"{len(self.playing)} of {len(self.workers) + len(self.silent_workers)}"
        return f"{count} playing, {self.positions_per_second:,.0f} positions/s"

    def rows(self) -> list[tuple[str, str]]:
        """Labels and texts for people. Workers that are not playing come first."""
        rows = self.trainer_rows()
        rows += [("warning", trouble.message) for trouble in self.troubles]
        if len(self.workers) > 1:
            rows.append(("workers", self.workforce()))
        workers = sorted(self.workers, key=lambda each: (each.report.state == PLAYING, each.name))
        rows += [("worker", f"{each.name}: {each.report}") for each in workers[:MOST_WORKER_LINES]]
        return rows


def read_status(run: RunFolder, since: float = 0.0, patience: float = 0.0) -> RunStatus:
    """A process that last reported before `since` (Unix time) counts as gone.

    `patience` is for a reader on another node, as in `sight_collector`.
    """
    sighting, totals = sight_collector(run, patience), read_totals(run)
    collector, heard_since = sighting.report, max(since, time.time() - SILENT_SECONDS)
    troubles = read_troubles(run)
    learner = _read_learner(run, sighting, heard_since)
    if learner is not None and any(trouble.child == "learner" for trouble in troubles):
        learner.state = "failing"  # a killed learner's last report says that all is well
    status = RunStatus(
        games=totals.games,
        positions=totals.positions,
        generation=latest_generation(run),
        collector="stopped" if sighting.state == "stopped" else "silent",
        rejected_batches=collector.rejected_batches if collector else 0,
        missing_batches=collector.missing_batches if collector else 0,
        learner=learner,
        troubles=troubles,
    )
    if collector is None or sighting.state != "serving" or collector.time < since:
        return status
    known = collector.workers
    gone = [worker for worker in known if worker.last_contact < heard_since]
    return msgspec.structs.replace(
        status,
        address=collector.address,
        collector="serving",
        paused=collector.paused,
        refused_connections=collector.refused_connections,
        workers=[worker for worker in known if worker.last_contact >= heard_since],
        silent_workers=[worker for worker in gone if worker.report.state != "stopped"],
    )


def _read_learner(run: RunFolder, collector: Sighting, since: float) -> LearnerReport | None:
    """The learner's report, on our clock. It shares a node, and so a clock, with the collector."""
    if (learner := read_learner_report(run)) is None:
        return None
    learner.updated += collector.clock_lag
    if learner.updated < since and learner.state != "stopped":
        is_overdue = learner.updated < time.time() - SILENT_SECONDS
        is_alive = is_overdue and is_locked(run.learner_lock)
        learner.state = "silent" if is_alive else "stopped"
    return learner


def held_out_comparison(report: LearnerReport) -> str:
    """The held-out losses, beside those of what the learner started from."""
    start = report.baseline if report.baseline == "untrained" else f"started from {report.baseline}"
    return f"{report.held_out_text} ({printable(start)}: {report.first_held_out})"


def as_lines(rows: list[tuple[str, str]]) -> str:
    """Labels and texts, in two columns."""
    width = max(len(label) for label, _ in rows) + 2
    return "\n".join(printable(label.ljust(width) + text) for label, text in rows)


def _learner_rows(learner: LearnerReport) -> list[tuple[str, str]]:
    state = f"{learner.state} ({learner.message})" if learner.message else learner.state
    text = f"{state}, step {learner.step:,}, window {learner.window:,} positions"
    if learner.wanted_per_position:
        text += f", {learner.samples_per_position:.1f} samples each"
    rows = [("learner", text)]
    if learner.training is not None:
        held_out = f"; held out: {learner.held_out_text}" if learner.held_out else ""
        rows.append(("loss", f"{learner.training}{held_out}"))
    if learner.test is not None:
        rows.append(("test accuracy", str(learner.test)))
    return rows
