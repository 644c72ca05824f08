"""What the collector tells `kifumill status`, through RUN/status/collector.json."""

import socket
import time
from typing import Literal, NamedTuple

import msgspec

from kifumill_core.run.folder import RunFolder
from kifumill_core.run.reports.worker import WorkerReport
from kifumill_core.system.files import is_locked, write_atomic
from kifumill_core.system.versioned_json import read_stored

REPORT_FORMAT = 1
SILENT_SECONDS = 30.0
_SPARE_BYTES = 1024
"""Spaces at the end of the report: room to say why nothing is stored, once the disk is full."""


class WorkerContact(msgspec.Struct):
    """What the collector knows of one worker."""

    name: str
    last_contact: float = 0.0
    """Unix time."""
    games: int = 0
    """Stored since the collector started, as are the positions."""
    positions: int = 0
    report: WorkerReport = msgspec.field(default_factory=WorkerReport)
    """What the worker last said of itself."""


class CollectorReport(msgspec.Struct):
    """The collector's state and counts. A batch here is a game batch."""

    format: int = REPORT_FORMAT
    time: float = 0.0
    """Unix time of writing. A collector that was killed leaves `serving` true."""
    serving: bool = False
    address: str = ""
    host: str = ""
    generation: int | None = None
    paused: str = ""
    """Why nothing can be stored just now."""

    # Over the whole run:
    games: int = 0
    positions: int = 0
    rejected_batches: int = 0
    """Less those that have since come whole."""
    missing_batches: int = 0
    """Acknowledged once but no longer in the run, as after a restore from a backup."""

    # Since the collector started:
    new_positions: int = 0
    new_trainable: int = 0
    """Those of the new positions that can be trained on."""
    duplicate_batches: int = 0
    refused_connections: int = 0
    """Turned away for want of descriptors."""
    malformed_messages: int = 0
    refusals: int = 0
    """Attempts with a wrong protocol version, run or key."""
    workers: list[WorkerContact] = []


class Sighting(NamedTuple):
    """What another process can tell of the collector."""

    state: Literal["serving", "silent", "stopped"]
    """A silent collector is alive but writes no report: it is starting, suspended or hung."""
    report: CollectorReport | None
    """The last that was written, with its times on our clock."""
    clock_lag: float = 0.0
    """Seconds by which the collector's clock is behind ours, where that is enough to matter."""


def write_collector_report(run: RunFolder, report: CollectorReport) -> None:
    """On a full disk it overwrites the last report, with as many workers as fit in that."""
    path, data = run.collector_report, msgspec.json.encode(report)
    try:
        write_atomic(path, data + b" " * _SPARE_BYTES, durable=False)
    except OSError:
        room, workers = path.stat().st_size, report.workers
        while len(data) > room and workers:
            workers = workers[: len(workers) * 7 // 8]
            data = msgspec.json.encode(msgspec.structs.replace(report, workers=workers))
        with path.open("r+b") as file:
            file.write(data.ljust(room))


def read_collector_report(run: RunFolder) -> CollectorReport | None:
    """None if there is none, or it is damaged."""
    for _ in range(2):  # the first look may catch it being overwritten
        if report := read_stored(run.collector_report, CollectorReport, REPORT_FORMAT):
            return report
    return None


def sight_collector(run: RunFolder, patience: float = 3.0) -> Sighting:
    """Whether the collector lives, by its lock, and whether it serves, by its report.

    An old report under a held lock comes from a hung collector or from another clock. Only a new
    report tells which, and that is awaited for up to `patience` seconds.
    """
    report, locked = read_collector_report(run), is_locked(run.collector_lock)
    if report is None or not report.serving:
        return Sighting("silent" if locked else "stopped", report)
    is_fresh = abs(time.time() - report.time) < SILENT_SECONDS
    if not locked:  # some file systems show a lock on its own node only
        elsewhere = report.host != socket.gethostname()
        return Sighting("serving" if is_fresh and elsewhere else "stopped", report)
    if abs(time.time() - report.time) < SILENT_SECONDS / 3:
        return Sighting("serving", report)
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        time.sleep(0.1)
        if (newer := read_collector_report(run)) and newer.time != report.time:
            lag = time.time() - newer.time
            newer.time += lag
            for contact in newer.workers:
                contact.last_contact += lag
            return Sighting("serving" if newer.serving else "stopped", newer, lag)
    return Sighting("serving" if is_fresh else "silent", report)
