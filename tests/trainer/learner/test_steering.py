"""A live learner's answers to gains that fall short."""

import shutil
import threading

import pytest
from msgspec.structs import replace

from kifumill_core.config import Config
from kifumill_core.config.learning import LearnerSettings, NetworkSettings
from kifumill_core.config.loading import default_config_path, load_config
from kifumill_core.config.rating import RatingSettings
from kifumill_core.config.steering import SteeringSettings
from kifumill_core.run.decisions import read_decisions
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import Course, Descent, model_record, succeed_model
from kifumill_core.run.ratings import History, write_history
from kifumill_core.run.rollbacks import roll_back
from kifumill_core.system.errors import KifumillError
from tests.delivery import SAMPLES
from tests.learning import TINY, limit_memory, needs_chainer, run_with_games, tiny_config
from tests.watching import doubling
from trainer.learner.checkpoints import LearnerProgress, load_checkpoint
from trainer.learner.loop import Learner
from trainer.learner.pacing import rate_at
from trainer.learner.running import run_learner
from trainer.learner.steering import (
    course_after,
    decision_due,
    falls_short,
    next_action,
    sizes_ahead,
)

STEERING = SteeringSettings(start_steps=0, sizes=[[2, 16]], cuts=1)
CONFIG = replace(tiny_config(samples_per_position=1e-6), steering=STEERING)
SMALL = LearnerProgress(lineage="a", network=TINY, descent=Descent())


def on_course(progress, course):
    return replace(progress, descent=Descent(course=course))


@pytest.mark.parametrize(
    ("gain", "since", "is_short"),
    [
        (doubling(149), 500, True),
        (doubling(151), 0, False),
        (doubling(100, margin=120), 0, False),
        (doubling(0, step=99), 0, False),
        (doubling(0), 501, False),
    ],
)
def test_a_gain_counts_if_it_is_clear_late_enough_and_wholly_on_this_course(gain, since, is_short):
    assert falls_short(gain, 150, 100, Course(since=since)) == is_short


@pytest.mark.parametrize(
    ("config", "progress", "expected"),
    [
        (CONFIG, SMALL, ("grow", 150)),
        (Config(), SMALL, ("cut_rate", 50)),
        (CONFIG, replace(SMALL, network=NetworkSettings(blocks=2, channels=16)), ("cut_rate", 50)),
        (CONFIG, replace(SMALL, network=NetworkSettings(blocks=3, channels=8)), ("cut_rate", 50)),
        (CONFIG, replace(SMALL, network=replace(TINY, module="a:b")), ("cut_rate", 50)),
        (replace(CONFIG, network=replace(TINY, growth=[[9, 2, 8]])), SMALL, ("cut_rate", 50)),
        (CONFIG, replace(SMALL, descent=Descent(fine_tuning=True)), ("warn", 50)),
        (Config(), on_course(SMALL, Course(cuts=2)), ("warn", 50)),
        (replace(CONFIG, steering=replace(STEERING, actions=[])), SMALL, ("warn", 50)),
    ],
)
def test_only_a_network_that_the_user_left_to_it_is_changed(config, progress, expected):
    assert next_action(config, progress) == expected


def test_actions_come_in_the_order_of_the_settings():
    config = replace(CONFIG, steering=replace(STEERING, actions=["cut_rate", "grow"]))
    assert next_action(config, SMALL)[0] == "cut_rate"
    assert next_action(config, on_course(SMALL, Course(cuts=1)))[0] == "grow"


def test_the_cpu_config_grows_through_whole_panels_of_channels():
    config = load_config(default_config_path())
    sizes = sizes_ahead(config, replace(SMALL, network=config.network))
    assert sizes and all(size.channels % 16 == 0 for size in sizes)


@pytest.mark.parametrize("sizes", ["[[4, 64], [3, 64]]", "[[0, 16]]", "[[99, 64]]", "[[4]]"])
def test_sizes_that_do_not_grow_are_refused(sizes):
    with pytest.raises(KifumillError, match="sizes"):
        load_config(None, [f"steering.sizes={sizes}"])


@pytest.mark.parametrize(("step", "rate"), [(200_000, 0.004), (30, 0.008)])
def test_growth_sets_the_schedule_back_and_never_forward(step, rate):
    config = Config(learner=LearnerSettings(learning_rate=0.008, halving_steps=20_000))
    progress = replace(on_course(SMALL, Course(cuts=1, rate_share=0.4)), step=step)
    grown = on_course(progress, course_after("grow", config, progress, 1))
    assert rate_at(config.learner, grown, step) == pytest.approx(rate)
    assert rate_at(config.learner, grown, step + 20_000) == pytest.approx(rate / 2)
    cut = on_course(grown, course_after("cut_rate", config, grown, 2))
    assert rate_at(config.learner, cut, step) == pytest.approx(0.4 * rate)


def test_the_stored_samples_open(tmp_path):
    run = RunFolder.create(tmp_path)
    run.decisions.parent.mkdir()
    shutil.copy(SAMPLES / "decisions-1.json", run.decisions)
    shutil.copy(SAMPLES / "model-record-1-course.json", run.model(1).with_suffix(".json"))
    grown, cut, warned = read_decisions(run)
    assert [grown.deed, cut.deed, warned.action] == ["grown to 2x32", "rate cut to 40%", "warn"]
    assert model_record(run, 1).descent.course == cut.course


@pytest.fixture
def run(tmp_path, quick_learner):
    run = run_with_games(tmp_path / "run")
    train(run, 5)
    return run


def train(run, steps, config=CONFIG, score=1.0):
    run_learner(run, config, -1, threading.Event(), steps, lambda *_: score)
    return load_checkpoint(run).progress


def measure(run, elo, positions):
    gain = doubling(elo, generation=run.generations()[-1], positions=positions)
    write_history(run, History(doublings=(gain,)))


def go_live(run, config=CONFIG):
    """Until the learner has nothing to do."""
    stop = threading.Event()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Learner, "_wait", lambda self: self._good.weights and stop.set())
        run_learner(run, config, -1, stop, None, lambda *_: 0.0)
    return load_checkpoint(run).progress


@needs_chainer
@pytest.mark.slow
def test_a_run_grows_then_cuts_its_rate_then_warns_and_each_only_once(run):
    measure(run, 100, 1000)
    assert train(run, 1).network.channels == 8
    measure(run, 100, 1000)
    assert go_live(run, replace(CONFIG, rating=RatingSettings(share=0))).network.channels == 8
    newest = run.generations()[-1]
    assert go_live(run).network.channels == 16 and run.generations()[-1] == newest
    measure(run, 0, 2000)  # of the smaller network, which says nothing of this one
    assert go_live(run).course.cuts == 0
    train(run, 1)
    for positions, cuts in ((1999, 0), (2000, 1), (4000, 1), (8000, 1)):
        measure(run, 0, positions)
        assert go_live(run).course.cuts == cuts
    assert [each.action for each in read_decisions(run)] == ["grow", "cut_rate", "warn"]
    shutil.rmtree(run.checkpoints)
    progress = train(run, 1, replace(CONFIG, steering=SteeringSettings()))
    assert progress.network.channels == 16


@needs_chainer
@pytest.mark.slow
def test_a_kill_after_the_decision_changes_nothing_and_a_rollback_undoes_it(run, monkeypatch):
    measure(run, 100, 300)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("trainer.learner.loop.following", lambda *_: 1 / 0)
        go_live(run)
    measure(run, 500, 300)
    progress = go_live(run)
    (decision,) = read_decisions(run)
    assert (progress.network.channels, progress.course) == (16, decision.course)
    train(run, 1)
    roll_back(run, 1)
    measure(run, 0, 400)
    progress = go_live(run)
    assert (progress.network.channels, progress.course) == (8, Course(since=decision.positions))


def test_another_programs_network_never_grows(tmp_path):
    run = RunFolder.create(tmp_path)
    run.ratings.parent.mkdir()
    succeed_model(run, None, b"", SMALL.lineage)
    measure(run, 0, 1000)
    actions = [decision_due(run, CONFIG, SMALL, foreign)[0].action for foreign in (False, True)]
    assert actions == ["grow", "cut_rate"]


@needs_chainer
@pytest.mark.slow
def test_a_grown_network_plays_no_match_while_it_warms_up(run):
    config = replace(CONFIG, learner=replace(CONFIG.learner, fine_tuning_warmup_steps=4))
    measure(run, 100, 1000)
    go_live(run, config)
    steps = []
    run_learner(run, config, -1, threading.Event(), 10, lambda *_: steps.append(1) or 0.0)
    assert len(steps) == 1  # at step 15, and none at 10


@needs_chainer
def test_a_size_that_will_never_fit_is_refused_before_any_game(tmp_path, monkeypatch):
    limit_memory(monkeypatch, "chainer", 0, fits=lambda channels: channels == 8)
    (stop := threading.Event()).set()
    with pytest.raises(KifumillError, match=r"the 2x16 network.*steering\.sizes"):
        run_learner(run_with_games(tmp_path, []), CONFIG, -1, stop)
