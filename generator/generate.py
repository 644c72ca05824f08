"""Self-play straight into a run's shards, with no trainer."""

import dataclasses
import hashlib
import logging
import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from generator.evaluators.interface import Evaluator
from generator.evaluators.registry import check_device, open_evaluator
from generator.selfplay.loop import SelfPlay, compile_kernels, games_at_once
from generator.selfplay.pausing import pause_of
from generator.selfplay.rate_meter import RateMeter
from generator.selfplay.resignation import Resignation
from generator.selfplay.starts import check_openings
from kifumill_core.config import Config
from kifumill_core.formats.openings import load_openings
from kifumill_core.model.trial import read_user_model
from kifumill_core.records.game import Game
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.lock_check import check_locks
from kifumill_core.run.memory import play_needs, require_memory
from kifumill_core.run.models import ensure_first_model, publish_model
from kifumill_core.run.settings_history import remember_settings
from kifumill_core.run.worker_report import WorkerReport
from kifumill_core.store.reader import read_games, read_totals
from kifumill_core.store.writer import GameWriter
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import try_lock
from kifumill_core.system.pauses import Pause

ROUND_SECONDS = 1.0

log = logging.getLogger(__name__)


@dataclasses.dataclass
class GenerateTotals:
    games: int = 0
    positions: int = 0
    repeats: int = 0
    """Games that the run already held from the same seed, and so were not stored again."""
    report: WorkerReport = dataclasses.field(default_factory=WorkerReport)


class GenerateJob:
    """One `generate`. Making it does all the slow work, and stores no game."""

    def __init__(self, config: Config, folder: Path, gpu: int, model: Path | None) -> None:
        self._config = config
        check_device(config.evaluator, gpu)
        source = config.selfplay.openings
        self._openings = load_openings(Path(source)) if source else []
        check_openings(self._openings, config.selfplay.max_plies)
        games = games_at_once(config.worker)
        require_memory(play_needs(games, config.search.simulations, config.worker.cache_mb))
        self.run, self._generation, self._evaluator = _open_model(config, folder, gpu, model)
        remember_settings(self.run, config, "generate", read_totals(self.run).games)
        compile_kernels()
        self._writer = GameWriter(self.run, config.storage)
        self._finished: deque[Game] = deque()
        self._pause = Pause("play")
        self.totals = GenerateTotals()

    def play(
        self,
        games: int,
        seed: int | None,
        stop: threading.Event,
        show: Callable[[GenerateTotals], None],
    ) -> None:
        """Play `games` games, or until `stop`. Either way every finished game is stored."""
        with _tuner(self.run, seed) as resignation, _claim_seed(self.run, seed) as (seed, known):
            play = SelfPlay(
                self._config.search,
                self._config.selfplay,
                self._config.worker,
                self._evaluator,
                self._generation,
                name=_worker_name(seed),
                seed=seed,
                on_game=lambda game: self._finished.append(_with_id_of_its_moves(game)),
                openings=self._openings,
                games=games,
                resignation=resignation,
            )
            self._pause = pause_of(play)
            play.start()
            try:
                self._watch(play, known, stop, show)
            finally:
                play.stop()
                self._store(known)
        if self._finished:
            raise KifumillError(
                f"{len(self._finished)} games were not stored: {self._pause.reason}"
            )

    def _watch(
        self,
        play: SelfPlay,
        known: set[str],
        stop: threading.Event,
        show: Callable[[GenerateTotals], None],
    ) -> None:
        meter = RateMeter(play.stats())
        while not stop.is_set():
            done = play.wait(ROUND_SECONDS)
            stats = play.stats()
            self._store(known)
            if stats.fault:
                raise KifumillError(f"{stats.fault}: give another --model")
            self.totals.report = meter.report(stats)
            show(self.totals)
            if done and not self._finished:
                return
            if done:
                stop.wait(ROUND_SECONDS)

    def _store(self, known: set[str]) -> None:
        waiting = list(self._finished)
        new = [game for game in waiting if game.id not in known]
        try:
            if new:
                self._writer.append(new)
        except OSError as error:
            self._pause.update(f"cannot write to {self.run.shards} ({error.strerror})")
            return
        self._pause.update("")
        for _ in waiting:
            self._finished.popleft()
        self.totals.games += len(new)
        self.totals.positions += sum(map(len, new))
        self.totals.repeats += len(waiting) - len(new)


def _open_model(
    config: Config, folder: Path, gpu: int, path: Path | None
) -> tuple[RunFolder, int, Evaluator]:
    """Each move names its model by generation, so a user's model becomes one of the run's."""
    settings, batch_size = config.evaluator, config.worker.batch_size
    if path is None:
        check_locks(run := RunFolder.create(folder))
        generation = ensure_first_model(run, config)
        model = run.model(generation).read_bytes()
        return run, generation, open_evaluator(model, settings, gpu, batch_size)
    model, source = read_user_model(path)
    evaluator = open_evaluator(model, settings, gpu, batch_size)
    check_locks(run := RunFolder.create(folder))
    for generation in reversed(run.generations()):
        kept = run.model(generation)
        if kept.stat().st_size == len(model) and kept.read_bytes() == model:
            return run, generation, evaluator
    generation = publish_model(run, model, "user", source)
    log.info("%s is now the run's newest model, generation %d", path, generation)
    return run, generation, evaluator


@contextmanager
def _tuner(run: RunFolder, seed: int | None) -> Iterator[Resignation]:
    """It goes on from the last `generate`, unless a seed is to give the same games again."""
    resignation, path = Resignation(0.0), run.status / "resignation.json"
    if seed is None:
        resignation.load(path)
    yield resignation
    if seed is None:
        resignation.save(path)


@contextmanager
def _claim_seed(run: RunFolder, seed: int | None) -> Iterator[tuple[int, set[str]]]:
    """The seed to play with, and the ids of the games that it has already given this run."""
    if seed is None:
        yield secrets.randbits(64), set()
        return
    if (lock := try_lock(run.status / f"seed-{seed}.lock")) is None:
        raise KifumillError(f"seed {seed} is being played into {run.path} now: give another --seed")
    with lock:
        yield seed, {game.id for game in read_games(run.path) if game.worker == _worker_name(seed)}


def _worker_name(seed: int) -> str:
    return f"generate/{seed}"


def _with_id_of_its_moves(game: Game) -> Game:
    """One seed gives other games under another model or other settings, and those are new."""
    content = f"{game.id} {game.start_sfen} {game.settings}".encode() + game.move_codes.tobytes()
    return dataclasses.replace(game, id=hashlib.blake2b(content, digest_size=16).hexdigest())
