"""The settings in a game's record: those it began with, and each change that it has spanned."""

from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.records.game import Game


class Continuation(NamedTuple):
    game: Game
    resign_below: float
    random_plies: int


def settings_text(search: SearchSettings, selfplay: SelfPlaySettings, resign_below: float) -> str:
    settings = {"search": search, "selfplay": selfplay, "resign_below": resign_below}
    return msgspec.json.encode(settings).decode()


def carry_on(game: Game, search: SearchSettings, selfplay: SelfPlaySettings) -> Continuation:
    """A saved game keeps its threshold and its opening, and notes what else is now different."""
    record = msgspec.json.decode(game.settings)
    entries = [record, *record.get("changes", ())]
    change: dict[str, Any] = {}
    for name, section in (("search", search), ("selfplay", selfplay)):
        in_force = msgspec.to_builtins(type(section)())  # a record may predate a setting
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
