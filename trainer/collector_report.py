"""What the collector tells `kifumill status`, through RUN/status/collector.json."""

import msgspec

from kifumill_core.files import write_atomic
from kifumill_core.run_folder import RunFolder

REPORT_FORMAT = 1


class WorkerContact(msgspec.Struct):
    name: str
    last_contact: float = 0.0
    """Unix time."""
    games: int = 0
    """Stored since the collector started, as are the positions."""
    positions: int = 0
    report: dict[str, float | int | str | bool | None] = {}
    """Whatever the worker last said of itself."""


class CollectorReport(msgspec.Struct):
    format: int = REPORT_FORMAT
    time: float = 0.0
    """Unix time of writing. A collector that was killed leaves `serving` true."""
    serving: bool = False
    address: str = ""
    generation: int | None = None
    paused: str = ""
    """Why nothing can be stored just now."""

    # Over the whole run:
    games: int = 0
    positions: int = 0
    rejected_batches: int = 0
    missing_batches: int = 0
    """Acknowledged once but no longer in the run, as after a restore from a backup."""

    # Since the collector started:
    duplicate_batches: int = 0
    malformed_messages: int = 0
    refusals: int = 0
    """Attempts with a wrong protocol version, run or key."""
    workers: list[WorkerContact] = []


def write_collector_report(run: RunFolder, report: CollectorReport) -> None:
    write_atomic(run.status / "collector.json", msgspec.json.encode(report), durable=False)


def read_collector_report(run: RunFolder) -> CollectorReport | None:
    try:
        data = (run.status / "collector.json").read_bytes()
        return msgspec.json.decode(data, type=CollectorReport)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return None
