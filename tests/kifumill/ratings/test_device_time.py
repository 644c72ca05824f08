import itertools
from types import SimpleNamespace

from generator.evaluators.standin import StandIn
from kifumill.ratings import anchors
from kifumill.ratings.device_time import DeviceTime
from kifumill.ratings.rater import Pace
from kifumill_core.config.loading import load_config
from kifumill_core.network.initial import random_model
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import publish_model


def test_time_on_the_gpu_must_be_earned_like_time_on_the_cpu():
    waits, clocks = [], SimpleNamespace(wall=50.0, cpu=7.0)
    pace = Pace(0.1, SimpleNamespace(wait=waits.append), lambda: clocks.wall, lambda: clocks.cpu)
    clocks.wall, clocks.cpu = 54.0, 8.0
    for seconds in (0.5, 3):
        pace.device_time.seconds = seconds
        pace.go_on()
    assert waits == [6, 26]


def test_a_rating_on_a_gpu_has_batches_of_its_games_and_counts_each(tmp_path, monkeypatch):
    sizes, batches = [], []

    class Counting(StandIn):
        def evaluate(self, leaves, rows):
            batches.append(rows)
            super().evaluate(leaves, rows)

    config = load_config(None, ["worker.batch_size=512", "selfplay.max_plies=8"])
    run = RunFolder.create(tmp_path)
    for seed in range(2):
        publish_model(run, random_model(config.network, seed), "user")
    (run.path / "history").mkdir(exist_ok=True)
    monkeypatch.setattr(
        anchors, "open_evaluator", lambda *asked: sizes.append(asked[3]) or Counting()
    )
    device_time = DeviceTime(clock=itertools.count().__next__)
    anchors.rate_model(run, config, 0, 1, lambda: True, device_time)
    assert sizes == [config.rating.games] * 2 and max(batches) <= config.rating.games
    assert device_time.seconds >= len(batches) + 2
