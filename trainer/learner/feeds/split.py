"""Which blocks of teacher files are held out.

A block's number in its file decides, with a key that comes from the file's first positions. So a
file keeps its split whatever its name, its place among the files, or the records added to its end.
A checkpoint lists each file's key, and the smallest share that has been held out of it.
"""

import logging
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from kifumill_core.replay.teacher_files import TeacherFile
from trainer.learner.feeds.feed import FeedState, FileSplit

_MIXER = np.uint64(0xD6E8FEB86659FD93)
_MOST_FILES_TO_COMBINE = 16

log = logging.getLogger(__name__)


class Split:
    """Of these files, whose blocks are numbered one after another. It adds them to `state`.

    `earlier_positions` were in the files that the run's last model learned from. 0: not known.
    """

    def __init__(
        self,
        files: Sequence[TeacherFile],
        share: float,
        state: FeedState,
        earlier_positions: int = 0,
    ) -> None:
        self._state, self._names = state, [file.fingerprint() for file in files]
        self._firsts = np.cumsum([0, *(file.blocks for file in files)])
        if state.blocks_read and not state.files:
            key = 0  # a checkpoint that lists no files numbered their blocks one after another
            for index in _earlier_files([file.plies for file in files], earlier_positions):
                state.files.setdefault(self._names[index], FileSplit(key, share))
                key += files[index].blocks
        for name in self._names:
            state.files.setdefault(name, FileSplit(int(name[:12], 16), share))
        self._keys = np.array([state.files[name].key for name in self._names])
        self.hold_out_at_most(share)
        if lower := int((self._shares < share).sum()):
            log.info("%d of the files keep a smaller held-out share: the rest was learned", lower)

    def hold_out_at_most(self, share: float) -> None:
        """For good, since what is no longer held out will be trained on."""
        files = self._state.files
        for name in self._names:
            files[name] = FileSplit(files[name].key, min(share, files[name].share))
        self._shares = np.array([files[name].share for name in self._names])

    def is_held_out(self, blocks: NDArray[np.int64]) -> NDArray[np.bool_]:
        owners = np.searchsorted(self._firsts, blocks, side="right") - 1
        numbers = blocks - self._firsts[owners] + self._keys[owners]
        mixed = (numbers + 1).astype(np.uint64) * _MIXER
        mixed = (mixed ^ mixed >> np.uint64(32)) * _MIXER
        return mixed / 2.0**64 < self._shares[owners]


def _earlier_files(sizes: Sequence[int], positions: int) -> Sequence[int]:
    """The files whose positions add up to this total, or all of them if none do."""
    starts = {total: index for index, total in enumerate(accumulate(sizes, initial=0))}
    for total, start in starts.items():
        if end := starts.get(total + positions):
            return range(start, end)
    choices: dict[int, tuple[int, ...]] = {0: ()}
    for index, size in enumerate(sizes[:_MOST_FILES_TO_COMBINE]):  # new ones among the old
        choices = {total + size: (*chosen, index) for total, chosen in choices.items()} | choices
    return choices.get(positions) or range(len(sizes))
