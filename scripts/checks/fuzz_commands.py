"""The cases of `fuzz.py` for the readers of `relabel`, `shuffle` and `train --data`."""

import atexit
import io
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from fuzz_binary import Mutate, sample_records

from kifumill.data.relabel.chunks import read_chunks
from kifumill.data.shuffle.job import Shuffle, shuffle
from kifumill_core.formats.teacher.base import Remainder
from kifumill_core.formats.teacher.game_files import at_every_byte
from kifumill_core.formats.teacher.table import FORMATS
from kifumill_core.replay.teacher_files import open_teacher_files
from kifumill_core.replay.window import Window
from kifumill_core.system.errors import KifumillError


def read_for_relabel(extension: str, data: bytes) -> None:
    is_sound = True
    for as_games in (False, True):
        stream = io.BufferedReader(io.BytesIO(data))
        for chunk in read_chunks(FORMATS[extension], stream, None, 5, as_games):
            is_sound &= not (isinstance(chunk, Remainder) or chunk.verdicts.any())
            if not isinstance(chunk, Remainder):
                scores = at_every_byte(chunk.data, "<i2")[chunk.score_places]
                assert len(scores) == len(chunk.roots.boards)
                assert not as_games or len(scores) == chunk.headers["plies"].sum()
    if not is_sound:
        raise KifumillError("faults")


def read_for_shuffle(path: Path, data: bytes) -> None:
    """With every filter on, since each reads more of a record."""
    path.write_bytes(data)
    filters: dict[str, Any] = {"unique": True, "skip_checks": True}
    if FORMATS[path.suffix].has_labels:
        filters |= {"skip_captures": True, "max_score": 3000}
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
    (file,) = open_teacher_files([path])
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
    for extension in records:
        path, readers = Path(scratch.name, f"x{extension}"), {}
        if FORMATS[extension].has_labels:
            readers["relabel"] = partial(read_for_relabel, extension)
            readers["train"] = partial(read_for_training, path)
        if FORMATS[extension].record_bytes:
            readers["shuffle"] = partial(read_for_shuffle, path)
        for command, read in readers.items():
            read(records[extension])  # which also loads the kernels
            cases[f"{command} {extension}"] = partial(mutate, records[extension]), read
    return cases
