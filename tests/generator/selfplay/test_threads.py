import pytest

from generator.evaluators.standin import StandIn
from generator.selfplay import threads
from generator.selfplay.timed_play import thread_rate
from kifumill_core.config import Config
from kifumill_core.config.worker import WorkerSettings

RULES = Config().search, Config().selfplay


@pytest.mark.parametrize(
    ("asked", "gpu", "device_rate", "cores", "given"),
    [
        (0, 0, 390_000, 64, 10),
        (0, 0, 30_000, 64, 1),
        (0, 0, 390_000, 4, 3),
        (0, 0, 390_000, 1, 1),
        (0, 0, 9e6, 64, 16),
        (0, -1, 390_000, 64, 1),
        (7, 0, 390_000, 2, 7),
    ],
)
def test_threads_follow_the_rates_and_the_cores_unless_set(
    monkeypatch, asked, gpu, device_rate, cores, given
):
    monkeypatch.setattr(threads, "THREAD_LOAD", 0.4)
    monkeypatch.setattr(threads, "evaluation_rates", lambda *_: [device_rate / 2, device_rate])
    monkeypatch.setattr(threads, "thread_rate", lambda *_: 100_000)
    worker = WorkerSettings(threads=asked)
    assert threads.with_measured_threads(worker, *RULES, StandIn(), gpu, cores).threads == given


def test_a_threads_rate_is_its_leaves_over_its_own_time(monkeypatch):
    monkeypatch.setattr("time.thread_time", iter([1.0, 3.0]).__next__)
    assert thread_rate(*RULES, batch_size=8, seconds=0) == 8 / 2  # one step of eight games
