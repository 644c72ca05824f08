"""What a side's name on the command line stands for."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from generator.matches.engines import LADDER, find_engine, is_engine
from generator.matches.referee import MoveQueue, Reply
from generator.matches.usi_client import EngineSpec
from kifumill_core.config import Config
from kifumill_core.network.onnx.model_file import Model, model_sha256
from kifumill_core.network.onnx.trial import read_model_to_play
from kifumill_core.run.models import find_model
from kifumill_core.system.errors import KifumillError


@dataclass(frozen=True)
class Side:
    """A model, an engine, or with neither the random mover."""

    name: str
    config: Config
    model: Path | None = None
    engine: EngineSpec | None = None
    sha256: str = ""
    """The model's `model_sha256`, if it has been checked already and must not have changed."""

    def read_model(self) -> Model:
        """Checked, for an evaluator."""
        assert self.model
        if self.sha256 and self.model.is_file():
            whole = self.model.read_bytes()
            if model_sha256(whole) == self.sha256:
                return whole
        model, _ = read_model_to_play(self.model)
        if self.sha256 and model_sha256(model) != self.sha256:
            raise KifumillError(f"{self.model} has changed since it was checked: restore it")
        return model


class RandomPlayer:
    """Plays any legal move, drawn by the game's seed and the ply."""

    def play(self, queue: MoveQueue) -> None:
        while game := queue.take():
            draws = random.Random(game.seed + len(game.position.move_codes))
            queue.replies.put(Reply(game, draws.choice(game.position.legal_codes())))


def looks_like_side(name: str) -> bool:
    """Whether an argument in a config's place is more likely one more player."""
    return is_engine(name) or name == "random" or name.endswith(".onnx") or Path(name).is_dir()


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
