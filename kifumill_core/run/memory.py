"""How much memory a run's settings call for. `system/memory.py` holds that against the limit."""

import math
from collections.abc import Sequence

from kifumill_core.config import Config
from kifumill_core.config.learning import LearnerSettings
from kifumill_core.config.play import SearchSettings
from kifumill_core.system.memory import Need

WINDOW_POSITION_BYTES = 405
# Trees take memory only where they are touched. These are what they reach in self-play.
_GAME_BYTES, _NODE_BYTES, _DFPN_NODE_BYTES = 48_000, 640, 40


def window_need(settings: LearnerSettings, positions: int) -> Need:
    """The replay window with the held-out one beside it."""
    held_out = max(math.ceil(positions * settings.held_out), settings.validation_samples)
    size = (positions + held_out) * WINDOW_POSITION_BYTES
    return Need(size, f"a window of {positions:,} positions", "learner.max_window")


def play_needs(games: int, search: SearchSettings, cache_mb: int, copies: int = 1) -> list[Need]:
    """For `copies` workers or players, each with `games` games in play."""
    trees = copies * games * (_GAME_BYTES + (search.simulations + 1) * _NODE_BYTES)
    solvers = copies * games * search.dfpn_nodes * _DFPN_NODE_BYTES
    return [
        Need(
            trees,
            f"{copies * games:,} search trees of {search.simulations:,} simulations",
            "worker.games or search.simulations",
        ),
        Need(solvers, "the mate searches", "worker.games or search.dfpn_nodes"),
        Need(copies * cache_mb << 20, "the evaluation cache", "worker.cache_mb"),
    ]


def match_needs(players: Sequence[Config], games: int) -> list[Need]:
    """Each player has a tree for every game in play."""
    return [
        need
        for player in players
        for need in play_needs(games, player.search, player.worker.cache_mb)
    ]
