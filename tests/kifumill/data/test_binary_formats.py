"""Damage, missing moves and missing scores in hcpe3, hcpe, PSV and .pack."""

import io
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kifumill.data.imports.reading import parts_of
from kifumill_core.formats.imported import NO_SKIP, Truncation, Unread
from kifumill_core.formats.teacher import positions as teacher
from kifumill_core.formats.teacher.table import FORMATS
from kifumill_core.formats.text.kifu import Fault
from kifumill_core.records.game_batch import decode_game_batch, encode_game_batch, read_header
from kifumill_core.records.legality import check_game
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.store.reader import read_games
from kifumill_core.system.errors import KifumillError
from tests.games import random_game
from tests.kifumill.data.examples import (
    BINARY_WRITERS,
    SIX_PIECE_HANDICAP,
    as_bytes,
    games_of_every_ending,
    hcp,
    hcpe,
    imported,
    pack,
    scripted_game,
    story,
)

GAMES = [random_game(seed, 8) for seed in range(30)]
MATED = "4k4/4G4/4P4/9/9/9/9/9/4K4 w 2r2b3g4s4n4l17p 1"


def records_of(extension, games=GAMES):
    return [as_bytes(BINARY_WRITERS[extension], [game]) for game in games]


def read(extension, data):
    """The games as a run would store them, and the rest of the findings."""
    found = list(FORMATS[extension].read(io.BytesIO(data), 600, NO_SKIP))
    faults = [each for each in found if isinstance(each, Fault | Unread)]
    sound = (each for each in found if not isinstance(each, Fault | Unread))
    parts = parts_of(sound, "ab" * 32, "x")
    return [game for part in parts for game in decode_game_batch(part.batch)], faults


def with_values(game, value):
    return replace(game, search_values=np.full(len(game), value, np.float32))


def test_a_pack_gives_its_moves_scores_and_winner(tmp_path):
    data = bytes.fromhex("01 3b1e3200 150a3200 0a633200 0a093200 020100")
    _, (game,) = imported(tmp_path, "x.pack", data)
    assert story(game) == (START_SFEN, ["7g7f", "3c3d", "8h2b+", "3a2b"], "resign", "white", True)
    assert game.search_values.tolist() == pytest.approx([0.52082] * 4, abs=1e-5)
    assert game.policy(2) == {"8h2b+": 1}


def test_a_pack_keeps_every_start_and_ending():
    games = [*games_of_every_ending(), random_game(1, 9, SIX_PIECE_HANDICAP[:-1] + "37")]
    back, faults = read(".pack", b"".join(map(pack, games)))
    assert (list(map(story, back)), faults) == (list(map(story, games)), [])


@pytest.mark.parametrize("extension", [".hcpe3", ".pack"])
def test_a_file_cut_anywhere_is_truncated_and_not_damaged(extension):
    first, second = records_of(extension, [GAMES[0], random_game(1, 3, SIX_PIECE_HANDICAP)])
    for size in range(1, len(second)):
        (game,), (fault,) = read(extension, first + second[:size])
        assert (game.moves, type(fault), fault.place) == (GAMES[0].moves, Truncation, "record 2")


@pytest.mark.slow
@pytest.mark.parametrize("extension", [".hcpe3", ".pack"])
@pytest.mark.parametrize(
    "harm",
    [
        lambda rest: b"\xff" * 50 + rest[50:],
        lambda rest: rest[:5] + bytes(400) + rest[405:],
        lambda rest: rest[:9] + rest[10:],
        lambda rest: rest[:9] + bytes(len(rest) - 9),
    ],
    ids=["noise", "zeros", "a byte lost", "zeros to the end"],
)
def test_damage_fails_says_how_much_was_lost_and_a_sound_copy_adds_the_rest(
    kifumill, tmp_path, caplog, extension, harm
):
    records, path = records_of(extension), tmp_path / f"x{extension}"
    before, lost = b"".join(records[:4]), harm(b"".join(records[4:]))
    path.write_bytes(before + lost)
    for games in (4, 0):
        status, said = kifumill(f"import {path.name} --dir new")
        assert (status, f"Imported {games} games" in said) == (2, True)
        assert f"{len(lost):,} bytes were not read" in said
    assert f"record 5: the file is damaged at byte {len(before):,}" in caplog.text
    path.write_bytes(b"".join(records))
    assert kifumill(f"import {path.name} --dir new")[0] == 0
    assert [each.moves for each in read_games("new")] == [each.moves for each in GAMES]


def test_a_damaged_count_near_the_end_is_not_taken_for_truncation():
    short = [scripted_game(START_SFEN, "7g7f 3c3d", "resign", "white")] * 4
    data = bytearray(b"".join(records := records_of(".hcpe3", short)))
    data[len(records[0]) + 36 + 4] = 200  # the candidates of the second game's first move
    games, (damage,) = read(".hcpe3", data)
    assert (len(games), damage.start, damage.size) == (1, len(records[0]), None)


@pytest.mark.parametrize("bad", [0, 1, 2])
def test_one_unreadable_start_costs_only_its_game(bad):
    records = records_of(".hcpe3", GAMES[:3])
    records[bad] = b"\xff" * 32 + records[bad][32:]
    games, faults = read(".hcpe3", b"".join(records))
    assert (len(games), faults) == (2, [(f"record {bad + 1}", "these bytes are no position")])


def test_a_stretch_of_damage_in_psv_is_named_once_and_fails(kifumill, tmp_path, caplog):
    data = bytearray(b"".join(records_of(".psv")))
    data[4000:6000] = bytes(2000)
    (tmp_path / "x.psv").write_bytes(data)
    status, said = kifumill("import x.psv --dir new")
    assert (status, "Imported 190 games" in said, "2,000 bytes were" in said) == (2, True, True)
    assert len(caplog.messages) == 1 and "record 101: the file is damaged" in caplog.text


@pytest.mark.parametrize("extension", BINARY_WRITERS)
def test_a_file_of_zeros_is_refused_without_being_read(kifumill, tmp_path, caplog, extension):
    with (tmp_path / f"x{extension}").open("wb") as file:
        file.truncate(1 << 40)  # sparse
    assert kifumill(f"import x{extension} --dir new")[0] == 2
    assert len(caplog.messages) == 1 and "bytes that are all zero" in caplog.text


@pytest.mark.slow
@settings(max_examples=120, deadline=None)
@given(
    extension=st.sampled_from(list(BINARY_WRITERS)),
    place=st.floats(0, 1),
    cut=st.integers(0, 60),
    noise=st.binary(max_size=8),
)
def test_any_damage_gives_only_legal_games_and_keeps_those_before_it(extension, place, cut, noise):
    records = records_of(extension, GAMES[:4])
    whole, first = b"".join(records), len(records[0])
    at = first + int(place * (len(whole) - first))
    data = whole[:at] + noise + whole[at + cut :]
    try:
        games, _ = read(extension, data)
    except KifumillError as error:
        assert "so none is used" in str(error)
        return
    for game in games:
        check_game(game)
    assert [move for game in games for move in game.moves][:8] == GAMES[0].moves


def test_positions_in_bulk_are_stored_as_their_games_would_be(tmp_path):
    _, games = imported(tmp_path, "x.psv", as_bytes(teacher.write_psv, games_of_every_ending()))
    assert {game.ending for game in games} == {"unknown", "mate"}
    assert len({game.id for game in games}) == len(games)
    for game in games:
        check_game(game)
        assert (game.policy(0), game.models.tolist()) == ({game.moves[0]: 1}, [-1])
        assert (game.worker, game.settings, game.full_search.all()) == ("x.psv", "{}", True)
    assert list(map(story, decode_game_batch(encode_game_batch(games)))) == list(map(story, games))


def test_psv_comes_back_from_a_run_byte_for_byte_with_its_move_numbers(kifumill, tmp_path):
    records = np.frombuffer(bytearray().join(records_of(".psv")), teacher.PSV)
    records["ply"] = np.random.default_rng(1).integers(1, 1 << 16, len(records))
    records["move"][::3] = 0
    records["score"][5] = 0
    (tmp_path / "x.psv").write_bytes(records.tobytes())
    assert "80 positions with no move" in kifumill("import x.psv --dir new --score-scale 600")[1]
    kifumill("export new y.bin --score-scale 600")
    assert (tmp_path / "y.bin").read_bytes() == records.tobytes()


def test_a_position_without_a_move_is_stored_verified_and_exported_as_such(kifumill, tmp_path):
    no_move = hcp(START_SFEN) + bytes.fromhex("6400 0000 0200")
    resigned = hcp(START_SFEN) + bytes.fromhex("6400 0201 0200")
    mated = hcp(MATED) + no_move[32:]
    (tmp_path / "x.hcpe").write_bytes(no_move + resigned + mated + hcpe("7g7f", 5))
    assert "Skipped 1 bad record" in kifumill("import x.hcpe --dir new")[1]
    game, also, ordinary = read_games("new")
    assert (game.is_value_only, also.is_value_only, ordinary.is_value_only) == (True, True, False)
    assert (len(game), game.moves, game.policy(0), game.winner) == (1, [], {}, "white")
    assert game.search_values[0] == pytest.approx(0.533, abs=1e-3)
    assert read_header(encode_game_batch([game])).format == 2
    assert kifumill("verify new")[0] == 0
    assert "2 games written with a move of 0" in kifumill("export new y.hcpe")[1]
    assert (tmp_path / "y.hcpe").read_bytes()[:76] == no_move * 2
    for name in ("y.hcpe3", "y.csa", "y.sfen"):
        assert "2 games left out: they have no move" in kifumill(f"export new {name}")[1]
    for wrong in (
        replace(game, start_sfen=MATED),
        replace(game, ending="resign"),
        replace(ordinary, move_codes=game.move_codes),
        replace(GAMES[0], move_codes=np.zeros(8, np.uint16)),
    ):
        with pytest.raises(KifumillError):
            check_game(wrong)


@pytest.mark.parametrize("extension", ["hcpe3", "hcpe", "psv", "csa"])
def test_a_game_without_values_and_a_level_game_both_come_back_as_they_were(tmp_path, extension):
    from kifumill_core.formats.text.csa.writer import write_csa

    games = [with_values(GAMES[0], np.nan), with_values(GAMES[1], 0.5), GAMES[2]]
    write = BINARY_WRITERS.get(f".{extension}", lambda *game: write_csa(*game) + b"/\n")
    _, back = imported(tmp_path, f"x.{extension}", as_bytes(write, games))
    values = [np.concatenate([game.search_values for game in each]) for each in (back, games)]
    np.testing.assert_allclose(*values, atol=4.2e-4)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.pack", pack(GAMES[0], [0] * 8)),
        ("x.hcpe", hcpe("7g7f") + hcpe("2g2f")),
        ("x.csa", "PI\n+\n+7776FU\n'** 0\n-3334FU\n'** 0\n%TORYO"),
    ],
)
def test_scores_that_are_all_zero_are_no_values(tmp_path, name, content):
    _, games = imported(tmp_path, name, content)
    assert games and all(np.isnan(game.search_values).all() for game in games)


def test_a_scoreless_game_is_seen_whole_wherever_a_chunk_ends(monkeypatch):
    monkeypatch.setattr("kifumill_core.formats.teacher.records.MAX_GAMES", 13)
    games = [with_values(game, np.nan if n % 2 else 0.7) for n, game in enumerate(GAMES)]
    games[2].search_values[3:6] = 0.5
    back, _ = read(".psv", b"".join(records_of(".psv", games)))
    expected = np.isnan(np.concatenate([game.search_values for game in games]))
    assert [np.isnan(game.search_values[0]) for game in back] == expected.tolist()


def test_hcp_holds_the_trained_positions_even_of_a_game_without_a_result(kifumill, tmp_path):
    (tmp_path / "x.sfen").write_text("startpos moves 7g7f 3c3d")
    kifumill("import x.sfen --dir new")
    assert kifumill("export new x.hcp") == (0, "Exported 1 game (2 positions) to x.hcp.\n")
    after = "lnsgkgsnl/1r5b1/ppppppppp/9/9/2P6/PP1PPPPPP/1B5R1/LNSGKGSNL w - 2"
    assert (tmp_path / "x.hcp").read_bytes() == hcp(START_SFEN) + hcp(after)
