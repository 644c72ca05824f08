"""Small inputs for `relabel`, made with cshogi, and ways to run it."""

import json
import os
import shutil
import struct
from pathlib import Path

import cshogi
import numpy as np

from generator.evaluators.standin import StandIn
from generator.labelling.labeller import labelling_config
from kifumill.data.relabel.job import Relabel, relabel_with

DATA = Path(__file__).parents[3] / "data"
SFENS = (DATA / "positions.sfen").read_text().splitlines()[:300]
CONFIG = labelling_config(None, ["worker.cache_mb=1"], -1)
MATE_IN_3 = "9/4k4/9/4P4/9/9/9/9/4K4 b 2G2r2b2g4s4n4l17p 1"
MATED = "4k4/4G4/4P4/9/9/9/9/9/4K4 w 2r2b3g4s4n4l17p 1"
IMPOSSIBLE = [
    "4k4/9/9/9/4P4/9/4P4/9/4K4 b 2r2b4g4s4n4l16p 1",  # two pawns on a file
    "P3k4/9/9/9/9/9/9/9/4K4 b 2r2b4g4s4n4l17p 1",  # a pawn that can never move
    "4k4/4G4/9/9/9/9/9/9/4K4 b 2r2b3g4s4n4l18p 1",  # a king that can be taken
]


def records(kind, sfens=SFENS):
    """Each has its first legal move, a score, a result and noise in its other fields."""
    rng, is_psv = np.random.default_rng(0), kind == "psv"
    layout = cshogi.PackedSfenValue if is_psv else cshogi.HuffmanCodedPosAndEval
    made = rng.integers(256, size=len(sfens) * layout.itemsize, dtype=np.uint8).view(layout)
    position, score, move, *_ = layout.names
    made[score] = rng.integers(-2000, 2000, len(sfens))
    made["game_result" if is_psv else "gameResult"] = rng.integers(3, size=len(sfens)) - is_psv
    for index, sfen in enumerate(sfens):
        board = cshogi.Board(sfen)
        (board.to_psfen if is_psv else board.to_hcp)(made[position][index])
        code = cshogi.move16(next(iter(board.legal_moves), 0)) if sfen not in IMPOSSIBLE else 0
        made[move].view(np.uint16)[index] = cshogi.move16_to_psv(code) if is_psv and code else code
    return made


def hcpe3_games(count=6, plies=20):
    """The file, and the SFEN before each move."""
    data, sfens = bytearray(), []
    for start in SFENS[:count]:
        board, hcp = cshogi.Board(start), np.zeros(32, np.uint8)
        board.to_hcp(hcp)
        data += hcp.tobytes() + struct.pack("<HBB", plies, 1, 2)
        for ply in range(plies):
            sfens.append(board.sfen())
            moves = [cshogi.move16(move) for move in board.legal_moves]
            listed = moves[: ply % 3]
            data += struct.pack("<HhH", moves[ply % len(moves)], 7 * ply, len(listed))
            data += b"".join(struct.pack("<HH", move, 5) for move in listed)
            board.push_move16(moves[ply % len(moves)])
    return data, sfens


def read_hcpe3(path):
    """For each move: the SFEN, the rest of the header, the move, its score and its visits."""
    data, at, plies = path.read_bytes(), 0, []
    while at < len(data):
        board = cshogi.Board()
        board.set_hcp(np.frombuffer(data, np.uint8, 32, at).copy())
        header, at = struct.unpack_from("<HBB", data, at + 32), at + 36
        for _ in range(header[0]):
            move, score, count = struct.unpack_from("<HhH", data, at)
            visits = dict(struct.iter_unpack("<HH", data[at + 6 : at + 6 + 4 * count]))
            plies.append((board.sfen(), header, move, score, visits))
            assert move in map(cshogi.move16, board.legal_moves)
            board.push_move16(move)
            at += 6 + 4 * count
    return plies


def run(source, evaluator=None, out="out", **options):
    job = Relabel([source], source.parent / out, CONFIG, **options)
    return relabel_with(job, evaluator or StandIn())


def saved(folder, name, data):
    (folder / name).write_bytes(data if isinstance(data, bytes | bytearray) else data.tobytes())
    return folder / name


class Failing(StandIn):
    def __init__(self, rows):
        super().__init__()
        self.rows_left = rows

    def evaluate(self, leaves, rows):
        self.rows_left -= rows
        if self.rows_left < 0:
            raise RuntimeError("the device fell off the bus")
        super().evaluate(leaves, rows)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def twin(source, path, data):
    """Another file with the size and the time of `source`."""
    status = source.stat()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data.tobytes())
    times = status.st_atime_ns, status.st_mtime_ns
    os.utime(path, ns=times)
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # the file system's clock is coarse
        os.utime(path, ns=times)
    assert path.stat().st_size == status.st_size
    return path


def run_all(files, out, evaluator=None, **options):
    return relabel_with(Relabel(files, out, CONFIG, **options), evaluator or StandIn())


def half_done_by_the_second_release(folder):
    """Part 0 of 2 has finished a.psv and the second piece of b.psv. It needs `small_pieces`."""
    shutil.copytree(DATA / "formats" / "relabel-1", folder, dirs_exist_ok=True)
    mark = json.loads((folder / "out/.relabel/a.psv/mark.json").read_text())
    for name, role in (("a.psv", "source"), ("b.psv", "source"), ("out/a.psv", "output")):
        os.utime(folder / name, ns=(0, mark[role]["modified_ns"]))
    return [folder / "a.psv", folder / "b.psv"]


class Constant(StandIn):
    """Gives every position one value."""

    def __init__(self, value):
        super().__init__()
        self.value = value

    def evaluate(self, leaves, rows):
        super().evaluate(leaves, rows)
        leaves.values[:rows] = self.value
