"""What the USI engine gives to `compile_ahead`."""

from generator.evaluators.standin import StandIn
from generator.search.compiling import search_parts
from kifumill.usi.search import UsiSearch
from kifumill_core.config import Config
from kifumill_core.formats.books import lookup as book_lookup
from kifumill_core.run.compilers import Part


def engine_parts(gpu: int) -> list[Part]:
    return [use_engine, book_lookup.compile_kernels, *search_parts(gpu)]


def use_engine() -> None:
    UsiSearch(StandIn(), Config(), batch_size=1, size=1 << 20).load_kernels()
