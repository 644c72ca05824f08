"""A match between two models at equal search, as gating and ratings play it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from generator.evaluators.interface import Evaluator
from generator.matches.model_player import ModelPlayer
from generator.matches.openings import RANDOM_PLIES, draw_openings
from generator.matches.referee import Played, Player, referee
from kifumill_core.config import Config

_BATCHES_IN_PLAY = 8


def games_in_play(config: Config, games: int) -> int:
    """Enough for full batches on both sides, however the games are split between them."""
    return min(games, config.worker.games or _BATCHES_IN_PLAY * config.worker.batch_size)


def match_batch_size(config: Config, games: int) -> int:
    """A game has one leaf in a batch, and a GPU computes every row whether it is used or not."""
    return min(config.worker.batch_size, games_in_play(config, games))


def model_games(
    a: Evaluator, b: Evaluator, config: Config, games: int, seed: int, go_on: Callable[[], bool]
) -> Iterator[Played]:
    """Paired games at equal search. The two evaluators run at the same time."""
    players = [ModelPlayer(evaluator, config, games_in_play(config, games)) for evaluator in (a, b)]
    return paired_games(players, config, games, seed, go_on)


def paired_games(
    players: Sequence[Player], config: Config, games: int, seed: int, go_on: Callable[[], bool]
) -> Iterator[Played]:
    """Between two players, from random openings. A model's player needs `games_in_play` slots."""
    at_once, max_plies = games_in_play(config, games), config.selfplay.max_plies
    return referee(
        [[player] for player in players],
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
