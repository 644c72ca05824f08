"""Self-play on one device: search threads, an evaluator thread, and the games between them.

Each search thread owns at least two groups of games, and advances one while the others are with
the network. Python runs once a group, and once a finished game. The rest is without the GIL.
"""

import math
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from generator.evaluators.batcher import Batcher, Closed, Share
from generator.evaluators.interface import Evaluator, fallback_of
from generator.evaluators.standin import StandIn
from generator.search.forest import Forest
from generator.selfplay.resignation import Resignation
from generator.selfplay.slots import Table
from generator.selfplay.starts import GameStarter
from generator.selfplay.stats import PlayStats
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.config.worker import WorkerSettings
from kifumill_core.records.game import Game, Opening
from kifumill_core.run.memory import play_needs, require_memory
from kifumill_core.shogi.playouts import sample_leaves
from kifumill_core.shogi.position import Position

_SWITCH_SECONDS = 0.0002
"""Python's usual 5 ms would let any busy thread keep the device waiting for a batch's time."""


def games_at_once(worker: WorkerSettings) -> int:
    """With one thread, a batch at the device and one in search. With more, two of each."""
    automatic = worker.batch_size * (2 if worker.threads == 1 else 4)
    return max(worker.games or automatic, 2 * worker.threads)


class SelfPlay:
    """`on_game` gets each finished game, on a search thread, and must be quick.

    `resumed` games are played on first. With `games`, play ends once that many are finished.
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
        openings: Sequence[Opening] = (),
        resumed: Sequence[Game] = (),
        games: int | None = None,
        resignation: Resignation | None = None,
    ) -> None:
        self._batch_size = worker.batch_size
        self._starter = GameStarter(
            search, selfplay, name, seed, openings, resumed, games, resignation
        )
        self._batcher = Batcher(evaluator, generation, worker.batch_size, worker.threads)
        seats = math.ceil(games_at_once(worker) / worker.threads)
        require_memory(play_needs(seats * worker.threads, search.simulations, worker.cache_mb))
        groups = max(2, math.ceil(seats / worker.batch_size))
        cache_bytes, longest = (worker.cache_mb << 20) // worker.threads, self._starter.longest_game
        forests = [
            Forest(seats, search, selfplay, cache_bytes, longest_game=longest)
            for _ in range(worker.threads)
        ]
        self._tables = [Table(forest, groups, self._starter, on_game) for forest in forests]
        for seat in range(seats):
            for table in self._tables:
                table.fill(seat)

        self._unpaused, self._done = threading.Event(), threading.Event()
        self._unpaused.set()
        self._errors: list[BaseException] = []
        self._searchers = [
            self._thread(f"search-{index}", partial(self._search, table))
            for index, table in enumerate(self._tables)
        ]
        self._threads = [
            *self._searchers,
            self._thread("evaluator", self._batcher.serve),
            self._thread("closer", self._close_when_played),
        ]
        self._started = time.perf_counter()

    def _thread(self, name: str, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except Closed:
                pass
            except BaseException as error:
                self._errors.append(error)
                self._batcher.close()
                self._unpaused.set()

        return threading.Thread(target=guarded, name=name, daemon=True)

    def _search(self, table: Table) -> None:
        batcher = self._batcher
        model = batcher.first_tag
        shares: list[list[Share]] = [[] for _ in table.groups]
        try:
            while table.forest.occupied_seats():
                for index, group in enumerate(table.groups):
                    if not self._unpaused.is_set():
                        with batcher.away():
                            self._unpaused.wait()
                    first_row = 0
                    if shares[index]:
                        model, first_row = batcher.collect(shares[index], group.leaves)
                    table.step(group, model, first_row)
                    shares[index] = batcher.submit(group.leaves, group.rows)
        finally:
            batcher.leave()

    def _close_when_played(self) -> None:
        for thread in self._searchers:
            thread.join()
        self._batcher.close()
        self._threads[-2].join()
        self._done.set()

    def start(self) -> None:
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_SECONDS))
        self._started = time.perf_counter()
        for thread in self._threads:
            thread.start()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether play has ended. Raises what a thread raised."""
        done = self._done.wait(timeout)
        if self._errors:
            raise self._errors[0]
        return done

    def swap_model(self, evaluator: Evaluator, generation: int) -> None:
        self._batcher.swap_model(evaluator, generation)

    def pause(self) -> None:
        if not self._errors:
            self._unpaused.clear()

    def unpause(self) -> None:
        self._unpaused.set()

    def stop(self) -> None:
        """Leave each game at its last move."""
        self._batcher.close()
        self._unpaused.set()
        if self._threads[-1].ident is not None:
            self._done.wait()

    def unfinished(self) -> list[Game]:
        """Every game that is started or saved, and not finished. Some may finish meanwhile."""
        # Waiting games first: one that is started meanwhile is then seen twice, not missed.
        games = {game.id: game for game in self._starter.waiting()}
        games |= {game.id: game for table in self._tables for game in table.unfinished()}
        return list(games.values())

    def stats(self) -> PlayStats:
        batcher, model = self._batcher, self._batcher.lineup.in_use
        return PlayStats(
            games=self._starter.finished,
            positions=sum(table.forest.moves_played for table in self._tables),
            evaluations=batcher.evaluations,
            batches=batcher.batches,
            batch_rows=batcher.batches * self._batch_size,
            cache_hits=sum(table.forest.cache_hits for table in self._tables),
            device_seconds=batcher.device_seconds,
            seconds=time.perf_counter() - self._started,
            generation=model.generation,
            device=model.evaluator.description,
            fallback=fallback_of(model.evaluator),
            fault=batcher.lineup.fault,
            resign_below=self._starter.resignation.threshold,
        )


def compile_kernels() -> None:
    """Use each kernel of the rules and the search once, which leaves it in the cache."""
    position = Position()
    for move in ["2h3h", "8b7b", "3h2h", "7b8b"] * 3:
        position.push(move)
    position.perft(1)
    position.find_mate()
    position.features()
    Position("4k4/9/9/9/9/9/9/9/4K4 w - 1")
    sample_leaves(1)
    settings = SearchSettings(simulations=1), SelfPlaySettings(max_plies=1), WorkerSettings()
    play = SelfPlay(*settings, StandIn(), 0, name="", seed=0, on_game=lambda game: None, games=1)
    play.start()
    play.wait()
