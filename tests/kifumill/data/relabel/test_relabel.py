"""Relabelling, against what cshogi and a bare ONNX Runtime session make of the same files."""

import gzip
import json
import lzma
import struct
import subprocess
import sys

import cshogi
import numpy as np
import onnxruntime
import psutil
import pytest
from cshogi import dlshogi
from msgspec import json as typed_json

from generator.evaluators.standin import StandIn
from generator.labelling.labeller import open_models
from kifumill.bench import relabel as bench
from kifumill.data.relabel import pieces, planning
from kifumill.data.relabel.job import Relabel, relabel, relabel_with
from kifumill.data.relabel.outputs import Mark, PieceProgress
from kifumill_core.system.errors import KifumillError
from tests.cases import CASES
from tests.kifumill.data.relabel.examples import (
    CONFIG,
    DATA,
    IMPOSSIBLE,
    MATE_IN_3,
    MATED,
    SFENS,
    Failing,
    hcpe3_games,
    read_hcpe3,
    records,
    run,
    saved,
)
from tests.learning import wait_until
from tests.models import foreign_model

SCALE = 756.0864962951762


class Net:
    """A model file, and its answers with none of our code."""

    def __init__(self, path, seed):
        self.path = path
        path.write_bytes(foreign_model(seed).SerializeToString())
        self.evaluator = open_models([path.read_bytes()], CONFIG, -1)
        self._session = onnxruntime.InferenceSession(path)

    def answer(self, sfen):
        board = cshogi.Board(sfen)
        planes = np.zeros((1, 62, 9, 9), np.float32), np.zeros((1, 57, 9, 9), np.float32)
        dlshogi.make_input_features(board, planes[0][0], planes[1][0])
        logits, value = self._session.run(None, {"input1": planes[0], "input2": planes[1]})
        weights = {
            cshogi.move16(move): np.exp(logits[0, dlshogi.make_move_label(move, board.turn)])
            for move in board.legal_moves
        }
        total = sum(weights.values())
        return value.item(), {move: weight / total for move, weight in weights.items()}

    def values(self, sfens=SFENS):
        return np.array([self.answer(sfen)[0] for sfen in sfens])


@pytest.fixture(scope="module")
def nets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nets")
    return Net(folder / "a.onnx", 0), Net(folder / "b.onnx", 1)


def scores_of(values, scale=SCALE):
    return scale * np.log(values / (1 - values))


def score_column(array):
    return array[array.dtype.names[1]]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["psv", "hcpe"])
def test_only_the_scores_change_and_mate_scores_stay(kind, nets, tmp_path):
    before = records(kind)
    score_column(before)[:4] = mates = [30000, -30000, 31990, -32768]
    before[before.dtype.names[2]][4:9] = 0  # no move
    summary = run(saved(tmp_path, f"a.{kind}", before), nets[0].evaluator)
    after = np.fromfile(tmp_path / "out" / f"a.{kind}", before.dtype)
    wanted = [*mates, *scores_of(nets[0].values(), 600 if kind == "psv" else SCALE)[4:]]
    np.testing.assert_allclose(score_column(after), wanted, atol=0.51)
    score_column(after)[:] = score_column(before)
    assert after.tobytes() == before.tobytes()
    assert (summary.counts.positions, summary.counts.mates_kept) == (300, 4)


def test_scale_blend_and_clip(nets, tmp_path):
    before = records("psv")
    before["score"][0] = 32000
    options = {"score_scale": 600, "blend": 0.25, "clip": 900}
    run(saved(tmp_path, "a.bin", before), nets[0].evaluator, **options)
    wanted = (0.25 * scores_of(nets[0].values(), 600) + 0.75 * before["score"]).clip(-900, 900)
    after = np.fromfile(tmp_path / "out" / "a.bin", before.dtype)["score"]
    np.testing.assert_allclose(after, [32000, *wanted[1:]], atol=0.7)
    assert 0 < (abs(after) == 900).sum() < 200


def test_hcpe3_keeps_its_games_and_visits(nets, tmp_path):
    data, sfens = hcpe3_games()
    run(source := saved(tmp_path, "a.hcpe3", data), nets[0].evaluator)
    before, after = read_hcpe3(source), read_hcpe3(tmp_path / "out" / "a.hcpe3")
    assert [ply[:3] + ply[4:] for ply in after] == [ply[:3] + ply[4:] for ply in before]
    wanted = scores_of(nets[0].values(sfens))
    np.testing.assert_allclose([ply[3] for ply in after], wanted, atol=0.51)


@pytest.mark.parametrize("kind", ["psv", "hcpe", "hcpe3"])
def test_format_hcpe3_writes_the_nets_policy(kind, nets, tmp_path):
    data, sfens = hcpe3_games(2) if kind == "hcpe3" else (records(kind, SFENS[:40]), SFENS[:40])
    run(saved(tmp_path, f"a.{kind}", data), nets[0].evaluator, as_hcpe3=True)
    plies = read_hcpe3(tmp_path / "out" / "a.hcpe3")
    for index, (sfen, header, move, score, visits) in enumerate(plies):
        assert sfen.split()[:3] == sfens[index].split()[:3]
        value, policy = nets[0].answer(sfen)
        assert score == pytest.approx(scores_of(value), abs=0.51)
        shares = {code: count / sum(visits.values()) for code, count in visits.items()}
        assert shares == pytest.approx({code: policy[code] for code in shares}, 0.04, 2e-5)
        assert sum(policy[code] for code in shares) > 0.994
        if kind == "hcpe":
            assert header == (1, data["gameResult"][index] or 4, 0)
        elif kind == "psv":
            black_won = (data["game_result"][index] == 1) == (" b " in sfen)
            assert header == (1, 2 - black_won if data["game_result"][index] else 4, 0)
            assert move == next(iter(policy))
    assert len(plies) == 40


def test_a_search_sees_a_mate_and_a_record_without_a_move_gets_one(tmp_path):
    before = records("hcpe", [MATE_IN_3, MATED, SFENS[0]])
    before["bestMove16"] = 0
    source = saved(tmp_path, "a.hcpe", before)
    run(source, simulations=16)
    after = np.fromfile(tmp_path / "out" / "a.hcpe", before.dtype)
    assert after["eval"][:2].tolist() == [30000, -30000] and abs(after["eval"][2]) < 400
    assert not after["bestMove16"].any()
    counts = run(source, simulations=16, as_hcpe3=True).counts
    mate, plain = read_hcpe3(tmp_path / "out" / "a.hcpe3")
    assert (cshogi.move_to_usi(mate[2]), list(mate[4])) == ("G*5c", [mate[2]])
    assert plain[3] == after["eval"][2] and plain[2] in plain[4]
    assert (counts.positions, counts.moves_supplied, counts.without_moves) == (2, 2, 1)


def test_a_search_knows_the_repetitions_of_an_hcpe3_game(tmp_path):
    board, hcp = cshogi.Board(), np.zeros(32, np.uint8)
    board.to_hcp(hcp)
    moves = [cshogi.move16(board.push_usi(move)) for move in ["5i5h", "5a5b", "5h5i", "5b5a"] * 4]
    data = hcp.tobytes() + struct.pack("<HBB", 13, 4, 0)
    data += b"".join(struct.pack("<HhH", move, 99, 0) for move in moves[:13])
    run(saved(tmp_path, "a.hcpe3", data), simulations=4, as_hcpe3=True)
    plies = read_hcpe3(tmp_path / "out" / "a.hcpe3")
    assert plies[0][4] and plies[12][3:] == (0, {})


@pytest.mark.parametrize("kind", ["psv", "hcpe"])
def test_bad_records_are_named_counted_and_copied(kind, tmp_path, caplog, small_pieces):
    sound, before = records(kind), records(kind, [*SFENS[:100], *IMPOSSIBLE, *SFENS[103:]])
    before[before.dtype.names[0]][[7, 299]] = 255
    run(saved(tmp_path, f"sound.{kind}", sound))
    summary = run(saved(tmp_path, f"a.{kind}", before.tobytes() + b"cut"))
    after = np.fromfile(tmp_path / "out" / f"a.{kind}", before.dtype)
    bad = np.isin(np.arange(300), [7, 100, 101, 102, 299])
    assert after[bad].tobytes() == before[bad].tobytes()
    wanted = np.fromfile(tmp_path / "out" / f"sound.{kind}", before.dtype)
    assert after[~bad].tobytes() == wanted[~bad].tobytes()
    named = [message.removeprefix(f"{tmp_path}/").split(":")[0] for message in caplog.messages]
    assert named == [f"a.{kind}, record {number}" for number in (8, 101, 102, 103, 300, 301)]
    assert (summary.counts.positions, summary.counts.bad_records) == (295, 6)


def test_damaged_hcpe3_games(tmp_path, caplog):
    data, _ = hcpe3_games(4, plies=1)  # 42 bytes each
    data[42 + 36 : 42 + 38] = b"\x01\x01"
    counts = run(saved(tmp_path, "a.hcpe3", data[:-1])).counts
    after = (tmp_path / "out" / "a.hcpe3").read_bytes()
    assert (len(after), after[42:84]) == (126, data[42:84])
    assert "record 2: the game has an illegal move" in caplog.text
    assert "record 4: the file is truncated" in caplog.text
    assert (counts.positions, counts.bad_records, counts.unread_bytes) == (2, 2, 0)
    data[84 + 40 : 84 + 42] = b"\xff\xff"
    assert run(saved(tmp_path, "b.hcpe3", data)).counts.unread_bytes == 84


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["psv", "hcpe", "hcpe3"])
def test_flipped_bits_never_reach_a_kernel(kind, tmp_path):
    rng = np.random.default_rng(1)
    data = hcpe3_games(300, plies=1)[0] if kind == "hcpe3" else records(kind).tobytes()
    rows = np.tile(np.frombuffer(data, np.uint8).reshape(300, -1), (10, 1))
    rows[np.arange(1100, 3000), rng.integers(32, size=1900)] ^= 1 << rng.integers(
        8, size=1900, dtype="u1"
    )
    counts = run(saved(tmp_path, f"a.{kind}", rows), simulations=4, as_hcpe3=True).counts
    assert counts.positions + counts.bad_records + counts.without_moves + counts.handicaps == 3000
    assert len(read_hcpe3(tmp_path / "out" / "a.hcpe3")) == counts.positions > 1200


@pytest.mark.parametrize("as_hcpe3", [False, True])
def test_parts_share_a_file_and_the_last_one_finishes_it(as_hcpe3, tmp_path, monkeypatch):
    source, name = saved(tmp_path, "a.psv", records("psv")), "a.hcpe3" if as_hcpe3 else "a.psv"
    run(source, out="whole", as_hcpe3=as_hcpe3)
    monkeypatch.setattr(planning, "PIECE_EVALUATIONS", 64)
    monkeypatch.setattr(planning, "LEAST_PIECE_RECORDS", 64)
    for part, positions in ((2, 64), (0, 128), (0, 0)):
        summary = run(source, part=(part, 3), as_hcpe3=as_hcpe3)
        assert (summary.waiting, summary.new_positions) == (1, positions)
        assert not (tmp_path / "out" / name).exists()
    assert run(source, part=(1, 3), as_hcpe3=as_hcpe3).finished == 1
    assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    left = {path.name for path in (tmp_path / "out").rglob("*") if path.is_file()}
    assert left == {name, "mark.json"}


@pytest.mark.slow
@pytest.mark.parametrize("as_hcpe3", [False, True])
@pytest.mark.parametrize("name", ["a.psv", "a.psv.xz", "a.hcpe3"])
def test_work_goes_on_from_the_last_save(name, as_hcpe3, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "SAVE_SECONDS", 0)
    data = 20 * (bytes(hcpe3_games(15)[0]) if "3" in name else records("psv").tobytes())
    source = saved(tmp_path, name, lzma.compress(data) if "xz" in name else data)
    run(source, out="whole", as_hcpe3=as_hcpe3)
    with pytest.raises(RuntimeError):
        run(source, Failing(4500), as_hcpe3=as_hcpe3)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".relabel"]
    summary = run(source, Failing(2500), as_hcpe3=as_hcpe3)
    assert summary.counts.positions == 6000
    (wanted,) = (tmp_path / "whole").glob("a.*")
    assert (tmp_path / "out" / wanted.name).read_bytes() == wanted.read_bytes()


def test_a_finished_output_is_skipped_until_anything_about_it_changes(tmp_path):
    source, output = saved(tmp_path, "a.psv", records("psv")), tmp_path / "out" / "a.psv"
    assert [run(source).skipped, run(source, Failing(0)).skipped] == [0, 1]
    for change in (
        lambda: saved(tmp_path, "a.psv", records("psv")[::-1]),
        output.unlink,
    ):
        change()
        assert [run(source).skipped, run(source).skipped] == [0, 1]
    for options in ({"blend": 0.5}, {"clip": 9}, {"score_scale": 465}, {"simulations": 2}):
        assert [run(source, **options).skipped, run(source, **options).skipped] == [0, 1]


@pytest.mark.slow
def test_several_models_give_their_mean_and_another_model_starts_afresh(nets, tmp_path):
    source = saved(tmp_path, "a.psv", records("psv"))
    job = Relabel([source], tmp_path / "out", CONFIG)
    assert relabel(job, [nets[0].path], [-1]).finished
    assert relabel(job, [net.path for net in nets], [-1]).finished
    after = np.fromfile(tmp_path / "out" / "a.psv", cshogi.PackedSfenValue)["score"]
    np.testing.assert_allclose(
        after, scores_of((nets[0].values() + nets[1].values()) / 2, 600), atol=0.51
    )


def test_an_output_does_not_give_its_scale_to_a_compressed_input_of_its_name(tmp_path):
    (source := tmp_path / "a.psv.gz").write_bytes(gzip.compress(records("psv")[:3].tobytes()))
    with pytest.raises(KifumillError, match="would share its mark"):
        relabel_with(Relabel([source], tmp_path, CONFIG, score_scale=400), StandIn())
    assert relabel_with(Relabel([source], tmp_path, CONFIG), StandIn()).finished == 1


def test_a_folder_keeps_its_layout_and_an_empty_file_stays_empty(tmp_path):
    for name, count in (("x/a.psv", 3), ("y/a.psv", 0)):
        (tmp_path / name).parent.mkdir()
        saved(tmp_path, name, records("psv")[:count])
    job = Relabel([tmp_path], tmp_path / "out", CONFIG)
    assert relabel_with(job, StandIn()).finished == relabel_with(job, StandIn()).skipped == 2
    assert [(job.out / name / "a.psv").stat().st_size for name in "xy"] == [120, 0]


@pytest.mark.parametrize(
    ("names", "out", "complaint"),
    [
        (["a.psv"], ".", "is an input"),
        (["a.psv", "x/a.psv"], "out", "would both become"),
        (["a.csa"], "out", "is not a .hcpe3"),
        (["a.zip"], "out", "cannot unpack"),
        (["a.hcpe"], "out", "check its extension"),
        (["a.hcpe3"], "out", "check its extension"),
        (["a.psv"], "a.psv", "cannot relabel into"),
    ],
)
def test_a_mistake_is_refused_and_changes_nothing(names, out, complaint, tmp_path):
    (tmp_path / "x").mkdir()
    files = [saved(tmp_path, name, records("psv")) for name in names]
    with pytest.raises(KifumillError, match=complaint):
        relabel_with(Relabel(files, tmp_path / out, CONFIG), StandIn())
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(files)
    assert files[0].read_bytes() == records("psv").tobytes()


def test_the_stored_samples_still_read():
    mark = typed_json.decode((DATA / "formats" / "relabel-mark-1.json").read_bytes(), type=Mark)
    assert (mark.recipe.simulations, mark.recipe.score_scale, mark.counts.positions) == (8, 600, 30)
    sample = (DATA / "formats" / "relabel-progress-1.json").read_bytes()
    assert typed_json.decode(sample, type=PieceProgress).written == 1200


@pytest.mark.slow
def test_the_command_uses_a_process_for_each_device_and_goes_on_after_a_kill(nets, tmp_path):
    for name in "abcd":
        saved(tmp_path, f"{name}.psv", np.tile(records("psv"), 10))
    files = sorted(tmp_path.glob("*.psv"))
    command = [sys.executable, "-m", "kifumill", "relabel", *files, "--out", tmp_path / "out"]
    command += ["--model", nets[0].path, "--gpus", "-1,-1", "--json"]
    with subprocess.Popen(command) as first:
        wait_until(lambda: list(tmp_path.glob("out/.relabel/b.psv/*/0.data")))
        children = psutil.Process(first.pid).children()
        first.kill()
    assert len(children) == 2
    wait_until(lambda: all(map(has_ended, children)))
    summary = json.loads(subprocess.check_output(command))
    assert summary["finished"] + summary["skipped"] == 4 and summary["finished"]
    wanted = np.tile(scores_of(nets[0].values(), 600), 10)
    for file in files:
        after = np.fromfile(tmp_path / "out" / file.name, cshogi.PackedSfenValue)
        np.testing.assert_allclose(after["score"], wanted, atol=0.51)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_the_benchmark_evaluates_every_position_that_it_counts(nets, monkeypatch):
    network = Failing(10**9)
    monkeypatch.setattr(bench, "StandIn", lambda: network)
    result = bench.bench_relabel(CONFIG, None, -1, 0, 0.05)
    assert 10**9 - network.rows_left >= 5 * result.positions > 0 and result.ratio is None
    assert bench.bench_relabel(CONFIG, nets[0].path, -1, 0, 0.05).ratio > 0


def test_handicap_records_are_left_out_of_a_new_hcpe3_and_counted(tmp_path):
    handicaps = (CASES / "handicap.psv").read_bytes()
    source = saved(tmp_path, "a.psv", handicaps + records("psv", SFENS[:3]).tobytes())
    counts = run(source, as_hcpe3=True).counts
    assert (counts.positions, counts.handicaps, counts.bad_records) == (3, 12, 0)
    assert len(read_hcpe3(tmp_path / "out" / "a.hcpe3")) == 3
    assert run(source).counts.positions == 15

    data, sfens = hcpe3_games(2, 4)
    board, hcp = cshogi.Board(), np.zeros(32, np.uint8)
    board.set_psfen(np.frombuffer(handicaps, np.uint8, 32).copy())
    board.to_hcp(hcp)
    move = cshogi.move16(next(iter(board.legal_moves)))
    game = hcp.tobytes() + struct.pack("<HBBHhH", 1, 1, 0, move, 0, 0)
    source = saved(tmp_path, "b.hcpe3", game + data)
    assert run(source, as_hcpe3=True, simulations=2).counts.handicaps == 1
    written = [ply[0] for ply in read_hcpe3(tmp_path / "out" / "b.hcpe3")]
    assert [sfen.split()[:3] for sfen in written] == [sfen.split()[:3] for sfen in sfens]
