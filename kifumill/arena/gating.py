"""The match that the learner's model must win to replace a user's."""

import secrets
import threading
from collections.abc import Callable

from kifumill_core.config import Config
from kifumill_core.run.memory import match_needs
from kifumill_core.system.memory import require_memory


def gating_match(
    config: Config, gpu: int, stop: threading.Event
) -> Callable[[bytes, bytes], float]:
    """A function of (our model, theirs) that gives our score, or 0 as soon as `stop` is set."""

    def play(ours: bytes, theirs: bytes) -> float:
        # Most runs never play a match, and need not load the search.
        from generator.evaluators.registry import open_evaluator
        from generator.matches.model_match import games_in_play, match_batch_size, play_match

        games = config.learner.challenge_games
        require_memory(match_needs([config, config], games_in_play(config, games)))
        first, second = (
            open_evaluator(model, config.evaluator, gpu, match_batch_size(config, games))
            for model in (ours, theirs)
        )
        return play_match(first, second, config, games, secrets.randbits(63), stop=stop)

    return play
