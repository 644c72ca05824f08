"""Which engines `selfplay.opponent` names, and which of a trainer's a worker may run."""

import re

from generator.matches.engines import LADDER, find_engine
from generator.matches.usi_client import EngineSpec
from kifumill_core.config import Config
from kifumill_core.config.play import SelfPlaySettings
from kifumill_core.system.errors import KifumillError, brief

_ENTRY = re.compile(r"""(?:"[^"]*"|'[^']*'|[^;])+""")


def own_opponents(selfplay: SelfPlaySettings) -> dict[str, EngineSpec]:
    """By name, for settings that this machine's user wrote. Raises KifumillError over a bad one."""
    try:
        return {name: _find(name, selfplay) for name in _wanted(selfplay)}
    except KifumillError as error:
        raise KifumillError(f"selfplay.opponent: {error}") from None


def allowed_opponents(asked: SelfPlaySettings, own: Config) -> tuple[dict[str, EngineSpec], str]:
    """Those of a trainer's opponents that `own` allows, and why another is left out, if one is.

    No text of the trainer's reaches a command line or an engine. Even an option can name a file to
    write, so a `usi:` engine's limit and options must be the worker's own as well.
    """
    engines, refusal = {}, ""
    for name in _wanted(asked):
        try:
            _require_leave(name, asked, own)
            engines[name] = _find(name, own.selfplay)
        except KifumillError as error:
            refusal = refusal or str(error)
    return engines, refusal


def _require_leave(name: str, asked: SelfPlaySettings, own: Config) -> None:
    ours = own.selfplay
    if name not in setting_entries(ours.opponent):
        if not (name in LADDER and own.worker.allow_ladder):
            raise KifumillError(
                f"the worker's own config does not allow the opponent {brief(name)!r}: "
                "name it in selfplay.opponent there too"
            )
    elif name not in LADDER and _orders(asked) != _orders(ours):
        raise KifumillError(
            "the worker's own config has another selfplay.opponent_go or opponent_options "
            "than its trainer's: make them the same"
        )


def _orders(selfplay: SelfPlaySettings) -> tuple[str, list[str]]:
    return selfplay.opponent_go.strip(), setting_entries(selfplay.opponent_options)


def _find(name: str, selfplay: SelfPlaySettings) -> EngineSpec:
    """A rung is the same everywhere, so it takes no limit or options."""
    return find_engine(name) if name in LADDER else find_engine(name, *_orders(selfplay))


def _wanted(selfplay: SelfPlaySettings) -> list[str]:
    return setting_entries(selfplay.opponent) if selfplay.opponent_share else []


def setting_entries(text: str) -> list[str]:
    """Parted by semicolons that are not in quotes."""
    return [entry for each in _ENTRY.findall(text) if (entry := each.strip())]
