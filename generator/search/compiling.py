"""What every client of the search gives to `compile_ahead`."""

from generator.evaluators.compiling import evaluator_parts
from generator.search.forest import Forest
from kifumill_core.config.play import SearchSettings
from kifumill_core.run.compilers import Part
from kifumill_core.shogi.compiling import use_long_mates, use_moves, use_short_mates
from kifumill_core.shogi.notation import START_SFEN


def search_parts(gpu: int) -> list[Part]:
    """They go after the client's own part. Given cores enough, they compile its callees for it."""
    return [*evaluator_parts(gpu), use_long_mates, use_short_mates, use_forest, use_moves]


def use_forest() -> None:
    forest = Forest(1, SearchSettings(), 1, 0)
    forest.set_root(0, START_SFEN, [], 1)
    forest.recall_proof(0)
