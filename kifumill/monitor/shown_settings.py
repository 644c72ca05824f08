"""The settings of a run that has no record of them, as its games and its learner show them."""

from contextlib import suppress
from typing import Any

import msgspec

from kifumill.monitor.sampling import recent_games
from kifumill_core.config.implied import IMPLIED
from kifumill_core.config.learning import LearnerSettings
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_history import read_learner_history
from kifumill_core.run.settings_history import Values
from trainer.backends.schedule import learning_rate
from trainer.learner.checkpoints import saved_network
from trainer.learner.descent import shape_of

_GAMES_LOOKED_AT = 1000


class _Stated(msgspec.Struct):
    search: dict[str, Any]
    selfplay: dict[str, Any]


def shown_play(run: RunFolder) -> Values:
    """[search] and [selfplay] of the run's newest game. In a trainer's run, that is a worker's."""
    has_workers = run.has_had_collector
    for game in recent_games(run, _GAMES_LOOKED_AT):
        if game.worker.startswith("generate/") != has_workers:
            with suppress(msgspec.DecodeError):  # an imported game states no settings
                stated = msgspec.json.decode(game.settings, type=_Stated)
                return {
                    f"{name}.{key}": value
                    for name, implied in IMPLIED.items()
                    for key, value in (implied | getattr(stated, name)).items()
                }
    return {}


def shown_network(run: RunFolder) -> Values:
    """The shape of the network in the learner's newest checkpoint."""
    shape = shape_of(network) if (network := saved_network(run)) else {}
    return {f"network.{key}": value for key, value in shape.items()}


def shown_learning(run: RunFolder, settings: LearnerSettings) -> Values:
    """The last model's batch size, and the peak from which `settings` come to its learning rate."""
    models = [each for each in read_learner_history(run) if each.step and each.learning_rate]
    if not models:
        return {}
    last, unit = models[-1], msgspec.structs.replace(settings, learning_rate=1.0)
    peak = last.learning_rate / learning_rate(unit, last.step - 1)
    values: Values = {"learner.learning_rate": float(f"{peak:.3g}")}
    if last.samples % last.step == 0:
        values["learner.batch_size"] = last.samples // last.step
    return values
