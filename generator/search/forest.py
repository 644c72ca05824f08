"""Many searches at once, as Python sees them. One thread owns a forest.

A client gives a slot its root and starts it, steps the slot's group between evaluations, and takes
the result once the slot is among the `finished`.
"""

import mmap
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from generator.search.cache import HITS, new_cache
from generator.search.chance import seed_draws
from generator.search.driver import Group
from generator.search.result import take_result
from generator.search.root import advance_root, set_root, start_search
from generator.search.root_mates import Solvers, begin_solving, solver_at
from generator.search.settings import SettingsRecord, exploration_table, settings_record
from generator.search.stepping import step_searches
from generator.search.tree import (
    BRANCH_ROOM,
    DONE,
    MOVE_ROOM,
    NODE,
    ROOT,
    SLOT,
    Floats,
    Trees,
    tree_at,
)
from kifumill_core.config.play import SearchSettings
from kifumill_core.jit import kernel
from kifumill_core.jit.records import Records
from kifumill_core.shogi.board import oriented
from kifumill_core.shogi.dfpn import new_solver
from kifumill_core.shogi.endings import TRAIL
from kifumill_core.shogi.moves import MoveList
from kifumill_core.shogi.packing import Boards, read_board
from kifumill_core.system.errors import KifumillError

OPEN_PLIES = 1024
"""How far beyond its root to put the move limit of a search that should never meet one."""


class SearchResult(NamedTuple):
    """Moves are Apery codes in real coordinates. A game that is over has move 0 and no policy."""

    move: int
    value: float
    """The chance that the side to move wins."""
    codes: MoveList
    """The legal moves."""
    policy: Floats
    """In step with `codes`, summing to 1: Gumbel's improved policy, or PUCT's visits."""


def reserve(slots: int, length: int, dtype: Any) -> NDArray[Any]:
    """(slots, length) zeros that take memory only where they are touched.

    Trees have room for the most moves that shogi allows, and use about a seventh of it. NumPy's
    own arrays would come in huge pages, and take it all.
    """
    size = slots * length * np.dtype(dtype).itemsize
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError:
        raise KifumillError(
            f"no room for {size >> 20} MB of search trees: "
            "lower worker.games, search.simulations or search.dfpn_nodes"
        ) from None
    return np.frombuffer(memory, dtype).reshape(slots, length)


@kernel
def _set_root(trees: Trees, index: int, start: Boards, move_number: int, last_ply: int) -> None:
    set_root(tree_at(trees, index), start[0], move_number, last_ply)


@kernel
def _advance(trees: Trees, index: int, codes: MoveList) -> None:
    tree = tree_at(trees, index)
    for code in codes:
        advance_root(tree, oriented(code, tree.nodes[ROOT].board.turn))


@kernel
def _recall_proof(
    trees: Trees, solvers: Solvers, settings: Records[SettingsRecord], index: int
) -> None:
    tree = tree_at(trees, index)
    begin_solving(tree, solver_at(solvers, index), settings[0])
    tree.slot.recalls = True


@kernel
def _start(trees: Trees, index: int, budget: int, seed: int, allowed: MoveList) -> None:
    tree = tree_at(trees, index)
    seed_draws(tree.slot, seed)
    start_search(tree, budget, True)
    tree.slot.allowed_count = len(allowed)
    for entry in range(len(allowed)):
        tree.slot.allowed[entry] = oriented(allowed[entry], tree.nodes[ROOT].board.turn)


@kernel
def _take_result(
    trees: Trees, index: int, codes: MoveList, policy: Floats
) -> tuple[int, float, int]:
    return take_result(tree_at(trees, index), codes, policy)


def signed_seed(seed: int) -> int:
    """An unsigned 64-bit seed as the int64 that kernels take."""
    return seed - (seed >> 63 << 64)


class Forest:
    """`slots` searches of up to `search.simulations` each, in games of up to `max_plies` moves.

    A tree has room for the most moves that its nodes could have, unless the client watches over a
    smaller `move_room`.
    """

    def __init__(
        self,
        slots: int,
        search: SearchSettings,
        max_plies: int,
        cache_bytes: int,
        move_room: int = 0,
    ) -> None:
        nodes = search.simulations + 1
        moves = move_room or nodes * MOVE_ROOM
        self.trees = Trees(
            slots=np.zeros(slots, SLOT),
            nodes=reserve(slots, nodes, NODE),
            moves=reserve(slots, moves, np.uint16),
            logits=reserve(slots, moves, np.float32),
            priors=reserve(slots, nodes * BRANCH_ROOM, np.float32),
            visits=reserve(slots, nodes * BRANCH_ROOM, np.float32),
            means=reserve(slots, nodes * BRANCH_ROOM, np.float32),
            children=reserve(slots, nodes * BRANCH_ROOM, np.int32),
            trails=reserve(slots, max_plies + 1, TRAIL),
        )
        self.max_plies, self.simulations = max_plies, search.simulations
        self._cache = new_cache(cache_bytes)
        solvers = Solvers(
            *new_solver(search.dfpn_plies, search.dfpn_nodes, partial(reserve, slots))
        )
        settings, exploration = settings_record(search), exploration_table(search)
        self.memory = self.trees, solvers, settings, exploration, self._cache
        """The first arguments of a kernel that steps these searches."""
        self._phases, self._plies = self.trees.slots["phase"], self.trees.slots["ply"]

    @property
    def cache_hits(self) -> int:
        """Leaves so far that needed no network, because the cache had their answer."""
        return int(self._cache.counters[HITS])

    def set_root(
        self, slot: int, sfen: str, codes: Sequence[int] | MoveList, last_ply: int
    ) -> None:
        """The position after the legal moves `codes`, in a game that is drawn at `last_ply`."""
        self._require_room(last_ply)
        _set_root(self.trees, slot, *read_board(sfen), last_ply)
        self.advance(slot, codes)

    def advance(self, slot: int, codes: Sequence[int] | MoveList) -> None:
        """Move the root on by legal moves, given as Apery codes in real coordinates."""
        self._require_room(self._plies[slot] + len(codes))
        _advance(self.trees, slot, np.array(codes, np.uint16))

    def proof_origin(self, slot: int) -> int | None:
        """If the slot's game is in the middle of a mate by df-pn, the ply at which it was found."""
        state = self.trees.slots[slot]
        return int(state["solved_from"]) if state["ply"] <= state["proof_ply"] + 2 else None

    def recall_proof(self, slot: int) -> None:
        """The root is another slot's `proof_origin`. After `advance`, that mate is played on."""
        _recall_proof(*self.memory[:3], slot)

    def _require_room(self, plies: int) -> None:
        if plies > self.max_plies:
            raise KifumillError(f"a game of {plies} plies is longer than selfplay.max_plies")

    def start(self, slot: int, seed: int = 0, only: Sequence[int] = ()) -> None:
        """Search the root with the whole budget. Any noise follows from `seed` and the ply.

        If `only` has the codes of legal moves, the root has no others, and no mate search.
        """
        allowed = np.unique(np.array(only, np.uint16))
        _start(self.trees, slot, self.simulations, signed_seed(seed), allowed)

    def hurry(self, slot: int) -> None:
        """End the slot's search at its next step, or as soon as it has tried one move."""
        self.trees.slots["budget"][slot] = 1
        self.trees.slots["solving"][slot] = False

    def step(self, group: Group, model: int, first_row: int = 0) -> None:
        """Take in the group's answers and fill its leaves again, as `Client.step` does."""
        span = group.first, group.end
        group.rows = step_searches(*self.memory, group.leaves, model, first_row, *span)

    def finished(self, group: Group) -> list[int]:
        """The group's slots whose result waits to be taken."""
        done = np.flatnonzero(self._phases[group.first : group.end] == DONE)
        return (done + group.first).tolist()

    def take_result(self, slot: int) -> SearchResult:
        """Frees the slot for another search. Its root and its tree stay until then."""
        codes, policy = np.empty(MOVE_ROOM, np.uint16), np.empty(MOVE_ROOM, np.float32)
        move, value, count = _take_result(self.trees, slot, codes, policy)
        return SearchResult(move, value, codes[:count], policy[:count])
