"""Makes the settings of a `run`, a `trainer` or a `learner` the run's own, unless it is refused."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from kifumill_core.config import Config
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.settings_history import (
    Command,
    read_settings_history,
    remember_settings,
    withdrawn_if_refused,
)
from kifumill_core.run.training_files import TrainingFiles, trying_files
from kifumill_core.store.reader import read_totals


@contextmanager
def recorded_start(run: RunFolder, config: Config, command: Command) -> Iterator[None]:
    """Record the start, and take that back if the body is refused before it has done any work."""
    before, step = read_settings_history(run).in_force(), run.saved_step()
    games = read_totals(run).games

    def has_worked() -> bool:
        """Workers may finish some games before the learner finds a mistake in its settings."""
        return run.saved_step() != step or (not before and read_totals(run).games > games)

    with ExitStack() as stack:
        if command == "learner" or config.learner.enabled:
            stack.enter_context(trying_files(run, TrainingFiles([])))
        start = remember_settings(run, config, command, games)
        with withdrawn_if_refused(run, start, has_worked):
            yield
