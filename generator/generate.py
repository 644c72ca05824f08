"""Self-play straight into a run's shards, with no trainer."""

import dataclasses
import hashlib
import logging
import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from generator.evaluators.interface import Evaluator
from generator.evaluators.registry import check_device, open_evaluator
from generator.matches.opponent_choice import own_opponents
from generator.matches.opponent_pool import OpponentPool
from generator.selfplay.compiling import compile_kernels
from generator.selfplay.loop import SelfPlay, games_at_once
from generator.selfplay.resignation import Resignation
from generator.selfplay.roots import DrawnRoots, RootSupply, UnusedRoots
from generator.selfplay.stats import PlayStats
from generator.selfplay.threads import with_measured_threads
from kifumill_core.config import Config
from kifumill_core.config.delivery import StorageSettings
from kifumill_core.formats.books.openings import book_of
from kifumill_core.network.onnx.model_file import LargeModel, Model
from kifumill_core.network.onnx.trial import Source, read_model_to_play
from kifumill_core.records.game import NO_MODEL, Game
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.lock_check import check_locks
from kifumill_core.run.memory import play_needs
from kifumill_core.run.models import (
    ensure_first_model,
    latest_generation,
    model_record,
    publish_model,
)
from kifumill_core.run.reports.worker import WorkerReport
from kifumill_core.run.settings_history import (
    has_trainer,
    read_settings_history,
    remember_settings,
    withdrawn_if_refused,
)
from kifumill_core.store.reader import read_games, read_totals
from kifumill_core.store.root_ledger import RootLedger
from kifumill_core.store.writer import GameWriter
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import is_locked, try_lock
from kifumill_core.system.memory import require_memory
from kifumill_core.system.pauses import Pause
from kifumill_core.system.threads import repeating

ROUND_SECONDS = 1.0
SAVE_SECONDS = 30.0

log = logging.getLogger(__name__)


@dataclasses.dataclass
class GenerateTotals:
    """What one `generate` has stored so far."""

    games: int = 0
    positions: int = 0
    trainable: int = 0
    """Those of the positions that can be trained on."""
    repeats: int = 0
    """Games that the run already held from the same seed, and so were not stored again."""
    share_done: float = 0.0
    """From 0 to 1, of the way to whichever goal is nearest."""
    is_complete: bool = False
    """Whether play has ended by itself."""
    roots_left: int | None = None
    """Under `opening_order = "once"`, the start positions of the part that are still free."""
    roots_with_workers: int = 0
    """Those that a trainer has handed to its workers, and that they have not played."""
    report: WorkerReport = dataclasses.field(default_factory=WorkerReport)


class _Player(NamedTuple):
    """The model that plays."""

    evaluator: Evaluator
    generation: int
    guest: Source | None = None
    """Its file, if it is not one of the run's models. Its games then name that file."""


class GenerateJob:
    """One `generate`. Making it does all the slow work, and stores no game."""

    def __init__(self, config: Config, folder: Path, gpu: int, model: Path | None) -> None:
        self._config = config
        check_device(config.evaluator, gpu)
        self._engines = own_opponents(config.selfplay)
        self._book = book_of(config.selfplay)
        self._once = config.selfplay.opening_order == "once"
        games = games_at_once(config.worker.at_most(gpu))
        require_memory(play_needs(games, config.search, config.worker.cache_mb))
        self.run, self._player = _open_model(config, folder, gpu, model)
        config, storage = _settle_retention(self.run, config)
        self._start = remember_settings(self.run, config, "generate", read_totals(self.run).games)
        self._worker = with_measured_threads(
            config.worker, config.search, config.selfplay, self._player.evaluator, gpu
        )
        self._writer = GameWriter(self.run, storage)
        self._finished: deque[Game] = deque()
        self._free_roots = 0  # when play began
        self.totals = GenerateTotals()

    def play(
        self,
        games: int | None,
        seed: int | None,
        stop: threading.Event,
        show: Callable[[GenerateTotals], None],
        *,
        positions: int | None = None,
        part: tuple[int, int] = (0, 1),
    ) -> None:
        """Play until `games` games, `positions` trainable positions, the last root or `stop`.

        Every finished game is stored. `part` is (I, N) for one of N jobs that share the work.
        """
        with (
            withdrawn_if_refused(self.run, self._start, lambda: self.totals.games > 0),
            _tuner(self.run, seed) as resignation,
            self._seed_of(seed, part) as (seed, known),
            self._roots_of(part) as roots,
            self._opponents(stop) as opponents,
        ):
            play = SelfPlay(
                self._config.search,
                self._config.selfplay,
                self._worker,
                self._player.evaluator,
                self._player.generation,
                name=_worker_name(seed),
                seed=seed,
                on_game=self._finish,
                openings=roots or (),
                games=games,
                positions=positions,
                resignation=resignation,
                opponents=opponents,
            )
            play.start()
            try:
                for stats in self._rounds(play, known, stop):
                    self.totals.share_done = self._share_done(stats, games, positions)
                    show(self.totals)
            finally:
                play.stop()
                self._store(known, play.hindrance)
                if self._book:
                    self._book.log_skipped()
        if self._finished:
            raise KifumillError(
                f"{len(self._finished)} games were not stored: {play.hindrance.reason}"
            )

    def _finish(self, game: Game) -> None:
        guest = self._player.guest
        self._finished.append(_with_id_of_its_moves(_played_by(guest, game) if guest else game))

    @contextmanager
    def _seed_of(self, seed: int | None, part: tuple[int, int]) -> Iterator[tuple[int, set[str]]]:
        """The seed to play with, and the ids of the games that it has already given this run.

        Parts that draw their roots at random need seeds of their own. Under "once" a game follows
        from its root, whichever part plays it, and no root is played twice.
        """
        if seed is None or self._once:
            yield secrets.randbits(64) if seed is None else seed, set()
            return
        if part[1] > 1:
            seed = int.from_bytes(hashlib.sha256(f"{seed} part {part[0]}".encode()).digest()[:8])
        if (lock := try_lock(self.run.status / f"seed-{seed}.lock")) is None:
            raise KifumillError(
                f"this seed is being played into {self.run.path} now: give another --seed"
            )
        with lock:
            name = _worker_name(seed)
            yield seed, {game.id for game in read_games(self.run) if game.worker == name}

    @contextmanager
    def _roots_of(self, part: tuple[int, int]) -> Iterator[RootSupply | None]:
        if not (self._book and self._once):
            yield DrawnRoots(self._book) if self._book else None
            return
        (index, parts), count = part, len(self._book)
        share = count * index // parts, count * (index + 1) // parts
        with closing(RootLedger(self.run, self._book.id, share)) as ledger:
            self._free_roots = ledger.free
            with repeating("used roots", SAVE_SECONDS, ledger.try_to_save):
                yield UnusedRoots(self._book, ledger)
            ledger.try_to_save()
            self.totals.roots_with_workers = ledger.leased()
            self.totals.roots_left = ledger.unused - self.totals.roots_with_workers

    @contextmanager
    def _opponents(self, stop: threading.Event) -> Iterator[OpponentPool | None]:
        if not self._engines:
            yield None
            return
        with closing(OpponentPool(self._engines, self._config.worker)) as pool:
            pool.require_started(stop)
            yield pool

    def _rounds(
        self, play: SelfPlay, known: set[str], stop: threading.Event
    ) -> Iterator[PlayStats]:
        """Stores the finished games about once a second, and then yields."""
        while not (stop.is_set() or self.totals.is_complete):
            done = play.wait(ROUND_SECONDS)
            stats = play.stats()
            self._store(known, play.hindrance)
            if stats.fault:
                raise KifumillError(f"{stats.fault}: give another --model")
            if stats.opponents.fault:
                raise KifumillError(stats.opponents.fault)
            self.totals.report = play.meter.report(stats)
            self.totals.is_complete = done and not self._finished
            yield stats
            if done and self._finished:
                stop.wait(ROUND_SECONDS)

    def _share_done(self, stats: PlayStats, games: int | None, positions: int | None) -> float:
        skipped = self._book.skipped.total() if self._book else 0
        ways = (
            (stats.games, games),
            (stats.trainable, positions),
            (stats.games + skipped, self._free_roots),
        )
        return min(1.0, max((done / goal for done, goal in ways if goal), default=0.0))

    def _store(self, known: set[str], hindrance: Pause) -> None:
        waiting = list(self._finished)
        new = [game for game in waiting if game.id not in known]
        try:
            if new:
                self._writer.append(new)
        except OSError as error:
            hindrance.update(f"cannot write to {self.run.shards} ({error.strerror})")
            return
        hindrance.update("")
        for _ in waiting:
            self._finished.popleft()
        self.totals.games += len(new)
        self.totals.positions += sum(map(len, new))
        self.totals.trainable += sum(game.trainable_positions for game in new)
        self.totals.repeats += len(waiting) - len(new)


def _open_model(
    config: Config, folder: Path, gpu: int, path: Path | None
) -> tuple[RunFolder, _Player]:
    """A user's model becomes one of the run's, unless the run's models come from training."""

    def evaluator_of(model: Model) -> Evaluator:
        compile_kernels(gpu)  # on all cores, or the evaluator would compile its own on one
        return open_evaluator(model, config.evaluator, gpu, config.worker.batch_size)

    if path is None:
        check_locks(run := RunFolder.create(folder))
        generation = ensure_first_model(run, config)
        return run, _Player(evaluator_of(run.model(generation).read_bytes()), generation)
    model, source = read_model_to_play(path)
    evaluator = evaluator_of(model)
    check_locks(run := RunFolder.create(folder))
    if isinstance(model, LargeModel):
        log.info("%s plays these games only: it is too large to be kept in the run", path)
        return run, _Player(evaluator, 0, guest=source)
    for generation in reversed(run.generations()):
        kept = run.model(generation)
        if kept.stat().st_size == len(model) and kept.read_bytes() == model:
            return run, _Player(evaluator, generation)
    if _is_trained(run):
        log.info("%s plays these games only: the run's own models stay as they are", path)
        return run, _Player(evaluator, 0, guest=source)
    generation = publish_model(run, model, "user", source)
    log.info("%s is now the run's newest model, generation %d", path, generation)
    return run, _Player(evaluator, generation)


def _is_trained(run: RunFolder) -> bool:
    """Whether a trainer or a learner is at work on the run, or has been."""
    history, newest = read_settings_history(run), latest_generation(run)
    return (
        has_trainer(run, history)
        or history.has_started("train", "learner")
        or is_locked(run.learner_lock)
        or run.saved_step() > 0
        or (newest is not None and model_record(run, newest).origin == "learner")
    )


def _played_by(guest: Source, game: Game) -> Game:
    record = msgspec.json.decode(game.settings) | {"model": guest}
    models = np.full_like(game.models, NO_MODEL)
    return dataclasses.replace(game, models=models, settings=msgspec.json.encode(record).decode())


def _settle_retention(run: RunFolder, config: Config) -> tuple[Config, StorageSettings]:
    """The config to record, and the storage to write with. Only a trainer deletes its games."""
    history = read_settings_history(run)
    if not has_trainer(run, history):
        return config, config.storage
    own = history.in_force().get("storage.keep_gb", 0.0)
    if config.storage.keep_gb not in (0, own):
        log.warning("storage.keep_gb is not applied: in a trainer's run only the trainer deletes")
    recorded = msgspec.structs.replace(config.storage, keep_gb=own)
    unlimited = msgspec.structs.replace(config.storage, keep_gb=0.0)
    return msgspec.structs.replace(config, storage=recorded), unlimited


@contextmanager
def _tuner(run: RunFolder, seed: int | None) -> Iterator[Resignation]:
    """The last `generate`'s resignation tuner. A seed gets a new one, so that its games repeat."""
    resignation, path = Resignation(0.0), run.status / "resignation.json"
    if seed is None:
        resignation.load(path)
    yield resignation
    if seed is None:
        resignation.save(path)


def _worker_name(seed: int) -> str:
    return f"generate/{seed}"


def _with_id_of_its_moves(game: Game) -> Game:
    """One seed gives other games under another model or other settings, and those are new."""
    content = f"{game.id} {game.start_sfen} {game.settings}".encode() + game.move_codes.tobytes()
    return dataclasses.replace(game, id=hashlib.blake2b(content, digest_size=16).hexdigest())
