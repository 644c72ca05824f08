"""Parts for `compile_ahead` that use the kernels of the rules."""

import numpy as np

from kifumill_core.shogi.history import game_histories
from kifumill_core.shogi.mate_search import MateSearch
from kifumill_core.shogi.playouts import sample_leaves
from kifumill_core.shogi.position import Position


def use_moves() -> None:
    position = Position()
    for move in ["2h3h", "8b7b", "3h2h", "7b8b"] * 3:
        position.push(move)
    Position("4k4/9/9/9/9/9/9/9/4K4 w - 1").sfen()


def use_perft() -> None:
    Position().perft(1)


def use_short_mates() -> None:
    Position().find_mate()


def use_long_mates() -> None:
    position, search = Position("8k/9/6G2/9/6R2/9/9/9/K8 b - 1"), MateSearch(7, 100_000)
    search.solve(position.boards, position.trail())
    search.line(position.boards)


def use_features() -> None:
    Position().features()
    sample_leaves(1)
    game_histories(np.zeros(0, np.uint16), [])
