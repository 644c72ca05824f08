"""What a run shows in TensorBoard: RUN/tensorboard/{play,learner,elo,gain,steering}."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from kifumill.monitor.events import EventFolder, Scalars
from kifumill.monitor.latest import latest_models
from kifumill.monitor.overview import Overview
from kifumill_core.run.decisions import Decision
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_history import PublishedModel, read_learner_history
from kifumill_core.run.ratings import History, Rating, read_history
from kifumill_core.system.files import is_locked
from kifumill_core.system.logs import warn_once
from kifumill_core.system.threads import repeating

_SHOW_SECONDS = 10.0

log = logging.getLogger(__name__)


class Boards:
    """Writes a run's event files."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._play, self._learner, self._elo, self._gain, self._steering = (
            EventFolder(run.path / "tensorboard" / name)
            for name in ("play", "learner", "elo", "gain", "steering")
        )
        self._shown: object = None

    def record(self, overview: Overview, running_seconds: float) -> None:
        """Add a reading at `running_seconds` into the run, and any new model or rating."""
        self._play.append([Scalars(overview.time, round(running_seconds), _play(overview))])
        state = latest_models(self._run), overview.elo, overview.doubling, overview.decisions
        if state != self._shown:
            self._show_curves(overview.decisions)
            self._shown = state

    def _show_curves(self, decisions: list[Decision]) -> None:
        history = read_history(self._run)
        self._learner.show(_learner_curve(self._run))
        self._elo.show([_elo(rating) for rating in history.ratings])
        self._gain.show(_gains(history))
        self._steering.show([_decided(decision) for decision in decisions])


@contextmanager
def showing_learner(run: RunFolder, wanted: bool) -> Iterator[None]:
    """Keep the learner's curves up to date within the context, unless a trainer does."""
    folder = EventFolder(run.path / "tensorboard" / "learner")

    def show() -> None:
        try:
            if wanted and not is_locked(run.path / "launcher.lock"):
                folder.show(_learner_curve(run))
        except OSError as error:
            warn_once(log, f"cannot write TensorBoard's events ({error.strerror})")

    try:
        with repeating("tensorboard", _SHOW_SECONDS, show):
            yield
    finally:
        show()


def _learner_curve(run: RunFolder) -> list[Scalars]:
    return [Scalars(model.time, model.step, _losses(model)) for model in read_learner_history(run)]


def _elo(rating: Rating) -> Scalars:
    values = {"elo/rating": rating.elo, "elo/low": rating.low, "elo/high": rating.high}
    return Scalars(rating.time, rating.generation, values)


def _gains(history: History) -> list[Scalars]:
    times = {rating.generation: rating.time for rating in history.ratings}
    return [
        Scalars(
            times[each.generation],
            each.generation,
            {"doubling/elo": each.elo, "doubling/low": each.low, "doubling/high": each.high},
        )
        for each in history.doublings
    ]


def _decided(decision: Decision) -> Scalars:
    values = {
        "steering/blocks": decision.blocks,
        "steering/channels": decision.channels,
        "steering/rate_share": decision.course.rate_share,
    }
    return Scalars(decision.time, decision.generation, values)


def _play(overview: Overview) -> dict[str, float]:
    values = {
        "play/games": overview.games,
        "play/positions": overview.positions,
        "play/positions_per_second": overview.positions_per_second,
        "play/workers": len(overview.playing),
        "play/warnings": len(overview.warnings),
    }
    if (recent := overview.recent).games:
        values["games/plies"] = recent.mean_plies
        values["games/drawn"] = recent.draws / recent.games
        values["games/repeated"] = recent.repeats / recent.games
    if recent.decided:
        values["games/black_wins"] = recent.black_wins / recent.decided
    return values


def _losses(model: PublishedModel) -> dict[str, float]:
    values = {"learner/generation": model.generation, "learner/rate": model.learning_rate}
    for data, losses in (("training", model.training), ("held_out", model.held_out)):
        if losses is not None:
            values |= {f"policy_loss/{data}": losses.policy, f"value_loss/{data}": losses.value}
            values |= {f"{head}_loss/{data}": loss for head, loss in losses.others.items()}
    if model.held_out_positions:
        values["positions/held_out"] = model.held_out_positions
    if test := model.test:
        shares = {"policy": test.policy_accuracy, "value": test.value_accuracy}
        values |= {f"{head}_accuracy/test": n for head, n in shares.items() if n is not None}
        values["positions/test"] = test.positions
    return values
