"""Who the entries are: each is checked, and is either an earlier entrant or a new one.

A run stands for the model with which it entered. The tournament keeps a copy of that, since the
run may publish others and delete it.
"""

import logging
import shlex
import shutil
import threading
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from generator.matches.engines import LADDER, is_engine
from generator.matches.usi_client import EngineRunner, EngineSpec
from kifumill.arena.sides import Side, find_side
from kifumill.data.relabel.engine_choice import engine_digests, engine_orders
from kifumill.data.stamps import shown
from kifumill.tournament.entries import Entry, strength_settings
from kifumill.tournament.names import Label, choose_names
from kifumill.tournament.state import Entrant, Identity, State
from kifumill_core.network.onnx.model_file import model_sha256
from kifumill_core.network.onnx.trial import read_model_to_play
from kifumill_core.run.folder import RunFolder
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import write_atomic
from kifumill_core.system.text import printable

_LATEST = "latest.onnx"

log = logging.getLogger(__name__)


class Competitor(NamedTuple):
    """A player of this command."""

    given: str
    """Its argument."""
    entrant: Entrant
    side: Side
    """Ready to play, under the entrant's name."""
    is_of_a_run: bool


class _Found(NamedTuple):
    """What an entry stands for now."""

    entry: Entry
    side: Side
    source: str
    run: RunFolder | None = None
    model: Path | None = None
    """The model's own file, also where `side` has our copy of it."""


def enter_players(entries: Sequence[Entry], state: State, folder: Path) -> list[Competitor]:
    """Check every player, and add those that are new to `state`. Nothing is written."""
    found = [_find(entry, state, folder) for entry in entries]
    identities = [_check(each, state) for each in found]
    absent = list(state.entrants)
    entrants = [_take(absent, identity) for identity in identities]
    new = [index for index, entrant in enumerate(entrants) if entrant is None]
    in_use = {each.name: each.identity.source for each in state.entrants}
    names = choose_names([_label(found[index]) for index in new], in_use)
    for index, name in zip(new, names, strict=True):
        model = shown(path) if (path := found[index].model) else None
        entrants[index] = entrant = Entrant(name, identities[index], model)
        state.entrants.append(entrant)
    competitors = list(map(_competitor, found, filter(None, entrants)))
    for entrant in absent:
        _report_absence(entrant, competitors)
    return competitors


def keep_model(competitor: Competitor, folder: Path) -> Competitor:
    """If its model is a run's, it plays a copy in the tournament's folder from now on."""
    if not competitor.is_of_a_run:
        return competitor
    if not (copy := _copy_path(folder, competitor.side.sha256)).exists():
        model = competitor.side.read_model()
        assert isinstance(model, bytes)
        copy.parent.mkdir(exist_ok=True)
        write_atomic(copy, model)
    return competitor._replace(side=replace(competitor.side, model=copy))


def _copy_path(folder: Path, sha256: str) -> Path:
    return folder / "players" / f"{sha256[:16]}.onnx"


def _find(entry: Entry, state: State, folder: Path) -> _Found:
    given = entry.given
    if is_engine(given) or given == "random" or entry.go or entry.options:
        side = find_side(given, entry.config, entry.go, entry.options)  # it refuses a model's --go
        is_named = side.engine is None or given in LADDER
        return _Found(entry, side, given if is_named else shown(shlex.join(_command(side))))
    path = Path(given).parent.resolve() / Path(given).name
    if run := _run_of(path):
        return _find_in_run(entry, run, path, state, folder)
    return _Found(entry, find_side(given, entry.config), shown(path), model=path)


def _run_of(path: Path) -> RunFolder | None:
    if path.is_dir():
        return RunFolder.open(path.resolve())
    in_run = path.parent.name == "models" and (path.parent.parent / "run.json").exists()
    return RunFolder.open(path.parent.parent) if in_run else None


def _find_in_run(entry: Entry, run: RunFolder, path: Path, state: State, folder: Path) -> _Found:
    """The run's id is part of the source, since another run may be begun at the same path."""
    is_whole_run = path.is_dir() or path.name == _LATEST
    source = f"{shown(run.path if is_whole_run else path)} {run.id}"
    earlier = next((each for each in state.entrants if each.identity.source == source), None)
    if earlier is None or (path.exists() and not is_whole_run):
        side = find_side(str(run.path) if is_whole_run else entry.given, entry.config)
        assert side.model
        return _Found(entry, side, source, run, run.models / side.model.name)
    (sha256,), model = earlier.identity.digests, Path(earlier.model or "")
    if not (copy := _copy_path(folder, sha256)).exists():
        raise KifumillError(f"{copy} is gone: copy {model} there, or --save to another folder")
    log.info("%s stands for %s, with which it entered", printable(entry.given), earlier.name)
    return _Found(entry, Side(earlier.name, entry.config, copy, sha256=sha256), source, run, model)


def _check(found: _Found, state: State) -> Identity:
    """Try a model or start an engine, so that no mistake waits for that player's first match."""
    side = found.side
    if side.engine:
        digests = engine_digests(side.engine)
        _try_engine(side.engine)
        return Identity(found.source, digests, engine_orders(side.engine))
    if not side.model:
        return Identity(found.source)
    digest = side.sha256 or model_sha256(read_model_to_play(side.model, found.run is None)[0])
    settings = strength_settings(side.config).items()
    own = [f"{key}={value}" for key, value in settings if state.rules.get(key, value) != value]
    return Identity(found.source, (digest,), "; ".join(own))


def _try_engine(engine: EngineSpec) -> None:
    with closing(EngineRunner(engine, 0, threading.Event())) as runner:
        runner.start()


def _command(side: Side) -> list[str]:
    """With the program's full path, since two copies of a program may each have their own files."""
    assert side.engine
    program, *arguments = side.engine.command
    return [str(Path(shutil.which(program) or program).absolute()), *arguments]


def _take(entrants: list[Entrant], identity: Identity) -> Entrant | None:
    entrant = next((each for each in entrants if each.identity == identity), None)
    if entrant:
        entrants.remove(entrant)
    return entrant


def _label(found: _Found) -> Label:
    entry, side, source, run, model = found
    if run and model:
        return Label(entry.place, source, [str(run.path / model.name), *entry.own], least_parts=2)
    words = _command(side) if entry.given.startswith("usi:") else [source]
    return Label(entry.place, source, [*words, *entry.own])


def _competitor(found: _Found, entrant: Entrant) -> Competitor:
    sha256 = entrant.identity.digests[0] if found.model else ""
    side = replace(found.side, name=entrant.name, sha256=sha256)
    return Competitor(shown(found.entry.given), entrant, side, found.run is not None)


def _report_absence(absent: Entrant, competitors: Sequence[Competitor]) -> None:
    for entrant in (each.entrant for each in competitors):
        if (
            entrant.identity.source == absent.identity.source
            and entrant.identity != absent.identity
        ):
            log.warning(
                "the games of %s do not count for %s, whose files or settings differ",
                *(absent.name, entrant.name),
            )
            return
    log.info("%s is not named this time: its games are kept, but left out", absent.name)
