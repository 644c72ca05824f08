"""Small networks, runs and minibatches for the learner's tests."""

import dataclasses
import time

import msgspec
import numpy as np
import pytest

from kifumill_core.config import Config
from kifumill_core.config.learning import LearnerSettings, NetworkSettings
from kifumill_core.formats.teacher.hcpe3 import write_hcpe3
from kifumill_core.formats.teacher.positions import write_hcpe, write_psv
from kifumill_core.network.chainer.setup import chainer_installed
from kifumill_core.network.initial import random_weights
from kifumill_core.replay.samples import encode, game_samples
from kifumill_core.run.folder import RunFolder
from kifumill_core.shogi.leaves import HISTORY_OFFSET
from kifumill_core.shogi.playouts import sample_leaves
from kifumill_core.shogi.sfen import parse_sfen
from kifumill_core.store.writer import GameWriter
from kifumill_core.system.cuda import torch_installed
from tests.games import random_game
from trainer.backends.protocol import State
from trainer.backends.registry import open_backend

TINY = NetworkSettings(blocks=1, channels=8)
RECURRENT = NetworkSettings(blocks=2, channels=8, history_units=6)
ATTENTION = NetworkSettings(block="attention", blocks=2, channels=24)
needs_chainer = pytest.mark.skipif(not chainer_installed(), reason="run `kifumill setup`")
needs_torch = pytest.mark.skipif(not torch_installed(-1), reason="run `kifumill setup --torch`")


def tiny_config(**learner):
    quick = LearnerSettings(
        value_horizon=0,  # tests tell positions apart by their search values
        batch_size=16,
        start_positions=16,
        max_window=5000,
        publish_steps=5,
        warmup_steps=2,
        validation_samples=32,
        held_out=0.25,
    )
    return Config(network=TINY, learner=msgspec.structs.replace(quick, **learner))


def run_with_games(folder, seeds=range(12), plies=30):
    """A run, new or not, with one more stored batch for each seed."""
    run = RunFolder.create(folder)
    writer = GameWriter(run)
    for seed in seeds:
        writer.append([random_game(seed, plies)])
    return run


def teacher_file(path, games):
    """The games in the format that the path's extension names."""
    write = {".hcpe": write_hcpe, ".psv": write_psv, ".hcpe3": write_hcpe3}[path.suffix]
    path.write_bytes(b"".join(write(game, parse_sfen(game.start_sfen)) for game in games))
    return path


def moves_only(game):
    """As a teacher record with no policy target, search value or result."""
    return dataclasses.replace(
        game,
        ending="unknown",
        winner=None,
        has_result=False,
        search_values=np.full(len(game), np.nan, np.float32),
        policy_offsets=np.zeros(len(game) + 1, np.int32),
        policy_codes=np.zeros(0, np.uint16),
        policy_weights=np.zeros(0, np.uint16),
    )


def encoded(*games):
    samples = game_samples(games)
    return encode(samples, np.zeros(samples.rows, np.bool_))


def leaves_with_history(rows):
    """Histories of every length, in no order, the first one empty."""
    leaves, rng = sample_leaves(rows), np.random.default_rng(0)
    lengths = np.arange(rows)[:, None] * 7 % 17
    history = rng.integers(1, 2188, (rows, 16)) * (np.arange(16) < lengths)
    leaves.features[:, HISTORY_OFFSET:] = history.astype(np.uint16).view(np.uint8)
    return leaves


def rough_weights(network=TINY, seed=0):
    """Weights in which no bias, scale or statistic has its neutral value."""
    rng = np.random.default_rng(seed)
    return {
        name: array + rng.uniform(-0.1, 0.1, array.shape).astype(np.float32)
        for name, array in random_weights(network, seed).items()
    }


def start(weights, settings, gpu=-1):
    """A back end that holds these weights."""
    backend = open_backend(settings, gpu)
    backend.restore(State.first(weights))
    return backend


def limit_memory(monkeypatch, backend, most_rows, in_backward=False, fits=lambda channels: False):
    """Passes of more rows run out of memory halfway. Gives a list of the rows that were refused.

    By then batch norm has moved its statistics, and `in_backward` the heads have gradients.
    """
    refused = []

    def refuse(rows):
        refused.append(rows)
        raise MemoryError if backend == "chainer" else RuntimeError("CUDA out of memory.")

    if backend == "torch":
        from kifumill_core.network.torch import resnet as owner

        def refuse_later(rows, board):
            board.register_hook(lambda _: refuse(rows))
    else:
        from kifumill_core.network.chainer.resnet import ResNet as owner

        def refuse_later(rows, board):
            board.creator_node.backward = lambda *_: refuse(rows)

    convolution = owner._convolution

    def limited(*arguments):
        board = convolution(*arguments)
        layer = arguments[backend == "chainer"]
        if layer.name == "block0b" and len(board) > most_rows and not fits(layer.outputs):
            (refuse_later if in_backward else lambda rows, _: refuse(rows))(len(board), board)
        return board

    monkeypatch.setattr(owner, "_convolution", limited)
    return refused


def contents(window):
    """Random search values tell the samples apart."""
    minibatches = window.without_mirroring(10**6, 1000, np.random.default_rng(0))
    return {value for minibatch in minibatches for value in minibatch.search_values.tolist()}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
