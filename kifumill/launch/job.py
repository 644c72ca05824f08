"""What the launcher asks of a child."""

import json
from typing import Literal, Self

import msgspec

from kifumill_core.config import Config

Role = Literal["collector", "learner", "worker", "rater"]


class Job(msgspec.Struct, frozen=True):
    """It holds the config itself, so that editing the file changes nothing in a live run."""

    role: Role
    config: Config
    folder: str
    gpu: int = -1
    bind: str = ""

    # msgspec's own JSON refuses a path with bytes that are no UTF-8.
    def as_line(self) -> bytes:
        """One line of JSON, for the child's standard input."""
        return f"{json.dumps(msgspec.to_builtins(self))}\n".encode()

    @classmethod
    def from_line(cls, line: bytes) -> Self:
        return msgspec.convert(json.loads(line), cls)
