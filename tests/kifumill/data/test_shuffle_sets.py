"""Shuffles that convert, merge repeated positions, and split off a validation set."""

import json
import math
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from kifumill.data.convert.job import convert
from kifumill.data.positions import blocks, buckets, work_folder
from kifumill.data.positions.request import Request
from kifumill.data.shuffle import averaging, kernels
from kifumill.data.shuffle import job as shuffling
from kifumill.data.shuffle.job import Shuffle, shuffle
from kifumill.data.shuffle.state import STATE_FORMAT, State
from kifumill_core.formats.scores import SCALE
from kifumill_core.formats.teacher.positions import HCPE, PSV
from kifumill_core.formats.teacher.scale_marks import marked_scale
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.versioned_json import read_stored
from tests.cases import CASES
from tests.games import random_game
from tests.kifumill.data.by_cshogi import counts_of, labels, positions_in
from tests.kifumill.data.examples import BINARY_WRITERS, as_bytes, hcpe

WINNERS = "black", "white", None
GAMES = [
    replace(game, winner=WINNERS[seed % 3], ending="unknown", full_search=np.ones(len(game), bool))
    for seed in range(60)
    for game in [random_game(seed, 30)]
]


def written(path, games=GAMES):
    path.write_bytes(as_bytes(BINARY_WRITERS[path.suffix], games))
    return path


@pytest.fixture
def small(monkeypatch):
    """Blocks, chunks and buckets as a large job has many of."""
    monkeypatch.setattr(blocks, "BLOCK_POSITIONS", 200)
    monkeypatch.setattr(buckets, "BLOCK_POSITIONS", 100)
    monkeypatch.setattr(averaging, "_LEAST_PENDING", 10)
    monkeypatch.setattr(shuffling, "count_buckets", lambda *_, **__: 3)


@pytest.mark.parametrize("target", [".hcpe3", ".psv"])
def test_files_of_every_format_shuffle_into_what_convert_makes_of_them(tmp_path, small, target):
    files = [written(tmp_path / f"a{extension}", GAMES[:9]) for extension in BINARY_WRITERS]
    convert(Request(files, plain := tmp_path / f"plain{target}", score_scale=465))
    shuffle(job := Shuffle(files, tmp_path / f"b{target}", score_scale=465, split=2))
    pieces = [positions_in(piece) for piece in job.pieces()]
    assert len(pieces[0]) == len(pieces[1]) and pieces[0] != positions_in(plain)[::2]
    assert sorted(map(repr, pieces[0] + pieces[1])) == sorted(map(repr, positions_in(plain)))
    assert marked_scale(job.pieces()[1]) == 465


def test_unique_keeps_the_policy_of_the_first_record(tmp_path, small):
    shuffle(
        Shuffle([file := written(tmp_path / "a.hcpe3")], out := tmp_path / "b.hcpe3", unique=True)
    )
    firsts = {each.sfen: each for each in reversed(positions_in(file))}
    assert sorted(map(repr, positions_in(out))) == sorted(map(repr, firsts.values()))


@pytest.mark.parametrize(
    ("source", "target"), [(".hcpe3", ".hcpe3"), (".hcpe", ".hcpe3"), (".psv", ".psv")]
)
def test_average_gives_each_position_the_means_of_its_records(tmp_path, small, source, target):
    again = [
        replace(game, search_values=game.search_values**2, winner="white") for game in GAMES[:7]
    ]
    file, out = written(tmp_path / f"a{source}", GAMES + again), tmp_path / f"b{target}"
    counts, groups = counts_of("shuffle", file, "--out", out, "--average"), defaultdict(list)
    for each in positions_in(file):
        groups[each.sfen].append(each)
    assert (counts["written"], counts["merged"]) == (len(groups), counts["read"] - len(groups))
    scale = 600 if source == ".psv" else SCALE
    for merged in positions_in(out):
        group, shares = groups.pop(merged.sfen), Counter()
        if len(group) == 1:
            assert merged[:4] == group[0][:4] and group[0].visits in (None, merged.visits)
            continue
        value = np.mean([1 / (1 + math.exp(-each.score / scale)) for each in group])
        assert merged.score == pytest.approx(scale * math.log(value / (1 - value)), abs=0.501)
        wins = Counter(each.winner for each in group)
        assert merged.winner == (0 if wins[1] == wins[2] else 1 if wins[1] > wins[2] else 2)
        for visits in (each.visits or {each.move: 1} for each in group):
            shares.update({m: n / sum(visits.values()) / len(group) for m, n in visits.items()})
        assert shares[merged.move] == pytest.approx(max(shares.values()), rel=1e-5)
        if merged.visits:
            ours = {
                move: merged.visits.get(move, 0) / 65535 for move in shares | Counter(merged.visits)
            }
            assert ours == pytest.approx(dict(shares), abs=2e-5)


@pytest.mark.parametrize(
    ("scores", "mean"),
    [
        ([31_990, 30_000], 31_990),
        ([-30_000, 30_000], 0),
        ([30_000, 0], 831),
        ([29_000] * 3, 29_000),
    ],
)
def test_average_keeps_mates_and_large_scores(tmp_path, scores, mean):
    records = [
        hcpe(move, score) for move, score in zip(["7g7f", "2g2f", "1g1f"], scores, strict=False)
    ]
    (file := tmp_path / "a.hcpe").write_bytes(b"".join(records))
    shuffle(Shuffle([file], out := tmp_path / "b.hcpe", average=True))
    assert [(each.score, each.move) for each in positions_in(out)] == [(mean, "7g7f")]


@pytest.mark.slow
@pytest.mark.parametrize("source", [".hcpe3", ".hcpe", ".psv", "gaps"])
def test_validation_takes_whole_games_but_for_the_positions_that_others_have(
    tmp_path, small, source
):
    file = written(tmp_path / f"a{'.psv' if source == 'gaps' else source}")
    games = [positions_in(written(tmp_path / f"one{file.suffix}", [game])) for game in GAMES]
    if source == "gaps":  # as a filtered and relabelled file is
        records = np.fromfile(file, PSV)
        records["move"] = 0
        records[records["ply"] % 3 != 0].tofile(file)
        games = [[each._replace(move="") for each in game if each.ply % 3] for game in games]
    words = "shuffle", file, "--out", (out := tmp_path / "b.psv"), "--validation", 0.3, "--seed", 1
    counts, train = counts_of(*words), positions_in(out)
    held_out = positions_in(tmp_path / "b-validation.psv")
    assert sorted(labels(train + held_out)) == sorted(labels(positions_in(file)))
    sfens = {each.sfen for each in held_out}
    chosen = [game for game in games if game[-1].sfen in sfens]
    others = {each.sfen for game in games if game not in chosen for each in game}
    expected = [each for game in chosen for each in game if each.sfen not in others]
    assert sorted(labels(held_out)) == sorted(labels(expected))
    assert not sfens & {each.sfen for each in train}
    assert 9 <= len(chosen) <= 27 and counts["validation"] == len(held_out)


@pytest.mark.parametrize("name", ["a.psv", "a.hcpe3"])
def test_validation_finds_games_in_records_that_are_far_apart_or_games_of_one_move(tmp_path, name):
    """Neighbours are nine plies apart, as quiescence leaves can be."""
    records = np.fromfile(written(file := tmp_path / "whole.psv", GAMES[:30]), PSV)
    records[np.isin(records["ply"], (21, 30))].tofile(file)
    convert(Request([file], source := tmp_path / name))
    shuffle(job := Shuffle([source], tmp_path / "b.psv", validation=0.5, seed=1))
    held_out = {each.sfen for each in positions_in(job.outputs()[1])}
    games = np.reshape([each.sfen in held_out for each in positions_in(file)], (30, 2))
    assert (games[:, 0] == games[:, 1]).all() and 5 < games[:, 0].sum() < 25


def test_validation_of_a_shuffled_file_keeps_its_share_though_each_position_comes_thrice(tmp_path):
    records = np.tile(np.fromfile(written(file := tmp_path / "a.hcpe"), HCPE), 3)
    records = records[np.tile(np.arange(len(records) // 3) % 30 > 12, 3)]
    np.random.default_rng(0).permutation(records).tofile(file)
    outcome = shuffle(job := Shuffle([file], tmp_path / "b.hcpe", validation=0.2, seed=0))
    train, held_out = ({each.sfen for each in positions_in(path)} for path in job.outputs())
    assert not train & held_out and 0.15 < outcome.counts["validation"] / outcome.read < 0.25


def test_a_validation_file_is_replaced_or_removed_only_if_it_is_this_shuffles(tmp_path):
    job = Shuffle([written(tmp_path / "a.psv", GAMES[:9])], tmp_path / "b.psv", validation=0.5)
    (path := job.outputs()[1]).write_bytes(b"mine")
    with pytest.raises(KifumillError, match=r"b-validation.psv is named like"):
        shuffle(job)
    shuffle(replace(job, validation=None, split=2))
    assert path.read_bytes() == b"mine"
    path.unlink()
    shuffle(job)
    shuffle(job)
    with pytest.raises(KifumillError, match="from a shuffle of other inputs"):
        shuffle(replace(job, files=[written(tmp_path / "c.psv", GAMES[:1])]))
    shuffle(replace(job, validation=None))
    assert [each.name for each in tmp_path.glob("b*")] == ["b.psv"]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("average", [False, True])
def test_a_shuffle_that_is_killed_again_and_again_ends_as_a_whole_one(
    tmp_path, monkeypatch, request, average
):
    files = [written(tmp_path / name, GAMES[:14]) for name in ("a.hcpe3", "a.hcpe")]
    job = Shuffle(files, tmp_path / "b.hcpe3", average=average, validation=0.3, seed=1)
    whole = shuffle(unbroken := replace(job, out=tmp_path / "whole.hcpe3"))
    request.getfixturevalue("small")
    monkeypatch.setattr(work_folder, "SAVE_SECONDS", 0)
    save, saves, resumed = work_folder.WorkFolder.save, [], None

    def dying(*arguments):
        saves.append(1)
        if len(saves) % 3 == 0:
            raise Killed
        save(*arguments)

    monkeypatch.setattr(work_folder.WorkFolder, "save", dying)
    while resumed is None:
        assert len(saves) < 90
        with suppress(Killed):
            resumed = shuffle(job)
    assert len(saves) > 20 and +resumed.counts == +whole.counts and whole.counts["validation"]
    for ours, theirs in zip(job.outputs(), unbroken.outputs(), strict=True):
        assert ours.read_bytes() == theirs.read_bytes()


def test_a_shuffle_goes_on_from_a_state_of_format_1(tmp_path, monkeypatch, small, caplog):
    files = [written(tmp_path / name, GAMES[:10]) for name in ("a.psv", "b.psv")]
    job = Shuffle(files, tmp_path / "c.psv", max_score=900, seed=1)
    whole, draw = shuffle(replace(job, out=tmp_path / "whole.psv")), kernels.draw_keys
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(work_folder, "SAVE_SECONDS", 0)
        patch.setattr(kernels, "draw_keys", lambda *a: 1 / 0 if a[1] > 400 else draw(*a))
        shuffle(job)
    state = json.loads((path := tmp_path / ".c.psv.shuffle/state.json").read_text())
    old = json.loads((CASES.parent / "formats/shuffle-1-origins.json").read_text())
    fates = [sum(state["bucket_entries"]), 0, state["counts"]["beyond_score"], 0, 0, 0, 0]
    path.write_text(json.dumps({key: state[key] for key in old} | {"format": 1, "fates": fates}))
    assert +shuffle(job).counts == +whole.counts and "afresh" not in caplog.text
    assert job.out.read_bytes() == (tmp_path / "whole.psv").read_bytes()


def test_the_state_of_format_2_is_read():
    state = read_stored(CASES.parent / "formats/shuffle-2.json", State, STATE_FORMAT)
    assert (state.place.source, state.piece_bytes, state.census.bucket_marks) == (1, [92, 46], [1])
