"""The match that the learner's model must win to replace a user's."""

import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from generator.evaluators.interface import Evaluator
from kifumill_core.config import Config
from kifumill_core.leaves import Leaves


class _StoppedError(Exception):
    """Ends a match from inside its evaluator."""


@dataclass
class _Stoppable:
    evaluator: Evaluator
    stop: threading.Event
    description: str = field(init=False)

    def __post_init__(self) -> None:
        self.description = self.evaluator.description

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        if self.stop.is_set():
            raise _StoppedError
        self.evaluator.evaluate(leaves, rows)


def match_challenge(
    config: Config, gpu: int, stop: threading.Event
) -> Callable[[bytes, bytes], float]:
    """A function of (our model, theirs) that gives our score, or 0 as soon as `stop` is set."""

    def challenge(ours: bytes, theirs: bytes) -> float:
        # Most runs never play a match, and need not load the search.
        from generator.evaluators.loading import open_evaluator
        from generator.match import play_match

        first, second = (
            _Stoppable(open_evaluator(model, config.evaluator, gpu, config.worker.batch_size), stop)
            for model in (ours, theirs)
        )
        games = config.learner.challenge_games
        try:
            return play_match(first, second, config, games, secrets.randbits(63))
        except _StoppedError:
            return 0.0

    return challenge
