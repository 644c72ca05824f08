"""What a side's name on the command line stands for."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from generator.matches.engines import LADDER, find_engine, is_engine
from generator.matches.referee import MoveQueue, Reply
from generator.matches.usi_client import EngineSpec
from kifumill_core.config import Config
from kifumill_core.run.models import find_model
from kifumill_core.system.errors import KifumillError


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
    if is_engine(name):
        return Side(name, config, engine=find_engine(name, go, options))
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
