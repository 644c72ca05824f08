"""The worker process: self-play between a spool and an uplink.

The calling thread does all the steering, in short rounds that never wait on the network or on a
model. Search threads only call `_finished`.
"""

import atexit
import logging
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from generator.delivery.discovery import identify_run
from generator.delivery.root_feed import RootFeed
from generator.delivery.spool import Spool
from generator.delivery.spool_folders import default_root
from generator.delivery.transfers import RetryTimer
from generator.delivery.uplink import Uplink
from generator.evaluators.interface import Evaluator
from generator.evaluators.model_loader import ModelLoader
from generator.evaluators.registry import check_device, open_evaluator
from generator.matches.opponent_choice import allowed_opponents, own_opponents
from generator.matches.opponent_pool import OpponentPool
from generator.selfplay.compiling import compile_kernels
from generator.selfplay.goal import Goal
from generator.selfplay.loop import SelfPlay, games_at_once
from generator.selfplay.resignation import Resignation
from generator.selfplay.roots import DrawnRoots
from generator.selfplay.threads import with_measured_threads
from kifumill_core.config import Config
from kifumill_core.config.delivery import DeliverySettings
from kifumill_core.config.worker import WorkerSettings
from kifumill_core.formats.books.openings import OpeningBook
from kifumill_core.records.game import Game
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.lock_check import check_locks
from kifumill_core.run.reports.worker import WorkerReport
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.logs import log_to_file
from kifumill_core.system.pauses import Pause, StoppedWhileFullError, wait_for_room
from kifumill_core.transport.assignment import Assignment

ROUND_SECONDS = 0.1
DRAIN_SECONDS = 5.0
"""How long a stopping worker waits for acks. What is left stays in the spool."""
AWAY_SECONDS = 5.0
"""How long it waits for a spool that is hidden or being restored."""
CALIBRATION_GAMES = 32

log = logging.getLogger(__name__)


def run_worker(
    config: Config,
    target: str,
    gpu: int,
    stop: threading.Event,
    *,
    spool_folder: Path | None = None,
    games: int | None = None,
    positions: int | None = None,
    book: OpeningBook | None = None,
    cores: int | None = None,
) -> bool:
    """Play for the trainer at `target` (an address or a run folder) until `stop`.

    It returns by itself once `games` games or `positions` trainable positions are acknowledged, or
    the trainer has no start position left. False if `stop` came before such a goal. `book` takes
    the place of the trainer's start positions. `cores` is its share, if it has not all of them.
    """
    check_device(config.evaluator, gpu)
    own_opponents(config.selfplay)  # to refuse a mistake now
    goal = Goal(games, positions)
    if (run_id := identify_run(target, config.delivery, stop)) is None:
        return not goal.is_set
    shared_run = _run_that_holds_the_spool(target, spool_folder)
    if shared_run:
        check_locks(shared_run)
    if (spool := open_spool(config.delivery, target, run_id, spool_folder, stop)) is None:
        return not goal.is_set
    name = f"{socket.gethostname()}/{spool.folder.resolve().name}"
    with spool, Uplink(target, spool, config.delivery, name) as uplink:
        log_to_file(spool.folder / "worker.log", config.storage.log_mb)
        log.info("worker %s spools to %s", name, spool.folder)
        worker = Worker(config, gpu, name, spool, uplink, goal, book, shared_run, cores)
        try:
            worker.play(stop)
        finally:
            worker.pause()
            spool.prepare_to_stop(AWAY_SECONDS)
            worker.put_away()
            worker.dismiss_opponents()
            spool.send_from_memory()
        return worker.deliver(stop)


def _run_that_holds_the_spool(target: str, spool_folder: Path | None) -> RunFolder | None:
    """The run, if the spool lies in its folder and so depends on that folder's locks."""
    run = Path(target).resolve()
    is_inside = spool_folder is None or spool_folder.resolve().is_relative_to(run)
    return RunFolder.open(target) if "://" not in target and is_inside else None


def open_spool(
    settings: DeliverySettings, target: str, run_id: str, folder: Path | None, stop: threading.Event
) -> Spool | None:
    """Waits while the disk is full. None if `stop` comes first."""

    def open_it() -> Spool:
        if folder is None:
            return Spool.claim(default_root(target), run_id, settings)
        return Spool(folder, run_id, settings)

    try:
        return wait_for_room(open_it, Pause("opening a spool"), stop)
    except StoppedWhileFullError:
        return None


@dataclass(eq=False)
class Worker:
    """Keeps self-play going under the trainer's latest settings and model. For one thread."""

    config: Config
    """The worker's own. The search and self-play settings come from the trainer instead."""
    gpu: int
    name: str
    spool: Spool
    uplink: Uplink
    goal: Goal
    book: OpeningBook | None
    """Start positions to play in place of the trainer's."""
    shared_run: RunFolder | None = None
    """The run, if the spool lies in its folder."""
    cores: int | None = None
    """This worker's share of the cores, or None if it has them all."""

    def __post_init__(self) -> None:
        self._measured: WorkerSettings | None = None
        """Its own settings, with the threads that the trainer's search needs."""
        self._feed: RootFeed | None = None
        self._opponents: OpponentPool | None = None
        self._opponent_fault = ""  # as last logged
        self._loader = ModelLoader(self._load)
        atexit.register(self._loader.settle, DRAIN_SECONDS)
        self._recent_games: deque[Game] = deque(maxlen=CALIBRATION_GAMES)
        self._assignment: Assignment | None = None
        self._model: tuple[Evaluator, int] | None = None
        self._playing: SelfPlay | None = None
        self._unfinished = self.spool.load_unfinished()
        self._resignation = Resignation(0.0)  # until the trainer's settings come
        self._resignation.load(self._tuner_path)
        self._next_save = time.monotonic() + self.config.worker.save_seconds

    def play(self, stop: threading.Event) -> None:
        """Until `stop`, the goal or the last start position. `put_away` must follow."""
        while not stop.wait(ROUND_SECONDS) and not self._is_done:
            self.uplink.check()
            self._follow_settings()
            self._follow_models()
            self._log_opponent_fault()
            if self._playing is None:
                self._start_play()
            elif self._playing.wait(0) or self._can_fill_empty_slots:
                self.put_away(say=False)
            else:
                self._playing.hindrance.update(self.spool.blocked)
                self._save_when_due(self._playing)
            self.uplink.set_report(self._report())

    def pause(self) -> None:
        """Hold play where it is."""
        if self._playing is not None:
            self._playing.pause()

    def put_away(self, say: bool = True) -> None:
        """Stop play, and save the games in progress for the next worker on this spool."""
        if self._playing is None:
            return
        play, self._playing = self._playing, None
        play.stop()
        self.goal.count(stats := play.stats())
        self._unfinished = unfinished = play.unfinished()
        if self._save(unfinished) and say:
            log.info("finished %d games, saved %d unfinished", stats.games, len(unfinished))

    def dismiss_opponents(self) -> None:
        """End the engines' processes, once play is put away."""
        if self._opponents:
            self._opponents.close()
        self._opponents = None

    def deliver(self, stop: threading.Event) -> bool:
        """Wait for acks: briefly after a stop, otherwise for as long as it takes.

        False if there was a goal, and it is not met.
        """
        self.uplink.set_report(WorkerReport(state="stopped"))
        is_done = self._is_done
        self._log_summary()
        if self._feed:
            self._feed.keep_only(self._unfinished, closing=True)
        while not stop.is_set() and not self.uplink.drain(ROUND_SECONDS):
            self.uplink.check()
        if not self.uplink.drain(DRAIN_SECONDS if self.uplink.is_connected else 0):
            log.info("games not yet acknowledged stay in %s for the next worker", self.spool.folder)
        if not self.goal.is_set:
            return True
        if rejected := self.uplink.rejected_games():
            raise KifumillError(f"the trainer rejected {rejected} games: its log says why")
        return is_done and self.spool.empty

    @property
    def _is_done(self) -> bool:
        return self._playing is None and (self.goal.is_met or self._is_out_of_roots)

    @property
    def _is_out_of_roots(self) -> bool:
        return bool(self._feed and self._feed.is_exhausted and not self._unfinished)

    @property
    def _can_fill_empty_slots(self) -> bool:
        """A slot that found no root stays empty until play is started again."""
        feed = self._feed
        return bool(feed and feed.has_refused and feed.is_ready and feed.has_roots)

    def _log_summary(self) -> None:
        goal = self.goal
        log.info("played %s", f"{goal.games:,} games with {goal.positions:,} trainable positions")
        if self.book:
            self.book.log_skipped()
        if self._feed and self._is_out_of_roots:
            held = f": other workers' spools hold {self._feed.elsewhere:,} that are not yet played"
            log.warning(
                "the trainer has no start position left%s", held if self._feed.elsewhere else ""
            )

    @property
    def _tuner_path(self) -> Path:
        return self.spool.folder / "resignation.json"

    def _save(self, unfinished: Sequence[Game]) -> bool:
        if is_saved := self.spool.save_unfinished(unfinished):
            self._resignation.save(self._tuner_path)
        return is_saved

    def _load(self, model: bytes) -> Evaluator:
        if self._model is None:
            compile_kernels(self.gpu)  # here, so that a stop need not wait for the compiler
        settings, batch_size = self.config.evaluator, self.config.worker.batch_size
        games, playing = list(self._recent_games), self._model is not None
        return open_evaluator(model, settings, self.gpu, batch_size, games, beside_play=playing)

    def _finished(self, game: Game) -> None:
        self.spool.add(game)
        self._recent_games.append(game)

    def _follow_settings(self) -> None:
        if (assignment := self.uplink.downloads.take_assignment()) is None:
            return
        if self._assignment is None and self.shared_run:
            check_locks(self.shared_run)  # only a live trainer can show that they fail
        if self._playing is not None:
            log.info("the trainer has new settings: the games in progress go on under them")
            self.put_away()
        self._assignment, self._measured = assignment, None
        self._follow_book(assignment)
        self._follow_opponents(assignment)

    def _follow_opponents(self, assignment: Assignment) -> None:
        self.dismiss_opponents()
        engines, refusal = allowed_opponents(assignment.selfplay, self.config)
        # Even an empty pool counts the saved games whose engine is gone.
        self._opponents = OpponentPool(engines, self.config.worker, refusal)

    def _log_opponent_fault(self) -> None:
        fault = self._opponents.totals().fault if self._opponents else ""
        if fault and fault != self._opponent_fault:
            log.warning("playing without an opponent: %s", fault)
        self._opponent_fault = fault

    def _follow_book(self, assignment: Assignment) -> None:
        once = assignment.selfplay.opening_order == "once"
        self._feed = None
        if self.book and once:
            raise KifumillError(
                "the trainer uses each of its own start positions once: leave out --openings"
            )
        if self.book:
            self.book.set_limit(assignment.selfplay.longest_game)
            self.book.set_order(assignment.selfplay.opening_order)
        elif assignment.book:
            timer = RetryTimer(self.config.delivery.resend_seconds)
            names = self.spool.run_id, self.spool.id, assignment.book
            games = games_at_once(self.config.worker.at_most(self.gpu, self.cores))
            self._feed = RootFeed(*names, once, games, timer)
            self._feed.keep_only(self._unfinished)
        self.uplink.feed_roots(self._feed)

    def _follow_models(self) -> None:
        if (offered := self.uplink.downloads.take_model()) is not None:
            self._loader.offer(offered.data, offered.generation)
        if (loaded := self._loader.take()) is not None:
            self._model = evaluator, generation = loaded
            if self._playing is not None:
                self._playing.swap_model(evaluator, generation)
            log.info("playing with model %d on %s", generation, evaluator.description)

    def _start_play(self) -> None:
        if self._assignment is None or self._model is None or self._is_done:
            return
        if self._feed:
            if not self._feed.is_ready:
                return
            self._feed.has_refused = False
        rules = self._assignment.search, self._assignment.selfplay
        self._measured = self._measured or with_measured_threads(
            self.config.worker, *rules, self._model[0], self.gpu, self.cores
        )
        own = DrawnRoots(self.book) if self.book else None
        resumed, self._unfinished = self._unfinished, []
        if resumed and not self.goal.games:
            log.info("playing on %d unfinished games", len(resumed))
        play = SelfPlay(
            *rules,
            self._measured,
            *self._model,
            name=self.name,
            seed=secrets.randbits(64),
            on_game=self._finished,
            openings=own or self._feed or self._assignment.openings,
            resumed=resumed,
            games=self.goal.games_left,
            positions=self.goal.positions_left,
            resignation=self._resignation,
            opponents=self._opponents,
        )
        play.start()
        self._playing = play

    def _save_when_due(self, play: SelfPlay) -> None:
        if time.monotonic() >= self._next_save:
            self._save(play.unfinished())
            self._next_save = time.monotonic() + self.config.worker.save_seconds

    def _report(self) -> WorkerReport:
        if self._playing is None:
            lacks_roots = self._model and self._feed and not self._feed.is_ready
            wait = (
                "waiting for start positions"
                if lacks_roots
                else "loading its kernels and first model"
            )
            return WorkerReport(state=wait)
        stats = self._playing.stats()
        return self._playing.meter.report(stats, self._playing.hindrance.reason or stats.fault)
