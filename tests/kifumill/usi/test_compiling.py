import subprocess
import sys

import pytest

FIRST_MOVES = """
from generator.evaluators.standin import StandIn
from kifumill.usi.search import Request, UsiSearch, read_position
from kifumill_core.config import Config
from kifumill_core.jit.cache import kernels_in_use
from kifumill_core.shogi.compiling import use_moves

search = UsiSearch(StandIn(), Config(), batch_size=2, size=1 << 20)
search.load_kernels()
use_moves()
loaded, line = set(kernels_in_use), "startpos moves"
for nodes in (4, 300, 300):
    line += " " + search.best_moves(read_position(line), Request(nodes=nodes))[0]
print(*kernels_in_use - loaded)
"""


@pytest.mark.slow
def test_no_kernel_is_left_to_compile_on_the_clock():
    assert subprocess.check_output([sys.executable, "-c", FIRST_MOVES], text=True) == "\n"
