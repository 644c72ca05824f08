"""One `relabel` from start to end.

The devices work on other threads or in child processes, and report to the calling thread, which
shows progress and finishes each output whose last piece is done.
"""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from msgspec.structs import asdict, replace

from generator.evaluators.interface import Evaluator
from generator.evaluators.registry import check_device
from generator.labelling.labeller import Labeller, open_models
from generator.search.settings import at_full_strength
from kifumill.arena.sides import find_model
from kifumill.data.progress import OnProgress, no_progress
from kifumill.data.relabel.compiling import relabel_parts
from kifumill.data.relabel.device import DeviceOrder
from kifumill.data.relabel.outputs import Counts, Output, Piece
from kifumill.data.relabel.pieces import Report, relabel_pieces
from kifumill.data.relabel.planning import check_format, find_inputs, plan_outputs, share_of
from kifumill.data.relabel.recipe import Recipe
from kifumill_core.config import Config
from kifumill_core.formats.scores import CERTAIN, SCALE
from kifumill_core.model.trial import read_user_model
from kifumill_core.run.compilers import compile_ahead
from kifumill_core.system.errors import KifumillError, is_disk_full
from kifumill_core.system.service import Service
from kifumill_core.system.text import as_text

Device = Callable[[Sequence[Piece], Callable[[Report], None]], None]
"""Relabels the pieces that it can claim, and reports on them."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Relabel:
    """The command's arguments."""

    files: Sequence[Path]
    out: Path
    config: Config
    simulations: int = 0
    as_hcpe3: bool = False
    score_scale: float = SCALE
    blend: float = 1.0
    clip: int = CERTAIN
    part: tuple[int, int] = (0, 1)

    def recipe(self, models: Sequence[bytes]) -> Recipe:
        search = at_full_strength(replace(self.config.search, simulations=self.simulations))
        return Recipe(
            tuple(sorted(hashlib.sha256(model).hexdigest() for model in models)),
            self.config.evaluator.precision,
            asdict(search) if self.simulations else None,
            float(self.score_scale),
            float(self.blend),
            self.clip,
            float(self.config.selfplay.policy_tail) if self.as_hcpe3 else None,
        )


@dataclass
class Summary:
    """Of the outputs that this part has a share in."""

    finished: int = 0
    skipped: int = 0
    """Outputs that were finished before."""
    waiting: int = 0
    """Outputs that lack other parts' pieces."""
    counts: Counts = field(default_factory=Counts)
    """Of the finished outputs, and of this part's pieces of the waiting ones."""
    new_positions: int = 0
    """Written by this command, and not before a restart."""
    seconds: float = 0.0


def relabel(
    job: Relabel, models: Sequence[Path], gpus: Sequence[int], show: OnProgress = no_progress
) -> Summary:
    """Relabel with the mean of `models`, in one process for each of `gpus`."""
    inputs = find_inputs(job.files, job.out)
    if len(gpus) == 1:  # children check for themselves, and so keep CUDA out of this process
        check_device(job.config.evaluator, gpus[0])
    loaded = sorted(read_user_model(find_model(path))[0] for path in models)
    outputs = plan_outputs(inputs, job.out, job.recipe(loaded))
    compile_ahead(relabel_parts(job.simulations, max(gpus)))
    if len(gpus) == 1:
        load = partial(_open_and_name, loaded, job.config, gpus[0])
        return _make_outputs(job, outputs, [partial(_in_this_process, job, load, gpus[0])], show)
    with ExitStack() as children:
        devices = [partial(_in_child, children, job, loaded, gpu) for gpu in gpus]
        return _make_outputs(job, outputs, devices, show)


def relabel_with(job: Relabel, evaluator: Evaluator, gpu: int = -1) -> Summary:
    """As `relabel`, with an evaluator that is already open. The marks name no model."""
    outputs = plan_outputs(find_inputs(job.files, job.out), job.out, job.recipe([]))
    device = partial(_in_this_process, job, lambda: evaluator, gpu)
    return _make_outputs(job, outputs, [device], no_progress)


def _open_and_name(models: Sequence[bytes], config: Config, gpu: int) -> Evaluator:
    evaluator = open_models(models, config, gpu)
    log.info("relabelling with %s", evaluator.description)
    return evaluator


def _in_this_process(
    job: Relabel,
    load: Callable[[], Evaluator],
    gpu: int,
    pieces: Sequence[Piece],
    report: Callable[[Report], None],
) -> None:
    relabel_pieces(pieces, Labeller(load(), job.config, job.simulations, gpu), report)


def _in_child(
    children: ExitStack,
    job: Relabel,
    models: list[bytes],
    gpu: int,
    pieces: Sequence[Piece],
    report: Callable[[Report], None],
) -> None:
    with closing(Service("kifumill.data.relabel.device")) as child:
        children.callback(child.stop)
        child.send(DeviceOrder(job.config, models, job.simulations, gpu, list(pieces)))
        while news := child.receive(Report | None):  # type: ignore[arg-type]
            report(news)


def _make_outputs(
    job: Relabel, outputs: Sequence[Output], devices: Sequence[Device], show: OnProgress
) -> Summary:
    """Make this part's share of the outputs that are not yet finished."""
    summary, shares = Summary(), []
    try:
        for output, share in share_of(outputs, *job.part):
            if output.finished_counts() is None:
                check_format(output)
                shares.append((output, share))
            else:
                output.clear_work()
                summary.skipped += 1
        for output, _ in shares:
            output.prepare()
        _work([piece for _, share in shares for piece in share], devices, show, summary)
        for output, share in shares:
            _settle(output, share, summary)
    except OSError as error:
        fix = "make room" if is_disk_full(error) else "put that right"
        raise KifumillError(
            f"cannot relabel into {as_text(str(job.out))} ({error}): {fix}, and the same command "
            "goes on"
        ) from None
    return summary


def _work(
    pieces: list[Piece], devices: Sequence[Device], show: OnProgress, summary: Summary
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
            if report.done:
                waiting[report.piece].output.finish()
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


def _settle(output: Output, share: list[Piece], summary: Summary) -> None:
    """Count an output, and finish it if an earlier command was killed just before it could."""
    own = [piece.progress() for piece in share]
    output.finish()
    if counts := output.finished_counts():
        summary.finished += 1
    elif all(progress.done for progress in own):
        counts = Counts.sum(progress.counts for progress in own)
        summary.waiting += 1
    else:
        raise KifumillError(
            f"another relabel is at work on {as_text(str(output.path))}: let it end, and then run "
            "this command again"
        )
    summary.counts = Counts.sum([summary.counts, counts])
