"""All that `kifumill status` shows: the processes' reports, and what takes a little longer."""

import time
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from kifumill.monitor import alarms
from kifumill.monitor.alarms import Alarm
from kifumill.monitor.disk import DiskUse, read_disk_use
from kifumill.monitor.latest import latest_models, latest_rating
from kifumill.monitor.recent import RECENT_GAMES, RecentPlay, summarise_play
from kifumill.monitor.sampling import recent_games
from kifumill.monitor.settings import SettingChange, setting_changes
from kifumill.monitor.status import RunStatus, read_status
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.ratings import Rating
from kifumill_core.run.settings_history import SettingsHistory, Values, read_settings_history
from kifumill_core.store.reader import known_losses
from kifumill_core.system.errors import KifumillError

REFRESH_SECONDS = 1.0
SAMPLE_SECONDS = 15.0
PATIENCE_SECONDS = 3.0
"""How long a report that looks old is watched, in case it is only our clock that differs."""


class Overview(RunStatus, frozen=True, kw_only=True):
    """What `status --json` prints."""

    time: float
    """Unix time of reading."""
    elo: Rating | None
    recent: RecentPlay
    disk: DiskUse
    warnings: list[Alarm]
    settings: Values = msgspec.field(default_factory=dict)
    """Those in force, by `section.key`. Empty if no start has recorded any."""
    setting_changes: list[SettingChange] = msgspec.field(default_factory=list)


class OverviewReader:
    """For reading again and again. It decodes the latest games only now and then."""

    def __init__(self, run: RunFolder, patience: float = 0.0) -> None:
        self._run, self._patience = run, patience
        self._recent, self._sampled_games, self._next_sample = RecentPlay(), 0, 0.0

    def read(self) -> Overview:
        """The run as it is now."""
        run, status = self._run, read_status(self._run, patience=self._patience)
        history, now = _settings_history(run), time.time()
        if status.games != self._sampled_games and time.monotonic() >= self._next_sample:
            self._recent = summarise_play(recent_games(run, RECENT_GAMES))
            self._sampled_games, self._next_sample = status.games, time.monotonic() + SAMPLE_SECONDS
        return Overview(
            **msgspec.structs.asdict(status),
            time=now,
            elo=latest_rating(run),
            recent=self._recent,
            disk=read_disk_use(run),
            warnings=list(_alarms(run, status, self._recent, now)),
            settings=history.in_force(),
            setting_changes=setting_changes(history),
        )


def read_overview(run: RunFolder) -> Overview:
    """One reading."""
    return OverviewReader(run, PATIENCE_SECONDS).read()


def follow_overview(run: RunFolder) -> Iterator[Overview]:
    """A reading every second, without end."""
    reader = OverviewReader(run, PATIENCE_SECONDS)
    while True:
        yield reader.read()
        time.sleep(REFRESH_SECONDS)


def _settings_history(run: RunFolder) -> SettingsHistory:
    """Empty if it is damaged, which the next start reports."""
    try:
        return read_settings_history(run)
    except KifumillError:
        return SettingsHistory()


def _alarms(run: RunFolder, status: RunStatus, recent: RecentPlay, now: float) -> Iterator[Alarm]:
    yield from alarms.failures(status, now)
    yield from alarms.lost_games(known_losses(run))
    yield from alarms.undelivered(status)
    yield from alarms.silent_workers(status, now)
    yield from _model_alarms(run, status, now)
    yield from alarms.higher_precision(status)
    yield from alarms.failing_opponents(status)
    yield from alarms.learner_behind(status)
    yield from alarms.repeated_games(recent)
    yield from alarms.lopsided(recent)


def _model_alarms(run: RunFolder, status: RunStatus, now: float) -> Iterator[Alarm]:
    if (newest := status.generation) is None:
        return
    in_play = {report.generation for report in status.playing if report.generation < newest}
    outdated = {generation: _age(run, generation + 1, now) for generation in in_play}
    yield from alarms.stale_workers(status, outdated)
    # If the newest came from elsewhere, the learner's pace says nothing of when the next is due.
    if (models := latest_models(run)) and models[-1].generation == newest:
        positions = [model.positions for model in models]
        yield from alarms.overdue_model(status, now - models[-1].time, positions)


def _age(run: RunFolder, generation: int, now: float) -> float:
    """Seconds since a model was published. For a deleted one, the next that is kept stands in."""
    for later in run.generations():
        with suppress(FileNotFoundError):
            if later >= generation:
                return now - run.model(later).stat().st_mtime
    return 0.0
