"""How many search threads a device gets when `worker.threads` leaves that open."""

import logging
import math

from msgspec.structs import replace

from generator.evaluators.interface import Evaluator
from generator.evaluators.speed import evaluation_rates
from generator.selfplay.timed_play import thread_rate
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.config.worker import WorkerSettings

THREAD_LOAD = 0.4
"""The share of a thread's measured rate that a device may take and still always find a batch."""
_SECONDS = 0.5

log = logging.getLogger(__name__)


def threads_to_feed(device_rate: float, search_rate: float) -> int:
    """Both rates are in positions a second, and the search's is that of one thread."""
    return math.ceil(device_rate / (THREAD_LOAD * search_rate))


def with_measured_threads(
    worker: WorkerSettings,
    search: SearchSettings,
    selfplay: SelfPlaySettings,
    evaluator: Evaluator,
    gpu: int,
    cores: int | None = None,
) -> WorkerSettings:
    """With enough threads to feed the evaluator, as far as `cores` allow. It takes a second."""
    most = worker.at_most(gpu, cores)
    if worker.threads or gpu < 0:
        return most
    device_rate = max(evaluation_rates(evaluator, worker.batch_size, _SECONDS))
    search_rate = thread_rate(search, selfplay, worker.batch_size, _SECONDS)
    needed = threads_to_feed(device_rate, search_rate)
    threads = min(needed, most.threads)
    log.info(
        "search threads: %d, as the GPU takes %s positions/s and one thread gives %s",
        *(threads, f"{device_rate:,.0f}", f"{search_rate:,.0f}"),
    )
    if needed > threads:
        log.info("with %d more cores, it would have %d", needed - threads, needed)
    return replace(worker, threads=threads)
