#!/usr/bin/env python3
"""Feed mutated batches, shards, ledgers and messages to their decoders.

Each must give a result or a KifumillError, soon, and within a bounded allocation. Checksums are
mostly made good again after a mutation, or nothing behind them would be reached.
"""

import argparse
import faulthandler
import io
import json
import logging
import random
import struct
import tracemalloc
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import msgspec
import numpy as np
import zstandard
from fuzz_binary import binary_cases
from fuzz_commands import command_cases
from fuzz_inspect import inspect_cases
from fuzz_text import text_cases

from kifumill.bench.games import dense_games
from kifumill_core.config import Config
from kifumill_core.formats.books.openings import parse_position
from kifumill_core.records.game_batch import MAX_RAW_BYTES, decode_game_batch, encode_game_batch
from kifumill_core.records.legality import check_game
from kifumill_core.run.reports.worker import WorkerReport
from kifumill_core.store.frames import Damage, FrameHeader, Kind, encode_frame, scan
from kifumill_core.store.ledger import Ledger
from kifumill_core.system.errors import KifumillError
from kifumill_core.transport import wire
from kifumill_core.transport.assignment import Assignment, decode_assignment

HANG_SECONDS = 60
MOST_BYTES = 4 * MAX_RAW_BYTES
# Boundary numbers, and MessagePack openings that promise a huge or deeply nested value.
NASTY = [b"\xff" * 4, bytes(4), b"\xff\xff\xff\x7f", b"\x91" * 3000]
NASTY += [bytes([code]) + b"\x7f\xff\xff\xff" for code in (0xC6, 0xDB, 0xDD, 0xDF)]
Case = tuple[Callable[[random.Random], bytes], Callable[[bytes], object]]


def mutate(data: bytes, rng: random.Random) -> bytes:
    out = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 5))):
        at = rng.randrange(len(out) + 1)
        new = rng.choice((rng.randbytes(1), rng.randbytes(1), rng.randbytes(9), rng.choice(NASTY)))
        match rng.randrange(8):
            case 0:
                del out[at : at + rng.choice((1, 16, len(out)))]
            case 1:
                out[at:at] = new
            case _:
                out[at : at + len(new)] = new
    return bytes(out)


def mutate_message(message: msgspec.Struct, rng: random.Random) -> bytes:
    """One frame in ten is damaged anywhere. The others have a damaged body and a true checksum."""
    if rng.random() < 0.1:
        return mutate(wire.encode(message), rng)
    return wire.encode(msgspec.Raw(mutate(msgspec.msgpack.encode(message), rng)))


def reseal(data: bytes) -> bytes:
    return data[:4] + struct.pack("<I", zlib.crc32(data[8:])) + data[8:]


def mutate_columns(batch: bytes, rng: random.Random) -> bytes:
    body = zstandard.compress(mutate(zstandard.decompress(batch[32:]), rng))
    return reseal(batch[:28] + struct.pack("<I", len(body)) + body)


def read_batch(data: bytes) -> None:
    for game in decode_game_batch(data):
        check_game(game)


def read_shard(data: bytes) -> None:
    found = list(scan(io.BytesIO(data), 0, len(data)))
    for frame in found:
        if not isinstance(frame, Damage):
            decode_game_batch(frame.batch)
    if any(isinstance(each, Damage) for each in found):
        raise KifumillError("damage")


def cases() -> dict[str, Case]:
    games = dense_games(2, plies=6)
    check_game(games[0])
    batch, batch_id = encode_game_batch(games), wire.GameBatchId(bytes(16), 3)
    exact = np.full(len(games[0]), 20, np.float32)
    scored = encode_game_batch([replace(games[0], exact_scores=exact), games[1]])
    offer = wire.FileOffer.of(batch)
    shard = encode_frame(FrameHeader(Kind.GAMES, bytes(16), 0, 2, 12, 2, 12), batch) * 3
    ledger = Ledger(2, 12, {bytes(16): 9}, {bytes(16): [(2, 4)]}, {bytes(16): 1}).encode()
    hello = wire.Hello("run", "worker", batch_id, WorkerReport(batch_fill=0.5, bottleneck="a"))
    requests = [hello, wire.Deliver("r", "w", batch_id, 1, b"x"), wire.Fetch(offer.sha256, 0)]
    replies = [wire.Welcome("r", offer, offer, 1), wire.Ack(batch_id, 2), wire.WrongRun("r")]
    requests.append(wire.Audit("r", [batch_id] * 2))
    replies.append(wire.Missing([(batch_id, 9)]))
    opening = parse_position("position startpos moves 7g7f")
    requests.append(wire.AskRoots("r", "b", "s", "t", 1, 8, [(2, 5)]))
    replies.append(wire.Roots("t", 1, [(3, opening)], True, 2))
    assignment = Assignment(Config().search, Config().selfplay, (opening,))
    return {
        "batch": (lambda rng: reseal(mutate(batch, rng)), read_batch),
        "batch header": (lambda rng: reseal(mutate(batch[:48], rng) + batch[48:]), read_batch),
        "batch columns": (lambda rng: mutate_columns(batch, rng), read_batch),
        "exact scores": (lambda rng: mutate_columns(scored, rng), read_batch),
        "shard": (lambda rng: mutate(shard, rng), read_shard),
        "ledger": (lambda rng: reseal(mutate(ledger, rng)), Ledger.decode),
        "request": (lambda rng: mutate_message(rng.choice(requests), rng), wire.decode_request),
        "reply": (lambda rng: mutate_message(rng.choice(replies), rng), wire.decode_reply),
        "assignment": (lambda rng: mutate_message(assignment, rng), decode_assignment),
    }


def attempt(decode: Callable[[bytes], object], data: bytes) -> str:
    tracemalloc.reset_peak()
    try:
        decode(data)
        outcome = "accepted"
    except KifumillError:
        outcome = "refused"
    if (peak := tracemalloc.get_traced_memory()[1]) > MOST_BYTES:
        raise MemoryError(f"{len(data)} bytes of input took {peak:,} bytes")
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=50_000, help="for each decoder")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # of the records that readers skip
    decoders = cases() | binary_cases(mutate) | command_cases(mutate) | text_cases(mutate)
    decoders |= inspect_cases(mutate)
    outcomes = {}
    tracemalloc.start()
    for name, (make, decode) in decoders.items():
        rng, outcomes[name] = random.Random(options.seed), Counter[str]()
        for number in range(options.cases):
            if number % 100 == 0:
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            data = make(rng)
            try:
                outcomes[name][attempt(decode, data)] += 1
            except Exception as error:
                error.add_note(f"{name}, case {number}: {data.hex()}")
                raise
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
