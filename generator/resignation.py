"""A resignation threshold that tunes itself from the games that are played to the end."""

import math
from collections import deque

import numpy as np
from numpy.typing import NDArray

from kifumill_core.game import Game

THRESHOLDS = np.arange(1, 31) / 100
_REMEMBERED_GAMES = 400
_CAUTION = 1.0
"""Standard errors by which the measured share must clear the limit."""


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
    """Not thread-safe. Until enough games speak for a threshold it is 0, and nobody resigns."""

    def __init__(self, false_share: float) -> None:
        self._limit = false_share
        self._games: deque[NDArray[np.int64]] = deque()
        self._counts = np.zeros((2, len(THRESHOLDS)), np.int64)
        self.threshold = 0.0

    def learn(self, game: Game) -> None:
        """Take in a game that was played out."""
        self._games.append(np.array(resignations(game), np.int64))
        self._counts += self._games[-1]
        if len(self._games) > _REMEMBERED_GAMES:
            self._counts -= self._games.popleft()
        self.threshold = 0.0
        for threshold, resigned, wrong in zip(THRESHOLDS, *self._counts.tolist(), strict=True):
            margin = _CAUTION * math.sqrt(resigned * self._limit * (1 - self._limit))
            if resigned and wrong + margin <= resigned * self._limit:
                self.threshold = float(threshold)
