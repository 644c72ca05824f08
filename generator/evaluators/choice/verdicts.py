"""Which candidate won on this kind of GPU, kept in the cache so that its trials are held once.

Of the processes that share a cache, one holds the trials while the others wait for its verdict.
"""

import hashlib
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from generator.evaluators.choice.candidates import candidates, library_versions
from generator.evaluators.choice.trial import Judge, time_limit
from generator.evaluators.table import BACK_ENDS
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.jit.folders import cache_folders
from kifumill_core.network.onnx.intake import parse_model
from kifumill_core.network.onnx.model_file import LargeModel, Model, model_size
from kifumill_core.system.cuda import driver_cuda_version, prepare_gpu
from kifumill_core.system.errors import KifumillError, is_out_of_memory
from kifumill_core.system.files import try_lock
from kifumill_core.system.versioned_json import read_stored, write_stored

VERDICT_FORMAT = 1
FAILURE_SECONDS = 86_400
"""How long a failure is held against a candidate. Its cause may have been mended, or passing."""
_POLL_SECONDS = 0.5

Candidates = Mapping[str, EvaluatorSettings]

_chosen: dict[object, EvaluatorSettings] = {}

log = logging.getLogger(__name__)


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    """The outcome of every candidate's trial."""

    format: int = VERDICT_FORMAT
    time: float
    """Unix time."""
    batch_size: int
    rates: dict[str, float]
    """Evaluations a second, of those that agreed with the CPU."""
    failures: dict[str, str]
    """Why each of the others was passed over."""

    def serves(self, batch_size: int) -> bool:
        """Whether it is fresh, and its trials had batches at least this large."""
        is_stale = self.failures and time.time() - self.time > FAILURE_SECONDS
        return batch_size <= self.batch_size and not is_stale


def choose(
    model: Model, settings: EvaluatorSettings, gpu: int, batch_size: int
) -> EvaluatorSettings:
    """The settings with what they left open filled in by the fastest candidate that is right."""
    # A model's length stands for its shape here, as parsing each new one would hold up play.
    asked = model_size(model), settings, gpu, batch_size
    if asked not in _chosen:
        field = candidates(settings, gpu)
        if isinstance(model, LargeModel):  # if none is able, their trials say so
            able = (name for name in field if BACK_ENDS[field[name].backend].takes_large_models)
            field = {name: field[name] for name in able} or field
        verdict = _verdict(model, field, gpu, batch_size)
        for name, failure in verdict.failures.items():
            log.warning("passing over %s: %s", name, failure)
        ranking = sorted(verdict.rates, key=verdict.rates.__getitem__, reverse=True)
        rates = ", ".join(f"{name} {verdict.rates[name]:,.0f}" for name in ranking)
        log.info("chose %s, by evaluations/s in their trials: %s", ranking[0], rates)
        _chosen[asked] = field[ranking[0]]
    return _chosen[asked]


def _verdict(model: Model, field: Candidates, gpu: int, batch_size: int) -> Verdict:
    name = f"{_key(model, field, gpu)}.json"
    *read_only, path = (folder / "verdicts" / name for folder in cache_folders())

    def kept() -> Verdict | None:
        found = (read_stored(each, Verdict, VERDICT_FORMAT) for each in (path, *read_only))
        return next((each for each in found if each and each.serves(batch_size)), None)

    if verdict := kept():
        return verdict
    with _sole_judge(path.with_suffix(".lock"), sum(map(time_limit, field.values()))):
        if verdict := kept():
            return verdict
        verdict = _hold_trials(model, field, gpu, batch_size)
        # Memory that ran out says what else was on this GPU, and not what the candidate is like.
        if not any(is_out_of_memory(KifumillError(why)) for why in verdict.failures.values()):
            with suppress(OSError):  # a full disk costs the next start the trials, nothing more
                write_stored(path, verdict)
        return verdict


def _key(model: Model, field: Candidates, gpu: int) -> str:
    graph = parse_model(model)[0].graph
    shape = [node.op_type for node in graph.node], [list(each.dims) for each in graph.initializer]
    machine = prepare_gpu(gpu), driver_cuda_version(), library_versions()
    return hashlib.sha256(repr((VERDICT_FORMAT, machine, field, shape)).encode()).hexdigest()[:20]


def _hold_trials(model: Model, field: Candidates, gpu: int, batch_size: int) -> Verdict:
    judge, rates, failures = Judge(model, gpu, batch_size), {}, {}
    for number, (name, settings) in enumerate(field.items(), 1):
        log.info("trying %s, %d of %d: once for this GPU and network", name, number, len(field))
        try:
            rates[name] = judge.rate(settings)
        except KifumillError as error:
            failures[name] = str(error)
    if not rates:
        raise KifumillError(f"no back end runs this model on GPU {gpu}: {_by_cause(failures)}")
    return Verdict(time=time.time(), batch_size=batch_size, rates=rates, failures=failures)


def _by_cause(failures: Mapping[str, str]) -> str:
    names: dict[str, list[str]] = {}
    for name, cause in failures.items():
        names.setdefault(cause, []).append(name)
    return "; ".join(f"{', '.join(those)}: {cause}" for cause, those in names.items())


@contextmanager
def _sole_judge(path: Path, patience: float) -> Iterator[None]:
    """Goes on without the lock after `patience` seconds: on NFS one can outlive its holder."""
    lock, deadline = None, time.monotonic() + patience
    with suppress(OSError):  # no space, or a file system without locks
        path.parent.mkdir(exist_ok=True)
        if not (lock := try_lock(path)):
            log.info("waiting while another process tries the back ends")
        while not lock and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            lock = try_lock(path)
    try:
        yield
    finally:
        if lock:
            lock.close()
