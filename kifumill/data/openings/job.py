"""One `kifumill openings` from start to end."""

import hashlib
import logging
import math
import os
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from generator.evaluators.registry import check_device
from generator.labelling.labeller import searches_at_once
from kifumill.data.begun_model import choose_model
from kifumill.data.book.devices import DeviceOrder
from kifumill.data.convert.writing import FOLDER_FORMATS, publish
from kifumill.data.openings.compiling import openings_parts
from kifumill.data.openings.devices import open_scouts
from kifumill.data.openings.harvest import STATE_FORMAT, Harvest, State, Tally
from kifumill.data.openings.records import recorded_lines, require_move_numbers
from kifumill.data.openings.scout import Method
from kifumill.data.openings.writing import EXTENSIONS, write_openings
from kifumill.data.positions.kinds import KINDS
from kifumill.data.positions.sources import Source, files_in, require_out_apart, survey
from kifumill.data.positions.work_folder import ProgressBar, WorkFolder, cut_back, no_bar
from kifumill.data.stamps import shown
from kifumill_core.config import Config
from kifumill_core.network.onnx.model_file import Model, model_sha256
from kifumill_core.network.onnx.trial import read_model_to_play
from kifumill_core.run.compilers import compile_ahead
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.progress import OnProgress
from kifumill_core.system.versioned_json import read_stored

PATIENCE = 1000
"""The model's own play ends after so many lines in a row that give no opening."""
_FEWEST_LINES = 16
"""In a round, for each device."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpeningsOrder:
    """The command's arguments."""

    model: Path
    out: Path
    count: int
    max_score: int
    method: Method
    config: Config
    files: Sequence[Path] = ()
    """Game records. Without any, the model plays."""
    seed: int | None = None
    gpus: Sequence[int] = (-1,)


class Summary(NamedTuple):
    """What was found."""

    written: int
    tally: Tally
    seed: int
    records: int
    """How many were read from the files."""
    damaged: int
    """Of those."""


def make_openings(order: OpeningsOrder, bar: ProgressBar = no_bar) -> Summary:
    """Write as many as can be found, up to the count. With none, `out` is left as it is."""
    extension, folder = order.out.suffix.lower(), WorkFolder(order.out, "openings")
    sources = _check(order, bar)
    counts = Counter[str]()
    # A folder of games is locked by what writes it, at the end.
    with folder.claimed(folder.path if extension in FOLDER_FORMATS else order.out):
        model, state = _begin(order, sources, folder)
        compile_ahead(openings_parts(bool(sources), max(order.gpus)))
        patience = math.inf if sources else PATIENCE
        harvest = Harvest(folder, state, order.count, order.max_score, patience)
        with bar("Finding openings") as on_progress:
            _gather(order, model, sources, harvest, counts, on_progress)
        if written := min(state.tally.kept, order.count):
            write_openings(draft := folder.piece(1), harvest.openings(), extension)
            publish(draft, order.out, [order.model, *order.files], None)
        folder.remove()
    return Summary(written, state.tally, state.seed, counts["records"], counts["damaged"])


def _check(order: OpeningsOrder, bar: ProgressBar) -> list[Source]:
    """Refuse what cannot work, before any work is done."""
    out = order.out
    if out.suffix.lower() not in EXTENSIONS:
        raise KifumillError(f"--out {shown(out)}: end the name in one of {', '.join(EXTENSIONS)}")
    if out.is_dir() and out.suffix.lower() not in FOLDER_FORMATS:
        raise KifumillError(f"{shown(out)} is a folder: choose another name for --out")
    files = files_in(order.files, "openings")
    require_out_apart(out, files)
    with bar("Checking") as on_progress:
        sources = survey(files, KINDS, False, on_progress)
    require_move_numbers(sources, order.method.plies)
    if len(order.gpus) == 1:  # children check for themselves, and so keep CUDA out of this process
        check_device(order.config.evaluator, order.gpus[0])
    return sources


def _begin(order: OpeningsOrder, sources: list[Source], folder: WorkFolder) -> tuple[Model, State]:
    """The saved state of this very job, or else a new one. Its count and devices may differ."""
    saved = read_stored(folder.state_path, State, STATE_FORMAT)
    file = choose_model(order.model, saved)
    model = read_model_to_play(file)[0]
    options = order.method, order.max_score, order.seed, order.config.search
    described = ascii((model_sha256(model), options, [source.origin for source in sources]))
    job = hashlib.sha256(described.encode()).hexdigest()
    if saved:
        if saved.job == job and cut_back({folder.piece(0): saved.size}):
            log.info("going on after %s openings", f"{saved.tally.kept:,}")
            return model, saved
        cause = "have lost a file" if saved.job == job else "had another model, inputs or options"
        log.warning("the unfinished openings %s, so this starts afresh", cause)
        folder.remove()
        return _begin(order, sources, folder)
    folder.remove()
    folder.path.mkdir()
    seed = secrets.randbits(32) if order.seed is None else order.seed
    paths = os.fsencode(order.model.resolve()), os.fsencode(file)
    return model, State(STATE_FORMAT, job, seed, *paths)


def _gather(
    order: OpeningsOrder,
    model: Model,
    sources: list[Source],
    harvest: Harvest,
    counts: Counter[str],
    on_progress: OnProgress,
) -> None:
    """Try lines, a round at a time. The nth line is the same whatever the rounds' sizes."""
    state, devices = harvest.state, [DeviceOrder(order.config, model, gpu) for gpu in order.gpus]
    recorded = islice(recorded_lines(sources, order.method.plies, counts), state.tally.tried, None)
    most = sum(searches_at_once(order.config.worker, gpu) for gpu in order.gpus)
    with open_scouts(devices, order.method) as scouts:
        while not harvest.is_done:
            on_progress(state.tally.kept, order.count)
            size = min(max(harvest.lines_wanted(), _FEWEST_LINES * len(devices)), most)
            if sources:
                lines = list(islice(recorded, size))
            else:
                numbers = range(state.tally.tried, state.tally.tried + size)
                lines = scouts.play([f"{state.seed} {number}" for number in numbers])
            if not lines:
                return
            harvest.take(lines, scouts.judge)
