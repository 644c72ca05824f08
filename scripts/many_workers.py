#!/usr/bin/env python3
"""Many simulated workers on loopback against one collector process.

Each has a worker's two sockets and its protocol logic, pulls the model, and sends games as fast as
they are acknowledged. They share one thread and keep their spools in memory. Fails if a worker is
starved, the collector grows, or a game is lost or stored twice.
"""

import argparse
import json
import multiprocessing
import random
import resource
import secrets
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import psutil
import zmq

from generator.connection import Connection
from generator.downloads import Downloads
from generator.transfers import RetryTimer, SendWindow
from kifumill.bench.ingest import dense_games
from kifumill_core import wire
from kifumill_core.address import Address, read_notice
from kifumill_core.config import Config
from kifumill_core.game import Game
from kifumill_core.records import encode_batch
from kifumill_core.run_folder import RunFolder
from kifumill_core.signals import stop_on_signals
from kifumill_core.store.reader import read_games
from trainer.collector import run_collector

BATCHES_ON_THEIR_WAY = 4
LEAST_GAMES = 8
"""A phase lasts until each worker has added this many, so that a slow machine shows as much."""
PATIENCE_SECONDS = 240
LEAST_SHARE = 0.5
MOST_GROWTH_MB = 20


class SimulatedWorker:
    def __init__(self, run: RunFolder, games: Connection, parcels: Connection, game: Game) -> None:
        self.ids: list[str] = []
        self.outbox: dict[wire.BatchId, bytes] = {}
        self._run, self._games, self._parcels, self._game = run, games, parcels, game
        self._stream = secrets.token_bytes(16)
        self._name = f"worker-{self._stream.hex()[:8]}"
        seconds = Config().delivery.resend_seconds
        self._window = SendWindow(RetryTimer(seconds, random.Random()))
        self._downloads = Downloads(RetryTimer(seconds, random.Random()))
        self._has_model = False
        self._next_hello = 0.0

    def step(self, now: float, playing: bool) -> None:
        if now >= self._next_hello and self._games.send(wire.Hello(self._run.id, self._name)):
            self._next_hello = now + 0.5
        for reply in (*self._games.replies(), *self._parcels.replies()):
            if isinstance(reply, wire.Welcome):
                self._downloads.offer(reply)
            elif isinstance(reply, wire.Chunk):
                self._downloads.receive(reply, now)
            elif isinstance(reply, wire.Ack):
                self._window.acknowledged(reply.id, now)
                self.outbox.pop(reply.id, None)
        for fetch in self._downloads.due(now):
            self._parcels.send(fetch)
        self._has_model |= self._downloads.take_model() is not None
        while playing and self._has_model and len(self.outbox) < BATCHES_ON_THEIR_WAY:
            self.ids.append(secrets.token_hex(16))
            batch = encode_batch([replace(self._game, id=self.ids[-1])])
            self.outbox[wire.BatchId(self._stream, len(self.ids))] = batch
        head = [(batch_id, len(batch)) for batch_id, batch in self.outbox.items()]
        for batch_id, oldest in self._window.due(head, now):
            batch = self.outbox[batch_id]
            self._games.send(wire.Deliver(self._run.id, self._name, batch_id, oldest, batch))


def collect(folder: Path) -> None:
    run_collector(RunFolder.open(folder), Config(), "tcp://127.0.0.1:*", stop_on_signals())


def start_collector(run: RunFolder, stack: ExitStack) -> tuple[psutil.Process, Address]:
    process = multiprocessing.get_context("spawn").Process(target=collect, args=(run.path,))
    process.start()
    stack.callback(process.join)
    stack.callback(process.terminate)
    while not (notice := read_notice(run)):
        if not process.is_alive():
            raise RuntimeError("the collector did not start")
        time.sleep(0.05)
    return psutil.Process(process.pid), Address.parse(notice.bound)


def play(workers: list[SimulatedWorker], seconds: float) -> list[int]:
    """Returns how many games each worker got through."""
    before, start = [len(worker.ids) for worker in workers], time.monotonic()
    playing, counts = True, [0]
    while playing or any(worker.outbox for worker in workers):
        for worker in workers:
            worker.step(time.monotonic(), playing)
        counts = [len(worker.ids) - old for worker, old in zip(workers, before, strict=True)]
        elapsed = time.monotonic() - start
        playing = elapsed < seconds or min(counts) < LEAST_GAMES
        if elapsed > seconds + PATIENCE_SECONDS:
            raise TimeoutError(f"a worker is starved: it has sent {min(counts)} games")
        time.sleep(0.01)
    return counts


def simulate(folder: Path, count: int, seconds: float) -> dict[str, float]:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))
    run, games = RunFolder.create(folder), dense_games(4)
    run.model(0).write_bytes(secrets.token_bytes(150_000))  # only its hash is checked on the way
    with ExitStack() as stack:
        collector, address = start_collector(run, stack)
        context = stack.enter_context(zmq.Context())
        context.max_sockets = 8 * count

        def connect() -> Connection:
            return stack.enter_context(closing(Connection(context, address, Config().delivery)))

        workers = [SimulatedWorker(run, connect(), connect(), games[n % 4]) for n in range(count)]
        memory = []
        for share in (1 / 3, 2 / 3):  # the first part is the warm-up
            counts = play(workers, seconds * share)
            memory.append(collector.memory_info().rss / 2**20)
    stored = [game.id for game in read_games(run)]
    return {
        "workers": count,
        "games": len(stored),
        "lost": len({each for worker in workers for each in worker.ids} - set(stored)),
        "stored_twice": len(stored) - len(set(stored)),
        "fewest_games": min(counts),
        "median_games": statistics.median(counts),
        "collector_mb_warm": round(memory[0], 1),
        "collector_mb_end": round(memory[1], 1),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=30)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="kifumill-many-") as folder:
        result = simulate(Path(folder), options.workers, options.seconds)
    print(json.dumps(result))
    starved = result["fewest_games"] < LEAST_SHARE * result["median_games"]
    grew = result["collector_mb_end"] - result["collector_mb_warm"] > MOST_GROWTH_MB
    return int(bool(starved or grew or result["lost"] or result["stored_twice"]))


if __name__ == "__main__":
    sys.exit(main())
