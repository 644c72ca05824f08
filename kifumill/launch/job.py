"""What the launcher asks of a child."""

import json
from typing import Literal, Self

import msgspec

from kifumill_core.config import Config

Role = Literal["collector", "learner", "worker", "rater"]


class Place(msgspec.Struct, frozen=True):
    """A process's place among a learner's ranks, and the address at which they meet."""

    rank: int
    ranks: int
    address: str


class Job(msgspec.Struct, frozen=True):
    """A child's orders. They hold the config itself, so editing its file changes no live run."""

    role: Role
    config: Config
    folder: str
    gpu: int = -1
    bind: str = ""
    steps: int | None = None
    """For a learner: the steps to take on the data that there is. None learns as games arrive."""
    data: list[str] = []
    """Teacher files to take those steps on, with the scale of their scores."""
    score_scale: float | None = None
    gpus: list[int] = []
    """For a learner: the devices of `--gpus`, which hold for this start alone."""
    place: Place | None = None
    cores: int | None = None
    """For a worker: its share of the cores."""

    @property
    def learner_gpus(self) -> list[int]:
        """Empty if neither `--gpus` nor `learner.gpus` names any."""
        return self.gpus or self.config.learner.gpus

    @property
    def leads(self) -> bool:
        """Whether this process writes to the run for its learner: alone, or as the first rank."""
        return self.place is None or self.place.rank == 0

    @property
    def needs_ranks(self) -> bool:
        """Whether this is a learner's job that has yet to be shared among processes."""
        return self.place is None and len(self.learner_gpus) > 1

    def as_bytes(self) -> bytes:
        """For the child. msgspec itself cannot encode a path with bytes that are not UTF-8."""
        return json.dumps(msgspec.to_builtins(self)).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return msgspec.convert(json.loads(data), cls)
