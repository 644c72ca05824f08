"""Makes the settings of a `run`, a `trainer` or a `learner` the run's own, unless it is refused."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from kifumill_core.config import Config
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.settings_history import (
    Command,
    Values,
    config_values,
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
            _check_network(run, config, before)
        start = remember_settings(run, config, command, games)
        with withdrawn_if_refused(run, start, has_worked):
            yield


def _check_network(run: RunFolder, config: Config, recorded: Values) -> None:
    """Refuse at once a shape that the learner would refuse after it has loaded."""
    network = {key: value for key, value in config_values(config).items() if "network." in key}
    if run.saved_step() and not network.items() <= recorded.items():
        from trainer.learner.checkpoints import check_network, load_checkpoint

        if checkpoint := load_checkpoint(run):
            check_network(run, checkpoint, config)
