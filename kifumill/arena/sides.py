"""What a side's name on the command line stands for."""

import os
import random
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from generator.matches.referee import MoveQueue, Reply
from generator.matches.usi_client import EngineSpec
from kifumill_core.config import Config
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import latest_generation
from kifumill_core.system.errors import KifumillError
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


@dataclass(frozen=True)
class Side:
    """A model, an engine, or with neither the random mover."""

    name: str
    config: Config
    model: Path | None = None
    engine: EngineSpec | None = None


class RandomPlayer:
    """Plays any legal move, drawn by the game's seed and the ply."""

    def play(self, queue: MoveQueue) -> None:
        while game := queue.take():
            draws = random.Random(game.seed + len(game.position.move_codes))
            queue.replies.put(Reply(game, draws.choice(game.position.legal_codes())))


def find_side(name: str, config: Config, go: str = "", options: Sequence[str] = ()) -> Side:
    """`go` and `options` (NAME=VALUE) are for an engine."""
    if name in LADDER or name.startswith("usi:"):
        spec = _installed(LADDER[name]) if name in LADDER else _from_command(name)
        spec = replace(spec, go=go or spec.go, options=spec.options | dict(map(_option, options)))
        return Side(name, config, engine=spec)
    if go or options:
        raise KifumillError(f"{name} is no engine, so it takes no --go or --option: use --set")
    if name == "random":
        return Side(name, config)
    if not Path(name).exists():
        raise KifumillError(
            f"{name} does not exist: give an ONNX file, a run folder, usi:COMMAND, "
            f"or one of random, {', '.join(LADDER)}"
        )
    model = find_model(Path(name))
    return Side(str(model), config, model=model)


def find_model(path: Path) -> Path:
    """A run folder stands for its latest model."""
    if not path.is_dir():
        return path
    run = RunFolder.open(path)
    if (generation := latest_generation(run)) is None:
        raise KifumillError(f"{path} has no model yet: train it first, or give an ONNX file")
    return run.model(generation)


def _installed(spec: EngineSpec) -> EngineSpec:
    program, *arguments = spec.command
    found = shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), "/usr/games"]))
    if found is None:
        raise KifumillError(f"{program} is not installed: apt install {_DEBIAN_PACKAGES[program]}")
    return replace(spec, command=(found, *arguments))


def _from_command(name: str) -> EngineSpec:
    try:
        program, *arguments = shlex.split(name.removeprefix("usi:"))
    except ValueError:
        raise KifumillError(f"{name} holds no whole command: write usi:'PROGRAM ARGS'") from None
    return EngineSpec(
        (str(expand_home(program, "usi")), *arguments), "btime 0 wtime 0 byoyomi 1000"
    )


def _option(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise KifumillError(f"the engine option {text!r} has no value: write NAME=VALUE")
    return name.strip(), value.strip()
