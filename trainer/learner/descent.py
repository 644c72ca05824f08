"""Whether the settings ask for the network that a run's learner has, or for another.

A setting that only counts when a network begins is refused once it could only be ignored.
"""

from pathlib import Path

import msgspec

from kifumill_core.config import Config
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.config.schema import as_toml
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import Descent, model_record, model_sources
from kifumill_core.run.settings_history import Values, read_settings_history
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import file_sha256
from kifumill_core.system.text import as_text

_NOT_SHAPE = ("seed", "first_model", "value_head", "growth", "module", "module_arguments")


def shape_of(network: NetworkSettings) -> dict[str, int | bool | str]:
    """The settings that must go on describing a network. It keeps its value head regardless."""
    return {key: n for key, n in msgspec.structs.asdict(network).items() if key not in _NOT_SHAPE}


def shape_changes(network: NetworkSettings, descent: Descent, asked: NetworkSettings) -> str:
    """What `asked` would have to say to describe `network`. Empty if it does."""
    wanted, defaults = shape_of(asked), shape_of(NetworkSettings())
    if descent.overruled and wanted == defaults | descent.overruled:  # old records have no `block`
        return ""
    if [network.blocks, network.channels] in [stage[1:] for stage in asked.growth]:
        wanted |= {"blocks": network.blocks, "channels": network.channels}
    needed = (item for item in shape_of(network).items() if item not in wanted.items())
    return " and ".join(f"network.{key} = {as_toml(value)}" for key, value in needed)


def asks_for_another_start(descent: Descent, config: Config) -> bool:
    """Whether `learner.start_from` is set, and not to the model that the network began with.

    That model may since have been moved or deleted, and another may have been written in its place.
    """
    path = Path(config.learner.start_from)
    if not config.learner.start_from or as_text(config.learner.start_from) == descent.path:
        return False
    if descent.sha256 and path.is_file():
        return file_sha256(path) != descent.sha256
    return as_text(path.name) != descent.name


def start_has_changed(descent: Descent, config: Config) -> bool:
    """Whether another model now lies where the network's first one was."""
    path = Path(config.learner.start_from)
    return bool(descent.sha256) and path.is_file() and file_sha256(path) != descent.sha256


def check_start(run: RunFolder, descent: Descent, config: Config) -> None:
    """Raise if `learner.start_from` names a model that the run's learner did not begin with."""
    if asks_for_another_start(descent, config):
        raise KifumillError(
            f"this run's learner began with {descent.name or 'random weights'}, so it cannot "
            f"start from {config.learner.start_from}: go on with --set learner.start_from='', "
            f"or for a new start give another --dir or move {run.checkpoints} away"
        )


def check_first_model(run: RunFolder, config: Config) -> None:
    """Raise if `network.first_model` is new to a run that has models, and would not be served."""
    given, generations = config.network.first_model, run.generations()
    in_force = read_settings_history(run).in_force().get("network.first_model")
    if not given or not generations or as_text(given) == in_force:
        return
    path, first = Path(given), model_record(run, generations[0])
    if first.origin == "user" and first.source is None:
        return  # its first model came from a user's file, but no record says from which
    sources = model_sources(run).values()
    if path.is_file():
        is_served = file_sha256(path) in (source.sha256 for source in sources)
    else:
        is_served = as_text(path.name) in (source.name for source in sources)
    if not is_served:
        raise KifumillError(
            f"this run has models already, so {path} cannot be its first: copy it to "
            f"{run.inbox} and leave out network.first_model, or give another --dir"
        )


def descent_from_history(run: RunFolder, name: str | None, generation: int | None) -> Descent:
    """How the network began, by the run's settings, for an old checkpoint or model without that.

    `name` is the first model's, if that is known. Only starts before `generation` count.
    """
    values, path = Values(), ""
    for start in read_settings_history(run).starts:
        is_early = generation is None or start.generation is None or start.generation < generation
        if start.lasting and is_early:
            values |= start.settings
            given = str(values.get("learner.start_from", ""))
            if name is None or (not path and Path(given).name == name):
                path = given
    if not (name := Path(path).name if name is None else name):
        return Descent()
    digests = (source.sha256 for source in model_sources(run).values() if source.name == name)
    defaults = shape_of(NetworkSettings())
    shape = {key: values.get(f"network.{key}", value) for key, value in defaults.items()}
    overruled = msgspec.convert(shape, dict[str, int | bool | str])
    return Descent(name, path, next(digests, ""), overruled)
