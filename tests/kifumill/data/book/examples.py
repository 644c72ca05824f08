"""Small books, a reader of them that shares no code with the product, and ways to grow them."""

import threading
from contextlib import closing, contextmanager
from pathlib import Path

import cshogi

from generator.evaluators.standin import StandIn
from generator.labelling.labeller import labelling_config
from kifumill.data.book.devices import Devices
from kifumill.data.book.job import BookOrder, make_book

START = cshogi.STARTING_SFEN
HEADER = "#YANEURAOU-DB2016 1.00"
MODEL = Path(__file__).parents[3] / "data/formats/model-1.onnx"
SETTINGS = ["worker.cache_mb=1", "search.simulations=16", "search.considered_moves=4"]


def after(moves, sfen=START):
    board = cshogi.Board(sfen)
    for move in moves.split():
        board.push_usi(move)
    return board.sfen()


def key(sfen):
    return sfen.rsplit(" ", 1)[0]


def read(path="book.db"):
    """{SFEN: [the fields of each move]}, of a book that is sorted as YaneuraOu needs."""
    header, *lines = Path(path).read_text().splitlines()
    book = {}
    for line in lines:
        if line.startswith("sfen "):
            assert not book or key(line[5:]) > key(next(reversed(book)))
            moves = book[line[5:]] = []
        elif not line.startswith("#"):
            moves.append([int(w) if w.lstrip("-").isdigit() else w for w in line.split(" ")])
    assert header == HEADER
    return book


def write(book, path="given.db"):
    """From {SFEN: lines}."""
    lines = [HEADER, *(line for sfen, moves in book.items() for line in [f"sfen {sfen}", *moves])]
    Path(path).write_text("\n".join(lines) + "\n")
    return Path(path)


@contextmanager
def stand_in_devices(config, model, gpus):
    with closing(Devices()) as devices:
        for gpu in gpus:
            devices.add_here(StandIn, config, gpu)
        yield devices


def grow(positions, out="book.db", settings=(), stop=None, model=MODEL, **options):
    config = labelling_config(None, [*SETTINGS, *settings], -1)
    order = BookOrder(Path(model), Path(out), positions, config, **options)
    return make_book(order, lambda: stop or threading.Event())
