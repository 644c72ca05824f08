"""What an engine's name stands for: a rung of the ladder, or `usi:COMMAND`."""

import os
import shlex
import shutil
from collections.abc import Iterable
from dataclasses import replace

from generator.matches.usi_client import EngineSpec
from kifumill_core.system.errors import KifumillError, brief
from kifumill_core.system.text import expand_home

_DEBIAN_PACKAGES = {"fairy-stockfish": "fairy-stockfish", "gpsusi": "gpsshogi"}


def _fairy(nodes: int, skill: int = 20) -> EngineSpec:
    return EngineSpec(("fairy-stockfish",), f"nodes {nodes}", {"Skill Level": str(skill)})


def _gps(depth: int) -> EngineSpec:
    """gpsusi crashes on `go nodes` and `go depth`, so an option ends its search."""
    options = {"BookDepth": "0", "LimitDepth": str(depth)}
    return EngineSpec(("gpsusi", "-N", "1"), "btime 0 wtime 0 byoyomi 30000", options)


LADDER = {
    "fairy-skill-minus20": _fairy(1000, skill=-20),
    "fairy-skill0": _fairy(1000, skill=0),
    "fairy-300": _fairy(300),
    "fairy-1000": _fairy(1000),
    "gps-1": _gps(1),
    "gps-2": _gps(2),
    "gps-3": _gps(3),
}
"""From weak to strong."""


def is_engine(name: str) -> bool:
    """Whether `find_engine` knows this kind of name."""
    return name in LADDER or name.startswith("usi:")


def find_engine(name: str, go: str = "", options: Iterable[str] = ()) -> EngineSpec:
    """How to run the engine. `go` replaces its limit, and `options` are NAME=VALUE."""
    if not is_engine(name):
        raise KifumillError(
            f"{brief(name)} is no engine: give usi:COMMAND, or one of {', '.join(LADDER)}"
        )
    spec = _installed(LADDER[name]) if name in LADDER else _from_command(name)
    return replace(spec, go=go or spec.go, options=spec.options | dict(map(_option, options)))


def _installed(spec: EngineSpec) -> EngineSpec:
    program, *arguments = spec.command
    found = shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), "/usr/games"]))
    if found is None:
        raise KifumillError(f"{program} is not installed: apt install {_DEBIAN_PACKAGES[program]}")
    return replace(spec, command=(found, *arguments), is_installed=True)


def _from_command(name: str) -> EngineSpec:
    try:
        program, *arguments = shlex.split(name.removeprefix("usi:"))
    except ValueError:
        raise KifumillError(f"{name} holds no whole command: write usi:'PROGRAM ARGS'") from None
    if program.startswith("~"):  # no other becomes a Path, which would lose the ./ of ./engine
        program = str(expand_home(program, "usi"))
    return EngineSpec((program, *arguments), "btime 0 wtime 0 byoyomi 1000")


def _option(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise KifumillError(f"the engine option {text!r} has no value: write NAME=VALUE")
    return name.strip(), value.strip()
