#!/usr/bin/env python3
"""Many simulated workers on loopback against one collector process.

Each has a real spool and a real uplink, pulls the model, and keeps a few games on their way at all
times. Fails if a worker is starved, the collector grows, or a game is lost or stored twice.
"""

import argparse
import json
import multiprocessing
import resource
import secrets
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil

from generator.spool import Spool
from generator.uplink import Uplink
from kifumill.bench.ingest import dense_games
from kifumill_core.config import Config
from kifumill_core.run_folder import RunFolder
from kifumill_core.signals import stop_on_signals
from kifumill_core.store.reader import read_games
from trainer.collector import run_collector

GAMES_ON_THEIR_WAY = 4
PATIENCE_SECONDS = 120
LEAST_SHARE = 0.5
MOST_GROWTH_MB = 20
Worker = tuple[Spool, Uplink]


def collect(folder: Path) -> None:
    run_collector(RunFolder.open(folder), Config(), "tcp://127.0.0.1:*", stop_on_signals())


def start_workers(run: RunFolder, count: int, stack: ExitStack) -> list[Worker]:
    settings, workers = Config().delivery, []
    for number in range(count):
        spool = stack.enter_context(Spool(run.spools / f"worker-{number}", run.id, settings))
        uplink = stack.enter_context(Uplink(str(run.path), spool, settings, f"worker-{number}"))
        workers.append((spool, uplink))
    waiting, deadline = workers, time.monotonic() + PATIENCE_SECONDS
    while waiting := [worker for worker in waiting if not worker[1].take_model()]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{len(waiting)} workers got no model")
        time.sleep(0.1)
    return workers


def play(workers: list[Worker], seconds: float, ids: list[list[str]]) -> None:
    """A worker that is served more slowly than the others gets fewer games through."""
    games, deadline = dense_games(8), time.monotonic() + seconds
    while time.monotonic() < deadline:
        for (spool, uplink), own in zip(workers, ids, strict=True):
            uplink.check()
            while len(own) - uplink.status().acknowledged_games < GAMES_ON_THEIR_WAY:
                own.append(secrets.token_hex(16))
                spool.add(replace(games[len(own) % len(games)], id=own[-1]))
        time.sleep(0.1)
    for _, uplink in workers:
        if not uplink.drain(deadline + PATIENCE_SECONDS - time.monotonic()):
            raise TimeoutError("a worker could not deliver its games")


def simulate(folder: Path, count: int, seconds: float) -> dict[str, float]:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))
    run = RunFolder.create(folder)
    run.model(0).write_bytes(secrets.token_bytes(300_000))  # only its hash is checked on the way
    collector = multiprocessing.get_context("spawn").Process(target=collect, args=(folder,))
    ids: list[list[str]] = [[] for _ in range(count)]
    with ExitStack() as stack:
        collector.start()
        stack.callback(collector.join)
        stack.callback(collector.terminate)
        workers = start_workers(run, count, stack)
        memory = []
        for share in (1 / 3, 2 / 3):  # the first part is the warm-up
            play(workers, seconds * share, ids)
            memory.append(psutil.Process(collector.pid).memory_info().rss / 2**20)
    stored, spooled = [game.id for game in read_games(run)], {each for own in ids for each in own}
    return {
        "workers": count,
        "games": len(stored),
        "lost": len(spooled - set(stored)),
        "stored_twice": len(stored) - len(set(stored)),
        "fewest_games": min(map(len, ids)),
        "median_games": statistics.median(map(len, ids)),
        "collector_mb_warm": round(memory[0], 1),
        "collector_mb_end": round(memory[1], 1),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="kifumill-many-") as folder:
        result = simulate(Path(folder), options.workers, options.seconds)
    print(json.dumps(result))
    starved = result["fewest_games"] < LEAST_SHARE * result["median_games"]
    grew = result["collector_mb_end"] - result["collector_mb_warm"] > MOST_GROWTH_MB
    return int(bool(starved or grew or result["lost"] or result["stored_twice"]))


if __name__ == "__main__":
    sys.exit(main())
