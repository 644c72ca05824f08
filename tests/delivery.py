"""What the tests of records, shards, spools and the collector share."""

import errno
import os
import shutil
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import cache
from pathlib import Path

import numpy as np

from kifumill_core.config import Config
from kifumill_core.records.game_batch import decode_game_batch
from kifumill_core.store.reader import read_games
from tests.games import random_game
from trainer.collector.server import run_collector

SAMPLES = Path(__file__).parent / "data" / "formats"
SCRIPTS = Path(__file__).parent.parent / "scripts" / "checks"


@cache
def game(seed):
    return random_game(seed, max_plies=10)


def games(start, stop):
    return [game(seed) for seed in range(start, stop)]


def illegal_game():
    return replace(game(999), move_codes=game(999).move_codes[::-1].copy())


def ids(some_games):
    return [each.id for each in some_games]


def stored_ids(run):
    return ids(read_games(run))


def spooled_ids(folder):
    """The games in every batch file under a spool, or under a folder of spools."""
    paths = [path for path in sorted(folder.rglob("*.kmb")) if path.stem.isdigit()]
    return [game.id for path in paths for game in decode_game_batch(path.read_bytes())]


def assert_same_games(found, expected):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        for field in fields(ours):
            np.testing.assert_equal(getattr(ours, field.name), getattr(theirs, field.name))


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x40
    path.write_bytes(data)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


@contextmanager
def full_disk(monkeypatch, after=0):
    """Every fsync but the first `after` fails, which is how NFS reports a full disk."""
    real, calls = os.fsync, []

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) > after:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        yield


@contextmanager
def hidden(folder):
    """The folder shows empty, as under a lost mount."""
    real = folder.rename(folder.with_name("hidden"))
    folder.mkdir()
    try:
        yield
    finally:
        folder.rmdir()  # which fails if anything was written there
        real.rename(folder)


def restore(backup, folder):
    shutil.rmtree(folder)
    shutil.copytree(backup, folder)


@contextmanager
def serving(run, config=None, bind="tcp://127.0.0.1:*", book=None):
    """A collector on a thread. Gives its address."""
    stop, ready = threading.Event(), Future()
    with ThreadPoolExecutor(1) as pool:
        arguments = run, config or Config(), bind, stop, book, ready.set_result
        job = pool.submit(run_collector, *arguments)
        try:
            wait_for(lambda: ready.done() or job.done())
            yield ready.result() if ready.done() else job.result()
        finally:
            stop.set()
        job.result()
