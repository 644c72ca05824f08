"""One arena match, from opening its players to saving its games."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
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
from kifumill_core.network.onnx.trial import read_model_to_play
from kifumill_core.records.engine_side import EngineSide, with_engine_side
from kifumill_core.records.game import Opening
from kifumill_core.run.compilers import compile_ahead
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.memory import match_needs
from kifumill_core.store.writer import GameWriter
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.memory import require_memory
from kifumill_core.system.text import as_text

PROGRESS_SECONDS = 10.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Contest:
    """The arguments of `kifumill arena`. Games are saved as a run in `folder`."""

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


def play_contest(
    contest: Contest, stop: threading.Event, tally: SprtTally | None = None
) -> list[Played]:
    """Every game that ended before `stop` or the `tally`'s verdict, discarded ones too.

    The others are saved as they end.
    """
    _check(contest)
    games, seed, max_plies = contest.games, contest.seed, contest.config.selfplay.max_plies
    openings = draw_openings(games, seed, max_plies, contest.book, contest.random_plies)
    at_once = games_in_play(contest.config, games)
    require_memory(
        match_needs([side.config for side in (contest.a, contest.b) if side.model], at_once)
    )
    ended: list[Played] = []
    if contest.a.model or contest.b.model:
        compile_ahead(match_parts(contest.gpu), stop)
        if stop.is_set():
            return ended
    with ExitStack() as stack:
        sides = [_players(side, contest, at_once, stop, stack) for side in (contest.a, contest.b)]
        writer = GameWriter(RunFolder.create(contest.folder))
        match = referee(
            sides,
            openings,
            games=games,
            at_once=at_once,
            max_plies=max_plies,
            seed=seed,
            go_on=lambda: not (stop.is_set() or (tally and tally.verdict)),
        )
        logged = time.monotonic()
        with closing(match):
            for played in match:
                ended.append(played)
                _save(played, contest, writer)
                if tally:
                    tally.add(played)
                if time.monotonic() > logged + PROGRESS_SECONDS:
                    logged = time.monotonic()
                    ratio = f", log-likelihood ratio {tally.llr:+.2f}" if tally else ""
                    log.info("%d of %d games%s", len(ended), games, ratio)
    return ended


def _check(contest: Contest) -> None:
    if (contest.folder / "models" / "latest.onnx").exists():
        raise KifumillError(f"{contest.folder} is a training run: --save to another folder")
    limits = {each.config.selfplay.max_plies for each in (contest, contest.a, contest.b)}
    if len(limits) > 1:
        raise KifumillError("selfplay.max_plies holds for both sides: give it with --set")


def _players(
    side: Side, contest: Contest, at_once: int, stop: threading.Event, stack: ExitStack
) -> list[Player]:
    if side.engine:
        return [
            stack.enter_context(closing(EnginePlayer(side.engine, contest.move_seconds, stop)))
            for _ in range(min(contest.engine_processes, at_once))
        ]
    if side.model:
        config, (model, _) = side.config, read_model_to_play(side.model)
        batch_size = min(config.worker.batch_size, at_once)
        evaluator = open_evaluator(model, config.evaluator, contest.gpu, batch_size)
        log.info(
            "%s: %s, %d simulations, %s",
            *(side.name, config.search.algorithm, config.search.simulations, evaluator.description),
        )
        return [ModelPlayer(evaluator, config, at_once)]
    return [RandomPlayer()]


def _save(played: Played, contest: Contest, writer: GameWriter) -> None:
    if played.game.has_result and len(played.game):
        names = [
            f"{label} {as_text(side.name)[-40:]}"
            for label, side in (("A", contest.a), ("B", contest.b))
        ]
        black, white = names if played.a_plays == "black" else reversed(names)
        game = replace(played.game, worker=f"{black} vs {white}")
        writer.append([with_engine_side(game, _engine_side(played, contest))])


def _engine_side(played: Played, contest: Contest) -> EngineSide | None:
    if bool(contest.a.engine) == bool(contest.b.engine):
        return None
    side = contest.a if contest.a.engine else contest.b
    is_black = (side is contest.a) == (played.a_plays == "black")
    return EngineSide(as_text(side.name), "black" if is_black else "white", played.opening_plies)
