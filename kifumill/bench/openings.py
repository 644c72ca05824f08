"""What a huge file of start positions adds to the time and the memory of a first move."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from kifumill.bench.games import dense_games
from kifumill.data.output import write_joined
from kifumill_core.formats.teacher.huffman import HCP, POSITION_BYTES, encode_positions
from kifumill_core.shogi.sfen import parse_sfen
from kifumill_core.system.errors import KifumillError

GAMES = 32
"""Enough games to fill the built-in config's slots. Each draws a root and plays one move."""
_POLL_SECONDS = 0.01


class OpeningsResult(NamedTuple):
    """Medians over the rounds. An extra is what the large file added to one root's figure."""

    roots: int
    one_root_seconds: float
    one_root_megabytes: float
    extra_seconds: float
    extra_megabytes: float


def bench_openings(roots: int, rounds: int, order: str, folder: Path | None) -> OpeningsResult:
    """`generate` takes turns on one HCP root and on `roots` of them, written under `folder`."""
    with tempfile.TemporaryDirectory(prefix="kifumill-bench-", dir=folder) as name:
        work, size = Path(name), roots * POSITION_BYTES
        if shutil.disk_usage(work).free < size:
            raise KifumillError(f"{roots:,} roots need {size:,} bytes: give a --dir with more room")
        one, many = _write_roots(work / "one.hcp", 1), _write_roots(work / "many.hcp", roots)
        _first_moves(one, work / "warm-up", order)  # which fills the kernel cache
        pairs = [
            [_first_moves(book, work / f"{book.stem}-{turn}", order) for book in (one, many)]
            for turn in range(rounds)
        ]
    small, large = np.swapaxes(pairs, 0, 1)  # each is (rounds, 2): seconds and megabytes
    alone, extra = np.median([small, large - small], axis=1).tolist()
    return OpeningsResult(roots, *alone, *extra)


def _write_roots(path: Path, count: int) -> Path:
    """The positions of some random games, over and over."""
    games = dense_games()
    packed = [encode_positions(HCP, parse_sfen(each.start_sfen), each.move_codes) for each in games]
    block = np.concatenate(packed)
    write_joined(path, (block[: count - at].tobytes() for at in range(0, count, len(block))))
    return path


def _first_moves(book: Path, run: Path, order: str) -> tuple[float, float]:
    """The seconds and the peak megabytes of one `generate`.

    The book is dropped from the page cache first, so every root comes from the disk.
    """
    if hasattr(os, "posix_fadvise"):
        with book.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    command = [sys.executable, "-m", "kifumill", "generate", "--quiet", "--dir", str(run)]
    command += ["--openings", str(book), "--games", str(GAMES), "--set", "selfplay.max_plies=1"]
    command += ["--set", f"selfplay.opening_order={order}"]
    began, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(_POLL_SECONDS)
    if process.returncode:
        raise KifumillError(f"`generate` failed with status {process.returncode}: see above")
    return time.perf_counter() - began, peak / 1e6
