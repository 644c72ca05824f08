"""`kifumill.batches`."""

import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import kifumill
from kifumill.bench.batches import bench_batches
from kifumill_core.config.learning import LearnerSettings
from kifumill_core.records.game_batch import encode_game_batch
from kifumill_core.replay import sources
from kifumill_core.replay.samples import encode, game_samples
from kifumill_core.run.folder import RunFolder
from kifumill_core.shogi.encoding import unpack_planes
from kifumill_core.shogi.leaves import HISTORY_OFFSET
from kifumill_core.store import reader
from kifumill_core.store.frames import Kind
from kifumill_core.store.writer import GameWriter
from tests.games import random_game
from tests.learning import run_with_games, teacher_file

SAMPLES = 300


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = run_with_games(tmp_path_factory.mktemp("run"), range(15), plies=20).path
    assert sum(map(len, kifumill.read_games(path))) == SAMPLES
    return path


def values(batches):
    """Random search values tell the samples apart."""
    return [value for batch in batches for value in batch.search_value[batch.valid].tolist()]


def stored_values(run):
    return [value for game in kifumill.read_games(run) for value in game.search_values.tolist()]


@pytest.mark.parametrize("entering_king", [False, True])
def test_unshuffled_batches_hold_the_games_planes_in_order(run, entering_king):
    batch = next(kifumill.batches(run, 20, shuffle=0, entering_king=entering_king))
    game, position = next(kifumill.read_games(run)), kifumill.Position()
    assert batch.input2.shape == (20, 119 if entering_king else 57, 9, 9)
    for row, move in enumerate(game.moves):
        np.testing.assert_equal((batch.input1[row], batch.input2[row, :57]), position.features())
        assert batch.legal[row].sum() == len(position.legal_moves())
        assert batch.policy[row, batch.legal[row]].sum() == pytest.approx(1)
        position.push(move)
    assert values(kifumill.batches(run, 7, shuffle=0)) == stored_values(run)


@pytest.mark.parametrize("shuffle", [2, 50, 10_000, True])
def test_a_shuffled_pass_gives_each_sample_once_in_an_order_set_by_the_seed(run, shuffle):
    first, again, other = (
        values(kifumill.batches(run, shuffle=shuffle, seed=s)) for s in (1, 1, 2)
    )
    assert first == again != other
    assert sorted(first) == sorted(other) == sorted(stored_values(run))


def test_loaders_share_out_the_samples(run):
    shares = [values(kifumill.batches(run, loader=(index, 3), seed=index)) for index in range(3)]
    assert all(shares)
    assert sorted(value for share in shares for value in share) == sorted(stored_values(run))


@pytest.mark.parametrize(
    ("stack", "remainder", "shapes", "samples"),
    [
        (None, "keep", [(32,)] * 9 + [(12,)], 300),
        (None, "drop", [(32,)] * 9, 288),
        (None, "pad", [(32,)] * 10, 300),
        (7, "keep", [(7, 32), (2, 32), (1, 12)], 300),
        (7, "drop", [(7, 32)], 224),
        (7, "pad", [(7, 32)] * 2, 300),
        (64, "pad", [(64, 32)], 300),
    ],
)
def test_the_caller_chooses_what_becomes_of_the_remainder(run, stack, remainder, shapes, samples):
    found = list(kifumill.batches(run, 32, stack=stack, remainder=remainder))
    assert [batch.result.shape for batch in found] == shapes
    assert [batch.input1.shape for batch in found] == [(*shape, 62, 9, 9) for shape in shapes]
    assert len(values(found)) == samples
    assert all(np.allclose(batch.policy.sum(axis=-1), 1) for batch in found)


def test_a_remainder_can_be_an_error(run):
    assert len(list(kifumill.batches(run, 30, remainder="error"))) == 10
    with pytest.raises(ValueError, match="12 samples are left over"):
        list(kifumill.batches(run, 32, remainder="error"))


def test_mirroring_flips_about_half_of_the_boards(run):
    plain, mixed = (next(kifumill.batches(run, 200, shuffle=0, mirror=m)) for m in (False, True))
    flipped = (mixed.input1 != plain.input1).any(axis=(1, 2, 3))
    assert 70 < flipped.sum() < 130
    np.testing.assert_array_equal(mixed.input1[flipped], plain.input1[flipped, :, ::-1])


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 1.5},
        {"stack": True},
        {"remainder": "wrap"},
        {"shuffle": -1},
        {"loader": (2, 2)},
        {"loader": 1},
        {"newest": 0},
        {"value_horizon": -1},
        {"search_value_share": "all"},
    ],
)
def test_a_bad_argument_is_refused_at_the_call(run, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        kifumill.batches(run, **options)


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("newest", [1, 95, 345, 10**6])
def test_the_newest_samples_are_counted_across_runs_and_loaders(run, tmp_path, newest, count):
    writer = GameWriter(RunFolder.create(tmp_path))
    capped = [
        replace(random_game(n, 30), full_search=np.arange(30) % 3 == 0) for n in range(20, 29)
    ]
    for game in capped:
        writer.append([game])
    stored = stored_values(run) + [v for game in capped for v in game.search_values[::3].tolist()]
    shares = [
        values(kifumill.batches([run, tmp_path], newest=newest, loader=(index, count)))
        for index in range(count)
    ]
    assert sorted(value for share in shares for value in share) == sorted(stored[-newest:])


def test_a_loader_decodes_only_the_batches_that_hold_its_share(tmp_path, monkeypatch):
    writer, game, decoded = GameWriter(RunFolder.create(tmp_path)), random_game(0, 50), []
    writer.append([game])
    with writer._log.transaction():
        for _ in range(399):
            writer._log.add(Kind.GAMES, encode_game_batch([game]))
    decode = reader.decode_game_columns
    monkeypatch.setattr(reader, "decode_game_columns", lambda *it: decoded.append(1) or decode(*it))
    for index in (0, 7):
        decoded.clear()
        assert 1800 < len(values(kifumill.batches(tmp_path, 512, loader=(index, 8)))) < 3300
        assert 0 < len(decoded) < 90


def test_the_value_is_the_learners_target(run):
    games = list(kifumill.read_games(run))
    samples = game_samples(games, LearnerSettings().value_horizon)
    wanted = encode(samples, np.zeros(SAMPLES, np.bool_)).value_targets(0.8)
    valued = next(kifumill.batches(run, SAMPLES, shuffle=0, value_target=True))
    np.testing.assert_array_equal(valued.value, wanted)
    without = next(kifumill.batches(run, SAMPLES, shuffle=0))
    assert without.value is None
    np.testing.assert_equal(valued._asdict(), without._asdict() | {"value": wanted})
    plain = next(
        kifumill.batches(run, SAMPLES, value_target=True, value_horizon=0, search_value_share=1)
    )
    np.testing.assert_array_equal(plain.value, plain.search_value)


@pytest.mark.parametrize("extension", ["hcpe", "psv", "hcpe3"])
def test_a_teacher_file_gives_what_its_games_do_and_mixes_with_a_run(run, tmp_path, extension):
    path = teacher_file(tmp_path / f"a.{extension}", list(kifumill.read_games(run)))
    ours, theirs = (next(kifumill.batches(each, SAMPLES, shuffle=0)) for each in (run, path))
    np.testing.assert_equal((theirs.input1, theirs.input2, theirs.legal), (*ours[:2], ours.legal))
    np.testing.assert_allclose(theirs.search_value, ours.search_value, atol=1e-3)
    both = [values(kifumill.batches([path, run], loader=(index, 3))) for index in range(3)]
    assert sorted(np.concatenate(both)) == sorted([*ours.search_value, *theirs.search_value])
    assert values(kifumill.batches(path, newest=70, shuffle=0)) == list(theirs.search_value[-70:])


def test_an_empty_run_yields_nothing(tmp_path):
    assert list(kifumill.batches(RunFolder.create(tmp_path).path, remainder="pad")) == []


@pytest.mark.slow
def test_memory_does_not_grow_with_the_run(tmp_path):
    games, writer = [random_game(seed) for seed in range(8)], GameWriter(RunFolder.create(tmp_path))
    peaks = []
    for copies in (1, 3, 36):  # the first pass also loads the kernels
        for _ in range(copies):
            writer.append(games)
        tracemalloc.start()
        sum(1 for _ in kifumill.batches(tmp_path, 16, shuffle=500))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


@pytest.mark.slow
def test_only_the_core_package_is_loaded(run):
    script = (
        "import sys, kifumill; next(kifumill.batches(sys.argv[1])); "
        "print(sorted({'trainer', 'generator', 'chainer', 'onnx', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, run], text=True) == "[]\n"


def test_arrays_that_are_kept_stay_as_they_were_and_those_changed_do_no_harm(run):
    def a_pass():
        return kifumill.batches(run, 7, mirror=True, value_target=True)

    copies = []
    for batch in a_pass():
        copies.append([array.copy() for array in batch])
        for array in batch:
            array[...] = 1
    np.testing.assert_equal([list(batch) for batch in a_pass()], copies)


@pytest.mark.parametrize("entering_king", [False, True])
def test_mirrored_samples_are_those_that_the_learner_sees(run, entering_king):
    plain, mixed = (
        next(kifumill.batches(run, SAMPLES, shuffle=0, mirror=mirror, entering_king=entering_king))
        for mirror in (False, True)
    )
    mirrored = (plain.input1 != mixed.input1).any(axis=(1, 2, 3))
    wanted = encode(game_samples(list(kifumill.read_games(run))), mirrored)
    planes = np.empty_like(mixed.input1), np.empty_like(mixed.input2)
    unpack_planes(wanted.features, *planes)
    history = wanted.features[:, HISTORY_OFFSET:].view(np.uint16)
    found = mixed.input1, mixed.input2, mixed.policy, mixed.legal, mixed.history
    np.testing.assert_equal(found, (*planes, wanted.policy(), wanted.legal(), history))


def test_loaders_that_see_a_run_grow_give_no_sample_twice(tmp_path):
    writer = GameWriter(RunFolder.create(tmp_path))
    writer.append([random_game(seed, 10) for seed in range(6)])
    writer.append([random_game(seed, 10) for seed in range(6, 12)])
    early = values(kifumill.batches(tmp_path, newest=75, loader=(0, 2)))
    writer.append([random_game(12, 30)])
    late = values(kifumill.batches(tmp_path, newest=75, loader=(1, 2)))
    assert not set(early) & set(late)
    assert set(stored_values(tmp_path)[-75:-30]) <= {*early, *late}


def test_the_benchmark_counts_a_whole_pass(run):
    assert bench_batches(run, "", 0, 32).samples == SAMPLES
    assert bench_batches(None, ".hcpe3", 1, 512).samples > 5000


@pytest.mark.parametrize("count", [1, 3])
def test_games_of_one_move_come_in_the_same_order_however_many_are_read_at_once(
    tmp_path, monkeypatch, count
):
    path = teacher_file(tmp_path / "a.hcpe3", [random_game(seed, 1) for seed in range(50)] * 13)

    def a_pass():
        return values(kifumill.batches(path, shuffle=200, newest=600, loader=(0, count)))

    together = a_pass()
    monkeypatch.setattr(sources, "_READ_AHEAD", 1)
    assert a_pass() == together and 400 < count * len(together) < 800
