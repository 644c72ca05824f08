"""The engine's options: what it offers, and what `setoption` makes of them."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kifumill_core.system.errors import brief


class Spin(NamedTuple):
    """A USI option that takes a whole number."""

    default: int
    least: int
    most: int


SPINS = {
    "USI_Hash": Spin(1024, 1, 1 << 20),  # MB
    "MultiPV": Spin(1, 1, 593),
    "BatchSize": Spin(0, 0, 4096),
    "TimeMargin": Spin(150, 0, 60_000),  # ms of each move's time that are left unused
    "NodesLimit": Spin(0, 0, 16_000_000),
    "ResignPermille": Spin(0, 0, 1000),
}
_NO_PATH = "<empty>"
"""A GUI may send back only the first word of a default, so a path is never offered as one."""
_LONGEST_PATH = 4096


class Options:
    """The present values. `model` is the one that was given until `Model` names another."""

    def __init__(self, model: Path) -> None:
        self.model = self._given_model = model
        self.ponders = False
        self.spins = {name: spin.default for name, spin in SPINS.items()}

    def offers(self) -> Iterator[str]:
        """The `option` lines."""
        yield f"option name Model type filename default {_NO_PATH}"
        yield "option name USI_Ponder type check default false"
        for name, (default, least, most) in SPINS.items():
            yield f"option name {name} type spin default {default} min {least} max {most}"

    def set(self, words: list[str]) -> str:
        """Take the words after `setoption`. Gives a complaint, or nothing."""
        name, _, value = map(str.strip, " ".join([*words[1:], ""]).partition(" value "))
        if name == "Model":
            return self._set_model(value)
        if name == "USI_Ponder":
            self.ponders = value.lower() == "true"
        elif name in SPINS:
            _, least, most = SPINS[name]
            if not (value.isdecimal() and len(value) < 10 and least <= int(value) <= most):
                return f"{name} stays {self.spins[name]}: give {least} to {most}"
            self.spins[name] = int(value)
        elif not name.startswith("USI_"):  # GUIs send those to every engine
            return f"unknown option {brief(name)}"
        return ""

    def _set_model(self, value: str) -> str:
        if "\0" in value or len(value) > _LONGEST_PATH:
            return (
                f"Model stays {self.model}: "
                f"give a path with no NUL, of up to {_LONGEST_PATH} characters"
            )
        self.model = self._given_model if value in ("", _NO_PATH) else Path(value)
        return ""
