"""How fast `kifumill.batches` gives samples, with its default shuffling."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from kifumill.bench.games import random_games
from kifumill.bench.timing import stopwatch
from kifumill.data.output import write_joined
from kifumill_core.formats.teacher.table import FORMATS
from kifumill_core.replay.minibatches import batches
from kifumill_core.shogi.sfen import parse_sfen


class BatchesSpeed(NamedTuple):
    """Of one whole pass: opening, reading, checking by the rules, shuffling and encoding."""

    samples_per_second: float
    """By the process's CPU time."""
    samples: int


def bench_batches(
    source: Path | None, extension: str, positions: int, batch_size: int
) -> BatchesSpeed:
    """A pass over a run or a file, or without one over a made-up file of about `positions`."""
    with tempfile.TemporaryDirectory(prefix="kifumill-batches-") as scratch:
        source = source or _made_up_file(Path(scratch, f"in{extension}"), positions)
        next(batches(source, batch_size), None)  # loads the kernels
        elapsed = stopwatch()
        samples = sum(len(minibatch.valid) for minibatch in batches(source, batch_size))
        _, cpu = elapsed()
    return BatchesSpeed(samples / cpu, samples)


def _made_up_file(path: Path, positions: int) -> Path:
    """Copies of some random games."""
    games, known = random_games(), FORMATS[path.suffix]
    assert known.writer
    data = b"".join(known.writer(game, parse_sfen(game.start_sfen), known.scale) for game in games)
    write_joined(path, [data] * max(1, round(positions / sum(map(len, games)))))
    return path
