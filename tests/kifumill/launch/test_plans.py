from pathlib import Path

import pytest

from kifumill.cli.launch import parse_duration
from kifumill.cli.options import parse_gpus
from kifumill.launch.launcher import Plan, learner_threads
from kifumill_core.config import Config
from kifumill_core.system.errors import KifumillError


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("90s", 90), ("1.5M", 90), ("1h 30m", 5400), ("2d", 172_800)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "0", "-3m", "m", "10x", "nan", "3ms", "1:30", "1h30", "1 30"])
def test_unclear_durations_are_refused(text):
    with pytest.raises(KifumillError, match="--duration"):
        parse_duration(text)


def test_gpu_ids_may_repeat():
    assert parse_gpus("0, 0,3,-1") == [0, 0, 3, -1]


@pytest.mark.parametrize("text", ["", "0,", "a", "-2", "0-3", "0 1"])
def test_bad_gpu_lists_are_refused(text):
    with pytest.raises(KifumillError, match="--gpus"):
        parse_gpus(text)


@pytest.mark.parametrize(
    ("learner_gpu", "worker_gpus", "cores", "threads"),
    [(-1, [-1], 2, 1), (-1, [-1] * 4, 2, 1), (-1, [-1, 0], 6, 4), (-1, [], 64, 8), (0, [0], 64, 1)],
)
def test_the_learner_gets_the_cores_that_are_left(learner_gpu, worker_gpus, cores, threads):
    assert learner_threads(Plan(Config(), Path(), "", learner_gpu, worker_gpus), cores) == threads
