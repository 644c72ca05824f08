"""What a run shows in TensorBoard: RUN/tensorboard/{play,learner,elo}."""

from kifumill.monitor.events import EventFolder, Scalars
from kifumill.monitor.latest import latest_models
from kifumill.monitor.overview import Overview
from kifumill.ratings.history import Rating, read_ratings
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_history import PublishedModel, read_learner_history


class Boards:
    """Writes a run's event files."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._play, self._learner, self._elo = (
            EventFolder(run.path / "tensorboard" / name) for name in ("play", "learner", "elo")
        )
        self._shown: object = None

    def record(self, overview: Overview, running_seconds: float) -> None:
        """Add a reading at `running_seconds` into the run, and any new model or rating."""
        self._play.append([Scalars(overview.time, round(running_seconds), _play(overview))])
        if (state := (latest_models(self._run), overview.elo)) != self._shown:
            self._show_curves()
            self._shown = state

    def _show_curves(self) -> None:
        history = read_learner_history(self._run)
        self._learner.show([Scalars(model.time, model.step, _losses(model)) for model in history])
        self._elo.show([_elo(rating) for rating in read_ratings(self._run)])


def _elo(rating: Rating) -> Scalars:
    values = {"elo/rating": rating.elo, "elo/low": rating.low, "elo/high": rating.high}
    return Scalars(rating.time, rating.generation, values)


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
    return values
