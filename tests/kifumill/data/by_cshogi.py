"""Teacher files read plainly with cshogi, as the oracle for `convert` and `shuffle`."""

import json
import struct
from typing import NamedTuple

import cshogi
import numpy as np
from typer.testing import CliRunner

from kifumill.cli import app


class Seen(NamedTuple):
    sfen: str
    """Without the move number."""
    move: str
    score: int
    winner: int
    visits: dict | None = None
    ply: int | None = None


def sfen_of(board):
    return board.sfen().rsplit(" ", 1)[0]


def usi(move):
    return cshogi.move_to_usi(move) if move else ""


def positions_in(path):
    """Of an hcpe3, only those that dlshogi trains on."""
    if path.suffix == ".hcpe3":
        return [each for game in games_in(path) for each in game if each.visits]
    board, seen = cshogi.Board(), []
    if path.suffix == ".hcpe":
        for hcp, score, move, winner, _ in np.fromfile(path, cshogi.HuffmanCodedPosAndEval):
            board.set_hcp(hcp.copy())
            seen.append(Seen(sfen_of(board), usi(move), int(score), int(winner)))
        return seen
    for packed, score, move, ply, result, _ in np.fromfile(path, cshogi.PackedSfenValue):
        board.set_psfen(packed.copy())
        winner = {0: 0, 1: 1 + board.turn, -1: 2 - board.turn}[result]
        move = usi(cshogi.move16_from_psv(move))
        seen.append(Seen(sfen_of(board), move, int(score), winner, ply=int(ply)))
    return seen


def games_in(hcpe3):
    board, games = cshogi.Board(), []
    with hcpe3.open("rb") as file:
        while header := file.read(36):
            board.set_hcp(np.frombuffer(header[:32], np.uint8).copy())
            plies, result = struct.unpack("<HBx", header[32:])
            assert result in (1, 2, 4, 9, 10, 16)
            games.append([])
            for _ in range(plies):
                move, score, candidates = struct.unpack("<HhH", file.read(6))
                visits = {
                    usi(m): n for m, n in struct.iter_unpack("<HH", file.read(4 * candidates))
                }
                games[-1].append(Seen(sfen_of(board), usi(move), score, result & 3, visits))
                board.push_move16(move)
    return games


def labels(seen):
    """What every labelled format holds."""
    return [each[:4] for each in seen]


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def counts_of(*words):
    return json.loads(command(*words, "--json").stdout)
