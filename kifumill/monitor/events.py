"""TensorBoard event files of bounded size.

tensorboardX supplies the messages and the checksum. Its writers are not used: they write on a
thread that a full disk kills, after which their callers block.
"""

import os
import struct
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, cast


@contextmanager
def _as_if_missing(*modules: str) -> Iterator[None]:
    hidden = [name for name in modules if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden, cast(ModuleType, None)))
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


# tensorboardX imports these wherever they are installed, which would cost the collector seconds.
with _as_if_missing("torch", "comet_ml", "boto3"):
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary
    from tensorboardX.record_writer import masked_crc32c

FOLDER_BYTES = 16 << 20
CURVE_POINTS = 2000
_FILES = 8
_PREFIX = "events.out.tfevents."


class Scalars(NamedTuple):
    """One point of several curves, by their tags. `time` is Unix time."""

    time: float
    step: int
    values: Mapping[str, float]


class EventFolder:
    """One of TensorBoard's "runs". Its oldest files go when it holds more than `most_bytes`."""

    def __init__(self, folder: Path, most_bytes: int = FOLDER_BYTES) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        self._file: Path | None = None
        self._curve: Sequence[Scalars] | None = None

    def append(self, points: Sequence[Scalars]) -> None:
        """Add points after those that are there."""
        # A failed write may leave a torn record, where readers stop: the next takes a new file.
        path, self._file = self._file, None
        records = [_record(_event(point)) for point in points]
        if path is None or not path.exists() or path.stat().st_size > self._most_bytes // _FILES:
            path = self._new_file()
            records.insert(0, _record(Event(wall_time=time.time(), file_version="brain.Event:2")))
        with path.open("ab") as file:
            file.write(b"".join(records))
        self._file = path

    def show(self, curve: Sequence[Scalars]) -> None:
        """Make the folder hold just this curve, thinned. One that has only grown is appended to."""
        curve = curve[:: 1 << (len(curve) // CURVE_POINTS).bit_length()]
        shown, self._curve = self._curve, None
        if shown is None or curve[: len(shown)] != shown:
            for path in self._files():
                path.unlink()
            shown, self._file = [], None
        if new := curve[len(shown) :]:
            self.append(new)
        self._curve = curve

    def _new_file(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        room = self._most_bytes - 2 * (self._most_bytes // _FILES)
        for path in reversed(self._files()):
            size = path.stat().st_size
            if (room := room - size) < 0 or size == 0:
                path.unlink()
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        return self._folder / f"{_PREFIX}{seconds}.{nanoseconds:09d}.{os.getpid()}"

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob(f"{_PREFIX}*"))


def _event(point: Scalars) -> Event:
    values = [Summary.Value(tag=tag, simple_value=value) for tag, value in point.values.items()]
    return Event(wall_time=point.time, step=point.step, summary=Summary(value=values))


def _record(event: Event) -> bytes:
    """A TFRecord: the length and the data, each followed by its checksum."""
    data = event.SerializeToString()
    parts = struct.pack("<Q", len(data)), data
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
