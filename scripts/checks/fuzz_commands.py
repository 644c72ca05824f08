"""The cases of `fuzz.py` for the readers of `convert`, `relabel`, `shuffle` and `train --data`."""

import atexit
import io
import tempfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from fuzz_binary import Mutate, sample_records

from kifumill.data.convert.job import convert
from kifumill.data.output import remove
from kifumill.data.positions.outcome import REASONS, Outcome
from kifumill.data.positions.request import Request
from kifumill.data.relabel.chunks import read_chunks
from kifumill.data.shuffle.job import Shuffle, shuffle
from kifumill_core.formats.teacher.base import Remainder
from kifumill_core.formats.teacher.game_files import at_every_byte
from kifumill_core.formats.teacher.table import FORMATS
from kifumill_core.replay.teacher_files import open_teacher_files
from kifumill_core.replay.window import Window
from kifumill_core.system.errors import KifumillError

CONVERTED_TO = {".psv": ".hcpe3", ".hcp": ".sfen", ".pack": ".csa"}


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


def read_for_either(path: Path, data: bytes) -> None:
    """The two share their reader, so each gets half of the cases."""
    (read_for_shuffle if zlib.crc32(data) & 1 else read_for_convert)(path, data)


def read_for_shuffle(path: Path, data: bytes) -> None:
    """With every filter on, since each reads more of a record. Games keep their policies."""
    known, options = FORMATS[path.suffix], {"memory_mb": 16, "seed": 0, "validation": 0.3}
    options |= {"average": True} if known.has_labels else {"unique": True}
    out = path.with_stem("out") if known.record_bytes else path.with_name("out.hcpe3")
    job = Shuffle([path], out, **_filters(path), **options)
    _run(partial(shuffle, job), path, data)


def read_for_convert(path: Path, data: bytes) -> None:
    extension = CONVERTED_TO.get(path.suffix, ".psv")
    request = Request([path], path.with_name(f"out{extension}"), memory_mb=16, **_filters(path))
    _run(partial(convert, request), path, data)


def _filters(path: Path) -> dict[str, Any]:
    of_labels = {"skip_captures": True, "max_score": 3000}
    return {"skip_checks": True} | (of_labels if FORMATS[path.suffix].has_labels else {})


def _run(job: Callable[[], Outcome], path: Path, data: bytes) -> None:
    path.write_bytes(data)
    try:
        done = job()
    finally:
        for made in path.parent.glob("*out*"):
            remove(made)
    left_out = sum(done.counts[reason] for reason in REASONS)
    assert done.read == done.written + left_out, "a position was neither written nor counted"
    if done.counts["damaged"] or done.counts["unread_bytes"]:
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
        readers["convert or shuffle"] = partial(read_for_either, path)
        for each in (read_for_convert, read_for_shuffle):
            each(path, records[extension])  # to load the kernels of both
        for command, read in readers.items():
            read(records[extension])  # which also loads the kernels
            cases[f"{command} {extension}"] = partial(mutate, records[extension]), read
    return cases
