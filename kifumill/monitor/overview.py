"""All that `kifumill status` shows: the processes' reports, and what takes a little longer."""

import time
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from kifumill.monitor import alarms
from kifumill.monitor.alarms import Alarm
from kifumill.monitor.disk import DiskUse, read_disk_use
from kifumill.monitor.latest import known_decisions, latest_models, latest_standing
from kifumill.monitor.recent import RECENT_GAMES, RecentPlay, summarise_play
from kifumill.monitor.sampling import recent_games
from kifumill.monitor.settings import SettingChange, setting_changes
from kifumill.monitor.status import RunStatus, read_status
from kifumill_core.run.decisions import Decision
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import model_record
from kifumill_core.run.ratings import Doubling, Rating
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
    elo_zero: str = ""
    """The engine that has 0 Elo. Empty: the run's first model has."""
    doubling: Doubling | None = None
    """The latest that was measured."""
    decisions: list[Decision] = msgspec.field(default_factory=list)
    """All that steering has made, oldest first."""
    awaits_grown_network: bool = False
    """Whether the last decision was to grow, and a model of the smaller size still plays."""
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
        standing, decisions = latest_standing(run), known_decisions(run)
        in_force = _in_force(run, status, decisions)
        return Overview(
            **msgspec.structs.asdict(status),
            time=now,
            elo=standing.rating,
            elo_zero=standing.zero,
            doubling=standing.doubling,
            decisions=decisions,
            awaits_grown_network=in_force is not None and in_force.action == "grow",
            recent=self._recent,
            disk=read_disk_use(run),
            warnings=[
                *_alarms(run, status, self._recent, now, alarms.is_growing(status, in_force)),
                *alarms.plateau(standing.doubling, in_force),
            ],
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


def _in_force(run: RunFolder, status: RunStatus, decisions: list[Decision]) -> Decision | None:
    """The last decision, if the newest model is of the network that it judged."""
    if not decisions or status.generation is None:
        return None
    is_same = model_record(run, status.generation).lineage == decisions[-1].lineage
    return decisions[-1] if is_same else None


def _alarms(
    run: RunFolder, status: RunStatus, recent: RecentPlay, now: float, is_growing: bool
) -> Iterator[Alarm]:
    yield from alarms.failures(status, now)
    yield from alarms.lost_games(known_losses(run))
    yield from alarms.undelivered(status)
    yield from alarms.silent_workers(status, now)
    yield from _stale_workers(run, status, now)
    if not is_growing:
        yield from _overdue_model(run, status, now)
    yield from alarms.higher_precision(status)
    yield from alarms.failing_opponents(status)
    if not is_growing:
        yield from alarms.learner_behind(status)
    yield from alarms.repeated_games(recent)
    yield from alarms.lopsided(recent)


def _stale_workers(run: RunFolder, status: RunStatus, now: float) -> Iterator[Alarm]:
    if (newest := status.generation) is None:
        return
    in_play = {report.generation for report in status.playing if report.generation < newest}
    outdated = {generation: _age(run, generation + 1, now) for generation in in_play}
    yield from alarms.stale_workers(status, outdated)


def _overdue_model(run: RunFolder, status: RunStatus, now: float) -> Iterator[Alarm]:
    # If the newest came from elsewhere, the learner's pace says nothing of when the next is due.
    if (models := latest_models(run)) and models[-1].generation == status.generation:
        positions = [model.positions for model in models]
        yield from alarms.overdue_model(status, now - models[-1].time, positions)


def _age(run: RunFolder, generation: int, now: float) -> float:
    """Seconds since a model was published. For a deleted one, the next that is kept stands in."""
    for later in run.generations():
        with suppress(FileNotFoundError):
            if later >= generation:
                return now - run.model(later).stat().st_mtime
    return 0.0
