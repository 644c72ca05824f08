"""The settings in a game's record: those it began with, and each change that it has spanned."""

from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from kifumill_core.config.implied import IMPLIED, stated_settings
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.records.game import Game
from kifumill_core.records.root_marks import RootMark


class Continuation(NamedTuple):
    """A saved game, with the threshold and the longest random opening that it began with."""

    game: Game
    resign_below: float
    random_plies: int


def settings_text(
    search: SearchSettings,
    selfplay: SelfPlaySettings,
    resign_below: float,
    mark: RootMark | None = None,
) -> str:
    """The JSON for a new game's `Game.settings`."""
    sections = {"search": search, "selfplay": selfplay}
    stated = {name: stated_settings(name, section) for name, section in sections.items()}
    opening = {"opening": mark} if mark else {}
    return msgspec.json.encode({**stated, "resign_below": resign_below, **opening}).decode()


def carry_on(game: Game, search: SearchSettings, selfplay: SelfPlaySettings) -> Continuation:
    """Prepare a saved game to be played on under these settings.

    It keeps its resignation threshold and its random opening. Every setting that differs from
    those it was last played with is added to its record's `changes`, with the ply.
    """
    record = msgspec.json.decode(game.settings)
    entries = [record, *record.get("changes", ())]
    change: dict[str, Any] = {}
    for name, section in (("search", search), ("selfplay", selfplay)):
        in_force = msgspec.to_builtins(type(section)()) | IMPLIED[name]
        for entry in entries:
            in_force |= entry.get(name, {})
        wanted = msgspec.to_builtins(section).items()
        if differences := {key: value for key, value in wanted if value != in_force[key]}:
            change[name] = differences
    threshold = [0.0, *(each["resign_below"] for each in entries if "resign_below" in each)][-1]
    if threshold and not selfplay.false_resignations:
        threshold = change["resign_below"] = 0.0
    if change:
        record["changes"] = [*entries[1:], {"ply": len(game), **change}]
        game = replace(game, settings=msgspec.json.encode(record).decode())
    random_plies = record.get("selfplay", {}).get("random_plies", selfplay.random_plies)
    return Continuation(game, threshold, random_plies)
