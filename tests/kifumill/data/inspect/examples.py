"""Files to inspect."""

from functools import cache

import numpy as np

from kifumill.data.inspect.job import inspect_files
from kifumill_core.formats.teacher.positions import PSV
from kifumill_core.formats.teacher.table import FORMATS
from kifumill_core.formats.text.csa.writer import write_csa
from tests.kifumill.data.examples import as_bytes, games_of_every_ending, pack

games = cache(games_of_every_ending)


@cache
def content(extension):
    """All of `games` in one format."""
    if extension == ".csa":
        return b"/\n".join(as_bytes(write_csa, [game]) for game in games())
    if extension == ".pack":
        return b"".join(map(pack, games()))
    known = FORMATS[extension]
    return as_bytes(lambda *game: known.writer(*game, known.scale), games())


def psv_records(count=None):
    """Those of `games`, over and over if more are wanted."""
    records = np.frombuffer(content(".psv"), PSV)
    return records.take(np.arange(count or len(records)), mode="wrap")


def written(path, data):
    path.write_bytes(data if isinstance(data, bytes) else data.tobytes())
    return path


def summary_of(path, data, **options):
    return inspect_files([written(path, data)], **options).summary


def named(summary):
    return {each.cause: each.places for each in summary.damage}
