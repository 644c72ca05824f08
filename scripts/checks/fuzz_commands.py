"""The cases of `fuzz.py` for the readers of `relabel`, `shuffle` and `train --data`."""

import atexit
import io
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from fuzz_binary import Mutate, sample_records

from kifumill.data.relabel.chunks import FORMATS, Remainder, without_handicaps
from kifumill.data.shuffle.job import Shuffle, shuffle
from kifumill_core.replay.teacher_files import open_teacher_file
from kifumill_core.replay.window import Window
from kifumill_core.system.errors import KifumillError


def read_for_relabel(extension: str, data: bytes) -> None:
    is_sound = True
    for as_games in (False, True):
        for chunk in FORMATS[extension].read(
            io.BufferedReader(io.BytesIO(data)), None, 5, as_games
        ):
            if isinstance(chunk, Remainder) or chunk.faults:
                is_sound = False
            if not isinstance(chunk, Remainder):
                assert len(chunk.words[chunk.score_places]) == len(chunk.roots.boards)
                if as_games:
                    without_handicaps(chunk)
    if not is_sound:
        raise KifumillError("faults")


def read_for_shuffle(path: Path, data: bytes) -> None:
    """With every filter on, since each reads more of a record."""
    path.write_bytes(data)
    filters = {"unique": True, "skip_checks": True, "skip_captures": True, "max_score": 3000}
    out = path.with_stem("out")
    try:
        done = shuffle(Shuffle([path], out, memory_mb=16, seed=0, **filters))
    finally:
        out.unlink(missing_ok=True)
    assert done.read == sum(done[1:-1]), "a record was neither written nor counted"
    if done.damaged or len(data) % max(done.read, 1):
        raise KifumillError("faults")


def read_for_training(path: Path, data: bytes) -> None:
    """As far as a minibatch, whose kernels trust what the reader lets through."""
    path.write_bytes(data)
    file = open_teacher_file(path)
    samples = file.read(np.arange(file.blocks), value_horizon=4)
    if samples.rows:
        (window := Window(samples.rows)).add(samples)
        window.draw(4 * samples.rows, np.random.default_rng(0), mirror=True)
    if file.faults:
        raise KifumillError("faults")


def command_cases(mutate: Mutate) -> dict[str, tuple[Callable[..., bytes], Callable[..., None]]]:
    scratch = tempfile.TemporaryDirectory(prefix="kifumill-fuzz-")
    atexit.register(scratch.cleanup)
    records, cases = sample_records(), {}
    for extension in (".psv", ".hcpe", ".hcpe3"):
        path = Path(scratch.name, f"x{extension}")
        readers = {
            "relabel": partial(read_for_relabel, extension),
            "train": partial(read_for_training, path),
        }
        if extension != ".hcpe3":
            readers["shuffle"] = partial(read_for_shuffle, path)
        for command, read in readers.items():
            read(records[extension])  # which also loads the kernels
            cases[f"{command} {extension}"] = partial(mutate, records[extension]), read
    return cases
