"""One search thread's games: the self-play client of the search."""

import threading
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from msgspec.structs import asdict

from generator.search.driver import Group, split_slots
from generator.search.forest import Forest, reserve, signed_seed
from generator.search.settings import one_record
from generator.search.tree import ROOT
from generator.selfplay.moves import PlaySettings, step_games
from generator.selfplay.record import GAME_STATE, PLY, POLICY_ROOM, GameRecords
from generator.selfplay.starts import GameStart
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.records.game import Game
from kifumill_core.records.legality import check_game
from kifumill_core.shogi.endings import PLAYING, explain


class GameSlots:
    """Plays a game in each slot. `on_game` gets it at its end, and `next_start` gives the next.

    One thread steps it. The lock is held meanwhile, so others see each game between two steps.
    `longest_game` makes room for a game that is already longer than `selfplay.max_plies`.
    """

    def __init__(
        self,
        slots: int,
        groups: int,
        search: SearchSettings,
        selfplay: SelfPlaySettings,
        cache_bytes: int,
        *,
        next_start: Callable[[], GameStart | None],
        on_game: Callable[[Game], None],
        longest_game: int = 0,
    ) -> None:
        plies = max(selfplay.max_plies, longest_game)
        self.forest = Forest(slots, search, plies, cache_bytes)
        self.groups = split_slots(slots, groups)
        self._records = GameRecords(
            np.zeros(slots, GAME_STATE),
            reserve(slots, plies + 1, PLY),
            *(reserve(slots, POLICY_ROOM, np.uint16) for _ in range(2)),
        )
        play = one_record(PlaySettings, asdict(search) | asdict(selfplay))
        self._memory = *self.forest.memory, self._records, play
        self._next_start, self._on_game = next_start, on_game
        self._games: dict[int, Game] = {}  # by slot, without the moves still in its record
        self._lock = threading.Lock()

    @property
    def moves_played(self) -> int:
        """In all the games so far."""
        return int(self._records.states["moves_played"].sum())

    def fill(self, slot: int) -> None:
        """Give an empty slot the next game, if there is one, to play on from its last move."""
        if (start := self._next_start()) is None:
            return
        game, state = start.game, self._records.states[slot]
        check_game(game)
        self.forest.set_root(slot, game.start_sfen, game.move_codes, start.last_ply)
        state["in_play"], state["verdict"], state["policy_entries"] = True, PLAYING, 0
        state["seed"], state["resign_below"] = signed_seed(game.seed), start.resign_below
        state["opening_plies"] = start.opening_plies
        self._games[slot] = game

    def has_work(self) -> bool:
        return bool(self._games)

    def step(self, group: Group, model: int, first_row: int) -> None:
        with self._lock:
            slot, group.rows = group.first, 0
            while True:
                slot, group.rows = step_games(
                    *self._memory, group.leaves, model, first_row, slot, group.end, group.rows
                )
                if slot == group.end:
                    return
                self._empty_record(slot)

    def _empty_record(self, slot: int) -> None:
        """The slot's game is over, or its policy buffer is full."""
        game, state = self._game(slot), self._records.states[slot]
        if state["verdict"] == PLAYING:
            self._games[slot], state["policy_entries"] = game, 0
            return
        turn = self.forest.trees.nodes[slot, ROOT]["board"]["turn"]
        ending, winner = explain(state["verdict"], turn)
        state["in_play"] = False
        del self._games[slot]
        self._on_game(replace(game, ending=ending, winner=winner, has_result=True))
        self.fill(slot)

    def _game(self, slot: int) -> Game:
        """The slot's game so far."""
        records, game = self._records, self._games[slot]
        plies = records.plies[slot, len(game) : self.forest.trees.slots["ply"][slot]]
        entries = slice(records.states["policy_entries"][slot])
        offsets = game.policy_offsets[-1] + np.cumsum(plies["policy_count"], dtype=np.int32)
        return replace(
            game,
            move_codes=np.concatenate([game.move_codes, plies["code"]]),
            search_values=np.concatenate([game.search_values, plies["value"]]),
            full_search=np.concatenate([game.full_search, plies["full_search"]]),
            models=np.concatenate([game.models, plies["model"]]),
            policy_offsets=np.concatenate([game.policy_offsets, offsets]),
            policy_codes=np.concatenate([game.policy_codes, records.policy_codes[slot, entries]]),
            policy_weights=np.concatenate(
                [game.policy_weights, records.policy_weights[slot, entries]]
            ),
        )

    def unfinished(self) -> list[Game]:
        """The games in play, each up to its latest move. Any thread may ask."""
        games: list[Game] = []
        for group in self.groups:  # a group at a time, so that play is never held up for long
            with self._lock:
                slots = range(group.first, group.end)
                games += (self._game(slot) for slot in slots if slot in self._games)
        return games
