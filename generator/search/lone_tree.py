"""One large tree that follows a game from move to move, for a client such as the USI engine."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from generator.search.cache import new_cache
from generator.search.driver import Group
from generator.search.forest import Forest, SearchResult
from generator.search.stepping import step_searches
from generator.search.tree import DONE, MOVE_ROOM, NODE, ROOT, SEARCHING, WAITING
from generator.search.virtual_loss import QUESTION, TRIES_PER_ROW, step_batch
from kifumill_core.config.play import SearchSettings
from kifumill_core.shogi.position import Position

MOST_GUMBEL_SIMULATIONS = 100_000
MOST_SIMULATIONS = 16_000_000
"""A branch counts its visits in a float32."""
MOST_BYTES = 8 << 30
"""A tree's moves are indexed by an int32."""
_MOST_PLIES = 1 << 18
_MOVE_BYTES, _BRANCH_BYTES = 6, 16
_VISITS_PER_LEAF = 8
"""The tree has this many visits for each leaf of a group, so virtual loss cannot swamp it."""


class LoneTree:
    """A tree of about `size` bytes at most, which gives leaves to `groups` groups of `rows`.

    A search is `start`, then `step` for each group as a `Client` does, until it `is_done`. One
    thread at a time uses it. After an error, `forget` it.
    """

    def __init__(
        self, search: SearchSettings, size: int, cache_bytes: int, groups: int, rows: int
    ) -> None:
        self._size, self._rows = min(size, MOST_BYTES), rows
        nodes = max(MOST_GUMBEL_SIMULATIONS, min(self._size // NODE.itemsize, MOST_SIMULATIONS))
        # Gumbel's search never looks at the size, and PUCT's only between two steps.
        moves = max(self._size // _MOVE_BYTES, MOST_GUMBEL_SIMULATIONS * MOVE_ROOM)
        moves += (TRIES_PER_ROW * rows + 2) * MOVE_ROOM
        search = replace(search, simulations=nodes, reuse_tree=True)
        self._forest = Forest(1, search, _MOST_PLIES, cache_bytes, moves)
        self.trees, _, self._settings, _, _ = self._forest.memory
        self._uncached = *self._forest.memory[:-1], new_cache(0)
        self._slot: Any = self.trees.slots[0]
        self._root: Any = self.trees.nodes[0, ROOT]
        self.groups = [Group(index * rows, (index + 1) * rows) for index in range(groups)]
        self._questions = np.zeros(groups * rows, QUESTION)
        self.forget()

    def forget(self) -> None:
        """Make the next search start from an empty tree."""
        self._game: tuple[str, list[int]] = "", []
        for group in self.groups:
            group.rows = 0

    def start(
        self,
        position: Position,
        simulations: int | None,
        *,
        gumbel: bool,
        dfpn_nodes: int,
        early_stop: bool,
        only: Sequence[int] = (),
    ) -> None:
        """Begin `simulations` more, or with None as many as fit. `only` is as for `Forest.start`.

        A PUCT search keeps the tree if the position is the last one, or came later in its game.
        `dfpn_nodes` may be at most that of the settings.
        """
        (sfen, known), codes = self._game, list(position.move_codes)
        if sfen == position.start_sfen and codes[: len(known)] == known:
            self._forest.advance(0, codes[len(known) :])
        else:
            self._forest.set_root(0, position.start_sfen, codes, _MOST_PLIES)
        self._game = position.start_sfen, codes
        self._settings["gumbel"], self._settings["dfpn_nodes"] = gumbel, dfpn_nodes
        self._settings["early_stop"] = early_stop
        self._forest.start(0, only=only)
        self._simulations = simulations or MOST_SIMULATIONS
        # PUCT too takes one leaf at a time until it has tried a move.
        self._slot["budget"], self._batching = self._simulations if gumbel else 1, False
        self._will_batch, self._last_visit = not gumbel, 0
        self.kept = 0
        """The simulations that the search began with."""

    @property
    def visits(self) -> int:
        """The root's simulations so far, `kept` included."""
        return max(0, int(self._root["visits"]) - 1)

    @property
    def fill(self) -> float:
        """The share of its size that the tree takes."""
        slot = self._slot
        used = int(slot["node_count"]) * NODE.itemsize + int(slot["moves_used"]) * _MOVE_BYTES
        return (used + int(slot["branches_used"]) * _BRANCH_BYTES) / self._size

    @property
    def is_done(self) -> bool:
        return bool(self._slot["phase"] == DONE) and not any(group.rows for group in self.groups)

    def step(self, group: Group, model: int, first_row: int) -> None:
        if self._batching:
            if self.fill >= 1:
                self.allow(0)
            wanted = min(self._rows, 1 + self.visits // _VISITS_PER_LEAF)
            memory = *self._forest.memory, self._questions[group.first : group.end]
            group.rows = step_batch(*memory, group.leaves, model, first_row, group.rows, wanted)
        elif group is self.groups[0]:
            # Without a cache each step ends at the next leaf, so the client can watch its clock.
            group.rows = step_searches(*self._uncached, group.leaves, model, first_row, 0, 1)
            if self._will_batch and self._slot["phase"] in (WAITING, DONE):
                self._begin_batches()

    def _begin_batches(self) -> None:
        self._will_batch, self.kept = False, self.visits if self.visits > 1 else 0
        is_forced = self._root["move_count"] == 1 and not self._slot["allowed_count"]
        if self._simulations and self._root["branch_count"] and not (is_forced or self.is_mating):
            self._last_visit = min(self.kept + self._simulations, self._forest.simulations)
            self._slot["phase"], self._slot["budget"] = SEARCHING, self._last_visit
            self._batching = True

    def allow(self, simulations: int) -> None:
        """Lower a PUCT search's budget to this many more, or raise it again. df-pn goes on."""
        if self._batching:
            self._slot["budget"] = min(self.visits + simulations, self._last_visit)

    def hurry(self) -> None:
        """End the search as soon as it has tried one move and its leaves are back."""
        self._forest.hurry(0)
        self._simulations, self._last_visit = 0, 1

    @property
    def is_mating(self) -> bool:
        """Whether the search has ended with a move from a proof by df-pn."""
        slot = self._slot
        return bool(slot["phase"] == DONE and slot["proven"] and slot["proof_ply"] == slot["ply"])

    def take_result(self) -> SearchResult:
        return self._forest.take_result(0)
