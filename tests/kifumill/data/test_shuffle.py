import gzip
import json
import shutil
import tracemalloc
import zipfile
from collections import Counter
from pathlib import Path

import cshogi
import numpy as np
import pytest
from typer.testing import CliRunner

from kifumill.bench.shuffle import write_made_up_records
from kifumill.cli import app
from kifumill.data.positions import work_folder
from kifumill.data.positions.buckets import new_entries
from kifumill.data.positions.distinct import Distinct
from kifumill.data.positions.work_folder import WorkFolder
from kifumill.data.shuffle import kernels
from kifumill.data.shuffle.job import Shuffle, shuffle
from kifumill.data.shuffle.state import STATE_FORMAT, State
from kifumill_core.formats.teacher.huffman import HCP, PACKED_SFEN
from kifumill_core.formats.teacher.positions import HCPE, PSV, write_hcpe, write_psv
from kifumill_core.formats.teacher.screening import decode_sfens
from kifumill_core.shogi.sfen import parse_sfen
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import try_lock
from kifumill_core.system.versioned_json import read_stored
from tests.games import random_game

LAYOUTS = {"psv": PSV, "hcpe": HCPE}
HANDICAP = "lnsgkgsnl/9/ppppppppp/9/9/9/PPPPPPPPP/1B5R1/LNSGKGSNL w - 1"


def played(kind, seeds):
    write = write_psv if kind == "psv" else write_hcpe
    games = [random_game(seed, 150) for seed in seeds]
    games.append(random_game(seeds[0], 40, HANDICAP))
    data = b"".join(write(game, parse_sfen(game.start_sfen)) for game in games)
    return np.frombuffer(data, LAYOUTS[kind]).copy()


def records_of(path, size=40):
    return np.fromfile(path, f"V{size}").tolist()


def save(path, records):
    records.tofile(path)
    return path


def by_cshogi(kind, record):
    """The position's SFEN, whether it is in check, and whether the move captures."""
    board, position = cshogi.Board(), record["position"].copy()
    if kind == "psv":
        board.set_psfen(position)
        move = board.move_from_psv(int(record["move"]))
    else:
        board.set_hcp(position)
        move = board.move_from_move16(int(record["move"]))
    return board.sfen().rsplit(" ", 1)[0], board.is_check(), cshogi.move_cap(move) != 0


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Over four times a memory of 1 MB."""
    path = tmp_path_factory.mktemp("shuffle") / "large.psv"
    write_made_up_records(path, 110_000)
    return path


@pytest.mark.slow
def test_every_record_is_kept_whole_and_only_the_seed_decides_the_order(large, tmp_path):
    def shuffled(**options):
        shuffle(Shuffle([large], tmp_path / "out.psv", **options))
        assert [path.name for path in tmp_path.iterdir()] == ["out.psv"]
        return records_of(tmp_path / "out.psv")

    first = shuffled(seed=1, memory_mb=1)
    assert first != records_of(large) and sorted(first) == sorted(records_of(large))
    assert shuffled(seed=1) == first != shuffled(seed=2)
    assert shuffled() != shuffled()


@pytest.mark.parametrize("unique", [False, True])
def test_a_records_place_says_nothing_of_where_it_or_its_neighbour_was(large, tmp_path, unique):
    records = np.fromfile(large, PSV)
    records["score"], records["move"] = divmod(np.arange(len(records)), 1 << 16)
    job = Shuffle(
        [save(tmp_path / "a.psv", records)], tmp_path / "b.psv", unique=unique, memory_mb=1, seed=3
    )
    shuffle(job)
    out = np.fromfile(job.out, PSV)
    was = out["score"].astype(int) << 16 | out["move"]
    for other in (np.arange(len(was)), np.roll(was, 1)):
        counts, *_ = np.histogram2d(was, other, bins=20)
        chi_square = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
        assert 270 < chi_square < 470  # 361 degrees of freedom


@pytest.mark.slow
def test_each_order_of_three_records_is_as_likely(tmp_path, monkeypatch):
    monkeypatch.setattr(WorkFolder, "save", lambda *_: None)  # its fsyncs would take seconds
    file, orders = save(tmp_path / "a.psv", played("psv", [0])[:3]), Counter()
    for seed in range(300):
        shuffle(Shuffle([file], tmp_path / "b.psv", seed=seed))
        orders[(tmp_path / "b.psv").read_bytes()] += 1
    assert len(orders) == 6 and 30 <= min(orders.values()) <= max(orders.values()) <= 70


@pytest.mark.slow
@pytest.mark.parametrize("kind", LAYOUTS)
@pytest.mark.parametrize("test_kind", LAYOUTS)
def test_each_filter_drops_what_cshogi_would_and_counts_it(tmp_path, kind, test_kind):
    records, test = played(kind, [*range(12), 3, 4]), played(test_kind, [2, 50])
    excluded, kept, reasons = {by_cshogi(test_kind, each)[0] for each in test}, {}, Counter()
    for record in records:
        sfen, in_check, captures = by_cshogi(kind, record)
        applies = {
            "beyond_score": abs(record["score"]) > 1000,
            "in_check": in_check,
            "captures": captures,
            "excluded": sfen in excluded,
            "duplicates": sfen in kept,
            "written": True,
        }
        reasons[reason := next(name for name, does in applies.items() if does)] += 1
        if reason == "written":
            kept[sfen] = record.tobytes()
    words = [save(tmp_path / f"a.{kind}", records), "--out", tmp_path / f"b.{kind}", "--unique"]
    words += ["--without", save(tmp_path / f"test.{test_kind}", test), "--max-score", 1000]
    words += ["--skip-checks", "--skip-captures", "--seed", 7, "--json"]
    result = CliRunner().invoke(app, ["shuffle", *map(str, words)], catch_exceptions=False)
    assert len(reasons) == 6
    assert json.loads(result.stdout) == {"read": len(records), "damaged": 0, "seed": 7, **reasons}
    assert sorted(records_of(tmp_path / f"b.{kind}", records.itemsize)) == sorted(kept.values())


def test_a_record_with_no_move_is_no_capture(tmp_path):
    records = played("psv", [0])[:1]  # a lance stands on square 0
    records["move"] = 0
    job = Shuffle([save(tmp_path / "a.psv", records)], tmp_path / "b.psv", skip_captures=True)
    assert shuffle(job).written == 1


def test_a_position_is_the_same_whatever_the_order_of_its_hands(tmp_path):
    board, hcp = (
        cshogi.Board("lnsgkgsnl/1r5b1/1pppppppp/9/9/9/1PPPPPPPP/1B5R1/LNSGKGSNL b Pp 1"),
        np.zeros((3, 32), np.uint8),
    )
    board.to_hcp(hcp[0])
    bits = np.unpackbits(hcp[0], bitorder="little")
    hcp[1] = np.packbits([*bits[:-6], *bits[-3:], *bits[-6:-3]], bitorder="little")
    hcp[2] = np.packbits([*bits[:-3], *bits[-6:-3]], bitorder="little")
    assert [sfen.split()[2] for sfen in decode_sfens(HCP, hcp)] == ["Pp", "Pp", "2P"]
    assert hcp[0].tobytes() != hcp[1].tobytes()
    shuffle(Shuffle([save(tmp_path / "a.hcp", hcp)], tmp_path / "b.hcp", unique=True))
    assert set(records_of(tmp_path / "b.hcp", 32)) == {hcp[0].tobytes(), hcp[2].tobytes()}


def test_positions_with_equal_keys_are_still_told_apart():
    positions = played("psv", [0])["position"]
    entries = new_entries(positions[[0, 1, 2, 0, 1]], np.array([5, 5, 4, 5, 5]))
    slots, is_first = Distinct(PACKED_SFEN, entries[:1].copy()).slots(entries)
    assert (slots.tolist(), is_first.sum()) == ([0, 1, 2, 0, 1], 3)
    kernels.rank(entries, order := np.empty(5, np.int64), 7)
    kernels.settle(entries, order, 7)
    assert order.tolist() == [2, 0, 1, 3, 4]


def test_one_position_repeated_beyond_memory_stays_within_it(large, tmp_path):
    records = np.fromfile(large, PSV)
    copies = save(tmp_path / "copies.psv", np.repeat(records[5:6], 200_000))
    job = Shuffle([copies, large], tmp_path / "out.psv", unique=True, memory_mb=2, seed=0)
    shuffle(Shuffle([large], tmp_path / "plain.psv", unique=True, seed=0))
    tracemalloc.start()
    result = shuffle(job)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.written == len(np.unique(records["position"], axis=0))
    assert job.out.read_bytes() == (tmp_path / "plain.psv").read_bytes()
    assert peak < 3 << 20


def test_pieces_differ_by_one_record_at_most(large, tmp_path):
    job = Shuffle([large], tmp_path / "out.psv", split=7, memory_mb=1)
    shuffle(job)
    pieces = [records_of(tmp_path / f"out-00{number}.psv") for number in range(7)]
    assert {len(piece) for piece in pieces} == {15_714, 15_715}
    assert sorted(record for piece in pieces for record in piece) == sorted(records_of(large))


class Killed(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("step", "calls"), [("draw_keys", 9), ("gather", 14), ("replace", 0)])
def test_a_killed_shuffle_goes_on_to_the_same_result(
    large, tmp_path, monkeypatch, step, calls, packed
):
    source = tmp_path / "in.psv.gz" if packed else large
    if packed:
        source.write_bytes(gzip.compress(large.read_bytes(), 1))
    job = Shuffle([source, large], tmp_path / "out.psv", max_score=900, split=2, memory_mb=2)
    owner, seen = (Path if step == "replace" else kernels), []
    original = getattr(owner, step)

    def dying(*arguments):
        if step != "replace" or arguments[0].name == "piece-1":
            seen.append(1)
        if len(seen) > calls:
            raise Killed
        return original(*arguments)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(work_folder, "SAVE_SECONDS", 0 if step == "draw_keys" else 30)
        patch.setattr(owner, step, dying)
        shuffle(job)
    if step == "draw_keys":  # as if it had written more after its last save
        with (tmp_path / ".out.psv.shuffle/bucket-0").open("ab") as bucket:
            bucket.write(b"x" * 100)
    drawn, draw = [], kernels.draw_keys
    monkeypatch.setattr(
        kernels, "draw_keys", lambda *each: drawn.append(len(each[2])) or draw(*each)
    )
    resumed = shuffle(job)
    assert sum(drawn) == (220_000 - 9 * 4096 if step == "draw_keys" else 0)
    whole = Shuffle(job.files, tmp_path / "whole.psv", max_score=900, split=2, seed=resumed.seed)
    assert shuffle(whole) == resumed
    assert [each.read_bytes() for each in job.pieces()] == [e.read_bytes() for e in whole.pieces()]


@pytest.mark.slow
@pytest.mark.parametrize("change", ["options", "bucket"])
def test_what_cannot_be_gone_on_from_is_started_afresh(
    large, tmp_path, monkeypatch, caplog, change
):
    job = Shuffle([large], tmp_path / "out.psv", memory_mb=1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(kernels, "gather", lambda *_: 1 / 0)
        shuffle(Shuffle([large], job.out, memory_mb=1, max_score=5) if change == "options" else job)
    (tmp_path / ".out.psv.shuffle/bucket-2").write_bytes(b"")
    shuffle(job)
    assert "starts afresh" in caplog.text
    assert sorted(records_of(job.out)) == sorted(records_of(large))


def test_the_state_of_format_1_is_read():
    sample = Path(__file__).parents[2] / "data/formats/shuffle-1.json"
    state = read_stored(sample, State, STATE_FORMAT)
    assert (state.seed, state.bucket_entries, state.records_read) == (7, [3, 4], 9)


def test_damaged_and_cut_records_are_named_and_other_members_too(tmp_path, caplog):
    records = played("psv", [0])
    records["position"][[3, 9], 20:] = 255
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("README.txt", "hello")
        archive.writestr("part.bin", records.tobytes() + b"cut")
    result = shuffle(Shuffle([tmp_path / "a.zip"], tmp_path / "b.psv"))
    assert (result.counts["damaged"], result.written) == (2, len(records) - 2)
    for words in ("passed over: 1 .txt", "last 3 bytes", "record 4: these", "record 10: these"):
        assert words in caplog.text


@pytest.mark.parametrize("codec", [HCP, PACKED_SFEN], ids=["HCP", "PackedSfen"])
def test_damage_is_what_the_full_decoder_refuses(tmp_path, codec):
    kind, rng = "psv" if codec is PACKED_SFEN else "hcpe", np.random.default_rng(0)
    records = np.tile(played(kind, range(4)), 30)
    hit = np.arange(4096, len(records))
    records["position"][hit, rng.integers(32, size=len(hit))] ^= 1 << rng.integers(
        8, size=len(hit), dtype=np.uint8
    )
    records["position"][-500:] = rng.integers(256, size=(500, 32))
    sound = records[[bool(sfen) for sfen in decode_sfens(codec, records["position"])]]
    file, out = save(tmp_path / f"a.{kind}", records), tmp_path / f"b.{kind}"
    assert CliRunner().invoke(app, ["shuffle", str(file), "--out", str(out)]).exit_code == 1
    assert 4096 < len(sound) < len(records)
    assert sorted(records_of(out, records.itemsize)) == sorted(each.tobytes() for each in sound)


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ("a.psv b.txt", {}, "end the name in"),
        ("a.psv a.psv", {}, "is an input"),
        ("a.csa b.psv", {}, "turn it into one with `kifumill convert`"),
        ("a.psv b.psv", {"validation": 1}, "no share"),
        ("a.psv b.hcp", {"average": True}, "nothing to average"),
        ("a.hcpe b.hcpe", {}, "is not hcpe"),
    ],
)
def test_a_mistake_is_refused_and_leaves_nothing(tmp_path, names, options, message):
    file, out = (tmp_path / name for name in names.split())
    data = save(file, played("psv", [0])).read_bytes()
    with pytest.raises(KifumillError, match=message):
        shuffle(Shuffle([file], out, **options))
    assert list(tmp_path.iterdir()) == [file] and file.read_bytes() == data


def test_too_little_disk_or_memory_or_a_second_shuffle_is_refused_at_the_start(
    large, tmp_path, monkeypatch
):
    out = tmp_path / "out.psv"
    with pytest.raises(KifumillError, match="too little for the positions of --without: give 7"):
        shuffle(Shuffle([large], out, without=[large], memory_mb=2))
    with (
        try_lock(tmp_path / ".out.psv.lock"),
        pytest.raises(KifumillError, match="another command"),
    ):
        shuffle(Shuffle([large], out))
    usage = shutil.disk_usage(tmp_path)._replace(free=5_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(KifumillError, match=r"needs 6 MB .* 5 MB are free"):
        shuffle(Shuffle([large], out, memory_mb=1))
    assert not list(tmp_path.iterdir())


def test_an_empty_file_gives_empty_pieces(tmp_path):
    (tmp_path / "a.psv").touch()
    job = Shuffle([tmp_path / "a.psv"], tmp_path / "b.psv", split=2)
    assert shuffle(job).read == 0
    assert [piece.read_bytes() for piece in job.pieces()] == [b"", b""]
