"""The players on the command line, each with the options that are meant for it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from generator.matches.engines import is_engine
from generator.search.settings import at_full_strength
from kifumill_core.config import Config
from kifumill_core.config.loading import load_config
from kifumill_core.run.settings_history import config_values
from kifumill_core.system.errors import KifumillError, brief

_FOR_ONE = re.compile(r"(\d{1,9}):(.*)", re.S)
_EVERYONE = 0


class Entry(NamedTuple):
    """One player's argument. Nothing has been looked for on disk yet."""

    place: int
    """On the command line, from 1."""
    given: str
    config: Config
    go: str
    options: list[str]
    own: list[str]
    """What it alone was given, in short, for its name."""


def read_entries(
    players: Sequence[str],
    config_file: Path | None,
    overrides: Sequence[str],
    limits: Sequence[str],
    options: Sequence[str],
) -> tuple[Config, list[Entry]]:
    """The shared config, and the entries. A value that begins with N: is the Nth player's alone."""
    _check_players(players)
    settings, limit, option = (
        _by_place(flag, values, len(players))
        for flag, values in (("--set", overrides), ("--go", limits), ("--option", options))
    )
    if (limit[_EVERYONE] or option[_EVERYONE]) and not any(map(_is_command, players)):
        raise KifumillError("--go and --option are for usi: engines: put N: first for player N")
    shared, entries = load_config(config_file, settings[_EVERYONE]), []
    for place, given in enumerate(players, 1):
        if settings[place] and (is_engine(given) or given == "random"):
            raise KifumillError(f"player {place} is no model, so it takes no --set: remove that")
        config = load_config(config_file, settings[_EVERYONE] + settings[place])
        if config.selfplay.max_plies != shared.selfplay.max_plies:
            raise KifumillError("selfplay.max_plies holds for all players: --set it without N:")
        places = (_EVERYONE, place) if _is_command(given) else (place,)
        *_, go = "", *(value for each in places for value in limit[each])
        its_options = [value for each in places for value in option[each]]
        own = [*(each.partition(".")[2] for each in settings[place]), *limit[place], *option[place]]
        entries.append(Entry(place, given, config, go, its_options, own))
    return shared, entries


def strength_settings(config: Config) -> dict[str, Any]:
    """By `section.key`, the settings on which the results depend, and not only the speed."""
    values = config_values(replace(config, search=at_full_strength(config.search)))
    others = "evaluator.precision", "selfplay.max_plies"
    return {key: values[key] for key in values if key.startswith("search.") or key in others}


def _check_players(players: Sequence[str]) -> None:
    for name in players:
        if name.endswith(".toml") and not _is_command(name):
            raise KifumillError(f"{brief(name)} is no player: give a config with --config")
    if len(players) < 2:
        raise KifumillError(
            "a tournament needs two players or more: name them all, also to add one to --save"
        )


def _is_command(player: str) -> bool:
    """A rung of the ladder is an engine too, but keeps the limit that makes it that rung."""
    return player.startswith("usi:")


def _by_place(flag: str, values: Sequence[str], players: int) -> list[list[str]]:
    places: list[list[str]] = [[] for _ in range(players + 1)]
    for value in values:
        if not (found := _FOR_ONE.fullmatch(value)):
            places[_EVERYONE].append(value)
        elif 1 <= int(found[1]) <= players:
            places[int(found[1])].append(found[2])
        else:
            raise KifumillError(f"{flag} {brief(value)} is for no player: count 1 to {players}")
    return places
