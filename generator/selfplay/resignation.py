"""A resignation threshold that tunes itself from the games that are played to the end.

Short games finish first, and a resignation in them is seldom wrong. So games count in the order in
which they began: one that has finished waits for all that began before it.
"""

import logging
import math
import threading
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from kifumill_core.records.game import Game
from kifumill_core.system.versioned_json import DamagedFileError, read_stored, write_stored

log = logging.getLogger(__name__)

RESIGNATION_FORMAT = 1
THRESHOLDS = np.arange(1, 31) / 100
_REMEMBERED_GAMES = 400
_CAUTION = 1.0
"""Standard errors by which the measured share must clear the limit."""
_BITS = 1 << np.arange(len(THRESHOLDS))

_Mask = Annotated[int, msgspec.Meta(ge=0, lt=1 << len(THRESHOLDS))]
Outcome = tuple[_Mask, _Mask]
"""What `resignations` gives, as a bit for each threshold."""


class _Saved(msgspec.Struct):
    format: int
    counted: list[Outcome] = []
    waiting: list[tuple[str, Outcome | None]] = []


def resignations(game: Game) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """For each threshold: whether a side would have resigned, and whether it then did not lose."""
    if len(game) == 0:
        return np.zeros(len(THRESHOLDS), np.bool_), np.zeros(len(THRESHOLDS), np.bool_)
    below = game.search_values[None, :] < THRESHOLDS[:, None]
    white_resigns = (below.argmax(axis=1) + (game.start_sfen.split()[1] == "w")) % 2 == 1
    rightly = np.where(white_resigns, game.winner == "black", game.winner == "white")
    resigned = np.asarray(below.any(axis=1))
    return resigned, resigned & ~rightly


class Resignation:
    """Until enough games speak for a threshold it is 0, and nobody resigns. For any thread."""

    def __init__(self, false_share: float) -> None:
        self._limit = false_share
        self._counted: deque[Outcome] = deque()
        self._counts = np.zeros((2, len(THRESHOLDS)), np.int64)
        self._waiting: dict[str, Outcome | None] = {}  # by id, in the order begun; None: in play
        self._ignored: set[str] = set()
        self._lock = threading.Lock()
        self.threshold = 0.0

    def resume(self, false_share: float, games: Sequence[Game]) -> None:
        """Begin a spell of play, in which `games` are all that go on from the last.

        Those begun after a game that is gone are left out together, the long with the short.
        """
        with self._lock:
            self._limit, ids = false_share, {game.id for game in games}
            waiting, self._waiting = self._waiting, {}
            for game_id, outcome in waiting.items():
                if outcome is None and game_id not in ids:
                    break
                self._waiting[game_id] = outcome
            self._ignored = ids - self._waiting.keys()
            self._tune()

    def expect(self, game: Game) -> None:
        """A game that will be played out has begun."""
        with self._lock:
            self._waiting[game.id] = None

    def learn(self, game: Game) -> None:
        """Take in a game that was played out. One that was not expected counts at once."""
        resigned, wrong = (int(_BITS[flags].sum()) for flags in resignations(game))
        with self._lock:
            if game.id in self._waiting:
                self._waiting[game.id] = resigned, wrong
            elif game.id not in self._ignored:
                self._count((resigned, wrong))
            while outcome := next(iter(self._waiting.values()), None):
                del self._waiting[next(iter(self._waiting))]
                self._count(outcome)
            self._tune()

    def save(self, path: Path) -> None:
        """Write what has been learned. A failure is only logged."""
        with self._lock:
            saved = _Saved(RESIGNATION_FORMAT, list(self._counted), list(self._waiting.items()))
        try:
            write_stored(path, saved)
        except OSError as error:
            log.warning("could not save the resignation tuner to %s: %s", path, error.strerror)

    def load(self, path: Path) -> None:
        """For a new tuner. With no file, or a damaged one, it starts from nothing."""
        try:
            saved = read_stored(
                path, _Saved, RESIGNATION_FORMAT, "resignation is tuned from nothing"
            )
        except DamagedFileError as error:
            log.warning("%s", error)
            return
        if saved is None:
            return
        with self._lock:
            for outcome in saved.counted:
                self._count(outcome)
            self._waiting = dict(saved.waiting)
            self._tune()

    def _count(self, outcome: Outcome) -> None:
        self._counted.append(outcome)
        self._counts += _flags(outcome)
        if len(self._counted) > _REMEMBERED_GAMES:
            self._counts -= _flags(self._counted.popleft())

    def _tune(self) -> None:
        highest = 0.0
        for threshold, resigned, wrong in zip(THRESHOLDS, *self._counts.tolist(), strict=True):
            margin = _CAUTION * math.sqrt(resigned * self._limit * (1 - self._limit))
            if self._limit and resigned and wrong + margin <= resigned * self._limit:
                highest = float(threshold)
        self.threshold = highest


def _flags(outcome: Outcome) -> NDArray[np.bool_]:
    return (np.array(outcome)[:, None] & _BITS) != 0
