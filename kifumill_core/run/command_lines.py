"""Which of a run's stored command lines and modules may be run without being named again."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from kifumill_core.config.schema import as_toml
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.settings_history import MODULE_KEYS, SettingsHistory, Values, other_owner
from kifumill_core.system.errors import KifumillError, brief

OPPONENT = "selfplay.opponent"
COMMAND_KEYS = (OPPONENT, "selfplay.opponent_go", "selfplay.opponent_options")
"""Text that is run, or sent to an engine. An engine's option can name a file to read or write."""

_WORD = re.compile(r""""([^"]*)"|'([^']*)'|([^\s;='"]+)""")


def vouched_for(
    run: RunFolder, history: SettingsHistory, values: Values, named: Collection[str]
) -> Values:
    """`values`, which come from the run unless they are `named`, as this user may run them.

    Raises KifumillError over another user's command line, or one that means other files here.
    """
    stored = [key for key in COMMAND_KEYS if values.get(key) and key not in named]
    naming = history.naming
    is_ours = other_owner(run) is None and (naming is None or naming.user == os.geteuid())
    if "usi:" not in str(values.get(OPPONENT, "")):
        return values if is_ours else values | dict.fromkeys(set(stored) - {OPPONENT}, "")
    if stored and not is_ours:
        shown = ", ".join(f"{key} = {brief(as_toml(values[key]), 200)}" for key in stored)
        raise KifumillError(
            f"{run.path} has another user's settings, so its engine is not started ({shown}): "
            f"name each again with --set, or give --set {OPPONENT}= to play without it"
        )
    if naming and naming.folder:
        for key in stored:
            if path := _left_behind(str(values[key]), Path(naming.folder)):
                raise KifumillError(
                    f"the run's {key} names {brief(path)} in {naming.folder}: start from that "
                    f"folder, or give --set {key} with full paths"
                )
    return values


def refuse_others_module(
    run: RunFolder, history: SettingsHistory, values: Values, named: Collection[str]
) -> None:
    """Raise if another user may have chosen the module, or its arguments, that are not `named`."""
    is_ours = other_owner(run) is None
    stored = {key: as_toml(values[key]) for key in MODULE_KEYS if values.get(key)}
    shown = ", ".join(
        f"{key} = {brief(text, 200)}"
        for key, text in stored.items()
        if key not in named and (not is_ours or text in history.others_modules)
    )
    if shown:
        raise KifumillError(
            f"{run.path} has another user's settings, so its module is not imported ({shown}): "
            "if you trust that code, name each again with --set"
        )


def _left_behind(text: str, folder: Path) -> str | None:
    """A word that names a file from `folder`, and another file or none from the current folder."""
    for found in _WORD.finditer(text.replace("usi:", " ")):
        word = found[1] or found[2] or found[3]
        there = word and os.access(folder / word, os.F_OK)
        if there and os.path.realpath(folder / word) != os.path.realpath(word):
            return word
    return None
