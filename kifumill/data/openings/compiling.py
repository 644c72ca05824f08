"""What `openings` gives to `compile_ahead`. It has no kernels of its own."""

from kifumill.data.convert import job as convert
from kifumill.data.relabel.compiling import relabel_parts
from kifumill_core.run.compilers import Part
from kifumill_core.shogi.compiling import use_moves


def openings_parts(reads_records: bool, gpu: int) -> list[Part]:
    reading = [convert.compile_kernels] if reads_records else []
    return [*relabel_parts(1, gpu), use_moves, *reading]
