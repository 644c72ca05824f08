"""The collector's speed: a real one, fed over loopback, storing into a temporary run."""

import secrets
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from typing import NamedTuple

import zmq

from generator.delivery.connection import Connection
from kifumill.bench.games import policy_moves_per_position
from kifumill.bench.timing import stopwatch
from kifumill_core.config import Config
from kifumill_core.records.game import Game
from kifumill_core.records.game_batch import encode_game_batch
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.reader import read_totals
from kifumill_core.system.errors import KifumillError
from kifumill_core.transport import wire
from kifumill_core.transport.address import Address
from trainer.collector.server import run_collector

_GAMES_A_BATCH = 4  # about what one GPU finishes between two writes of its spool
_WINDOW = 24
_PATIENCE_MS = 120_000  # the first batch may have to wait for the kernels to compile


class IngestSpeed(NamedTuple):
    """How fast a collector checked, stored and acknowledged games."""

    positions_per_second: float
    """By the wall clock or by the process's CPU time, sender included, whichever is longer."""
    bytes_per_position: float
    policy_moves_per_position: float
    positions: int
    wall_seconds: float
    cpu_seconds: float


def measure_ingest(games: Sequence[Game], seconds: float) -> IngestSpeed:
    """Send the games to a real collector on loopback, over and over, for `seconds`."""
    starts = range(0, len(games), _GAMES_A_BATCH)
    batches = [encode_game_batch(games[start : start + _GAMES_A_BATCH]) for start in starts]
    with tempfile.TemporaryDirectory(prefix="kifumill-ingest-") as folder:
        run, config = RunFolder.create(folder), Config()
        with (
            _collector(run, config) as address,
            zmq.Context() as context,
            closing(Connection(context, address, config.delivery)) as connection,
        ):
            _feed(connection, run, batches, 0)
            warm = read_totals(run).positions
            elapsed = stopwatch()
            _feed(connection, run, batches, seconds)
            wall, cpu = elapsed()
        total = read_totals(run).positions
        size = sum(path.stat().st_size for path in run.shards.glob("*.kms"))
    density = policy_moves_per_position(games)
    positions = total - warm
    return IngestSpeed(positions / max(wall, cpu), size / total, density, positions, wall, cpu)


def _feed(connection: Connection, run: RunFolder, batches: list[bytes], seconds: float) -> None:
    """Send the batches round and round, each at least once, and wait for every ack."""
    stream, deadline = secrets.token_bytes(16), time.perf_counter() + seconds
    sent = acked = 0
    connection.socket.poll(_PATIENCE_MS, zmq.POLLOUT)
    while (more := sent < len(batches) or time.perf_counter() < deadline) or acked < sent:
        if more and sent - acked < _WINDOW:
            batch_id, batch = wire.GameBatchId(stream, sent + 1), batches[sent % len(batches)]
            sent += connection.send(wire.Deliver(run.id, "bench", batch_id, acked + 1, batch))
            continue
        if not connection.socket.poll(_PATIENCE_MS):
            raise KifumillError(f"the collector does not answer: is there room in {run.path}?")
        for reply in connection.replies():
            if not isinstance(reply, wire.Ack) or reply.rejection:
                raise KifumillError(f"the collector did not store a batch: {reply}")
            acked += 1


@contextmanager
def _collector(run: RunFolder, config: Config) -> Iterator[Address]:
    stop = threading.Event()
    ready: Future[str] = Future()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(
            run_collector, run, config, "tcp://127.0.0.1:*", stop, None, ready.set_result
        )
        try:
            while not wait([ready], 0.05).done:
                if job.done():
                    job.result()
            yield Address.parse(ready.result())
        finally:
            stop.set()
