"""What the launcher asks of a child."""

from typing import Literal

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
