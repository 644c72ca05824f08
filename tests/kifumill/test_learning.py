"""The learner on real self-play: what it publishes is better, and it can play a match."""

import threading

import numpy as np
import pytest

from generator.evaluators.registry import open_evaluator
from generator.selfplay.loop import SelfPlay
from kifumill.arena.gating import gating_match
from kifumill_core.config.loading import load_config
from kifumill_core.network.initial import random_model
from kifumill_core.replay.samples import id_fractions
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import ensure_first_model
from kifumill_core.run.reports.learner import read_learner_report
from kifumill_core.shogi.leaves import new_leaves
from kifumill_core.store.writer import GameWriter
from tests.learning import RECURRENT, encoded, needs_chainer
from trainer.learner.running import run_learner

SETTINGS = """
    network.blocks=1 network.channels=8 evaluator.precision=fp32 search.algorithm=gumbel
    search.simulations=8 search.full_search_share=1 selfplay.max_plies=100 learner.batch_size=64
    learner.held_out=0.25 learner.validation_samples=10000 learner.publish_steps=1000
    search.q_span_floor=0
"""
"""Under a floor, a random network's small differences in value give nearly even targets."""


def policy_loss(model, config, batch):
    """By ONNX Runtime, as a worker would run the model, and with none of the learner's code."""
    rows, labels = np.divmod(batch.legal_indices, 2187)
    leaves = new_leaves(len(batch.features))
    leaves.features[:], leaves.labels[: len(labels)] = batch.features, labels
    leaves.offsets[1:] = np.cumsum(np.bincount(rows))
    size = len(batch.features)
    open_evaluator(model, config.evaluator, -1, size).evaluate(leaves, size)
    logits = leaves.logits[: len(labels)]
    log_chances = logits - np.log(np.bincount(rows, np.exp(logits)))[rows]
    return -(batch.policy()[rows, labels] * log_chances).sum() / size


@pytest.mark.slow
@needs_chainer
def test_the_held_out_policy_loss_falls_below_the_first_models(tmp_path):
    config, run, games = load_config(None, SETTINGS.split()), RunFolder.create(tmp_path), []
    first = run.model(ensure_first_model(run, config)).read_bytes()
    evaluator = open_evaluator(first, config.evaluator, -1, config.worker.batch_size)
    sections = config.search, config.selfplay, config.worker
    play = SelfPlay(*sections, evaluator, 0, name="test", seed=1, on_game=games.append, games=48)
    play.start()
    assert play.wait(500)
    GameWriter(run).append(sorted(games, key=lambda game: game.id))

    run_learner(run, config, -1, threading.Event(), steps=200)

    held_out = encoded(*(game for game in games if id_fractions([game.id], "held out")[0] < 0.25))
    latest = (run.models / "latest.onnx").read_bytes()
    before, after = (policy_loss(model, config, held_out) for model in (first, latest))
    assert after < before - 0.01
    report = read_learner_report(run)
    assert [report.first_held_out.policy, report.held_out.policy] == pytest.approx(
        [before, after], abs=1e-3
    )


def test_gating_plays_real_games_and_ends_at_a_stop():
    quick = ["selfplay.max_plies=12", "learner.challenge_games=2"]
    config, stop = load_config(None, SETTINGS.split() + quick), threading.Event()
    models = random_model(RECURRENT, 0), random_model(config.network, 1)
    play = gating_match(config, -1, stop)
    assert play(*models) == 0.5  # both games reach the move limit
    stop.set()
    assert play(*models) == 0
