"""RUN/status/launcher.json: the children that keep dying. It stays when the run has ended."""

from collections.abc import Sequence

import msgspec

from kifumill_core.run.folder import RunFolder
from kifumill_core.system.versioned_json import read_stored, write_stored

TROUBLES_FORMAT = 1


class Trouble(msgspec.Struct, frozen=True):
    """A child that keeps dying, in words for the user."""

    child: str
    message: str
    saved_step: int | None = None
    """For the learner, the checkpoint that it does not get beyond."""


class _Report(msgspec.Struct):
    format: int
    troubles: list[Trouble]


def write_troubles(run: RunFolder, troubles: Sequence[Trouble]) -> None:
    """Replace the report. With no troubles, it is deleted."""
    if troubles:
        report = _Report(TROUBLES_FORMAT, list(troubles))
        write_stored(run.launcher_report, report, durable=False)
    else:
        run.launcher_report.unlink(missing_ok=True)


def read_troubles(run: RunFolder) -> list[Trouble]:
    """A learner's trouble is over once any learner has saved another step, as `train` may."""
    report = read_stored(run.launcher_report, _Report, TROUBLES_FORMAT)
    return [
        trouble
        for trouble in (report.troubles if report else [])
        if trouble.saved_step is None or trouble.saved_step == run.saved_step()
    ]
