"""The engine that `--model usi:COMMAND` names, and what a mark says of it."""

import hashlib
import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from generator.matches.engines import find_engine
from generator.matches.opponent_choice import setting_entries
from generator.matches.usi_client import EngineSpec
from kifumill.data.stamps import shown
from kifumill_core.config.play import SelfPlaySettings
from kifumill_core.system.errors import KifumillError, brief

DEFAULT_GO = "nodes 1000"
_NO_LIMITS = {"infinite", "ponder", "mate"}
_KNOWLEDGE = (".onnx", ".nnue", ".bin", ".py", ".sh")
"""The endings of files that make an engine what it is. Others, such as its log, may change."""


def choose_engine(
    models: Sequence[str], go: str | None, selfplay: SelfPlaySettings
) -> EngineSpec | None:
    """None if the `--model`s are networks. The options are those of a `usi:` opponent."""
    if not any(model.startswith("usi:") for model in models):
        if go is not None:
            raise KifumillError("--go is for --model usi:COMMAND: give a network --simulations")
        return None
    if len(models) > 1:
        raise KifumillError("an engine's scores have no mean with others: give one --model")
    limit = (go or selfplay.opponent_go).strip().removeprefix("go ").split() or DEFAULT_GO.split()
    if _NO_LIMITS.intersection(limit):
        raise KifumillError(
            f"--go {brief(' '.join(limit))} ends in no move: give a limit such as '{DEFAULT_GO}'"
        )
    return find_engine(models[0], " ".join(limit), setting_entries(selfplay.opponent_options))


def engine_digests(engine: EngineSpec) -> tuple[str, ...]:
    """A SHA-256 of the program, and of each model or script that its arguments or options name."""
    name, *arguments = engine.command
    if (program := shutil.which(name)) is None:
        raise KifumillError(f"there is no program {shown(name)}: check the engine's command")
    words = [*(word.rpartition("=")[2] for word in arguments), *engine.options.values()]
    files = [word for word in words if word.endswith(_KNOWLEDGE) and os.path.isfile(word)]  # noqa: PTH113
    return tuple(sorted(_digest(Path(file)) for file in (program, *files)))


def engine_orders(engine: EngineSpec) -> str:
    """All else that shapes its scores. The program's folder may differ from node to node."""
    name, *arguments = engine.command
    options = (f"{option}={value}" for option, value in sorted(engine.options.items()))
    command = shlex.join([Path(name).name, *arguments])
    return shown("; ".join([command, f"go {engine.go}", *options]))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
