"""What the user asked of the check. Each case's process gets a copy."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kifumill_core.config import Config


class Order(NamedTuple):
    """`config` is what `path` and `overrides` give."""

    config: Config
    path: Path | None
    overrides: Sequence[str]
    gpu: int
    batch_sizes: Sequence[int]
    """To time the evaluators at, beside the config's."""
    seconds: float
    """For each figure."""
    loop_seconds: float
    """The longest that a run may play."""

    def start(
        self, words: Sequence[object], settings: Sequence[str] = (), *, piped: bool = False
    ) -> "subprocess.Popen[bytes]":
        """Start a kifumill command on the device and config. `settings` come after the user's."""
        command = [sys.executable, "-P", "-m", "kifumill", *map(str, words), "--gpu", str(self.gpu)]
        if self.path:
            command += ["--config"] * (words[0] == "relabel") + [str(self.path)]
        command += [word for each in (*self.overrides, *settings) for word in ("--set", each)]
        print("$ kifumill", *command[4:], flush=True)
        # It joins this case's process group, so a check that is killed leaves nothing on the GPU.
        output = subprocess.PIPE if piped else None
        return subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
