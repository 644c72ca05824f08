"""Rates one model against the anchors: earlier models that are pinned against retention."""

import functools
import logging
import secrets
from collections.abc import Callable, Collection

from msgspec.structs import replace

from generator.evaluators.interface import Evaluator
from generator.evaluators.registry import open_evaluator
from generator.matches.model_match import games_in_play, match_batch_size, model_games
from kifumill.arena.elo import estimate_match
from kifumill.ratings.device_time import DeviceTime
from kifumill.ratings.fit import fit_ratings
from kifumill_core.config import Config
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.memory import match_needs
from kifumill_core.run.ratings import History, Match, read_history, write_history
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.memory import require_memory

_OUR_PIN = b"ratings\n"
"""What a pin of ours holds, to tell it from a user's."""

log = logging.getLogger(__name__)


def rate_model(
    run: RunFolder,
    config: Config,
    gpu: int,
    generation: int,
    go_on: Callable[[], bool],
    device_time: DeviceTime | None = None,
) -> None:
    """Add a model to the curve, unless `go_on` ends its matches. Hold the ratings' lock."""
    history = read_history(run)
    if not history.anchors:
        history = replace(history, anchors=(run.generations()[0],))
    _pin_only(run, {*history.anchors, generation})
    anchors = _opponents(run, history, generation)[-config.rating.anchors :]
    times = {rating.generation: rating.time for rating in history.ratings}
    times = {each: run.model(each).stat().st_mtime for each in (*anchors, generation)} | times
    matches = _play(run, config, gpu, generation, anchors, go_on, device_time or DeviceTime())
    if not matches:
        return
    if matches[-1].score >= config.rating.anchor_score:
        history = replace(history, anchors=tuple(sorted({*history.anchors, generation})))
    history = replace(history, matches=(*history.matches, *matches))
    history = replace(history, ratings=fit_ratings(history.matches, times))
    write_history(run, history)
    _pin_only(run, history.anchors)
    rating = next(each for each in history.ratings if each.generation == generation)
    log.info(
        "model %d: %+.0f Elo (%+.0f to %+.0f)", generation, rating.elo, rating.low, rating.high
    )


def _opponents(run: RunFolder, history: History, generation: int) -> list[int]:
    kept = [anchor for anchor in history.anchors if run.model(anchor).exists()]
    if not kept:
        raise KifumillError(
            f"the models that ratings are anchored to are gone from {run.models}: "
            "restore them, or delete history/ratings.json to start a new curve"
        )
    return [anchor for anchor in kept if anchor < generation] or kept[:1]


def _play(
    run: RunFolder,
    config: Config,
    gpu: int,
    generation: int,
    anchors: list[int],
    go_on: Callable[[], bool],
    device_time: DeviceTime,
) -> list[Match]:
    games, simulations = config.rating.games, config.rating.simulations
    config = replace(config, search=replace(config.search, simulations=simulations))

    require_memory(match_needs([config, config], games_in_play(config, games)))

    def evaluator(generation: int) -> Evaluator:
        model = run.model(generation).read_bytes()
        size = match_batch_size(config, games)
        load = functools.partial(open_evaluator, model, config.evaluator, gpu, size)
        try:
            return device_time.open(load) if gpu >= 0 else load()
        except KifumillError as error:
            raise KifumillError(f"{run.model(generation)}: {error}") from None

    ours, matches = evaluator(generation), []
    for anchor in anchors:
        seed = secrets.randbits(63)
        played = list(model_games(ours, evaluator(anchor), config, games, seed, go_on))
        if len(played) < games:
            return []
        matches.append(Match(generation, anchor, *estimate_match(played), simulations))
    return matches


def _pin_only(run: RunFolder, generations: Collection[int]) -> None:
    wanted = {run.model(generation).with_suffix(".keep") for generation in generations}
    for pin in wanted:
        if not pin.exists():
            pin.write_bytes(_OUR_PIN)
    for pin in set(run.models.glob("*.keep")) - wanted:
        if pin.read_bytes() == _OUR_PIN:
            pin.unlink()
