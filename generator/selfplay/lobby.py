"""One search thread's games that have no slot just now.

A game leaves its slot while an engine thinks, and another takes that slot, so batches stay full.
When the engine has moved, a self-play game steps aside for it. The engines' threads only append to
`_replies`. All else belongs to whoever holds the slots' lock.
"""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from generator.selfplay.opponents import Opponents
from generator.selfplay.starts import GameStart
from kifumill_core.records.game import Game


class Lobby:
    """`on_lost` gets each game whose engine failed. No more than `most_games` are ever in play."""

    def __init__(
        self, opponents: Opponents, on_lost: Callable[[Game], None], most_games: float
    ) -> None:
        self._opponents, self._on_lost, self._most_games = opponents, on_lost, most_games
        self._replies: deque[tuple[GameStart, Game | None]] = deque()
        self._news, self._is_closed = threading.Event(), False
        self._with_engines = 0
        self._aside: deque[GameStart] = deque()
        self.answered: deque[GameStart] = deque()
        """Games in which the engine has moved, and that wait for a slot."""
        self.last_seen: dict[str, Game] = {}
        """By id, each unfinished game that has been here, as it last was."""

    def send_to_engine(self, start: GameStart) -> None:
        """Take a game in which it is the engine's turn."""
        self.last_seen[start.game.id] = start.game
        self._with_engines += 1
        self._opponents.ask(start.game, start.last_ply, partial(self._note_reply, start))

    def set_aside(self, start: GameStart) -> None:
        """Take a game that gives up its slot, and in which the next move is ours."""
        self.last_seen[start.game.id] = start.game
        self._aside.append(start)

    def next_start(self) -> GameStart | None:
        """The game with the best claim to a free slot, if one is waiting."""
        waiting = self.answered or self._aside
        return waiting.popleft() if waiting else None

    def has_room(self, in_slots: int) -> bool:
        """Whether a new game may start, when none is waiting for a slot."""
        return in_slots + self._with_engines < self._most_games

    @property
    def has_replies(self) -> bool:
        return bool(self._replies)

    def take_replies(self) -> list[Game]:
        """Move the games that are back from an engine to `answered`. Gives those that are over."""
        ended = []
        for _ in range(len(self._replies)):
            start, game = self._replies.popleft()
            self._with_engines -= 1
            if game is None:
                del self.last_seen[start.game.id]
                self._on_lost(start.game)
            elif game.has_result:
                ended.append(game)
            else:
                self.last_seen[game.id] = game
                self.answered.append(start._replace(game=game))
        return ended

    def wait_for_reply(self) -> bool:
        """False if no game is with an engine, or once the lobby is closed."""
        while self._with_engines and not (self._replies or self._is_closed):
            self._news.wait()
            self._news.clear()
        return self.has_replies and not self._is_closed

    def close(self) -> None:
        """End any wait. Any thread may call it."""
        self._is_closed = True
        self._news.set()

    def _note_reply(self, start: GameStart, game: Game | None) -> None:
        self._replies.append((start, game))
        self._news.set()
