"""What a `train` asks of the learner, with a name for its data that survives a move or a copy."""

import hashlib
from pathlib import Path

from kifumill.data.stamps import Stamp, checksum
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.training_files import Data, Goal, TrainingFiles, read_job
from kifumill_core.store.reader import read_totals

_SPANS, _SPAN_BYTES = 4, 1 << 16


def goal_of(run: RunFolder, files: TrainingFiles, epochs: float | None) -> Goal | None:
    """None for plain steps, in a run that has no job of epochs which they could belong to."""
    if epochs is None and read_job(run)[1] is None:
        return None
    if not files.paths:
        return Goal(Data(games=read_totals(run).games), epochs)
    outlines = sorted(_outline(Path(path)) for path in files.paths)
    return Goal(Data(hashlib.blake2b(repr(outlines).encode(), digest_size=8).hexdigest()), epochs)


def _outline(path: Path) -> list[int]:
    """The size, and checksums of spans from the first byte to the last. Files may be huge."""
    size = Stamp.of(path).size
    starts = (max(0, size - _SPAN_BYTES) * span // (_SPANS - 1) for span in range(_SPANS))
    return [size, *(checksum(path, start, _SPAN_BYTES) for start in starts)]
