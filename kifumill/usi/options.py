"""The engine's options: what it offers, and what `setoption` makes of them."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kifumill_core.system.errors import brief
from kifumill_core.system.text import printable


class Spin(NamedTuple):
    """A USI option that takes a whole number."""

    default: int
    least: int
    most: int


class BookRules(NamedTuple):
    """Which of a book's moves may be played. Scores are for the side to move."""

    last_move_number: int
    most_loss: int
    """How far a move's score may lie below the best one's."""
    least_score: int
    least_depth: int
    by_count: bool
    """Whether the moves that are left are drawn by their counts, and not evenly."""


SPINS = {
    "USI_Hash": Spin(1024, 1, 1 << 20),  # MB
    "MultiPV": Spin(1, 1, 593),
    "BatchSize": Spin(0, 0, 4096),
    "TimeMargin": Spin(150, 0, 60_000),  # ms of each move's time that are left unused
    "NodesLimit": Spin(0, 0, 16_000_000),
    "ResignPermille": Spin(0, 0, 1000),
    # The book's options have YaneuraOu's names.
    "BookMoves": Spin(10_000, 0, 10_000),
    "BookEvalDiff": Spin(0, 0, 99_999),
    "BookEvalBlackLimit": Spin(-99_999, -99_999, 99_999),
    "BookEvalWhiteLimit": Spin(-99_999, -99_999, 99_999),
    "BookDepthLimit": Spin(0, 0, 99_999),
}
CHECKS = {"USI_Ponder": False, "USI_OwnBook": True, "ConsiderBookMoveCount": True}
"""The options that are on or off, with their defaults."""
_NO_PATH = "<empty>"
"""A GUI may send back only the first word of a default, so a path is never offered as one."""
_NO_BOOK = "no_book"
_LONGEST_PATH = 4096


class Options:
    """The present values. `model` and `book` are those that were given until an option is set."""

    def __init__(self, model: Path, book: Path | None = None) -> None:
        self.model = self._given_model = model
        self.book = self._given_book = book
        self.checks = dict(CHECKS)
        self.spins = {name: spin.default for name, spin in SPINS.items()}

    def offers(self) -> Iterator[str]:
        """The `option` lines."""
        yield f"option name Model type filename default {_NO_PATH}"
        yield f"option name BookFile type filename default {_NO_PATH}"
        for name, is_on in CHECKS.items():
            yield f"option name {name} type check default {str(is_on).lower()}"
        for name, (default, least, most) in SPINS.items():
            yield f"option name {name} type spin default {default} min {least} max {most}"

    def set(self, words: list[str]) -> str:
        """Take the words after `setoption`. Gives a complaint, or nothing."""
        name, _, value = map(str.strip, " ".join([*words[1:], ""]).partition(" value "))
        if name in ("Model", "BookFile"):
            return self._set_path(name, value)
        if name in CHECKS:
            self.checks[name] = value.lower() == "true"
        elif name in SPINS:
            _, least, most = SPINS[name]
            is_number = value.removeprefix("-").isdecimal() and len(value) < 10
            if not (is_number and least <= int(value) <= most):
                return f"{name} stays {self.spins[name]}: give {least} to {most}"
            self.spins[name] = int(value)
        elif not name.startswith("USI_"):  # GUIs send those to every engine
            return f"unknown option {brief(name)}"
        return ""

    def book_rules(self, turn: str) -> BookRules:
        """For the side whose `turn` it is, `black` or `white`."""
        return BookRules(
            last_move_number=self.spins["BookMoves"],
            most_loss=self.spins["BookEvalDiff"],
            least_score=self.spins[f"BookEval{turn.title()}Limit"],
            least_depth=self.spins["BookDepthLimit"],
            by_count=self.checks["ConsiderBookMoveCount"],
        )

    def _set_path(self, name: str, value: str) -> str:
        if "\0" in value or len(value) > _LONGEST_PATH:
            present = self.model if name == "Model" else self.book or _NO_BOOK
            return (
                f"{name} stays {present}: "
                f"give a path with no NUL, of up to {_LONGEST_PATH} characters"
            )
        path = None if value in ("", _NO_PATH) else Path(value)
        if name == "Model":
            self.model = path or self._given_model
        else:
            self.book = None if value == _NO_BOOK else path or self._given_book
        return ""


def engine_name(model: Path) -> str:
    """Such as `kifumill best` for best.onnx, and `kifumill demo-000012` for a model of a run.

    A run folder gives only its own name, since a GUI keeps the name while the run goes on.
    """
    path = Path(os.path.abspath(model))  # noqa: PTH100 - a link keeps the name that it was given
    name = path.name if os.path.isdir(path) else path.stem  # noqa: PTH112 - which never raises
    if path.parent.name == "models" and (name.isdecimal() or name == "latest"):
        name = f"{path.parent.parent.name}-{name}"
    return f"kifumill {printable(name)}"
