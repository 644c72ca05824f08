"""Plays the matches that rate one model. Its opponents are pinned against retention."""

import functools
import logging
import secrets
import threading
from collections.abc import Callable, Collection
from contextlib import closing, suppress

from msgspec.structs import replace

from generator.evaluators.interface import Evaluator
from generator.evaluators.registry import open_evaluator
from generator.matches.engines import find_engine
from generator.matches.model_match import games_in_play, match_batch_size, paired_games
from generator.matches.model_player import ModelPlayer
from generator.matches.referee import Player
from generator.matches.usi_client import EnginePlayer
from kifumill.arena.elo import Estimate, estimate_match
from kifumill.ratings.curve import with_curve
from kifumill.ratings.device_time import DeviceTime
from kifumill.ratings.pairing import Age, Pairing
from kifumill_core.config import Config
from kifumill_core.config.play import SearchSettings
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_history import read_learner_history
from kifumill_core.run.memory import match_needs
from kifumill_core.run.ratings import EngineMatch, History, read_history, write_history
from kifumill_core.store.reader import read_totals
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.memory import require_memory

_OUR_PIN = b"ratings\n"
"""What a pin of ours holds, to tell it from a user's."""
_ENGINE_MOVE_SECONDS = 60.0
_CPU_ROUND_GAMES = 64
"""At the rater's pace, a doubling's match can take a CPU hours. A GPU plays it in one round."""

log = logging.getLogger(__name__)


def rating_search(config: Config) -> SearchSettings:
    """The run's own, with fewer simulations. With one for each move, it would see no reply."""
    search, simulations = config.search, config.rating.simulations
    moves = min(search.considered_moves, max(2, simulations // 2))
    return replace(search, simulations=simulations, considered_moves=moves)


class _StoppedError(Exception):
    """`go_on` has ended a match."""


def rate_model(
    run: RunFolder,
    config: Config,
    gpu: int,
    generation: int,
    go_on: Callable[[], bool],
    device_time: DeviceTime | None = None,
) -> None:
    """Play the matches that a model lacks, until `go_on` ends one. Hold the ratings' lock."""
    rating = _ModelRating(run, config, gpu, generation, go_on, device_time or DeviceTime())
    with suppress(_StoppedError):
        rating.finish_doubling()
        rating.play_anchors()
        rating.play_doubling()
        rating.play_engine()
        rating.unpin()


class _ModelRating:
    """Each `play_` method plays its games if they are due, and stores the result."""

    def __init__(
        self,
        run: RunFolder,
        config: Config,
        gpu: int,
        generation: int,
        go_on: Callable[[], bool],
        device_time: DeviceTime,
    ) -> None:
        search = rating_search(config)
        self._run, self._config, self._settings = run, replace(config, search=search), config.rating
        self._gpu, self._generation = gpu, generation
        self._go_on, self._device_time = go_on, device_time
        kept, history = run.generations(), read_history(run)
        learned = {
            each.generation: Age(each.positions, each.step) for each in read_learner_history(run)
        }
        if generation == kept[-1] and generation not in learned:
            noted = {generation: read_totals(run).positions} | history.positions
            history = replace(history, positions=noted)
        ages = {each: Age(positions, 0) for each, positions in history.positions.items()} | learned
        ages = {each: age for each, age in ages.items() if age.positions}
        self._history = replace(history, anchors=history.anchors or (kept[0],))
        self._pairing = Pairing(generation, ages, set(kept), config.rating)

    def finish_doubling(self) -> None:
        if resumed := self._pairing.resumed(self._history):
            self._play_rounds(*resumed)
        elif self._history.unfinished:
            log.info("a doubling's match is given up: its models or its settings have changed")
            self._store(replace(self._history, unfinished=None))

    def play_anchors(self) -> None:
        history, pairing, games = self._history, self._pairing, self._settings.games
        if any(rating.generation == self._generation for rating in history.ratings):
            return
        if not (anchors := pairing.anchors(history)):
            raise KifumillError(
                f"the models that ratings are anchored to are gone from {self._run.models}: "
                "restore them, or delete history/ratings.json to start a new curve"
            )
        results = self._against_models(self._generation, anchors, games)
        self._store(pairing.with_anchor_matches(history, results))
        self._log_rating()

    def play_doubling(self) -> None:
        history, pairing, most = self._history, self._pairing, self._settings.doubling_games
        half = pairing.half(history) if most and pairing.is_doubling_due(history) else None
        if half is not None:
            self._play_rounds(pairing, half)

    def play_engine(self) -> None:
        history, settings = self._history, self._settings
        if not (settings.engine and self._pairing.is_engine_due(history)):
            return
        spec, games = find_engine(settings.engine), self._pairing.games(settings.engine_games)
        ours = self._open(self._generation, games)
        with closing(EnginePlayer(spec, _ENGINE_MOVE_SECONDS, threading.Event())) as engine:
            result = self._play(ours, engine, games)
        match = EngineMatch(self._generation, settings.engine, *result, settings.simulations)
        self._store(replace(history, engine_matches=(*history.engine_matches, match)))
        sweep = "" if 0 < match.score < 1 else ": a sweep cannot anchor the curve"
        log.info(
            "model %d scored %.0f%% in %d games against %s%s",
            *(match.generation, 100 * match.score, match.games, match.engine, sweep),
        )

    def unpin(self) -> None:
        """Leave all but the anchors to retention."""
        _pin_only(self._run, self._history.anchors)

    def _play_rounds(self, pairing: Pairing, half: int) -> None:
        known = self._history.doublings
        while self._history.doublings == known:
            games = pairing.games_left(self._history)
            games = min(games, _CPU_ROUND_GAMES) if self._gpu < 0 else games
            result = self._against_models(pairing.generation, [half], games)[half]
            self._store(pairing.with_round(self._history, half, result))
        log.info("%s", *set(self._history.doublings) - set(known))

    def _against_models(
        self, model: int, opponents: Collection[int], games: int
    ) -> dict[int, Estimate]:
        _pin_only(self._run, {*self._history.anchors, self._generation, model, *opponents})
        ours = self._open(model, games)
        return {
            each: self._play(ours, self._player(self._open(each, games), games), games)
            for each in opponents
        }

    def _play(self, ours: Evaluator, opponent: Player, games: int) -> Estimate:
        sides, seed = (self._player(ours, games), opponent), secrets.randbits(63)
        played = list(paired_games(sides, self._config, games, seed, self._go_on))
        if len(played) < games:
            raise _StoppedError
        if not (scored := [each for each in played if each.game.has_result]):
            raise KifumillError(f"{self._settings.engine} failed in every game: install it again")
        return estimate_match(scored)

    def _player(self, evaluator: Evaluator, games: int) -> ModelPlayer:
        return ModelPlayer(evaluator, self._config, games_in_play(self._config, games))

    def _open(self, generation: int, games: int) -> Evaluator:
        config, path = self._config, self._run.model(generation)
        require_memory(match_needs([config, config], games_in_play(config, games)))
        size = match_batch_size(config, games)
        load = functools.partial(
            open_evaluator, path.read_bytes(), config.evaluator, self._gpu, size
        )
        try:
            return self._device_time.open(load) if self._gpu >= 0 else load()
        except KifumillError as error:
            raise KifumillError(f"{path}: {error}") from None

    def _store(self, history: History) -> None:
        times = {rating.generation: rating.time for rating in history.ratings}
        players = {each for match in history.matches for each in (match.generation, match.anchor)}
        times |= {each: self._run.model(each).stat().st_mtime for each in players - times.keys()}
        self._history = with_curve(history, times)
        write_history(self._run, self._history)

    def _log_rating(self) -> None:
        rating = next(n for n in self._history.ratings if n.generation == self._generation)
        log.info(
            "model %d: %+.0f Elo (%+.0f to %+.0f)",
            *(rating.generation, rating.elo, rating.low, rating.high),
        )


def _pin_only(run: RunFolder, generations: Collection[int]) -> None:
    wanted = {run.model(generation).with_suffix(".keep") for generation in generations}
    for pin in wanted:
        if not pin.exists():
            pin.write_bytes(_OUR_PIN)
    for pin in set(run.models.glob("*.keep")) - wanted:
        if pin.read_bytes() == _OUR_PIN:
            pin.unlink()
