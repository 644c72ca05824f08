"""The files whose score scale was mended after they were imported.

Stored games never change. `shards/scales.json` instead says at which scale a file's games were
stored and which is the right one, and readers convert the values as they decode them. So a mended
file keeps its place in the run, and is there once.
"""

import os
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated

import msgspec

from kifumill_core.store.frames import NO_SOURCE, FrameHeader, Kind
from kifumill_core.system.versioned_json import read_stored, write_stored

SCALES_FORMAT = 1
_NAME = "scales.json"
_Scale = Annotated[float, msgspec.Meta(gt=0)]


class FileScale(msgspec.Struct, frozen=True):
    """The score scale of one imported file."""

    stored: _Scale
    """The one at which its scores became the stored values."""
    right: _Scale
    given: bool
    """Whether the user named the right one."""


class Scales(msgspec.Struct, frozen=True):
    """Each file is named by its source in the ledger, in hex."""

    format: int = SCALES_FORMAT
    files: dict[str, FileScale] = {}
    beginnings: dict[str, str] = {}
    """For the sound beginning of a damaged file: that file, under which its games are stored."""


def read_scales(shards: Path) -> Scales:
    """From a run's folder of shards. The file is parsed again only when it has changed."""
    try:
        status = (path := shards / _NAME).stat()
    except FileNotFoundError:
        return Scales()
    return _read(os.fspath(path), (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=16)
def _read(path: str, _version: tuple[int, ...]) -> Scales:
    remedy = "restore it, or delete it and import the mended files again with --score-scale"
    return read_stored(Path(path), Scales, SCALES_FORMAT, remedy) or Scales()


def add_scales(shards: Path, files: Mapping[str, FileScale], beginnings: Mapping[str, str]) -> None:
    """Enter these in one step. Needs the write lock."""
    old = read_scales(shards)
    new = Scales(SCALES_FORMAT, {**old.files, **files}, {**old.beginnings, **beginnings})
    write_stored(shards / _NAME, new)


def logit_factor(shards: Path, header: FrameHeader) -> float:
    """What `decode_game_batch` needs to give a frame's games their right values."""
    scale = read_scales(shards).files.get(header.source.hex()) if is_from_a_file(header) else None
    return scale.stored / scale.right if scale else 1


def is_from_a_file(header: FrameHeader) -> bool:
    """Whether the frame's source is a file that this run imported, or one that it merged did."""
    return header.kind in (Kind.IMPORTED, Kind.GAMES) and header.source != NO_SOURCE
