import struct
import tracemalloc
import zlib
from dataclasses import replace

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from kifumill_core.records import game_batch
from kifumill_core.records.exact_column import ExactColumn
from kifumill_core.records.game import Game, unsearched_game
from kifumill_core.records.game_batch import (
    GameBatchError,
    decode_game_batch,
    encode_game_batch,
    group_games,
)
from tests.delivery import SAMPLES, assert_same_games, game, games

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def sealed(*sizes, body):
    checked = struct.pack("<6I", *sizes, len(body)) + body
    return b"KMB\0" + struct.pack("<I", zlib.crc32(checked)) + checked


@st.composite
def any_game(draw):
    lengths = draw(st.lists(st.integers(0, 593), max_size=4))
    rng, plies = np.random.default_rng(draw(st.integers(0, 99))), len(lengths)
    return Game(
        id=draw(st.binary(min_size=16, max_size=16)).hex(),
        start_sfen=draw(st.text(max_size=5)),
        move_codes=rng.integers(0, 65536, plies, np.uint16),
        ending=draw(st.sampled_from(["mate", "declaration", "move_limit", "unknown"])),
        winner=draw(st.sampled_from([None, "black", "white"])),
        has_result=draw(st.booleans()),
        search_values=rng.choice([0, 1, np.nan, rng.random()], plies).astype(np.float32),
        full_search=rng.random(plies) < 0.5,
        models=rng.integers(-1, 2**31, plies, np.int32),
        policy_offsets=np.cumsum([0, *lengths], dtype=np.int32),
        policy_codes=rng.integers(0, 65536, sum(lengths), np.uint16),
        policy_weights=rng.integers(1, 65536, sum(lengths), np.uint16),
        worker=draw(st.text(max_size=5)),
        seed=draw(st.integers(0, 2**64 - 1)),
        played_out=draw(st.booleans()),
    )


@pytest.mark.slow
@seeded
@given(st.lists(any_game(), min_size=1, max_size=3))
def test_games_come_back_exactly(some):
    assert_same_games(decode_game_batch(encode_game_batch(some)), some)


def test_every_changed_byte_and_every_cut_is_noticed():
    batch = encode_game_batch([game(0)])
    for at in range(len(batch)):
        for broken in (batch[:at], batch[:at] + bytes([batch[at] ^ 1]) + batch[at + 1 :]):
            with pytest.raises(GameBatchError):
                decode_game_batch(broken)


@pytest.mark.parametrize("stated", [100, 64 << 20])
def test_a_compression_bomb_is_refused_before_it_unpacks(stated):
    bomb = sealed(1, 1, 0, 0, stated, body=zstandard.compress(bytes(64 << 20)))
    tracemalloc.start()
    with pytest.raises(GameBatchError, match="unpack"):
        decode_game_batch(bomb)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


@pytest.mark.parametrize("value", [np.inf, -0.5, 1.5])
def test_a_search_value_that_is_no_probability_is_refused(value):
    bad = replace(game(0), search_values=np.full(len(game(0)), value, np.float32))
    with pytest.raises(GameBatchError, match="search value"):
        decode_game_batch(encode_game_batch([bad]))


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(game_batch.NewerFormatError, match="upgrade"):
        decode_game_batch(sealed(3, 1, 0, 0, 0, body=b""))


def test_a_source_name_that_is_not_utf8_is_kept_readable():
    (found,) = decode_game_batch(encode_game_batch([replace(game(0), worker="a\udc8a.csa")]))
    assert found.worker == "a\\udc8a.csa"


def test_any_number_of_games_is_grouped_into_batches_that_fit():
    groups = list(group_games([game(0)] * 5000))
    assert len(groups) > 1
    assert sum(len(decode_game_batch(encode_game_batch(group))) for group in groups) == 5000


@pytest.mark.parametrize("version", [1, 2])
def test_the_sample_of_each_format_opens_whole(version):
    sample = (SAMPLES / f"batch-{version}.kmb").read_bytes()
    assert game_batch.read_header(sample).format == version
    assert_same_games(decode_game_batch(sample), games(0, 2))


def test_the_newest_format_is_written():
    assert game_batch.read_header(encode_game_batch([game(0)])).format == 2


def with_exact_score(some_game):
    exact = np.full(len(some_game), np.nan, np.float32)
    exact[-1] = 20
    return replace(some_game, exact_scores=exact)


def test_exact_scores_come_back_with_the_games_that_had_them():
    no_moves = unsearched_game("0" * 32, game(0).start_sfen, [])
    some = [game(0), with_exact_score(game(1)), no_moves, with_exact_score(game(2)), game(3)]
    assert_same_games(decode_game_batch(encode_game_batch(some)), some)


@pytest.mark.parametrize(("lengths", "entries"), [([2], 2), ([3], 2), ([3, 3], 6), ([], 0)])
def test_exact_scores_that_do_not_fit_their_games_are_refused(lengths, entries):
    with pytest.raises(ValueError, match="do not fit"):
        ExactColumn("f4", lengths, bytes(4 * entries)).unpack(np.array([3]))
