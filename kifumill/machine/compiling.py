"""Fills the kernel cache, so that no later command waits for the compiler."""

import logging

from generator.evaluators.compiling import use_cpu_evaluators, use_device_buffers
from generator.matches.compiling import use_match
from generator.search.compiling import use_forest
from generator.selfplay.compiling import use_self_play
from kifumill.data.book.compiling import use_book
from kifumill.data.convert import job as convert
from kifumill.data.inspect import job as inspect
from kifumill.data.relabel.compiling import (
    use_leaves_and_children,
    use_relabelling,
    use_relabelling_by_search,
)
from kifumill.data.shuffle import job as shuffle
from kifumill.usi.compiling import use_engine
from kifumill_core.formats.books import first_positions
from kifumill_core.formats.books import lookup as book_lookup
from kifumill_core.formats.teacher import compiling as teacher
from kifumill_core.network.cpu import compiling as cpu
from kifumill_core.replay import minibatches, teacher_files
from kifumill_core.run.compilers import Part, compile_ahead
from kifumill_core.shogi import compiling as rules
from kifumill_core.system.logs import start_logging

ALL_PARTS: list[Part] = [
    use_self_play,
    use_cpu_evaluators,
    cpu.compile_kernels,
    use_relabelling,
    shuffle.compile_kernels,
    convert.compile_kernels,
    teacher_files.compile_kernels,
    minibatches.compile_kernels,
    use_engine,
    use_relabelling_by_search,
    use_book,
    use_match,
    use_leaves_and_children,
    rules.use_long_mates,
    rules.use_short_mates,
    rules.use_features,
    use_forest,
    rules.use_moves,
    teacher.compile_kernels,
    inspect.compile_kernels,
    rules.use_perft,
    book_lookup.compile_kernels,
    first_positions.compile_kernels,
    use_device_buffers,
]
"""In the order in which they start. Self-play takes longest, so it is first. Then come the parts
that need not wait for its kernels. The shortest are last, so that the cores end together."""


def compile_all_kernels() -> None:
    """Fill the kernel cache, so that no command has to compile on its first use."""
    if not logging.getLogger().handlers:  # a script's one line should show progress too
        start_logging()
    compile_ahead(ALL_PARTS)
