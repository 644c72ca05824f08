"""A set of games and their searches, as Python sees them. One thread owns a forest."""

import mmap
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from generator.search.cache import HITS, new_cache
from generator.search.stepping import EMPTY, NEW_MOVE, OVER, seat_game, step_seats
from generator.search.tree import BRANCH_ROOM, MOVE_ROOM, NODE, PLY, ROOT, SEAT, Tree
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.records.game import Game
from kifumill_core.records.legality import check_game
from kifumill_core.shogi.board import BOARD
from kifumill_core.shogi.endings import TRAIL, explain
from kifumill_core.shogi.leaves import Leaves, new_leaves
from kifumill_core.shogi.packing import read_board
from kifumill_core.system.errors import KifumillError

_POLICY_ROOM = 8192
_KERNEL_TYPES = {bool: np.bool_, int: np.int64, float: np.float64}


def _rules(search: SearchSettings, selfplay: SelfPlaySettings, single_moves: bool) -> NDArray[Any]:
    values = {"gumbel": search.algorithm == "gumbel", "single_moves": single_moves}
    layout: list[tuple[str, type]] = [(name, np.bool_) for name in values]
    for section in (search, selfplay):
        for setting in msgspec.structs.fields(section):
            if kind := _KERNEL_TYPES.get(type(setting.default)):
                layout.append((setting.name, kind))
                values[setting.name] = getattr(section, setting.name)
    return np.array([tuple(values.values())], np.dtype(layout, align=True))


def _reserve(seats: int, length: int, dtype: Any) -> NDArray[Any]:
    """Zeros that take memory only where they are touched, which NumPy's huge pages would undo.

    Trees have room for the most moves that shogi allows, and use about a seventh of it.
    """
    size = seats * length * np.dtype(dtype).itemsize
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError:
        raise KifumillError(
            f"no room for {size >> 20} MB of search trees: lower worker.games or search.simulations"
        ) from None
    return np.frombuffer(memory, dtype).reshape(seats, length)


@dataclass
class Group:
    """Seats that go to the network together."""

    first: int
    end: int
    leaves: Leaves = field(init=False)
    rows: int = 0

    def __post_init__(self) -> None:
        self.leaves = new_leaves(self.end - self.first)


class Forest:
    """With `single_moves`, each seat stops after one move, for a referee or a GUI to take it."""

    def __init__(
        self,
        seats: int,
        search: SearchSettings,
        selfplay: SelfPlaySettings,
        cache_bytes: int,
        *,
        longest_game: int = 0,
        single_moves: bool = False,
    ) -> None:
        nodes, plies = search.simulations + 1, max(selfplay.max_plies, longest_game) + 1
        self.trees = Tree(
            np.zeros(seats, SEAT),
            _reserve(seats, nodes, NODE),
            *(_reserve(seats, nodes * MOVE_ROOM, kind) for kind in (np.uint16, np.float32)),
            *(_reserve(seats, nodes * BRANCH_ROOM, kind) for kind in ("f4", "f4", "f4", "i4")),
            *(_reserve(seats, plies, kind) for kind in (TRAIL, PLY)),
            *(_reserve(seats, _POLICY_ROOM, np.uint16) for _ in range(2)),
        )
        self._rules = _rules(search, selfplay, single_moves)
        visits = np.arange(nodes + 1)
        growth = np.log((1 + visits + search.c_base) / search.c_base)
        self._exploration = ((search.c_init + growth) * np.sqrt(visits)).astype(np.float32)
        self._cache = new_cache(cache_bytes)
        self._games: dict[int, Game] = {}  # by seat, without the moves still in its buffers

    @property
    def cache_hits(self) -> int:
        return int(self._cache.counters[HITS])

    @property
    def moves_played(self) -> int:
        return int(self.trees.seat["moves_played"].sum())

    def occupied_seats(self) -> Collection[int]:
        return self._games.keys()

    def seat(
        self, index: int, game: Game, resign_below: float = 0.0, opening_plies: int = 0
    ) -> None:
        """Play on from the end of a game. Before `opening_plies`, moves come from the policy."""
        check_game(game)
        if len(game) >= self.trees.plies.shape[1]:
            raise KifumillError(f"a game of {len(game)} plies is longer than selfplay.max_plies")
        start = np.array(read_board(game.start_sfen)[0], BOARD)
        seat_game(self.trees, index, start, np.array(game.move_codes, np.uint16))
        seat = self.trees.seat[index]
        seat["seed"] = np.uint64(game.seed).view(np.int64)
        seat["resign_below"], seat["opening_plies"] = resign_below, opening_plies
        self._games[index] = game

    def vacate(self, index: int) -> Game:
        game = self.game(index)
        self.trees.seat["phase"][index] = EMPTY
        del self._games[index]
        return game

    def game(self, index: int) -> Game:
        """The seat's game so far, with its result if it is over."""
        trees, game = self.trees, self._games[index]
        seat = trees.seat[index]
        plies, entries = trees.plies[index, len(game) : seat["ply"]], seat["policy_entries"]
        offsets = game.policy_offsets[-1] + np.cumsum(plies["policy_count"], dtype=np.int32)
        game = replace(
            game,
            move_codes=np.concatenate([game.move_codes, plies["code"]]),
            search_values=np.concatenate([game.search_values, plies["value"]]),
            full_search=np.concatenate([game.full_search, plies["full_search"]]),
            models=np.concatenate([game.models, plies["model"]]),
            policy_offsets=np.concatenate([game.policy_offsets, offsets]),
            policy_codes=np.concatenate([game.policy_codes, trees.policy_codes[index, :entries]]),
            policy_weights=np.concatenate(
                [game.policy_weights, trees.policy_weights[index, :entries]]
            ),
        )
        if seat["phase"] != OVER:
            return game
        ending, winner = explain(seat["verdict"], trees.nodes[index, ROOT]["board"]["turn"])
        return replace(game, ending=ending, winner=winner, has_result=True)

    def hurry(self, index: int) -> None:
        """End the seat's search at its next step."""
        self.trees.seat["budget"][index] = min(1, self.trees.seat["budget"][index])

    def step(
        self, group: Group, on_stop: Callable[[int], None], model: int = 0, first_row: int = 0
    ) -> None:
        """Take in the group's answers and fill its leaves again.

        `on_stop(seat)` must vacate a seat whose game is over, or that has made its single move,
        and may seat another game there. The model with the `model_tag` `model` answered the rows
        from `first_row` on.
        """
        index, group.rows = group.first, 0
        while True:
            index, group.rows = step_seats(
                *(self.trees, self._rules, self._exploration, self._cache, group.leaves),
                *(model, first_row, index, group.end, group.rows),
            )
            if index == group.end:
                return
            seat = self.trees.seat[index]
            if seat["phase"] == OVER or self._rules[0]["single_moves"]:
                on_stop(index)
            else:  # its policy buffer is full
                self._games[index] = self.game(index)
                seat["phase"], seat["policy_entries"] = NEW_MOVE, 0
