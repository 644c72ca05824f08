"""What made a run: the settings in force, and every change to them.

RUN/history/settings.json is the record. RUN/config.toml is written from it, for people to read and
edit, and a config.toml that is replaced is kept as RUN/history/config-N.toml.
"""

import itertools
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from kifumill_core.config import Config
from kifumill_core.config.loading import by_section, read_config_file
from kifumill_core.config.schema import SETTINGS, as_toml
from kifumill_core.run.folder import RunFolder
from kifumill_core.system.errors import KifumillError, is_disk_full
from kifumill_core.system.files import wait_for_lock, write_atomic
from kifumill_core.system.text import as_text
from kifumill_core.system.versioned_json import read_stored, write_stored

SETTINGS_FORMAT = 1

Command = Literal["run", "trainer", "generate", "train", "learner"]
Value = bool | int | float | str | list[bool | int | float | str | list[int]]
Values = dict[str, Value]
"""By `section.key`."""

MODULE_KEYS = ("network.module", "network.module_arguments")
"""What the learner imports and calls. An argument can name code too, as in dlshogi's factory."""

_LEARNING = ("network.", "learner.", "steering.")
_SECTIONS_USED = {
    "generate": ("search.", "selfplay.", "worker.", "evaluator.", "storage."),
    "train": _LEARNING,
    "learner": _LEARNING,
}
_HEADING = (
    f"# This run's settings in force (format {SETTINGS_FORMAT}). A start with no config takes them,"
    " with your edits.\n# A start with other settings rewrites it, and keeps it in history/.\n\n"
)

log = logging.getLogger(__name__)


class Naming(msgspec.Struct, frozen=True):
    """The user who gave the run's `usi:` opponents, and the folder in which they were given."""

    user: int
    folder: str = ""
    """Empty if it is not known."""


class Start(msgspec.Struct, frozen=True, kw_only=True):
    """A command's first start in the run, or one with other settings than those in force."""

    time: float
    """Unix time."""
    command: str
    games: int
    """The games that the run held at this start."""
    generation: int | None
    settings: Values
    """The settings that differed from those in force. The first start has them all."""
    lasting: bool = True
    """False if its settings held for it alone: it was refused, or a `generate` beside a trainer."""
    earlier_naming: Naming | None = None
    """What the history's `naming` goes back to if this start is refused."""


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
    naming: Naming | None = None
    """Who gave the `usi:` opponents. If None, the owner of the run's files is taken to have."""
    others_modules: tuple[str, ...] = ()
    """Values of `MODULE_KEYS`, as TOML, that came from another user and were not named again."""

    def has_started(self, *commands: Command) -> bool:
        """Whether any of these commands has been recorded."""
        return any(start.command in commands for start in self.starts)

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
    history = read_stored(run.settings_history, SettingsHistory, SETTINGS_FORMAT, remedy)
    return history or SettingsHistory()


def settings_in_force(run: RunFolder) -> tuple[SettingsHistory, Values]:
    """The history, and its settings with whatever a user has since edited in RUN/config.toml."""
    with ExitStack() as stack:
        with suppress(FileNotFoundError):  # a start that is under way must finish both files
            stack.enter_context(wait_for_lock(_lock_path(run), shared=True, mode="rb"))
        history = read_settings_history(run)
        values = history.in_force()
        if run.config.exists() and run.config.read_bytes() != _config_text(values):
            values |= read_config_file(run.config)
    return history, values


def other_owner(run: RunFolder) -> int | None:
    """The id of another user who owns the run, or a file or folder that holds its settings."""
    history = run.settings_history
    for path in (run.path, run.path / "run.json", history.parent, history, run.config):
        with suppress(FileNotFoundError):
            if (owner := path.stat().st_uid) != os.geteuid():
                return owner
    return None


def has_trainer(run: RunFolder, history: SettingsHistory) -> bool:
    """Whether `run` or `trainer` has ever started here, even before settings were recorded."""
    return history.has_started("run", "trainer") or run.has_had_collector


def decides(command: Command, key: str, config: Config, history: SettingsHistory) -> bool:
    """Whether a start of this command with this config works by the setting, and so records it."""
    is_launchers = key in ("learner.enabled", "learner.essential")
    if command in _SECTIONS_USED:
        return key.startswith(_SECTIONS_USED[command]) and not is_launchers
    learns_apart = not config.learner.enabled and history.has_started("learner")
    return is_launchers or not (learns_apart and key.startswith(_LEARNING))


def imports_module(command: Command, config: Config) -> bool:
    """Whether a start of this command with this config runs the code of `network.module`."""
    has_learner = command in ("train", "learner") or (
        command != "generate" and config.learner.enabled
    )
    return has_learner and bool(config.network.module)


def config_values(config: Config) -> Values:
    """Every setting by `section.key`, as the history stores it."""
    tables = msgspec.to_builtins(config).items()
    return {f"{name}.{key}": _storable(table[key]) for name, table in tables for key in table}


def unusual(values: Values) -> Values:
    """The values that are not their setting's default."""
    defaults = config_values(Config())
    return {key: value for key, value in values.items() if value != defaults.get(key)}


def remember_settings(run: RunFolder, config: Config, command: Command, games: int) -> Start | None:
    """Record the settings that a command starts with, and warn of each that has changed.

    `games` is the number that the run has stored so far. Returns the entry, if it made one.
    """
    with _recording(run):
        return _remember(run, config, command, games)
    return None


@contextmanager
def withdrawn_if_refused(
    run: RunFolder, start: Start | None, has_worked: Callable[[], bool]
) -> Iterator[None]:
    """A start that is refused before it has worked must not leave its mistake to the next one."""
    try:
        yield
    except KifumillError:
        if start and start.lasting and not has_worked():
            with _recording(run):
                _withdraw(run, start)
        raise


@contextmanager
def _recording(run: RunFolder) -> Iterator[None]:
    """Holds the lock on the history. A full disk ends the body, with a warning."""
    try:
        run.settings_history.parent.mkdir(exist_ok=True)
        with wait_for_lock(_lock_path(run)):
            yield
    except OSError as error:
        if not is_disk_full(error):
            raise
        log.warning("the disk is full, so this start's settings are not recorded in %s", run.path)


def _withdraw(run: RunFolder, start: Start) -> None:
    old = read_settings_history(run)
    if old.starts[-1:] == (start,):  # if it is not the last, a later start has built on it
        starts = (*old.starts[:-1], msgspec.structs.replace(start, lasting=False))
        history = msgspec.structs.replace(old, starts=starts, naming=start.earlier_naming)
        _write_config(run, history.in_force())
        write_stored(run.settings_history, history)
        if _changes(history.in_force(), start.settings):
            log.warning("this start was refused, so %s keeps its earlier settings", run.path)


def _remember(run: RunFolder, config: Config, command: Command, games: int) -> Start | None:
    old, values = read_settings_history(run), config_values(config)
    before = old.in_force()
    if _keeps_its_learner(before, config):
        values["learner.backend"] = before["learner.backend"]
    new = {
        key: value
        for key, value in values.items()
        if key not in before or (value != before[key] and decides(command, key, config, old))
    }
    lasting = not (command == "generate" and has_trainer(run, old))
    changes = _changes(before, new)
    for change in changes:
        scope = "" if lasting else ", for these games only"
        log.warning("this start changes %s%s", change, scope)
    starts, start, owner = old.starts, None, other_owner(run)
    naming = old.naming if owner is None else Naming(owner)  # the files are about to become ours
    if new or not old.has_started(command):
        start = Start(
            time=time.time(),
            command=command,
            games=games,
            generation=max(run.generations(), default=None),
            settings=new,
            lasting=lasting,
            earlier_naming=naming,
        )
        starts = (*starts, start)
    if lasting and decides(command, "selfplay.opponent", config, old):
        has_commands = "usi:" in config.selfplay.opponent
        naming = Naming(os.geteuid(), as_text(str(Path.cwd()))) if has_commands else None
    others = set(old.others_modules)
    if owner is not None:
        others |= _module_values(before) | _module_values(values)
    if imports_module(command, config):
        others -= _module_values(values)
    history = SettingsHistory(starts=starts, naming=naming, others_modules=tuple(sorted(others)))
    # config.toml is written first. A start prefers it to the record, so it must never be stale.
    kept = _write_config(run, history.in_force()) if lasting else None
    if history != old:
        write_stored(run.settings_history, history)
    if kept and changes:
        log.warning("to go back to the earlier settings, start with the config %s", kept)
    elif kept:
        log.warning("%s now holds the settings in force: its old text is %s", run.config, kept)
    return start


def _module_values(values: Values) -> set[str]:
    return {as_toml(values[key]) for key in MODULE_KEYS if values.get(key)}


def _keeps_its_learner(before: Values, config: Config) -> bool:
    """Whether "auto" comes to the back end that is in force, so that it is no change.

    A new `start_from` may be another program's network, which only the learner finds out.
    """
    learner = config.learner
    return (
        learner.backend == "auto"
        and not config.network.module
        and before.get("learner.backend") == learner.framework()
        and before.get("learner.start_from", "") == as_text(learner.start_from)
    )


def _changes(before: Values, new: Values) -> list[Change]:
    return [Change(key, before[key], value) for key, value in new.items() if key in before]


def _write_config(run: RunFolder, values: Values) -> Path | None:
    """Returns where the file that it replaces is kept, which may be the user's own."""
    text, kept = _config_text(values), None
    if run.config.exists():
        if (old := run.config.read_bytes()) == text:
            return None
        names = (f"config-{number}.toml" for number in itertools.count(1))
        paths = (run.settings_history.with_name(name) for name in names)
        kept = next(path for path in paths if not path.exists())
        write_atomic(kept, old)
    write_atomic(run.config, text)
    return kept


def _config_text(values: Values) -> bytes:
    """Defaults are written too, since a later version may have others."""
    known = {key: values[key] for key in SETTINGS if key in values}
    return _HEADING.encode() + msgspec.toml.encode(by_section(known))


def _storable(value: Value | tuple[int, ...]) -> Value:
    if isinstance(value, str):
        return as_text(value)
    return list(value) if isinstance(value, tuple) else value


def _lock_path(run: RunFolder) -> Path:
    return run.settings_history.with_suffix(".lock")
