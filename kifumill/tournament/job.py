"""From the arguments of `kifumill tournament` to a tournament that is checked and ready to play."""

import hashlib
import logging
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from generator.evaluators.registry import check_device
from generator.selfplay.roots import check_openings
from kifumill.arena.contest import RUNS, Contest, new_match_folder, refuse_training_run
from kifumill.arena.sides import Side
from kifumill.tournament.entries import Entry, strength_settings
from kifumill.tournament.roster import Competitor, enter_players, keep_model
from kifumill.tournament.state import STATE_FILE, STATE_FORMAT, State, read_state, write_state
from kifumill_core.config import Config
from kifumill_core.formats.books.likely_lines import LikelyLines
from kifumill_core.formats.books.openings import load_openings
from kifumill_core.records.game import Opening
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.reader import read_totals
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import file_sha256, is_locked, try_lock

_LOCK = ".tournament.lock"
_LOCK_PATIENCE = 0.5
_OPENINGS = "--openings"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """The arguments. Where `games` or `seed` is None, a tournament that goes on keeps its own."""

    entries: Sequence[Entry]
    config: Config
    games: int | None
    usual_games: int
    seed: int | None
    folder: Path | None
    openings: Path | None
    random_plies: int
    gpus: Sequence[int]
    engine_processes: int
    move_seconds: float

    def digest(self) -> str:
        """Equal for commands that differ only in their devices, or in how fast they play."""
        players = [
            (each.given, strength_settings(each.config), each.go, each.options)
            for each in self.entries
        ]
        openings = str(self.openings), self.config.selfplay.opening_order
        arguments = players, self.games, self.seed, openings, self.random_plies
        return _digest(ascii(arguments).encode())


@dataclass(frozen=True)
class Tournament:
    """An open tournament. `competitors` are in the command line's order."""

    request: Request
    run: RunFolder
    state: State
    competitors: Sequence[Competitor]
    book: Sequence[Opening]
    lines: LikelyLines | None
    """In place of `book`, if the matches follow a book's moves."""
    lock: BinaryIO

    def contests(self) -> list[Contest]:
        """Every match. Those that link all the players come first, so that a stop has ratings."""
        sides = {each.side.name: each.side for each in self.competitors}
        present = [
            (number, sides[entrant.name])
            for number, entrant in enumerate(self.state.entrants)
            if entrant.name in sides
        ]
        pairs = sorted(combinations(present, 2), key=lambda pair: pair[1][0] - pair[0][0])
        return [self._contest(*one, *other) for one, other in pairs]

    def with_lines(self, contest: Contest) -> Iterator[Contest]:
        """A match's unplayed games, with their likely lines if it follows a book's moves.

        A match draws just as many as it needs, since it would play the rare lines of a larger
        stock as often as the main ones. It shuffles them, so each stage has its own.
        """
        if not self.lines:
            yield contest
            return
        for first, end in pairwise([0, *self.state.stages]):
            if only := [number for number in contest.only or () if first <= number // 2 < end]:
                lines = self.lines.sample(end, contest.seed, contest.config.selfplay.max_plies)
                start = first % len(lines)
                book = [*lines[start:], *lines[:start]][: end - first]
                yield replace(contest, book=book, only=only)

    def _contest(self, first: int, a: Side, second: int, b: Side) -> Contest:
        """Each match has its own openings, since the fit takes the matches to be independent."""
        if (first + second) % 2 == 0:  # side A has Black once more if the games are odd in number
            a, b = b, a
        return Contest(
            a=a,
            b=b,
            config=self.request.config,
            games=self.state.games,
            seed=int(_digest(f"{self.state.seed} {first} {second}".encode()), 16),
            folder=self.run.path,
            book=self.book,
            random_plies=self.request.random_plies,
            gpu=self.request.gpus[0],
            engine_processes=self.request.engine_processes,
            move_seconds=self.request.move_seconds,
        )


@contextmanager
def open_tournament(request: Request) -> Iterator[Tournament]:
    """Begin a tournament or go on with one. A refusal changes nothing."""
    folder = request.folder or _unfinished_folder(request) or new_match_folder("tournament")
    with _locked(folder) as lock:
        state = read_state(folder) or _new_state(request, folder)
        log.info("%s %s", "going on with" if state.entrants else "saving in", folder)
        book, lines, openings = _read_openings(request, state.seed)
        _hold_to_rules(request, openings, state, folder)
        competitors = enter_players(request.entries, state, folder)
        for settings in {each.side.config.evaluator for each in competitors if each.side.model}:
            for gpu in set(request.gpus):
                check_device(settings, gpu)
        run = RunFolder.create(folder)
        competitors = [keep_model(each, folder) for each in competitors]
        state.games, state.unfinished_command = request.games or state.games, request.digest()
        if (pairs := (state.games + 1) // 2) > max(state.stages, default=0):
            state.stages.append(pairs)
        write_state(folder, state)
        yield Tournament(request, run, state, competitors, book, lines, lock)


def _read_openings(request: Request, seed: int) -> tuple[list[Opening], LikelyLines | None, str]:
    """A tournament's `book` and `lines`, and a digest of whichever it has."""
    path, selfplay = request.openings, request.config.selfplay
    if path is None:
        return [], None, ""
    if selfplay.opening_order == "likely":
        return [], LikelyLines(path), file_sha256(path)
    book = load_openings(path, seed=seed)
    check_openings(book, selfplay.max_plies)
    return book, None, _digest(msgspec.json.encode(book))


def _unfinished_folder(request: Request) -> Path | None:
    """Where the same command was stopped or killed, if it was."""
    digest = request.digest()
    for path in sorted(RUNS.glob(f"tournament-*/{STATE_FILE}"), reverse=True):
        try:
            state = read_state(path.parent)
        except (KifumillError, OSError) as error:
            log.warning("cannot tell whether this command began %s: %s", path.parent, error)
            continue
        if state and state.unfinished_command == digest and not is_locked(path.parent / _LOCK):
            return path.parent
    return None


@contextmanager
def _locked(folder: Path) -> Iterator[BinaryIO]:
    """If no tournament is begun in the folder after all, it is left as it was found."""
    if folder.exists() and not folder.is_dir():
        raise KifumillError(f"{folder} is a file: --save to a folder")
    refuse_training_run(folder)
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    if (lock := try_lock(folder / _LOCK, _LOCK_PATIENCE)) is None:
        raise KifumillError(f"another process is playing in {folder}: wait for it, or stop it")
    with lock:
        try:
            yield lock
        finally:
            if not (folder / STATE_FILE).exists():
                with suppress(OSError):
                    (folder / _LOCK).unlink()
                    if is_new:
                        folder.rmdir()


def _new_state(request: Request, folder: Path) -> State:
    if (folder / "run.json").exists() and read_totals(RunFolder.open(folder)).games:
        raise KifumillError(f"{folder} has games but no {STATE_FILE}: --save to another folder")
    seed = secrets.randbits(32) if request.seed is None else request.seed
    return State(STATE_FORMAT, seed, request.usual_games, rules={})


def _hold_to_rules(request: Request, openings: str, state: State, folder: Path) -> None:
    """A new tournament takes the request's rules, and one that goes on must be given its own."""
    rules: dict[str, Any] = {
        "--seed": state.seed if request.seed is None else request.seed,
        _OPENINGS: openings,
        "--random-plies": request.random_plies,
        **strength_settings(request.config),
    }
    for key, value in rules.items():
        if (before := state.rules.setdefault(key, value)) != value:
            had = "other openings" if key == _OPENINGS else f"{key} {before}, not {value}"
            raise KifumillError(
                f"the tournament in {folder} has {had}: give what it began with, "
                "or --save to another folder"
            )


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
