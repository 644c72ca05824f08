"""The case of `fuzz.py` for `inspect`, which must account for whatever it is given."""

import atexit
import gc
import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fuzz_binary import COMPRESSORS, Mutate, sample_records
from fuzz_text import SAMPLES, damaged

from kifumill.data.inspect.drawing import record_text
from kifumill.data.inspect.job import inspect_files
from kifumill.data.inspect.record import find_record
from kifumill.data.inspect.screen import summary_text
from kifumill_core.system.errors import KifumillError


def damaged_file(records: dict[str, bytes], mutate: Mutate, rng: random.Random) -> bytes:
    """A file's extension, a space and its content."""
    extension = rng.choice([*records, *SAMPLES])
    if extension in SAMPLES:
        data = damaged(SAMPLES[extension], mutate, rng)
    elif rng.random() < 0.8:
        data = mutate(records[extension], rng)
    else:
        ending = rng.choice([*COMPRESSORS])
        data, extension = mutate(COMPRESSORS[ending](records[extension]), rng), extension + ending
    return f"{extension} ".encode() + data


def inspect(folder: Path, case: bytes) -> None:
    gc.collect(1)  # the last case's errors hold its buffers, by way of their tracebacks
    extension, _, data = case.partition(b" ")
    (path := folder / f"x{extension.decode()}").write_bytes(data)
    summary = inspect_files([path]).summary
    assert summary.positions + summary.damaged >= summary.records, "a record was not counted"
    assert summary_text(summary).replace("\n", "").isprintable()
    if summary.records:
        assert record_text(find_record(path, summary.records)).replace("\n", "").isprintable()
    if summary.damaged or summary.refused:
        raise KifumillError("faults")


def inspect_cases(mutate: Mutate) -> dict[str, tuple[Callable[..., bytes], Callable[..., None]]]:
    scratch = tempfile.TemporaryDirectory(prefix="kifumill-fuzz-")
    atexit.register(scratch.cleanup)
    records, read = sample_records(), partial(inspect, Path(scratch.name))
    read(b".hcpe3 " + records[".hcpe3"])  # which loads the kernels
    return {"inspect": (partial(damaged_file, records, mutate), read)}
