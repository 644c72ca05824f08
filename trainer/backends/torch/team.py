"""Ranks that talk through torch.distributed, and never wait for one that is gone.

There are three groups. Gradients go by NCCL, or on the CPU by gloo. The leader's orders go by gloo
with no time limit, since it may wait days for games or for room on a disk. On the third, a thread
of each rank meets the others every second, and ends its process if one of them does not come.
"""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed

from kifumill_core.system.signals import exit_now

LOST_A_RANK = os.EX_TEMPFAIL
"""The exit status of a rank that ends because another has."""
_BEAT_SECONDS = 1.0
_STEP_LIMIT = timedelta(minutes=10)
"""For the ranks to meet at the start, and for one step, as when a GPU hangs."""
_NO_LIMIT = timedelta(days=365)

log = logging.getLogger(__name__)


class TorchTeam:
    """A `Team`. `join_team` makes it."""

    def __init__(self) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._orders = distributed.new_group(backend="gloo", timeout=_NO_LIMIT)

    def broadcast(self, message: bytes) -> bytes:
        length = torch.tensor([len(message)])
        distributed.broadcast(length, 0, self._orders)
        data = np.frombuffer(bytearray(message if self.rank == 0 else int(length)), np.uint8)
        if len(data):
            distributed.broadcast(torch.from_numpy(data), 0, self._orders)
        return data.tobytes()

    def add_up(self, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
        sums = torch.tensor(numbers)
        distributed.all_reduce(sums, group=self._orders)
        return sums.numpy()


@contextmanager
def join_team(
    address: str, rank: int, size: int, on_gpu: bool, silence_seconds: float
) -> Iterator[TorchTeam]:
    """Meet the other ranks at `address`: `file://PATH`, or under torchrun `env://`.

    Within the context, the process ends with `LOST_A_RANK` if another fails, dies or is silent.
    """
    distributed.init_process_group("nccl" if on_gpu else "gloo", address, _STEP_LIMIT, size, rank)
    team, watch = TorchTeam(), _Watch(silence_seconds)
    failed = True
    try:
        yield team
        failed = False
    finally:
        watch.end(failed)  # if another rank's death was the cause, the process ends here
    distributed.destroy_process_group()


class _Watch:
    def __init__(self, silence_seconds: float) -> None:
        self._group = distributed.new_group(backend="gloo", timeout=_STEP_LIMIT)
        self._options = distributed.AllreduceOptions()
        self._options.timeout = timedelta(seconds=silence_seconds)
        self._ended, self._failed = threading.Event(), False
        self._thread = threading.Thread(target=self._beat, name="ranks", daemon=True)
        self._thread.start()

    def end(self, failed: bool) -> None:
        """Tell the others, and unless this rank has failed, wait until they have ended too."""
        self._failed = failed
        self._ended.set()
        self._thread.join()

    def _beat(self) -> None:
        while True:
            counts = torch.tensor(
                [self._ended.wait(_BEAT_SECONDS), self._failed], dtype=torch.int32
            )
            try:
                self._group.allreduce([counts], self._options).wait()
            except RuntimeError:
                _leave("has died or is silent")
            ended, failed = counts.tolist()
            if failed and not self._failed:
                _leave("has failed")
            if failed or ended == self._group.size():
                return


def _leave(how: str) -> NoReturn:
    log.warning("another rank %s: the next start takes the last checkpoint", how)
    exit_now(LOST_A_RANK)
