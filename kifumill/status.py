"""A run's state, from the files that its processes keep. It works whether or not they are up."""

import time

import msgspec

from generator.worker_report import PLAYING, WorkerReport, parse_report
from kifumill_core.models import latest_generation
from kifumill_core.run_folder import RunFolder
from kifumill_core.store.reader import read_totals
from trainer.collector_report import read_collector_report
from trainer.learner_report import LearnerReport, read_learner_report

SILENT_SECONDS = 30.0
"""A process that has not reported for this long counts as gone."""
MOST_WORKER_LINES = 16


class WorkerStatus(msgspec.Struct, frozen=True):
    name: str
    last_contact: float
    """Unix time."""
    report: WorkerReport


class RunStatus(msgspec.Struct, frozen=True, kw_only=True):
    games: int
    positions: int
    generation: int | None
    """Of the newest model. None until there is one."""
    address: str | None = None
    """Where the collector serves. None while it does not."""
    paused: str = ""
    rejected_batches: int = 0
    workers: list[WorkerStatus] = []
    """Those in contact now."""
    silent_workers: list[WorkerStatus] = []
    """Those that fell silent without saying that they stop. The collector forgets in an hour."""
    learner: LearnerReport | None = None

    @property
    def playing(self) -> list[WorkerReport]:
        return [worker.report for worker in self.workers if worker.report.state == PLAYING]

    def headline(self) -> str:
        model = "no model yet" if self.generation is None else f"model {self.generation}"
        return f"{self.games:,} games, {self.positions:,} positions, {model}"

    @property
    def positions_per_second(self) -> float:
        return sum(report.positions_per_second for report in self.playing)

    def trainer_rows(self) -> list[tuple[str, str]]:
        collector = f"serving on {self.address}" if self.address else "not running"
        if self.paused:
            collector = f"paused: {self.paused}"
        if self.rejected_batches:
            collector += f", {self.rejected_batches:,} batches rejected"
        rows = [("run", self.headline()), ("collector", collector)]
        if self.learner is not None:
            rows += _learner_rows(self.learner)
        return rows

    def workforce(self) -> str:
        count = f"{len(self.playing)} of {len(self.workers) + len(self.silent_workers)}"
        return f"{count} playing, {self.positions_per_second:,.0f} positions/s"

    def rows(self) -> list[tuple[str, str]]:
        """Labels and texts for people. Workers that are not playing come first."""
        rows = self.trainer_rows()
        if len(self.workers) > 1:
            rows.append(("workers", self.workforce()))
        workers = sorted(self.workers, key=lambda each: (each.report.state == PLAYING, each.name))
        rows += [("worker", f"{each.name}: {each.report}") for each in workers[:MOST_WORKER_LINES]]
        return rows


def read_status(run: RunFolder, since: float = 0.0) -> RunStatus:
    """A process that last reported before `since` (Unix time) counts as gone."""
    totals, collector, learner = (
        read_totals(run),
        read_collector_report(run),
        read_learner_report(run),
    )
    since = max(since, time.time() - SILENT_SECONDS)
    if learner is not None and learner.updated < since:
        learner.state = "stopped"
    status = RunStatus(
        games=totals.games,
        positions=totals.positions,
        generation=latest_generation(run),
        rejected_batches=collector.rejected_batches if collector else 0,
        learner=learner,
    )
    if collector is None or not collector.serving or collector.time < since:
        return status
    known = [
        WorkerStatus(contact.name, contact.last_contact, parse_report(contact.report))
        for contact in collector.workers
    ]
    gone = [worker for worker in known if worker.last_contact < since]
    return msgspec.structs.replace(
        status,
        address=collector.address,
        paused=collector.paused,
        workers=[worker for worker in known if worker.last_contact >= since],
        silent_workers=[worker for worker in gone if worker.report.state != "stopped"],
    )


def printable(text: str) -> str:
    """Names come from the network, so nothing in them may steer a terminal or reorder a page."""
    return "".join(character if character.isprintable() else "?" for character in text)


def as_lines(rows: list[tuple[str, str]]) -> str:
    width = max(len(label) for label, _ in rows) + 2
    return "\n".join(printable(label.ljust(width) + text) for label, text in rows)


def _learner_rows(learner: LearnerReport) -> list[tuple[str, str]]:
    state = f"{learner.state} ({learner.message})" if learner.message else learner.state
    rows = [("learner", f"{state}, step {learner.step:,}, window {learner.window:,} positions")]
    if learner.training is not None:
        held_out = f"; held out: {learner.held_out}" if learner.held_out else ""
        rows.append(("loss", f"{learner.training}{held_out}"))
    return rows
