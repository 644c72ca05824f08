"""Games with every kind of start and ending, and short ways to put them through a conversion."""

import json
import math
import struct
from dataclasses import replace
from pathlib import Path

import cshogi
import numpy as np
import pytest

from kifumill.data.imports.job import Importer, find_sources
from kifumill_core.formats.imported import NO_SKIP
from kifumill_core.formats.teacher.hcpe3 import HCPE3_FORMAT, write_hcpe3
from kifumill_core.formats.teacher.positions import HCPE, PSV, write_hcpe, write_psv
from kifumill_core.formats.text.csa.writer import write_csa
from kifumill_core.run.folder import RunFolder
from kifumill_core.shogi.notation import START_SFEN, move_from_usi
from kifumill_core.shogi.sfen import parse_sfen
from kifumill_core.store.reader import read_games
from kifumill_core.store.writer import GameWriter
from tests.games import random_game

PUBLIC_DATA = Path(__file__).parents[4] / "shared" / "data"
needs_public_data = pytest.mark.skipif(
    not PUBLIC_DATA.is_dir(), reason="the public test data is not in ../shared"
)
SIX_PIECE_HANDICAP = "2sgkgs2/9/ppppppppp/9/9/9/PPPPPPPPP/1B5R1/LNSGKGSNL w - 1"
MATE_IN_ONE = "4k4/9/4P4/9/9/9/9/9/4K4 b G2r2b3g4s4n4l17p 1"


def scripted_game(sfen, moves, ending, winner, seed=0):
    codes = np.array([move_from_usi(move) for move in moves.split()], np.uint16)
    plies = len(codes)
    return replace(
        random_game(seed, max_plies=1),
        start_sfen=sfen,
        move_codes=codes,
        ending=ending,
        winner=winner,
        search_values=np.full(plies, 0.25, np.float32),
        full_search=np.ones(plies, np.bool_),
        models=np.zeros(plies, np.int32),
        policy_offsets=np.arange(plies + 1, dtype=np.int32),
        policy_codes=codes,
        policy_weights=np.ones(plies, np.uint16),
    )


def games_of_every_ending():
    """All with a full set of pieces."""
    chase = "8k/9/9/9/9/9/9/9/K6R1 b r2b4g4s4n4l18p 1"
    flight = "8k/9/9/9/9/9/9/9/K7R w r2b4g4s4n4l18p 1"
    entered = "+R+R+B+BKGGGG/SSSS5/9/9/9/9/9/9/4k4 w 4N4L18P 1"
    roots = (Path(__file__).parents[2] / "data" / "positions.sfen").read_text().splitlines()
    return [
        *(random_game(seed, max_plies=150) for seed in range(6)),
        *(
            random_game(seed, 30, " ".join(roots[seed].split()[:3]))
            for seed in range(40, 4000, 500)
        ),
        scripted_game(START_SFEN, "5i5h 5a5b 5h5i 5b5a " * 3, "repetition", None, 11),
        scripted_game(chase, "2i1i 1a2a 1i2i 2a1a " * 3, "perpetual_check", "white", 12),
        scripted_game(flight, "1a2a 1i2i 2a1a 2i1i " * 3, "perpetual_check", "white", 13),
        scripted_game(entered, "5i5h 5a5b 5h5i", "declaration", "black", 14),
        scripted_game(MATE_IN_ONE, "G*5b", "mate", "black", 15),
        scripted_game(START_SFEN, "7g7f 3c3d", "move_limit", None, 16),
        scripted_game(START_SFEN, "7g7f 3c3d 8h2b+", "resign", "black", 17),
    ]


def run_with(folder, games):
    run = RunFolder.create(folder)
    GameWriter(run).append(games)
    return run


def import_into(folder, *paths, score_scale=None):
    """The report, and all the games that the run then holds."""
    run = RunFolder.create(folder)
    report = Importer(run, score_scale=score_scale).add_files(find_sources(paths))
    return report, list(read_games(run))


def story(game):
    return game.start_sfen, game.moves, game.ending, game.winner, game.has_result


def imported(folder, name, content):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return import_into(folder / "run", path)


def as_bytes(write, games):
    return b"".join(write(game, parse_sfen(game.start_sfen)) for game in games)


def read_hcpe3(file):
    return HCPE3_FORMAT.read(file, HCPE3_FORMAT.scale, NO_SKIP)


def hcp(sfen):
    packed = np.empty(1, cshogi.HuffmanCodedPos)
    cshogi.Board(sfen).to_hcp(packed)
    return packed.tobytes()


def hcpe(move, score=0, result=1, sfen=START_SFEN):
    return hcp(sfen) + struct.pack("<hHBx", score, move_from_usi(move), result)


def hcpe3(*plies, result=1):
    """Each ply is a move and its visits."""
    data = hcp(START_SFEN) + struct.pack("<HBB", len(plies), result, 0)
    for move, visits in plies:
        data += struct.pack("<HhH", move_from_usi(move), 0, len(visits))
        data += b"".join(struct.pack("<HH", move_from_usi(m), n) for m, n in visits.items())
    return data


def pack(game, scores=None):
    """A game as YaneuraOu's scripts write it."""
    number = struct.pack("<H", int(game.start_sfen.split()[3]))
    data = b"\1" if game.start_sfen == START_SFEN else b"\0" + hcp(game.start_sfen) + number
    for code, score in zip(game.move_codes, scores or [50] * len(game), strict=True):
        data += struct.pack("<Hh", code, score)
    result = [None, "black", "white"].index(game.winner)
    reason = {"repetition": 1, "move_limit": 2, "declaration": 10}.get(game.ending, not result)
    return data + struct.pack("<HB", result << 7 | result, reason)


BINARY_WRITERS = {
    ".hcpe3": write_hcpe3,
    ".hcpe": write_hcpe,
    ".psv": write_psv,
    ".pack": lambda game, _: pack(game),
}


def scored_file(path, scores, seed=0):
    """One game with these scores for the side to move, in the format that the path names."""
    game = replace(random_game(seed, len(scores)), ending="resign")
    game = replace(game, winner="black" if len(game) % 2 else "white")
    if path.suffix == ".pack":
        data = pack(game, scores)
    elif path.suffix == ".hcpe3":
        data = hcp(START_SFEN) + struct.pack("<HBB", len(game), 2 - len(game) % 2, 0)
        for code, score in zip(game.move_codes, scores, strict=True):
            data += struct.pack("<HhHHH", code, score, 1, code, 1)
    elif path.suffix == ".csa":
        lines = as_bytes(write_csa, [game]).decode().splitlines()
        own = (f"'** {score * (-1) ** ply}" for ply, score in enumerate(scores))
        text = "".join((next(own) if line[:3] == "'**" else line) + "\n" for line in lines)
        data = f"{text}/\n".encode()
    else:
        layout, write = (HCPE, write_hcpe) if path.suffix == ".hcpe" else (PSV, write_psv)
        records = np.frombuffer(bytearray(as_bytes(write, [game])), layout)
        records["score"] = scores
        data = records.tobytes()
    with path.open("ab") as file:
        file.write(data)
    return path


def chances(scores, scale):
    return pytest.approx([1 / (1 + math.exp(-score / scale)) for score in scores], abs=1e-6)


def stored_values(run):
    return [value for game in read_games(run) for value in game.search_values.tolist()]


def mark_as_relabelled(path, scale):
    """With the mark that release 0.2 wrote, changed to fit the file."""
    mark = json.loads((Path(__file__).parents[2] / "data/formats/relabel-mark-1.json").read_text())
    mark["recipe"]["score_scale"], mark["output"]["size"] = scale, path.stat().st_size
    (folder := path.parent / ".relabel" / path.name).mkdir(parents=True)
    (folder / "mark.json").write_text(json.dumps(mark))
