"""The shuffle's speed, from file to file, on made-up records."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kifumill.bench.games import dense_games
from kifumill.bench.timing import stopwatch
from kifumill.data.output import write_joined
from kifumill.data.shuffle.job import Shuffle, compile_kernels, shuffle
from kifumill_core.formats.teacher.positions import PSV, write_psv
from kifumill_core.shogi.sfen import parse_sfen

_TIMES_MEMORY = 10
_BLOCK = 1 << 16


class ShuffleSpeed(NamedTuple):
    """The speed of one whole shuffle."""

    records_per_second: float
    """Records read, by wall time, until the output is safely on disk."""
    records_per_cpu_second: float
    records: int
    written: int


def write_made_up_records(path: Path, count: int, twice: bool = False) -> None:
    """Positions of random games, with the kings moved at random so that few of them repeat.

    With `twice`, every other record repeats a position with another move and score.
    """
    packed = b"".join(write_psv(game, parse_sfen(game.start_sfen)) for game in dense_games())
    played, rng = np.frombuffer(packed, f"V{PSV.itemsize}"), np.random.default_rng(0)

    def block(start: int) -> bytes:
        rows = min(_BLOCK, count - start)
        words = played[rng.integers(len(played), size=rows)].view("<u2").reshape(rows, -1)
        black = rng.integers(81, size=rows)
        white = (black + rng.integers(1, 81, size=rows)) % 81
        words[:, 0] = words[:, 0] & 0x8001 | black << 1 | white << 8
        if twice:
            positions = words.view(PSV)["position"]
            positions[1::2] = positions[: rows - 1 : 2]
        return words.tobytes()

    write_joined(path, map(block, range(0, count, _BLOCK)))


def bench_shuffle(
    memory_mb: int, unique: bool, average: bool, folder: Path | None = None
) -> ShuffleSpeed:
    """Shuffle a file ten times the size of `memory_mb`, in a temporary folder under `folder`.

    To be averaged, each of its positions comes at least twice.
    """
    compile_kernels()
    with tempfile.TemporaryDirectory(prefix="kifumill-shuffle-", dir=folder) as scratch:
        file, out = Path(scratch, "in.psv"), Path(scratch, "out.psv")
        job = Shuffle([file], out, unique=unique, average=average, memory_mb=memory_mb, seed=0)
        write_made_up_records(file, (_TIMES_MEMORY * memory_mb << 20) // PSV.itemsize, average)
        elapsed = stopwatch()
        result = shuffle(job)
        wall, cpu = elapsed()
    return ShuffleSpeed(result.read / wall, result.read / cpu, result.read, result.written)
