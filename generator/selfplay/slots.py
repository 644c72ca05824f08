"""One search thread's games: the self-play client of the search."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import islice

import numpy as np
from msgspec.structs import asdict

from generator.search.driver import Group, split_slots
from generator.search.forest import Forest, reserve, signed_seed
from generator.search.settings import one_record
from generator.search.tree import MOVE_ROOM, ROOT
from generator.selfplay.lobby import Lobby
from generator.selfplay.moves import PlaySettings, step_games
from generator.selfplay.record import GAME_STATE, PLY, POLICY_ROOM, GameRecords
from generator.selfplay.starts import GameStart
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.records.game import Game
from kifumill_core.records.legality import check_game
from kifumill_core.shogi.endings import PLAYING, explain

_FULL = POLICY_ROOM - MOVE_ROOM + 1
"""A policy buffer that counts this many entries stops the kernel after the slot's next move."""


class GameSlots:
    """Plays a game in each slot. `on_game` gets it at its end, and `next_start` gives the next.

    One thread steps it. The lock is held meanwhile, so others see each game between two steps.
    `longest_game` makes room for a game that is already longer than `selfplay.max_plies`.
    Games against engines need a `lobby`.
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
        lobby: Lobby | None = None,
    ) -> None:
        plies = max(selfplay.max_plies, longest_game)
        self.forest = Forest(slots, search, plies, cache_bytes)
        self.groups = split_slots(slots, groups)
        self._records = GameRecords(
            np.zeros(slots, GAME_STATE),
            reserve(slots, plies + 1, PLY),
            *(reserve(slots, _FULL + MOVE_ROOM, np.uint16) for _ in range(2)),
        )
        play = one_record(PlaySettings, asdict(search) | asdict(selfplay))
        self._memory = *self.forest.memory, self._records, play
        self._next_start, self._on_game = next_start, on_game
        self._starts: dict[int, GameStart] = {}  # by slot, without the moves still in its record
        self._lobby = lobby
        self._free: list[int] = []
        self._leaving: set[int] = set()  # slots whose game goes to the lobby after its next move
        self._making_way: set[int] = set()  # those of them that hold self-play
        self.while_waiting: Callable[[], AbstractContextManager[None]] = nullcontext
        """Entered for as long as every game is with an engine."""
        self._lock = threading.Lock()

    @property
    def moves_played(self) -> int:
        """In all the games so far."""
        return int(self._records.states["moves_played"].sum())

    def fill(self, slot: int) -> bool:
        """Give an empty slot the next game, to play on from its last move. False if none is due."""
        if (start := self._next_for_slot()) is None:
            self._free.append(slot)
            return False
        game, state = start.game, self._records.states[slot]
        codes, origin = game.move_codes, start.proof_origin
        self.forest.set_root(slot, game.start_sfen, codes[:origin], start.last_ply)
        if origin is not None:
            self.forest.recall_proof(slot)
            self.forest.advance(slot, codes[origin:])
        state["in_play"], state["verdict"], state["policy_entries"] = True, PLAYING, 0
        state["seed"], state["resign_below"] = signed_seed(game.seed), start.resign_below
        state["opening_plies"] = start.opening_plies
        self._starts[slot] = start
        if start.engine:
            self._leave_after_move(slot)
        return True

    def _next_for_slot(self) -> GameStart | None:
        lobby = self._lobby
        if lobby and (waiting := lobby.next_start()):
            return waiting
        while (not lobby or lobby.has_room(len(self._starts))) and (start := self._next_start()):
            check_game(start.game)
            if not (lobby and start.waits_for_engine):
                return start
            lobby.send_to_engine(start)
        return None

    def _leave_after_move(self, slot: int) -> None:
        """The slot's record must be empty."""
        self._records.states[slot]["policy_entries"] = _FULL
        self._leaving.add(slot)

    def has_work(self) -> bool:
        while self._lobby and not self._starts:
            with self.while_waiting():
                if not self._lobby.wait_for_reply():
                    break
            with self._lock:
                self._take_replies(self._lobby)
        return bool(self._starts)

    def step(self, group: Group, model: int, first_row: int) -> None:
        with self._lock:
            if self._lobby and self._lobby.has_replies:
                self._take_replies(self._lobby)
            slot, group.rows = group.first, 0
            while True:
                slot, group.rows = step_games(
                    *self._memory, group.leaves, model, first_row, slot, group.end, group.rows
                )
                if slot == group.end:
                    return
                self._empty_record(slot)

    def _take_replies(self, lobby: Lobby) -> None:
        """Find slots for the games in which an engine has moved."""
        for game in lobby.take_replies():
            self._finish(game)
        while self._free and self.fill(self._free.pop()):
            pass
        staying = (slot for slot in self._starts if slot not in self._leaving)
        for slot in list(islice(staying, max(0, len(lobby.answered) - len(self._making_way)))):
            self._starts[slot] = self._starts[slot]._replace(game=self._game(slot))
            self._leave_after_move(slot)
            self._making_way.add(slot)

    def _empty_record(self, slot: int) -> None:
        """The slot's game is over, is leaving, or has filled its policy buffer."""
        origin = self.forest.proof_origin(slot)
        start = self._starts[slot]._replace(game=self._game(slot), proof_origin=origin)
        state, lobby = self._records.states[slot], self._lobby
        if state["verdict"] == PLAYING and slot not in self._leaving:
            self._starts[slot], state["policy_entries"] = start, 0
            return
        if state["verdict"] == PLAYING and origin is not None and not start.engine:
            self._starts[slot] = start  # the mate ends within this step
            self._leave_after_move(slot)
            return
        state["in_play"] = False
        del self._starts[slot]
        self._leaving.discard(slot)
        self._making_way.discard(slot)
        if lobby and state["verdict"] == PLAYING:
            (lobby.send_to_engine if start.waits_for_engine else lobby.set_aside)(start)
        else:
            turn = self.forest.trees.nodes[slot, ROOT]["board"]["turn"]
            ending, winner = explain(state["verdict"], turn)
            self._finish(replace(start.game, ending=ending, winner=winner, has_result=True))
        self.fill(slot)

    def _finish(self, game: Game) -> None:
        if self._lobby:
            self._lobby.last_seen.pop(game.id, None)
        self._on_game(game)

    def _game(self, slot: int) -> Game:
        """The slot's game so far."""
        records, game = self._records, self._starts[slot].game
        plies = records.plies[slot, len(game) : self.forest.trees.slots["ply"][slot]]
        entries = slice(_FULL * (slot in self._leaving), records.states["policy_entries"][slot])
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
                games += (self._game(slot) for slot in slots if slot in self._starts)
        if self._lobby is None:
            return games
        with self._lock:  # a game that changed slots meanwhile has been through the lobby
            games += self._lobby.last_seen.values()
        return list({game.id: game for game in sorted(games, key=len)}.values())
