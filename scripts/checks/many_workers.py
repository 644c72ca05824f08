#!/usr/bin/env python3
"""Many simulated workers on loopback against one collector process.

Each has a worker's sockets and its protocol logic. They share one thread and keep their spools in
memory. First they send games as fast as these are acknowledged. With --model-mb they then send one
batch a second each, as a real spool does, while a model of that size is handed out to their nodes.

Fails if a worker is starved, the collector grows, a game is lost or stored twice, a node downloads
the model twice, or an ack takes two seconds during the handout.
"""

import argparse
import json
import multiprocessing
import os
import random
import secrets
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import zmq

from generator.delivery.connection import Connection
from generator.delivery.downloads import Downloads
from generator.delivery.local_sources import LocalSources, Turn
from generator.delivery.transfers import RetryTimer, SendWindow
from kifumill.bench.games import dense_games
from kifumill_core.config import Config
from kifumill_core.config.delivery import DeliverySettings
from kifumill_core.records.game import Game
from kifumill_core.records.game_batch import encode_game_batch
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.reader import read_games
from kifumill_core.system.files import write_atomic
from kifumill_core.system.signals import stop_on_signals
from kifumill_core.transport import wire
from kifumill_core.transport.address import Address, read_notice
from trainer.collector.descriptors import raise_descriptor_limit
from trainer.collector.server import run_collector

BATCHES_ON_THEIR_WAY = 4
LEAST_GAMES = 8
"""A phase lasts until each worker has added this many, so that a slow machine shows as much."""
PATIENCE_SECONDS = 240
LEAST_SHARE = 0.5
MOST_GROWTH_MB = 20
"""For each 256 workers, whose queues fill and empty."""
MOST_ACK_SECONDS = 2.0
HANDOUT_PLIES = 40
"""With a target on every legal move, that is about the bytes of a real game."""


class SimulatedNearby(LocalSources):
    """A node reads and hashes its cached model once, for here it shares the collector's cores."""

    def __init__(self, cache: Path, executor: Executor, read: dict[wire.FileOffer, bytes]) -> None:
        super().__init__(None, DeliverySettings(model_cache=str(cache)), executor)
        self._read = read

    def _look(self, offer: wire.FileOffer, generation: int | None) -> bytes | Turn:
        if isinstance(answer := self._read.get(offer) or super()._look(offer, generation), bytes):
            self._read[offer] = answer
        return answer


class Downloader:
    """A simulated worker's side of downloads."""

    def __init__(
        self, connect: Callable[[], Connection], sources: LocalSources | None = None
    ) -> None:
        self.generation = -1
        self.received_bytes = 0
        timer = RetryTimer(Config().delivery.resend_seconds, random.Random())
        self.downloads = Downloads(timer, sources)
        self._connect = connect
        self._offers: Connection | None = None

    def step(self, now: float) -> None:
        if self._offers:
            if self._offers.has_reconnected():
                self.downloads.restart(now)
            for reply in self._offers.replies():
                self.received_bytes += len(reply.data)
                self.downloads.receive(reply, now)
        for fetch in self.downloads.due(now):
            self._offers = self._offers or self._connect()
            self._offers.send(fetch)
        if not self.downloads.busy:
            self.close()
        if model := self.downloads.take_model():
            self.generation = model.generation

    def close(self) -> None:
        if self._offers:
            self._offers.close()
            self._offers = None


class SimulatedWorker:
    def __init__(self, run: RunFolder, connect: Callable[[], Connection], game: Game) -> None:
        self.ids: list[str] = []
        self.outbox: dict[wire.GameBatchId, bytes] = {}
        self.first_model = Downloader(connect)
        self.welcome: wire.Welcome | None = None
        self.ack_seconds: list[float] = []
        """From when each batch was due, so the wait for our one thread counts too."""
        self._run, self._games, self._game = run, connect(), game
        self._stream = secrets.token_bytes(16)
        self._name = f"worker-{self._stream.hex()[:8]}"
        self._window = SendWindow(RetryTimer(Config().delivery.resend_seconds, random.Random()))
        self._due_at: dict[wire.GameBatchId, float] = {}
        self._next_hello = 0.0

    def spool(self, due: float, game: Game | None = None) -> None:
        self.ids.append(secrets.token_hex(16))
        batch_id = wire.GameBatchId(self._stream, len(self.ids))
        self.outbox[batch_id] = encode_game_batch([replace(game or self._game, id=self.ids[-1])])
        self._due_at[batch_id] = due

    def step(self, now: float) -> None:
        if now >= self._next_hello:
            hello = wire.Hello(self._run.id, self._name)
            self._next_hello = now + 0.5 * self._games.send(hello)
        for reply in self._games.replies():
            if isinstance(reply, wire.Welcome):
                self.welcome = reply
            elif isinstance(reply, wire.Ack) and self.outbox.pop(reply.id, None):
                self._window.acknowledged(reply.id, now)
                self.ack_seconds.append(now - self._due_at.pop(reply.id))
        head = [(batch_id, len(batch)) for batch_id, batch in self.outbox.items()]
        for batch_id, oldest in self._window.due(head, now):
            batch = self.outbox[batch_id]
            self._games.send(wire.Deliver(self._run.id, self._name, batch_id, oldest, batch))
        if self.welcome and self.first_model.generation < 0:
            self.first_model.downloads.welcome(self.welcome)
            self.first_model.step(now)

    def close(self) -> None:
        self._games.close()
        self.first_model.close()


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
            while (
                playing
                and worker.first_model.generation >= 0
                and len(worker.outbox) < BATCHES_ON_THEIR_WAY
            ):
                worker.spool(time.monotonic())
            worker.step(time.monotonic())
        counts = [len(worker.ids) - old for worker, old in zip(workers, before, strict=True)]
        elapsed = time.monotonic() - start
        playing = elapsed < seconds or min(counts) < LEAST_GAMES
        if elapsed > seconds + PATIENCE_SECONDS:
            raise TimeoutError(f"a worker is starved: it has sent {min(counts)} games")
        time.sleep(0.01)
    return counts


def download_all(address: Address, welcome: wire.Welcome, count: int, caches: list[Path]) -> int:
    """Every worker's download of one model. Returns the bytes that crossed the network."""
    with zmq.Context() as context, ExitStack() as stack:
        context.max_sockets = 8 * count
        connect = partial(Connection, context, address, Config().delivery)
        nodes = [start_node(cache, stack) for cache in caches]
        workers = [
            stack.enter_context(closing(Downloader(connect, nodes[number % len(nodes)]())))
            for number in range(count)
        ]
        deadline = time.monotonic() + PATIENCE_SECONDS
        while waiting := [each for each in workers if each.generation != welcome.generation]:
            for worker in waiting:
                worker.downloads.welcome(welcome)
                worker.step(time.monotonic())
            if time.monotonic() > deadline:
                raise TimeoutError(f"{len(waiting)} workers never got the model")
            time.sleep(0.01)
        return sum(worker.received_bytes for worker in workers)


def hand_out(
    run: RunFolder, address: Address, workers: list[SimulatedWorker], size: int, caches: list[Path]
) -> dict[str, float]:
    """Publish a model, and keep up a steady flow of games until every worker has it.

    Another process downloads, or our one thread would hold up the acks that it is timing.
    """
    (game,) = dense_games(1, HANDOUT_PLIES)
    write_atomic(run.model(1), random.Random(0).randbytes(size))
    for worker in workers:
        worker.ack_seconds = []
    start, handout, playing = time.monotonic(), None, True
    due = [start + number / len(workers) for number in range(len(workers))]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        while playing or any(worker.outbox for worker in workers):
            for number, worker in enumerate(workers):
                while playing and time.monotonic() >= due[number]:
                    worker.spool(due[number], game)
                    due[number] += 1
                worker.step(time.monotonic())
            if handout is None and (welcome := workers[0].welcome).generation == 1:
                handout = pool.submit(download_all, address, welcome, len(workers), caches)
            playing = handout is None or not handout.done()
            if time.monotonic() - start > 2 * PATIENCE_SECONDS:
                raise TimeoutError("the model was never offered, or an ack never came")
            time.sleep(0.01)
    acks = sorted(each for worker in workers for each in worker.ack_seconds)
    return {
        "handout_seconds": round(time.monotonic() - start, 1),
        "downloads": round(handout.result() / size, 2),
        "acks": len(acks),
        "median_ack_seconds": round(statistics.median(acks), 2),
        "slowest_ack_seconds": round(acks[-1], 2),
    }


def start_node(cache: Path, stack: ExitStack) -> Callable[[], LocalSources]:
    """Its thread for disks gives way to the collector, whose cores a real node would not share."""
    executor = ThreadPoolExecutor(1, initializer=os.nice, initargs=(19,))
    return partial(SimulatedNearby, cache, stack.enter_context(executor), {})


def simulate(
    folder: Path,
    count: int,
    seconds: float,
    nodes: int = 32,
    model_mb: float = 0,
    node_disk: Path | None = None,
) -> dict[str, float]:
    raise_descriptor_limit()
    run, games = RunFolder.create(folder), dense_games(4)
    run.model(0).write_bytes(secrets.token_bytes(150_000))  # only its hash is checked on the way
    with ExitStack() as stack:
        collector, address = start_collector(run, stack)
        context = stack.enter_context(zmq.Context())
        context.max_sockets = 8 * count
        connect = partial(Connection, context, address, Config().delivery)
        disk = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=node_disk or folder)))
        caches = [disk / f"node-{number}" for number in range(nodes)]
        workers = [
            stack.enter_context(closing(SimulatedWorker(run, connect, games[number % 4])))
            for number in range(count)
        ]
        memory = []
        for share in (1 / 3, 2 / 3):  # the first part is the warm-up
            counts = play(workers, seconds * share)
            memory.append(collector.memory_info().rss / 2**20)
        size = round(model_mb * 2**20)
        handout = hand_out(run, address, workers, size, caches) if size else {}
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
        **handout,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--nodes", type=int, default=32, help="each has a cache, and no run folder")
    parser.add_argument("--model-mb", type=float, default=0, help="hand out a model of this size")
    parser.add_argument("--node-disk", type=Path, help="for the caches: not the collector's disk")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="kifumill-many-") as folder:
        sizes = options.workers, options.seconds, options.nodes, options.model_mb
        result = simulate(Path(folder), *sizes, options.node_disk)
    print(json.dumps(result))
    starved = result["fewest_games"] < LEAST_SHARE * result["median_games"]
    growth = result["collector_mb_end"] - result["collector_mb_warm"]
    grew = growth > MOST_GROWTH_MB * max(1, options.workers / 256)
    held_up = result.get("slowest_ack_seconds", 0) >= MOST_ACK_SECONDS
    repeated = result.get("downloads", 0) >= options.nodes + 1  # a few chunks may come twice
    wrong = result["lost"] or result["stored_twice"]
    return int(bool(starved or grew or held_up or repeated or wrong))


if __name__ == "__main__":
    sys.exit(main())
