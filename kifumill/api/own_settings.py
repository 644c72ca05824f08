"""The settings that a command starts with in a run: the run's own or a config's, then `--set`.

It loads NumPy only for a run with no record of its settings, since `generate` must first learn
from the settings how many threads NumPy may have.
"""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from kifumill_core.config import Config
from kifumill_core.config.loading import (
    check_setting,
    config_from,
    default_config_path,
    read_config_file,
    read_overrides,
)
from kifumill_core.config.schema import SETTINGS
from kifumill_core.run.command_lines import (
    COMMAND_KEYS,
    OPPONENT,
    refuse_others_module,
    vouched_for,
)
from kifumill_core.run.folder import RunFolder, numbered
from kifumill_core.run.retention import RETENTION_KEYS, refuse_deletions
from kifumill_core.run.settings_history import (
    Command,
    SettingsHistory,
    Values,
    decides,
    imports_module,
    read_settings_history,
    settings_in_force,
)
from kifumill_core.system.errors import KifumillError, brief

_BLOCK = "network.block"
_FOR_ONE_START = ("delivery.insecure",)
"""Not taken from the run: `insecure` is meant for one address, and a start may bind another."""
_READ_AT_EVERY_START = ("selfplay.openings", "learner.test_file", "delivery.keys")
_WHILE_FINE_TUNING = {
    "learner.learning_rate": "learner.fine_tuning_rate",
    "learner.warmup_steps": "learner.fine_tuning_warmup_steps",
}

log = logging.getLogger(__name__)


def config_for(
    command: Command, folder: Path, config_file: Path | None, overrides: Sequence[str] | None
) -> Config:
    """The config for this start. It writes nothing, and `folder` need not be a run yet.

    Raises KifumillError if it would delete stored work, or run stored code, unasked.
    """
    run, named = RunFolder(folder, id=""), read_overrides(overrides)
    if (folder / "run.json").exists():
        run = RunFolder.open(folder)
    elif not run.config.exists():  # a user may have written one for the run to begin with
        return config_from(_with_set(read_config_file(config_file or default_config_path()), named))
    if config_file is None:
        history, values = _own_values(run, named)
    else:
        history, values = read_settings_history(run), read_config_file(config_file)
        if _BLOCK not in named and not _is_stored_in(run, config_file):
            values = _with_own_block(run, history, values)
    values = _with_set(values, named)
    config = config_from(values)
    if decides(command, OPPONENT, config, history) and _is_stored_in(run, config_file):
        values = vouched_for(run, history, values, named)
    if imports_module(command, config) and _is_stored_in(run, config_file):
        refuse_others_module(run, history, values, named)
    # A trainer prunes the inbox's models even when a learner apart decides how many are kept.
    for key, value in history.in_force().items():
        if key in RETENTION_KEYS and not (key in named or decides(command, key, config, history)):
            values[key] = check_setting(key, value, _origin(run), run.path)
    config = config_from(values)
    refuse_deletions(run, history, command, config, named)
    if config.network.first_model not in ("", history.in_force().get("network.first_model")):
        from trainer.learner.descent import check_first_model

        check_first_model(run, config)
    if config_file is None:
        used = (key for key in _READ_AT_EVERY_START if decides(command, key, config, history))
        _require_files(run, {key: values.get(key, "") for key in used if key not in named})
    return config


def _with_set(values: Values, named: Values) -> Values:
    """A size or a rate that is given by `--set` is meant for this run.

    So the network keeps that size, and the rate holds even if the run is fine-tuning.
    """
    if named.keys() & {"network.blocks", "network.channels"}:
        values = values | {"steering.sizes": []}
    if not (values | named).get("learner.start_from"):
        return values | named
    implied = {twin: named[key] for key, twin in _WHILE_FINE_TUNING.items() if key in named}
    return values | implied | named


def _with_own_block(run: RunFolder, history: SettingsHistory, values: Values) -> Values:
    """A config's kind of block is for new networks, so one config serves runs of both kinds."""
    default = Config().network.block
    own = history.in_force().get(_BLOCK, default)
    if not numbered(run.checkpoints, ".npz") or values.get(_BLOCK, default) == own:
        return values
    log.warning("%s keeps its %s network: the config's %s is for new runs", run.path, own, _BLOCK)
    return values | {_BLOCK: own}


def _own_values(run: RunFolder, named: Values) -> tuple[SettingsHistory, Values]:
    history, values = settings_in_force(run)
    if not values and run.generations():
        values = _shown_values(run, named)
    elif not values:  # it has not begun
        values = read_config_file(default_config_path())
    if unknown := next((key for key in values if key not in SETTINGS), None):
        raise KifumillError(
            f"{run.path} has the setting {brief(unknown)!r}, which this kifumill does not know: "
            "upgrade it, or give a config"
        )
    taken = (key for key in values if key not in named and key not in _FOR_ONE_START)
    return history, {key: check_setting(key, values[key], _origin(run), run.path) for key in taken}


def _shown_values(run: RunFolder, named: Values) -> Values:
    from kifumill.monitor.shown_settings import shown_learning, shown_network, shown_play

    values = shown_play(run) | shown_network(run) | shown_learning(run, config_from(named).learner)
    if values:
        log.warning(
            "%s has no record of its settings: it goes on with the search, network, learning rate "
            "and batch size that its games and models show, and with defaults for the rest",
            run.path,
        )
    return {key: value for key, value in values.items() if key not in COMMAND_KEYS}


def _is_stored_in(run: RunFolder, config_file: Path | None) -> bool:
    """Whether the settings come from the run: no config was given, or one in the run's folder."""
    if config_file is None:
        return True
    places = (config_file.parent.resolve(), config_file.resolve())
    return any(place.is_relative_to(run.path.resolve()) for place in places)


def _require_files(run: RunFolder, paths: Values) -> None:
    for key, path in paths.items():
        if path and not os.access(str(path), os.F_OK):
            raise KifumillError(
                f"the {key} of {run.path} is {path}, which is not there: put it back, "
                f"or give --set {key}=PATH"
            )


def _origin(run: RunFolder) -> str:
    return f"the settings of {run.path}"
