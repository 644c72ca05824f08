"""One arena match, from opening its players to saving its games."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from generator.evaluators.registry import open_evaluator
from generator.matches.compiling import match_parts
from generator.matches.model_match import games_in_play
from generator.matches.model_player import ModelPlayer
from generator.matches.openings import draw_openings
from generator.matches.referee import Played, Player, referee
from generator.matches.usi_client import EnginePlayer
from kifumill.arena.sides import RandomPlayer, Side
from kifumill.arena.sprt import SprtTally
from kifumill_core.config import Config
from kifumill_core.records.engine_side import EngineSide, with_engine_side
from kifumill_core.records.game import Game, Opening
from kifumill_core.run.compilers import compile_ahead
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.memory import match_needs
from kifumill_core.store.writer import GameWriter
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.memory import Need, require_memory
from kifumill_core.system.text import as_text

PROGRESS_SECONDS = 10.0
RUNS = Path("runs")
"""Where a match's folder is made, unless the user names one."""
LONGEST_NAME = 60
"""A saved game has no more than the last so many characters of a side's name."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Contest:
    """A match of `kifumill arena` or of a tournament. Games are saved as a run in `folder`."""

    a: Side
    b: Side
    config: Config
    games: int
    seed: int
    folder: Path
    book: Sequence[Opening]
    random_plies: int
    gpu: int
    engine_processes: int
    move_seconds: float
    only: Sequence[int] | None = None
    """The numbers of the games to play now, from 0. None for all of them."""

    @property
    def at_once(self) -> int:
        """How many games are in play."""
        return games_in_play(self.config, self.games if self.only is None else len(self.only))

    @property
    def needs(self) -> list[Need]:
        """The memory for the models' searches."""
        return match_needs([side.config for side in (self.a, self.b) if side.model], self.at_once)


def play_contest(
    contest: Contest, stop: threading.Event, tally: SprtTally | None = None
) -> list[Played]:
    """Every game that ended before `stop` or the `tally`'s verdict, discarded ones too.

    The others are saved as they end.
    """
    refuse_training_run(contest.folder)
    limits = {each.config.selfplay.max_plies for each in (contest, contest.a, contest.b)}
    if len(limits) > 1:
        raise KifumillError("selfplay.max_plies holds for both sides: give it with --set")
    ended: list[Played] = []
    with open_contest(contest, stop, lambda: not (tally and tally.verdict)) as match:
        writer, logged = GameWriter(RunFolder.create(contest.folder)), time.monotonic()
        for played in match:
            ended.append(played)
            if game := game_to_save(played, contest):
                writer.append([game])
            if tally:
                tally.add(played)
            if time.monotonic() > logged + PROGRESS_SECONDS:
                logged = time.monotonic()
                ratio = f", log-likelihood ratio {tally.llr:+.2f}" if tally else ""
                log.info("%d of %d games%s", len(ended), contest.games, ratio)
    return ended


@contextmanager
def open_contest(
    contest: Contest, stop: threading.Event, go_on: Callable[[], bool] = lambda: True
) -> Iterator[Iterable[Played]]:
    """Open the players, and give the games as they end, until `stop` or until `go_on` is False."""
    games, seed, max_plies = contest.games, contest.seed, contest.config.selfplay.max_plies
    openings = draw_openings(games, seed, max_plies, contest.book, contest.random_plies)
    require_memory(contest.needs)
    if contest.a.model or contest.b.model:
        compile_ahead(match_parts(contest.gpu), stop)
    if stop.is_set():
        yield ()
        return
    with ExitStack() as stack:
        match = referee(
            [_players(side, contest, stop, stack) for side in (contest.a, contest.b)],
            openings,
            games=games,
            at_once=contest.at_once,
            max_plies=max_plies,
            seed=seed,
            go_on=lambda: not stop.is_set() and go_on(),
            only=contest.only,
        )
        yield stack.enter_context(closing(match))


def new_match_folder(command: str) -> Path:
    """The jobs of an array start in the same second, and each must keep its games to itself."""
    return RUNS / f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def refuse_training_run(folder: Path) -> None:
    """A learner would take a match's games for self-play's."""
    if (folder / "models" / "latest.onnx").exists():
        raise KifumillError(f"{folder} is a training run: --save to another folder")


def _players(side: Side, contest: Contest, stop: threading.Event, stack: ExitStack) -> list[Player]:
    at_once = contest.at_once
    if side.engine:
        return [
            stack.enter_context(closing(EnginePlayer(side.engine, contest.move_seconds, stop)))
            for _ in range(min(contest.engine_processes, at_once))
        ]
    if side.model:
        config, model = side.config, side.read_model()
        batch_size = min(config.worker.batch_size, at_once)
        evaluator = open_evaluator(model, config.evaluator, contest.gpu, batch_size)
        log.info(
            "%s: %s, %d simulations, %s",
            *(side.name, config.search.algorithm, config.search.simulations, evaluator.description),
        )
        return [ModelPlayer(evaluator, config, at_once)]
    return [RandomPlayer()]


def game_to_save(played: Played, contest: Contest) -> Game | None:
    """With its players' names. None if it was discarded, or ended before any move."""
    if not (played.game.has_result and len(played.game)):
        return None
    names = [
        f"{label} {as_text(side.name)[-LONGEST_NAME:]}"
        for label, side in (("A", contest.a), ("B", contest.b))
    ]
    black, white = names if played.a_plays == "black" else reversed(names)
    game = replace(played.game, worker=f"{black} vs {white}")
    return with_engine_side(game, _engine_side(played, contest))


def _engine_side(played: Played, contest: Contest) -> EngineSide | None:
    if bool(contest.a.engine) == bool(contest.b.engine):
        return None
    side = contest.a if contest.a.engine else contest.b
    is_black = (side is contest.a) == (played.a_plays == "black")
    return EngineSide(as_text(side.name), "black" if is_black else "white", played.opening_plies)
