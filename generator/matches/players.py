"""Matches between models: how a model plays for the referee, and where the games start."""

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from msgspec.structs import replace

from generator.evaluators.interface import Evaluator, model_tag
from generator.evaluators.soundness import SoundEvaluator
from generator.matches.referee import Bout, Desk, Played, Reply, referee
from generator.search.forest import Forest, Group
from generator.selfplay.starts import check_openings
from kifumill_core.config import Config
from kifumill_core.config.play import SearchSettings
from kifumill_core.records.game import Opening
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.shogi.position import Position

RANDOM_PLIES = 4
_TRIES_FOR_A_NEW_OPENING = 20
_BATCHES_IN_PLAY = 8


def at_full_strength(search: SearchSettings) -> SearchSettings:
    """Without what self-play does for variety or thrift."""
    return replace(
        search, gumbel_noise=0.0, dirichlet_weight=0.0, sampled_plies=0, full_search_share=1.0
    )


def games_in_play(config: Config, games: int) -> int:
    """Enough for full batches on both sides, however the games are split between them."""
    return min(games, config.worker.games or _BATCHES_IN_PLAY * config.worker.batch_size)


def match_batch_size(config: Config, games: int) -> int:
    """A game has one leaf in a batch, and a GPU computes every row whether it is used or not."""
    return min(config.worker.batch_size, games_in_play(config, games))


class ModelPlayer:
    """Searches all the games that wait for it together. It never resigns."""

    def __init__(self, evaluator: Evaluator, config: Config, seats: int) -> None:
        search, cache_bytes = at_full_strength(config.search), config.worker.cache_mb << 20
        self._forest = Forest(seats, search, config.selfplay, cache_bytes, single_moves=True)
        self._evaluator, self._seats = SoundEvaluator(evaluator), seats

    def play(self, desk: Desk) -> None:
        group, tag = Group(0, self._seats), model_tag(self._evaluator, 0)
        free = list(range(self._seats))
        seated: dict[int, Bout] = {}

        def reply(seat: int) -> None:
            game = self._forest.vacate(seat)
            move, value = int(game.move_codes[-1]), float(game.search_values[-1])
            desk.replies.put(Reply(seated.pop(seat), move, value))
            free.append(seat)

        while not desk.closed.is_set():
            while free and (bout := desk.take(wait=not seated)):
                seat = free.pop()
                seated[seat] = bout
                self._forest.seat(seat, bout.game())
            self._forest.step(group, reply, tag)
            if group.rows:
                self._evaluator.evaluate(group.leaves, group.rows)


def draw_openings(
    games: int, seed: int, max_plies: int, book: Sequence[Opening] = (), random_plies: int = 0
) -> list[Opening]:
    """One for each pair of games: the shuffled book's next, or the start, then random moves."""
    check_openings(book, max_plies)
    draws = random.Random(seed)
    starts = draws.sample(book, len(book)) or [Opening(START_SFEN)]
    openings: list[Opening] = []
    reached: set[str] = set()
    for pair in range((games + 1) // 2):
        for _ in range(_TRIES_FOR_A_NEW_OPENING if random_plies else 1):
            position = _wander(starts[pair % len(starts)], random_plies, max_plies, draws)
            if position.sfen() not in reached:
                break
        reached.add(position.sfen())
        openings.append(Opening(position.start_sfen, tuple(position.move_codes)))
    return openings


def _wander(start: Opening, plies: int, max_plies: int, draws: random.Random) -> Position:
    """Stops short of a move that would end the game."""
    position = Position(start.sfen, max_plies)
    for code in start.moves:
        position.push_code(code)
    for _ in range(plies):
        following = position.copy()
        following.push_code(draws.choice(position.legal_codes()))
        if following.outcome():
            break
        position = following
    return position


def model_games(
    a: Evaluator, b: Evaluator, config: Config, games: int, seed: int, go_on: Callable[[], bool]
) -> Iterator[Played]:
    """Paired games at equal search. The two evaluators run at the same time."""
    at_once, max_plies = games_in_play(config, games), config.selfplay.max_plies
    return referee(
        [[ModelPlayer(evaluator, config, at_once)] for evaluator in (a, b)],
        draw_openings(games, seed, max_plies, random_plies=RANDOM_PLIES),
        games=games,
        at_once=at_once,
        max_plies=max_plies,
        seed=seed,
        go_on=go_on,
    )


def play_match(
    a: Evaluator,
    b: Evaluator,
    config: Config,
    games: int,
    seed: int,
    stop: threading.Event | None = None,
) -> float:
    """A's score, from 0 to 1. It is 0 if `stop` cuts the match short."""
    played = model_games(a, b, config, games, seed, lambda: not (stop and stop.is_set()))
    scores = [game.score for game in played]
    return fmean(scores) if len(scores) == games else 0.0
