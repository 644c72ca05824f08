"""What `book` gives to `compile_ahead`."""

import threading
from contextlib import closing

from msgspec.structs import replace

from generator.evaluators.standin import StandIn
from generator.search.compiling import search_parts
from kifumill.data.book.devices import Devices
from kifumill.data.book.given import Given
from kifumill.data.book.graph import BookGraph, legal_codes
from kifumill.data.book.growth import Growth
from kifumill.data.book.roots import add_roots
from kifumill.data.book.writing import BookText
from kifumill_core.config import Config
from kifumill_core.formats.scores import PSV_SCALE
from kifumill_core.run.compilers import Part
from kifumill_core.system.progress import no_progress


def book_parts(gpu: int) -> list[Part]:
    return [use_book, *search_parts(gpu)]


def use_book() -> None:
    config, graph = Config(), BookGraph()
    config = replace(config, search=replace(config.search, simulations=1))
    growth = Growth(graph, add_roots(graph, None), config.search, PSV_SCALE)
    with closing(Devices()) as devices:
        devices.add_here(StandIn, config, -1)
        growth.run(1, devices, 1, lambda searches: None, threading.Event(), no_progress)
    legal_codes(graph.entries["board"])
    list(BookText(graph, Given()).blocks())
