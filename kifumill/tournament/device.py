"""Playing matches on one device, and the child process that does so where there are several."""

import hashlib
import threading
from collections.abc import Callable, Iterator

import msgspec

from generator.matches.referee import Played
from kifumill.arena.contest import Contest, game_to_save, open_contest
from kifumill.arena.elo import course
from kifumill.tournament.state import Result, with_result
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.writer import GameWriter
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.process import ChildProcess, Parent, run_service
from kifumill_core.system.signals import stop_on_signals
from kifumill_core.system.text import as_text


class Scored(msgspec.Struct, tag=True):
    """A game has ended. If it is not saved, whoever is told of it must keep the result."""

    result: Result
    is_saved: bool


class Discarded(msgspec.Struct, tag=True):
    """A game was given up, because the engine of this name crashed or hung in it."""

    name: str


class Over(msgspec.Struct, tag=True):
    """The last news of a match."""

    fault: str
    """Why it could not be played to its end. Empty if it was, or if it was stopped."""
    is_stopped: bool


News = Scored | Discarded | Over
Device = Callable[[Contest], Iterator[News]]


def play_here(stop: threading.Event, contest: Contest) -> Iterator[News]:
    """Play and save a match's games in this process."""
    writer, fault = GameWriter(RunFolder.open(contest.folder)), ""
    try:
        with open_contest(contest, stop) as match:
            for played in match:
                yield _settle(played, contest, writer)
    except KifumillError as error:
        fault = "" if stop.is_set() else as_text(str(error))
    yield Over(fault, stop.is_set())


def play_in_child(child: ChildProcess, contest: Contest) -> Iterator[News]:
    """The same, by a child that runs this module."""
    child.send(contest)
    while not isinstance(news := child.receive(News), Over):  # type: ignore[arg-type, var-annotated]
        yield news
    yield news


def _settle(played: Played, contest: Contest, writer: GameWriter) -> Scored | Discarded:
    a, b, game = contest.a.name, contest.b.name, played.game
    if not game.has_result:
        white_failed = (len(game) + (game.start_sfen.split()[1] == "w")) % 2 == 1
        return Discarded(a if white_failed == (played.a_plays == "white") else b)
    start, moves = course(played)
    digest = hashlib.sha256(start.encode() + moves).hexdigest()[:16]
    result = Result(a, b, played.number, played.score, played.foul, digest)
    if saved := game_to_save(played, contest):
        writer.append([with_result(saved, result)])
    return Scored(result, saved is not None)


def _serve(parent: Parent) -> None:
    parent.die_together()  # each game is saved as it ends, and the next command awaits our lock
    stop = stop_on_signals()
    while True:
        for news in play_here(stop, parent.receive(Contest)):
            parent.send(news)


if __name__ == "__main__":
    run_service(_serve)
