"""Self-play on one device: search threads, an evaluator thread, and the games between them.

Each search thread owns at least two groups of games, and advances one while the others are with
the network. Python runs once a group, and once a finished game. The rest is without the GIL.
"""

import math
import time
from collections.abc import Callable, Sequence

from generator.evaluators.interface import Evaluator
from generator.evaluators.lineup import Lineup
from generator.search.driver import Driver
from generator.selfplay.lobby import Lobby
from generator.selfplay.opponents import Opponents, OpponentTotals
from generator.selfplay.rate_meter import RateMeter
from generator.selfplay.resignation import Resignation
from generator.selfplay.roots import RootSupply
from generator.selfplay.slots import GameSlots
from generator.selfplay.starts import GameStarter
from generator.selfplay.stats import PlayStats
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.config.worker import WorkerSettings
from kifumill_core.records.game import Game, Opening
from kifumill_core.run.memory import play_needs
from kifumill_core.system.memory import require_memory
from kifumill_core.system.pauses import Pause


def games_at_once(worker: WorkerSettings) -> int:
    """Enough for a batch at the device and one in search, or two of each with several threads."""
    automatic = worker.batch_size * (2 if worker.threads <= 1 else 4)
    return max(worker.games or automatic, 2 * worker.threads, 2)


class SelfPlay:
    """`on_game` gets each finished game, on a search thread, and must be quick.

    `resumed` games are played on first. With `games`, play ends once that many are finished,
    and with `positions` once they hold at least that many that can be trained on. `opponents` runs
    the engines of `selfplay.opponent`, for one `SelfPlay` at a time.
    """

    def __init__(
        self,
        search: SearchSettings,
        selfplay: SelfPlaySettings,
        worker: WorkerSettings,
        evaluator: Evaluator,
        generation: int,
        *,
        name: str,
        seed: int,
        on_game: Callable[[Game], None],
        openings: Sequence[Opening] | RootSupply = (),
        resumed: Sequence[Game] = (),
        games: int | None = None,
        positions: int | None = None,
        resignation: Resignation | None = None,
        opponents: Opponents | None = None,
    ) -> None:
        worker = worker.at_most(gpu=-1)  # one thread, unless they were set or measured
        self._batch_size, self._opponents = worker.batch_size, opponents
        self._starter = GameStarter(
            search,
            selfplay,
            name,
            seed,
            openings,
            resumed,
            games,
            resignation,
            positions,
            opponents,
        )
        slots = math.ceil(games_at_once(worker) / worker.threads)
        require_memory(play_needs(slots * worker.threads, search, worker.cache_mb))
        groups = max(2, math.ceil(slots / worker.batch_size))

        def finish(game: Game) -> None:
            on_game(game)
            self._starter.note_finished(game)

        # With no self-play to fill the slots, more games would only lengthen the engines' queues.
        most_games = slots if selfplay.opponent and selfplay.opponent_share == 1 else math.inf
        self._lobbies = [
            Lobby(opponents, self._starter.note_lost, most_games) if opponents else None
            for _ in range(worker.threads)
        ]
        self._clients = [
            GameSlots(
                slots,
                groups,
                search,
                selfplay,
                (worker.cache_mb << 20) // worker.threads,
                next_start=self._starter.next_start,
                on_game=finish,
                longest_game=self._starter.longest_game,
                lobby=lobby,
            )
            for lobby in self._lobbies
        ]
        for slot in range(slots):
            for client in self._clients:
                client.fill(slot)
        self._lineup = Lineup(evaluator, generation, expects_more=True)
        self._driver = Driver(self._clients, self._lineup, worker.batch_size)
        for client in self._clients:
            client.while_waiting = self._driver.batcher.away
        self._started = time.perf_counter()
        self.hindrance = Pause("play", lambda reason: self.pause() if reason else self.unpause())
        """Stops the search threads for as long as it has a reason, such as a full disk."""

    def start(self) -> None:
        """Begin play on other threads."""
        self._started = time.perf_counter()
        self._driver.start()
        self.meter = RateMeter(self.stats())

    def wait(self, timeout: float | None = None) -> bool:
        """Whether play has ended. Raises what a thread raised."""
        return self._driver.wait(timeout)

    def swap_model(self, evaluator: Evaluator, generation: int) -> None:
        """Use another model from the next batch on, in the middle of the games."""
        self._lineup.add(evaluator, generation)

    def pause(self) -> None:
        self._driver.pause()

    def unpause(self) -> None:
        self._driver.unpause()

    def stop(self) -> None:
        """Leave each game at its last move."""
        for lobby in filter(None, self._lobbies):
            lobby.close()
        self._driver.stop()
        if self._opponents:
            self._opponents.release_all()

    def unfinished(self) -> list[Game]:
        """Every game that is started or saved, and not finished. Some may finish meanwhile."""
        # Waiting games first: one that is started meanwhile is then seen twice, not missed.
        games = {game.id: game for game in self._starter.waiting()}
        games |= {game.id: game for client in self._clients for game in client.unfinished()}
        return list(games.values())

    def stats(self) -> PlayStats:
        """Totals since the start."""
        batcher, model = self._driver.batcher, self._lineup.in_use
        return PlayStats(
            games=self._starter.finished,
            trainable=self._starter.trainable,
            positions=sum(client.moves_played for client in self._clients),
            evaluations=batcher.evaluations,
            batches=batcher.batches,
            batch_rows=batcher.batches * self._batch_size,
            cache_hits=sum(client.forest.cache_hits for client in self._clients),
            device_seconds=batcher.device_seconds,
            seconds=time.perf_counter() - self._started,
            generation=model.generation,
            device=model.evaluator.description,
            fallback=model.evaluator.fallback,
            fault=self._lineup.fault,
            resign_below=self._starter.resignation.threshold,
            opponents=self._opponents.totals() if self._opponents else OpponentTotals(),
        )
