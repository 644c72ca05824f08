"""hcpe3 read in bulk gives what importing its games one by one does."""

import random
import struct

import numpy as np
import pytest

from kifumill_core.formats.imported import ImportedGame
from kifumill_core.formats.teacher.hcpe3 import HCPE3_FORMAT, write_hcpe3
from kifumill_core.replay.samples import game_samples
from kifumill_core.replay.teacher_files import open_teacher_files
from kifumill_core.shogi.notation import START_SFEN
from tests.games import random_game
from tests.kifumill.data.examples import (
    SIX_PIECE_HANDICAP,
    as_bytes,
    games_of_every_ending,
    hcpe3,
    scripted_game,
)

HANDICAP_DECLARATION = "4K4/9/9/9/9/9/9/+p+p+p+p+p+p3/+r+b+s+sk4 b 2G 1"


@pytest.fixture(scope="module")
def records():
    games = [*games_of_every_ending(), *(random_game(seed, 1) for seed in range(20, 26))]
    return [as_bytes(write_hcpe3, [game]) for game in games]


def with_result(record, result):
    return record[:34] + bytes([result]) + record[35:]


def assert_read_as_imported(path, records, horizon):
    path.write_bytes(b"".join(records))
    (file,) = open_teacher_files([path])
    games = [
        found.game()
        for record in records
        for found in HCPE3_FORMAT.examine(record, "", HCPE3_FORMAT.scale)
        if isinstance(found, ImportedGame)
    ]
    np.testing.assert_equal(
        file.read(np.arange(file.blocks), horizon), game_samples(games, horizon)
    )
    assert (file.records_read, file.faults) == (len(records), len(records) - len(games))
    numbers = [1 + ply for game in games for ply in np.flatnonzero(game.full_search)]
    assert file.read_numbered(np.arange(file.blocks))[1].tolist() == numbers
    return len(games)


def test_sound_games_are_not_examined_one_by_one(tmp_path, records, monkeypatch):
    (path := tmp_path / "a.hcpe3").write_bytes(b"".join(records))
    monkeypatch.setitem(vars(HCPE3_FORMAT), "examine", None)
    (file,) = open_teacher_files([path])
    assert file.read(np.arange(file.blocks)).rows > 1000


@pytest.mark.parametrize("horizon", [0, 4])
def test_every_ending_under_every_claim(tmp_path, records, horizon):
    others = [
        random_game(1, 9, SIX_PIECE_HANDICAP),
        scripted_game(HANDICAP_DECLARATION, "5a5b 5i4i 5b5a", "declaration", "white"),
        scripted_game(START_SFEN, "5i5h 5a5b 5h5i 5b5a " * 4, "repetition", None),
    ]
    sound = [*records[5:], *(as_bytes(write_hcpe3, [game]) for game in others)]
    claimed = [with_result(each, code) for code in (0, 1, 2, 4, 9, 16, 20, 3) for each in sound]
    assert assert_read_as_imported(tmp_path / "a.hcpe3", claimed, horizon) == 7 * len(sound)


def test_odd_visits_and_scores(tmp_path):
    records = [
        hcpe3(("7g7f", {"7g7f": 65_535, "2g2f": 65_535, "1g1f": 1}), ("3c3d", {})),
        hcpe3(("7g7f", {"7g7f": 0}), ("3c3d", {"3c3d": 5, "5e5d": 0})),
        hcpe3(("7g7f", {"7g7f": 3, "5e5d": 1})),
        hcpe3(),
    ]
    for score in (7, -30_000, 31_999):
        records += [each[:38] + struct.pack("<h", score) + each[40:] for each in records[:2]]
    assert assert_read_as_imported(tmp_path / "a.hcpe3", records, 4) == len(records) - 2


def test_damaged_games_among_sound_ones(tmp_path, records):
    rng, damaged = random.Random(0), []
    for record in rng.choices(records[6:], k=200):
        changed, candidates = bytearray(record), int.from_bytes(record[40:42], "little")
        place = rng.choice([*range(0, 32, 4), 34, *range(36, 40), *range(42, 42 + 4 * candidates)])
        changed[place] ^= 1 << rng.randrange(8)
        damaged.append(bytes(changed))
    kept = assert_read_as_imported(tmp_path / "a.hcpe3", records + damaged, 4) - len(records)
    assert 50 < kept < 150
