"""Hands a tournament's unplayed games to the devices, a match at a time.

Each device has a thread. The threads share one `_Schedule`, which has a lock.
"""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

from generator.matches.usi_client import MOST_FAILURES_IN_A_ROW
from kifumill.arena.contest import Contest
from kifumill.tournament import device as device_module
from kifumill.tournament.device import Device, Discarded, Over, Scored, play_here, play_in_child
from kifumill.tournament.job import Tournament
from kifumill.tournament.state import Results, read_results, write_state
from kifumill_core.system.memory import Need, require_memory
from kifumill_core.system.process import ChildCrashError, ChildProcess
from kifumill_core.system.progress import OnProgress

_POLL_SECONDS = 0.1

log = logging.getLogger(__name__)


@dataclass
class Outcome:
    """`results` are all that the folder has. The rest is of this command alone."""

    results: Results
    discarded: Counter[str] = field(default_factory=Counter)
    """Games, by the name of the engine that failed in them."""
    faults: list[str] = field(default_factory=list)
    """What kept matches from being played."""
    seconds: float = 0.0


def play_round_robin(tournament: Tournament, stop: threading.Event, show: OnProgress) -> Outcome:
    """Play every game that is not yet scored, until `stop`. A player's fault spoils no other's."""
    began, run, state = time.monotonic(), tournament.run, tournament.state
    outcome = Outcome(read_results(run, state))
    if contests := _unplayed(tournament, outcome.results):
        staged = [stage for contest in contests for stage in tournament.with_lines(contest)]
        parts = _split(staged, len(tournament.request.gpus))
        _play(tournament, _Schedule(tournament, parts, outcome, show), stop)
        outcome.results = read_results(run, state)
    if not (left := _unplayed(tournament, outcome.results)):
        state.unfinished_command = ""
        write_state(run.path, state)
    if not (stop.is_set() or outcome.faults):
        outcome.faults = [
            f"every game of {_title(contest)} was discarded: check --go and --move-seconds"
            for contest in left
            if (contest.a.name, contest.b.name) not in outcome.results
        ]
    outcome.seconds = time.monotonic() - began
    return outcome


def unscored(contest: Contest, results: Results) -> list[int]:
    """The numbers of a match's games that are still to be played."""
    scored = results.get((contest.a.name, contest.b.name), {})
    return [number for number in range(contest.games) if number not in scored]


def _unplayed(tournament: Tournament, results: Results) -> list[Contest]:
    contests = (replace(each, only=unscored(each, results)) for each in tournament.contests())
    return [contest for contest in contests if contest.only]


def _split(contests: Sequence[Contest], devices: int) -> list[Contest]:
    """Whole matches fill batches best, so they are split only if a device would have none."""
    shares = -(-devices // len(contests))
    return [
        replace(contest, only=numbers)
        for contest in contests
        for share in range(shares)
        if (numbers := (contest.only or ())[share::shares])
    ]


def _title(contest: Contest) -> str:
    return f"{contest.a.name} against {contest.b.name}"


class _Schedule:
    """The matches that wait for a device, and what has come of the others."""

    def __init__(
        self, tournament: Tournament, contests: list[Contest], outcome: Outcome, show: OnProgress
    ) -> None:
        self.waiting, self._lock = deque(contests), threading.Lock()
        self._tournament, self._outcome, self._show = tournament, outcome, show
        self._withdrawn: set[str] = set()
        self._total = len(tournament.contests()) * tournament.state.games
        self._done = self._total - sum(len(contest.only or ()) for contest in contests)
        log.info("%d of the %d games are still to be played", self._total - self._done, self._total)

    def take(self) -> Contest | None:
        """The next match of two players that are in working order."""
        with self._lock:
            while self.waiting:
                contest = self.waiting.popleft()
                if not self._withdrawn & {contest.a.name, contest.b.name}:
                    return contest
                self._done += len(contest.only or ())
        return None

    def note_game(self, news: Scored | Discarded) -> None:
        with self._lock:
            if isinstance(news, Discarded):
                self._outcome.discarded[news.name] += 1
            elif not news.is_saved:
                self._tournament.state.moveless.append(news.result)
                write_state(self._tournament.run.path, self._tournament.state)
            self._done += 1
            self._show(self._done, self._total)

    def note_match(self, contest: Contest, games: Sequence[Scored | Discarded], fault: str) -> None:
        """An engine that has spoiled most of a match is withdrawn, since each hang is slow."""
        scores = [game.result.score for game in games if isinstance(game, Scored)]
        if scores:
            log.info("%s: %g of %d points", _title(contest), sum(scores), len(scores))
        faults = [f"{_title(contest)}: {fault}"] if fault else []
        failures = Counter(game.name for game in games if isinstance(game, Discarded))
        with self._lock:
            for name, count in failures.items():
                if count >= MOST_FAILURES_IN_A_ROW and count > len(scores):
                    self._withdrawn.add(name)
                    faults.append(f"{name} failed in {count} games of a match, and played no more")
            self._outcome.faults += faults
        for text in faults:
            log.warning("%s", text)


def _play(tournament: Tournament, schedule: _Schedule, stop: threading.Event) -> None:
    """An error on one device, such as a full disk, stops the others and is raised."""
    gpus = tournament.request.gpus[: len(schedule.waiting)]
    needs = max((contest.needs for contest in schedule.waiting), key=_size)
    require_memory(needs * len(gpus), len(gpus))
    with ExitStack() as stack:
        count = len(gpus) if len(gpus) > 1 else 0
        children = [_start_child(tournament, stack) for _ in range(count)]
        devices: list[Device] = [partial(play_in_child, child) for child in children]
        devices = devices or [partial(play_here, stop)]
        threads = stack.enter_context(ThreadPoolExecutor(len(gpus), "device"))
        futures = [
            threads.submit(_keep_busy, device, gpu, schedule, stop)
            for device, gpu in zip(devices, gpus, strict=True)
        ]
        while wait(futures, _POLL_SECONDS).not_done:
            for child in children if stop.is_set() else ():
                child.stop()
    for future in futures:
        future.result()


def _size(needs: Sequence[Need]) -> int:
    return sum(need.size for need in needs)


def _start_child(tournament: Tournament, stack: ExitStack) -> ChildProcess:
    """It shares our lock, so that no later command begins while it may still save a game."""
    child = ChildProcess(
        device_module.__name__,
        threads=tournament.request.config.evaluator.cpu_threads,
        if_crashed="a process that played matches ended early ({}): the same command goes on",
        inherited=[tournament.lock.fileno()],
    )
    stack.callback(child.close, patience=0)  # between two matches it has nothing to save
    return child


def _keep_busy(device: Device, gpu: int, schedule: _Schedule, stop: threading.Event) -> None:
    try:
        while not stop.is_set() and (contest := schedule.take()):
            games: list[Scored | Discarded] = []
            for news in device(replace(contest, gpu=gpu)):
                if isinstance(news, Over):
                    schedule.note_match(contest, games, news.fault)
                    if news.is_stopped:
                        stop.set()
                else:
                    games.append(news)
                    schedule.note_game(news)
    except Exception as error:
        # A child that is told to stop before it has loaded has no handler for that signal yet.
        if not (stop.is_set() and isinstance(error, ChildCrashError)):
            stop.set()
            raise
