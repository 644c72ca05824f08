"""What made a run: the settings in force, and every change to them.

RUN/history/settings.json is the record. RUN/config.toml is written from it, as a config to start
with, and a config.toml that is replaced is kept as RUN/history/config-N.toml.
"""

import fcntl
import itertools
import logging
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from kifumill_core.config import Config
from kifumill_core.config.schema import SETTINGS, as_toml
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import latest_generation
from kifumill_core.system.errors import is_disk_full
from kifumill_core.system.files import write_atomic
from kifumill_core.system.text import as_text
from kifumill_core.system.versioned_json import read_stored, write_stored

SETTINGS_FORMAT = 1

Command = Literal["run", "trainer", "generate", "train"]
Value = bool | int | float | str | list[int | list[int]]
Values = dict[str, Value]
"""By `section.key`."""

_SECTIONS_USED = {
    "generate": ("search.", "selfplay.", "worker.", "evaluator.", "storage."),
    "train": ("network.", "learner."),
}
_HEADING = (
    f"# This run's settings in force (format {SETTINGS_FORMAT}). To go on with them, give this file"
    " as the config.\n# A start with other settings rewrites it, and keeps it in history/.\n"
)

log = logging.getLogger(__name__)


class Start(msgspec.Struct, frozen=True, kw_only=True):
    """A command that brought other settings than those in force."""

    time: float
    """Unix time."""
    command: str
    games: int
    """That the run held by then."""
    generation: int | None
    settings: Values
    """Those that differed. The first start has them all."""
    lasting: bool = True
    """False for a `generate` in a trainer's run, whose settings held for its own games only."""


class Change(NamedTuple):
    """One setting that a start has changed."""

    key: str
    old: Value
    new: Value

    def __str__(self) -> str:
        return f"{self.key} from {as_toml(self.old)} to {as_toml(self.new)}"


class SettingsHistory(msgspec.Struct, frozen=True):
    """Every start that changed a setting, oldest first."""

    format: int = SETTINGS_FORMAT
    starts: tuple[Start, ...] = ()

    def in_force(self) -> Values:
        """Empty if no start has been recorded."""
        lasting = (start.settings for start in self.starts if start.lasting)
        return {key: value for settings in lasting for key, value in settings.items()}

    def changes(self) -> list[tuple[Start, list[Change]]]:
        """Oldest first. A setting's first value is no change."""
        found, values = [], Values()
        for start in self.starts:
            if changes := _changes(values, start.settings):
                found.append((start, changes))
            if start.lasting:
                values |= start.settings
        return found


def read_settings_history(run: RunFolder) -> SettingsHistory:
    """Empty if the run has none. Raises KifumillError if it is damaged."""
    remedy = "restore it, or delete it to begin a new history"
    history = read_stored(_history_path(run), SettingsHistory, SETTINGS_FORMAT, remedy)
    return history or SettingsHistory()


def config_values(config: Config) -> Values:
    """Every setting by `section.key`, as the history stores it."""
    tables = msgspec.to_builtins(config)
    values = {f"{part}.{key}": tables[part][key] for part in tables for key in tables[part]}
    return {key: _storable(value) for key, value in values.items()}


def unusual(values: Values) -> Values:
    """Those that are not their setting's default."""
    defaults = config_values(Config())
    return {key: value for key, value in values.items() if value != defaults.get(key)}


def remember_settings(run: RunFolder, config: Config, command: Command, games: int) -> None:
    """Record the settings that a command starts with, and warn of each that has changed.

    `games` is the number that the run has stored so far.
    """
    try:
        _history_path(run).parent.mkdir(exist_ok=True)
        with _history_path(run).with_suffix(".lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            _remember(run, config, command, games)
    except OSError as error:
        if not is_disk_full(error):
            raise
        log.warning("the disk is full, so this start's settings are not recorded in %s", run.path)


def _remember(run: RunFolder, config: Config, command: Command, games: int) -> None:
    history, values = read_settings_history(run), config_values(config)
    before = history.in_force()
    if _keeps_its_learner(before, config):
        values["learner.backend"] = before["learner.backend"]
    new = {
        key: value
        for key, value in values.items()
        if key not in before or (value != before[key] and _uses(command, key))
    }
    has_trainer = any(start.command not in _SECTIONS_USED for start in history.starts)
    lasting = not (command == "generate" and has_trainer)
    changes = _changes(before, new)
    for change in changes:
        scope = "" if lasting else ", for these games only"
        log.warning("this start changes %s%s", change, scope)
    is_first_trainer = not has_trainer and command not in _SECTIONS_USED
    if new or is_first_trainer:
        start = Start(
            time=time.time(),
            command=command,
            games=games,
            generation=latest_generation(run),
            settings=new,
            lasting=lasting,
        )
        history = SettingsHistory(starts=(*history.starts, start))
        write_stored(_history_path(run), history)
    if lasting and (kept := _write_config(run, history.in_force())):
        if changes:
            log.warning("to go back to the earlier settings, start with the config %s", kept)
        else:
            log.warning("%s now holds the settings in force: its old text is %s", run.config, kept)


def _keeps_its_learner(before: Values, config: Config) -> bool:
    """Whether "auto" comes to the back end that is in force, so that it is no change.

    A new `start_from` may be another program's network, which only the learner finds out.
    """
    learner = config.learner
    return (
        learner.backend == "auto"
        and before.get("learner.backend") == learner.framework()
        and before.get("learner.start_from", "") == as_text(learner.start_from)
    )


def _uses(command: Command, key: str) -> bool:
    return command not in _SECTIONS_USED or (
        key.startswith(_SECTIONS_USED[command])
        and key not in ("learner.enabled", "learner.essential")
    )


def _changes(before: Values, new: Values) -> list[Change]:
    return [Change(key, before[key], value) for key, value in new.items() if key in before]


def _write_config(run: RunFolder, values: Values) -> Path | None:
    """Returns where the file that it replaces is kept, which may be the user's own."""
    text, kept = "".join(_toml_lines(values)).encode(), None
    if run.config.exists():
        if (old := run.config.read_bytes()) == text:
            return None
        names = (f"config-{number}.toml" for number in itertools.count(1))
        paths = (_history_path(run).with_name(name) for name in names)
        kept = next(path for path in paths if not path.exists())
        write_atomic(kept, old)
    write_atomic(run.config, text)
    return kept


def _toml_lines(values: Values) -> Iterable[str]:
    """Defaults are written too, since a later version may have others."""
    yield _HEADING
    known = (key for key in SETTINGS if key in values)
    for section, keys in itertools.groupby(known, lambda key: key.partition(".")[0]):
        yield f"\n[{section}]\n"
        yield from (f"{key.partition('.')[2]} = {as_toml(values[key])}\n" for key in keys)


def _storable(value: Value | tuple[int, ...]) -> Value:
    if isinstance(value, str):
        return as_text(value)
    return list(value) if isinstance(value, tuple) else value


def _history_path(run: RunFolder) -> Path:
    return run.path / "history" / "settings.json"
