"""A setting that deletes stored work may be tightened only by `--set`, and never by a config."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple, cast

from kifumill_core.config import Config
from kifumill_core.config.schema import as_toml
from kifumill_core.run.folder import RunFolder, numbered
from kifumill_core.run.settings_history import (
    Command,
    SettingsHistory,
    config_values,
    decides,
    has_trainer,
)
from kifumill_core.system.errors import KifumillError


class _Limit(NamedTuple):
    """One setting of how much is kept. 0 keeps everything."""

    key: str
    things: str
    held: Callable[[RunFolder], list[float]]
    """The size, in the setting's unit, of each thing that it may come to delete. Oldest first."""


def _checkpoints(run: RunFolder) -> list[float]:
    return [1.0 for _ in numbered(run.checkpoints, ".npz")]


def _models(run: RunFolder) -> list[float]:
    later = run.generations()[1:]
    return [1.0 for each in later if not run.model(each).with_suffix(".keep").exists()]


def _shards(run: RunFolder) -> list[float]:
    sizes = []
    for path in sorted(run.shards.glob("*.kms")):
        with suppress(FileNotFoundError):  # a live trainer has just deleted it
            sizes.append(path.stat().st_size / 2**30)
    return sizes


_LIMITS = (
    _Limit("learner.keep_checkpoints", "checkpoints", _checkpoints),
    _Limit("learner.keep_models", "models", _models),
    _Limit("storage.keep_gb", "games", _shards),
)
RETENTION_KEYS = tuple(limit.key for limit in _LIMITS)


def refuse_deletions(
    run: RunFolder,
    history: SettingsHistory,
    command: Command,
    config: Config,
    named: Collection[str],
) -> None:
    """Raise if this start would delete work that the run keeps, by a setting that is not `named`.

    That is so if it tightens a limit on something that the run holds, even if the deletion comes
    later. Where the run's own limit is not known, it is so if the run holds more than the new one.
    """
    if command == "generate" and has_trainer(run, history):
        return  # it deletes nothing there
    values, in_force = config_values(config), history.in_force()
    things, to_delete, to_keep = [], [], []
    for limit in _LIMITS:
        new = cast(float, values[limit.key])
        if not new or limit.key in named or not decides(command, limit.key, config, history):
            continue
        old = in_force.get(limit.key)
        if isinstance(old, int | float) and new < (old or math.inf) and any(limit.held(run)):
            enough = old
        elif not _is_known(limit.key, history) and _is_over(limit, held := limit.held(run), new):
            enough = len(held) if limit.things == "checkpoints" else 0
        else:
            continue
        things.append(limit.things)
        to_delete.append(f"--set {limit.key}={as_toml(new)}")
        to_keep.append(f"--set {limit.key}={as_toml(enough)}")
    if things:
        raise KifumillError(
            f"these settings would delete {' and '.join(things)} that {run.path} has kept: give "
            f"{' '.join(to_keep)} to go on keeping them, or {' '.join(to_delete)} to delete them"
        )


def _is_known(key: str, history: SettingsHistory) -> bool:
    """Whether a command that works by the setting has recorded it. Any other records a default."""
    in_force, has_launched = history.in_force(), history.has_started("run", "trainer")
    if key not in in_force:
        return False
    if key == "storage.keep_gb":
        return has_launched or history.has_started("generate")
    learns = key == "learner.keep_models" or in_force.get("learner.enabled") is not False
    return history.has_started("train", "learner") or (has_launched and learns)


def _is_over(limit: _Limit, held: list[float], most: float) -> bool:
    """The newest shard has grown since the limit was last applied, so it does not count."""
    return sum(held[:-1] if limit.things == "games" else held) > most
