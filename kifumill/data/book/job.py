"""One `kifumill book` from start to end."""

import hashlib
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import asdict

from generator.evaluators.registry import check_device
from generator.labelling.labeller import searches_at_once
from generator.search.settings import at_full_strength
from kifumill.data.begun_model import choose_model
from kifumill.data.book.compiling import book_parts
from kifumill.data.book.devices import open_devices
from kifumill.data.book.given import Given, take_in
from kifumill.data.book.graph import UNSCORED, BookGraph
from kifumill.data.book.growth import Growth
from kifumill.data.book.roots import add_roots, read_openings
from kifumill.data.book.state import PLAN_FORMAT, Plan, Recipe, WorkFolder
from kifumill.data.book.writing import BookText
from kifumill.data.output import draft_of, sole_writer, sync_file
from kifumill.data.stamps import shown
from kifumill_core.config import Config
from kifumill_core.formats.books.book_moves import EXTENSION
from kifumill_core.formats.packing.archives import content_extension
from kifumill_core.formats.scores import PSV_SCALE
from kifumill_core.network.onnx.model_file import model_sha256
from kifumill_core.network.onnx.trial import read_model_to_play
from kifumill_core.run.compilers import compile_ahead
from kifumill_core.shogi.notation import move_to_usi
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import file_sha256
from kifumill_core.system.memory import Need, require_memory
from kifumill_core.system.progress import OnProgress, no_progress
from kifumill_core.system.text import open_input

_POSITION_BYTES, _MOVE_BYTES = 400, 30
"""At the most, which is while the book is written."""

Stage = Callable[[str], AbstractContextManager[OnProgress]]
"""Shows the progress of the stage with this name."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BookOrder:
    """The command's arguments. The simulations are in `config.search`."""

    model: Path
    out: Path
    positions: int
    config: Config
    given: Path | None = None
    openings: Path | None = None
    gpus: Sequence[int] = (-1,)
    score_scale: float = PSV_SCALE


class Summary(NamedTuple):
    """What was written."""

    positions: int
    """In the book."""
    searched: int
    """Those of them that were searched, by this command or an earlier one."""
    searched_now: int
    roots_left_out: int
    """Openings that the book has no moves for."""
    score: int | None
    """For the side to move at the root. None if there are several roots."""
    main_line: list[str]
    stopped: bool


def _no_stage(name: str) -> AbstractContextManager[OnProgress]:
    return nullcontext(no_progress)


def make_book(
    order: BookOrder,
    watch_for_stop: Callable[[], threading.Event] = threading.Event,
    stage: Stage = _no_stage,
) -> Summary:
    """Grow the book and write it.

    `watch_for_stop` is called when the searches begin. Its event ends them early, and the book is
    then written as far as it has come.
    """
    _check_names(order)
    # Children check for themselves, and so keep CUDA out of this process.
    if len(order.gpus) == 1:
        check_device(order.config.evaluator, order.gpus[0])
    size = _POSITION_BYTES + _MOVE_BYTES * order.config.search.considered_moves
    require_memory([Need(order.positions * size, "the book", "--positions")])
    work = WorkFolder(order.out)
    with _naming_disk_errors(order.out), sole_writer(work.path):
        job = _Job(order, work, stage)
        job.grow(stop := watch_for_stop())
        return job.write(stop.is_set())


class _Job:
    """Making one reads and checks all the inputs, and changes nothing."""

    def __init__(self, order: BookOrder, work: WorkFolder, stage: Stage) -> None:
        self._order, self._work, self._stage = order, work, stage
        earlier = work.read_plan()
        written = earlier.written if earlier else []
        _check_replaceable(order.out, written)
        earlier = earlier if work.has_searches() else None
        model_file = choose_model(order.model, earlier)
        self._model = read_model_to_play(model_file)[0]
        compile_ahead(book_parts(max(order.gpus)))
        openings = read_openings(order.openings) if order.openings else None
        search = order.config.search
        recipe = Recipe(
            model_sha256(self._model),
            asdict(at_full_strength(search)),
            order.score_scale,
            file_sha256(order.given) if order.given else None,
            openings.id if openings else None,
        )
        if earlier:
            _check_same(earlier.recipe, recipe, order.out)
        paths = os.fsencode(order.model.resolve()), os.fsencode(model_file)
        self._plan = Plan(PLAN_FORMAT, recipe, *paths, written)

        self._graph, self._given = BookGraph(), Given()
        if order.given:
            with stage("Reading the book") as show:
                self._given = take_in(order.given, self._graph, show)
        self._roots = add_roots(self._graph, openings)
        self._growth = Growth(self._graph, self._roots, search, order.score_scale)
        self._growth.resume(work.read_searches(search.considered_moves))
        self._earlier = self._growth.positions

    def grow(self, stop: threading.Event) -> None:
        order, growth = self._order, self._growth
        self._work.write_plan(self._plan)
        if growth.positions < order.positions:
            if growth.positions:
                log.info("going on after %s positions", f"{growth.positions:,}")
            at_once = sum(searches_at_once(order.config.worker, gpu) for gpu in order.gpus)
            with (
                self._stage("Searching") as show,
                open_devices(order.config, self._model, order.gpus) as devices,
            ):
                growth.run(order.positions, devices, at_once, self._work.append, stop, show)
        growth.settle()

    def write(self, stopped: bool) -> Summary:
        with self._stage("Writing the book") as show:
            text = BookText(self._graph, self._given)
            if text.positions:
                self._publish(text.blocks(show))
        root, searched = self._roots[0], self._growth.positions
        is_rooted = (self._roots == root).all() and text.scores[root] != UNSCORED
        return Summary(
            positions=text.positions,
            searched=searched,
            searched_now=searched - self._earlier,
            roots_left_out=len(set(self._roots[text.scores[self._roots] == UNSCORED])),
            score=int(text.scores[root]) if is_rooted else None,
            main_line=list(map(move_to_usi, text.main_line(root))) if is_rooted else [],
            stopped=stopped and searched < self._order.positions,
        )

    def _publish(self, blocks: Iterator[bytes]) -> None:
        """The plan knows the new book before that gets its name, in case of a kill in between."""
        out, digest = self._order.out, hashlib.sha256()
        with draft_of(out) as draft, draft.open("wb") as file:
            for block in blocks:
                file.write(block)
                digest.update(block)
            sync_file(file)
            replaced = _check_replaceable(out, self._plan.written)
            self._plan.written = [*replaced, digest.hexdigest()]
            self._work.write_plan(self._plan)
            draft.replace(out)


def _check_names(order: BookOrder) -> None:
    out, given = order.out, order.given
    if out.suffix.lower() != EXTENSION or out.is_dir():
        raise KifumillError(f"--out {shown(out)}: name a file that ends in {EXTENSION}")
    if given:
        open_input(given).close()
        if content_extension(given) not in (EXTENSION, None):
            raise KifumillError(
                f"--from {shown(given)} is no {EXTENSION} book: convert it, or give it as "
                "--openings to grow from its positions"
            )
    for source in filter(None, [given, order.openings]):
        if out.exists() and source.exists() and out.samefile(source):
            raise KifumillError(
                f"{shown(out)} is an input, which is never changed: give --out another name"
            )


def _check_replaceable(out: Path, written: list[str]) -> list[str]:
    """Gives the digest of the book that is there, if any. It must be one that was written here."""
    found = [file_sha256(out)] if out.exists() else []
    if found and found[0] not in written:
        cause = "has been changed since it was written" if written else "exists"
        raise KifumillError(
            f"{shown(out)} {cause}: move it away, or give it as --from and another name as --out"
        )
    return found


def _check_same(earlier: Recipe, now: Recipe, out: Path) -> None:
    changes = {
        "another --model": earlier.model != now.model,
        f"--score-scale {earlier.score_scale:g}": earlier.score_scale != now.score_scale,
        "another --from": earlier.given != now.given,
        "other --openings": earlier.openings != now.openings,
    }
    for name, value in earlier.search.items():
        option = "--simulations " if name == "simulations" else f"search.{name} = "
        changes[f"{option}{value}"] = now.search.get(name, value) != value
    if changed := [words for words, differs in changes.items() if differs]:
        raise KifumillError(
            f"{shown(out)} was begun with {' and '.join(changed)}: give the same to go on, or "
            "give it as --from and another name as --out. "
            f"To start again, delete it and {shown(WorkFolder(out).path)}"
        )


@contextmanager
def _naming_disk_errors(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KifumillError(
            f"cannot make {shown(out)} ({error}): put that right, and the same command goes on"
        ) from None
