"""One `relabel` from start to end.

The devices work on other threads or in child processes, and report to the calling thread, which
shows progress and finishes each output whose last piece is done.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from msgspec.structs import asdict, replace

from generator.evaluators.interface import Evaluator
from generator.evaluators.registry import check_device
from generator.labelling.by_engine import EnginePool
from generator.labelling.labeller import Labeller
from generator.matches.usi_client import EngineSpec
from generator.search.settings import at_full_strength
from kifumill.data.relabel.assembly import clear_work, finish, prepare
from kifumill.data.relabel.combinations import check_inputs, check_options
from kifumill.data.relabel.compiling import job_parts
from kifumill.data.relabel.device import DeviceOrder, Teacher
from kifumill.data.relabel.engine_choice import engine_digests, engine_orders
from kifumill.data.relabel.model_choice import choose_models, note_models, note_path
from kifumill.data.relabel.outputs import Counts, Output, Piece
from kifumill.data.relabel.parts import Agreement, ModelChoice, OtherPlanError
from kifumill.data.relabel.pieces import Report, relabel_pieces
from kifumill.data.relabel.planning import Input, find_inputs, plan_outputs, share_of
from kifumill.data.relabel.provenance import (
    check_unchanged,
    check_work,
    finished_mark,
    own_mark,
    renew_mark,
)
from kifumill.data.relabel.recipe import LeafUse, Recipe
from kifumill.data.relabel.scales import with_scales
from kifumill.data.relabel.summary import Outcome, Summary, damaged_inputs, outcome_of
from kifumill.data.stamps import shown
from kifumill_core.config import Config
from kifumill_core.formats.scores import CERTAIN, SCALE
from kifumill_core.network.onnx.model_file import Model, model_sha256
from kifumill_core.network.onnx.trial import read_model_to_play
from kifumill_core.run.compilers import compile_ahead
from kifumill_core.system.errors import KifumillError, is_disk_full
from kifumill_core.system.process import ChildProcess
from kifumill_core.system.progress import OnProgress, no_progress

Device = Callable[[Sequence[Piece], Callable[[Report], None]], None]
"""Relabels the pieces that it can claim, and reports on them."""

_FINISH_SECONDS = 60.0
"""A part that holds an output's lock for longer has found all its pieces done, and joins them."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Relabel:
    """The command's arguments."""

    files: Sequence[Path]
    out: Path
    config: Config
    simulations: int = 0
    as_hcpe3: bool = False
    score_scale: float | None = None
    """None for the custom of each output's format."""
    blend: float = 1.0
    clip: int = CERTAIN
    part: tuple[int, int] = (0, 1)
    leaves: LeafUse | None = None
    expand: float | None = None
    as_side_file: bool = False
    keeps_entering_king: bool = False
    engine: EngineSpec | None = None
    """The teacher, in place of any models."""

    def recipe(self, models: Sequence[Model]) -> Recipe:
        search = at_full_strength(replace(self.config.search, simulations=self.simulations))
        digests = tuple(sorted(map(model_sha256, models)))
        return Recipe(
            engine_digests(self.engine) if self.engine else digests,
            "" if self.engine else self.config.evaluator.precision,
            asdict(search) if self.simulations else None,
            float(self.score_scale or SCALE),
            float(self.blend),
            self.clip,
            float(self.config.selfplay.policy_tail) if self.as_hcpe3 else None,
            leaves=self.leaves,
            expand=self.expand,
            writes_side_file=self.as_side_file,
            keeps_entering_king=self.keeps_entering_king,
            engine=engine_orders(self.engine) if self.engine else None,
        )

    def inputs(self) -> list[Input]:
        """Refuses options that make no sense together, or for one of the files."""
        check_options(recipe := self.recipe([]))
        inputs = find_inputs(self.files, self.out)
        check_inputs(recipe, inputs)
        return inputs

    def outputs(self, inputs: Sequence[Input], models: Sequence[Model]) -> list[Output]:
        recipe = self.recipe(models)
        given = recipe.score_scale if self.score_scale else None
        return with_scales(plan_outputs(inputs, self.out, recipe), given)


def relabel(
    job: Relabel, models: Sequence[Path], gpus: Sequence[int], show: OnProgress = no_progress
) -> Summary:
    """Relabel with the mean of `models` or with the job's engine, in a process for each GPU."""
    inputs = job.inputs()
    # Children check for themselves, and so keep CUDA out of this process.
    if len(gpus) == 1 and not job.engine:
        check_device(job.config.evaluator, gpus[0])
    choose = partial(choose_models, models, job.out, note_path(job.out, job.files))
    choices = choose()
    try:
        return _relabel(job, inputs, choices, gpus, show)
    except OtherPlanError:
        if (planned := choose()) == choices:
            raise
    # Another part began at the same moment, and found another of the run's models.
    return _relabel(job, inputs, planned, gpus, show)


def _relabel(
    job: Relabel,
    inputs: Sequence[Input],
    choices: Sequence[ModelChoice],
    gpus: Sequence[int],
    show: OnProgress,
) -> Summary:
    loaded = [read_model_to_play(Path(os.fsdecode(choice.file)))[0] for choice in choices]
    loaded.sort(key=lambda model: model if isinstance(model, bytes) else model.sha256.encode())
    outputs = job.outputs(inputs, loaded)
    compile_ahead(job_parts(outputs[0].recipe, max(gpus)) if outputs else [])
    teacher = Teacher(job.config, loaded, job.simulations, job.engine)
    with ExitStack() as children, _naming_disk_errors(job.out):
        devices: list[Device] = [partial(_in_child, children, teacher, gpu) for gpu in gpus]
        if len(gpus) == 1:
            devices = [partial(_in_this_process, partial(teacher.open, gpus[0]))]
        return _make_share(job, outputs, choices, devices, show)


def relabel_with(job: Relabel, evaluator: Evaluator, gpu: int = -1) -> Summary:
    """As `relabel`, with an evaluator that is already open. The marks name no model."""
    outputs = job.outputs(job.inputs(), [])
    open_labeller = partial(Labeller, evaluator, job.config, job.simulations, gpu)
    device = partial(_in_this_process, open_labeller)
    with _naming_disk_errors(job.out):
        return _make_share(job, outputs, [], [device], no_progress)


def _in_this_process(
    open_labeller: Callable[[], Labeller | EnginePool],
    pieces: Sequence[Piece],
    report: Callable[[Report], None],
) -> None:
    relabel_pieces(pieces, open_labeller(), report)


def _in_child(
    children: ExitStack,
    teacher: Teacher,
    gpu: int,
    pieces: Sequence[Piece],
    report: Callable[[Report], None],
) -> None:
    with closing(ChildProcess("kifumill.data.relabel.device")) as child:
        children.callback(child.stop)
        child.send(DeviceOrder(teacher, gpu, list(pieces)))
        while news := child.receive(Report | None):  # type: ignore[arg-type]
            report(news)


@contextmanager
def _naming_disk_errors(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "make room" if is_disk_full(error) else "put that right"
        raise KifumillError(
            f"cannot relabel into {shown(out)} ({error}): {fix}, and the same command goes on"
        ) from None


def _make_share(
    job: Relabel,
    outputs: Sequence[Output],
    choices: Sequence[ModelChoice],
    devices: Sequence[Device],
    show: OnProgress,
) -> Summary:
    """Make this part's share of the outputs that are not yet finished.

    Nothing is changed until every output has been checked, those of other parts too.
    """
    agreement = Agreement(job.out, job.part, outputs, choices)
    agreement.check()
    marks = {output.name: finished_mark(output) for output in outputs}
    unfinished = [output for output in outputs if marks[output.name] is None]
    shares = list(share_of(outputs, *job.part))
    to_do = [(output, share) for output, share in shares if marks[output.name] is None]
    for output in unfinished:
        check_work(output)
    # When parts replace an earlier set, no new file gets its name until all are made. Otherwise
    # the folder would hold old and new labels together.
    together = job.part[1] > 1 and any(map(_has_other_labels, unfinished))
    agreement.join()

    summary, note = Summary(), note_path(job.out, job.files)
    for output, _ in to_do:
        prepare(output)
    if to_do and job.part[1] == 1:
        note_models(note, choices)
    _work([piece for _, share in to_do for piece in share], devices, show, summary, together)
    for output, _ in shares:
        with suppress(FileNotFoundError):  # it has been read whole, and may be deleted for room
            check_unchanged(output)
    if not (together and agreement.parts_with_work()):
        own = {output.name for output, _ in to_do}
        for output in unfinished:  # a command may have been killed just before it could do this
            if output.work.exists():
                finish(output, _FINISH_SECONDS if together or output.name in own else 0)
    outcomes = [_settle(*each, marks[each[0].name] is not None, summary) for each in shares]
    summary.damaged, summary.parts_left = damaged_inputs(outcomes), agreement.leave()
    if note.exists():  # a finished folder may be read-only
        note.unlink(missing_ok=True)
    return summary


def _has_other_labels(output: Output) -> bool:
    mark = own_mark(output)
    return mark is not None and mark.recipe != output.recipe


def _work(
    pieces: list[Piece],
    devices: Sequence[Device],
    show: OnProgress,
    summary: Summary,
    together: bool,
) -> None:
    waiting = [piece for piece in pieces if not piece.progress().done]
    if 0 < len(waiting) < len(devices):
        log.warning("there is work for only %d of the %d devices", len(waiting), len(devices))
    total, began = sum(piece.size for piece in pieces), time.monotonic()
    bytes_done = [min(piece.progress().read, piece.size) for piece in waiting]
    done = total - sum(piece.size for piece in waiting) + sum(bytes_done)
    with closing(_reports(waiting, devices[: len(waiting)])) as reports:
        for report in reports:
            done += report.bytes_done - bytes_done[report.piece]
            bytes_done[report.piece] = report.bytes_done
            summary.new_positions += report.new_positions
            show(done, total)
            if report.done and not together:
                finish(waiting[report.piece].output)
    summary.seconds = time.monotonic() - began


def _reports(pieces: list[Piece], devices: Sequence[Device]) -> Generator[Report, None, None]:
    """Run each device on a thread. The first error is raised, and ends the others' work."""
    news, abandoned = SimpleQueue[Report | Exception | None](), threading.Event()

    def report(item: Report) -> None:
        if abandoned.is_set():
            raise KifumillError("another device has failed")
        news.put(item)

    def run(device: Device) -> None:
        try:
            device(pieces, report)
            news.put(None)
        except Exception as error:
            news.put(error)

    for device in devices:
        threading.Thread(target=run, args=(device,), name="device", daemon=True).start()
    try:
        for _ in devices:
            while item := news.get():
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        abandoned.set()


def _settle(output: Output, share: list[Piece], is_skipped: bool, summary: Summary) -> Outcome:
    """Count an output that this part has a share in."""
    own = [piece.progress() for piece in share]
    if mark := finished_mark(output):
        clear_work(output)
        renew_mark(output, mark)
        outcome, counts = outcome_of(output, share, mark), mark.counts
        if is_skipped:
            counts = Counts(
                bad_records=counts.bad_records,
                unread_bytes=counts.unread_bytes,
                unscored=counts.unscored,
            )
        summary.skipped += is_skipped
        summary.finished += not is_skipped
    elif all(progress.done for progress in own):
        counts = Counts.sum(progress.counts for progress in own)
        outcome = Outcome(output, counts, None)
        summary.waiting += 1
    else:
        raise KifumillError(
            f"another relabel is at work on {shown(output.path)}: let it end, and then run this "
            "command again"
        )
    summary.counts = Counts.sum([summary.counts, counts])
    return outcome
