"""`kifumill openings`. Most tests search with the stand-in network."""

import json
import shutil
from dataclasses import replace

import cshogi
import numpy as np
import pytest

from generator.evaluators.standin import StandIn
from kifumill.data.book.devices import DeviceOrder
from kifumill.data.openings import job
from kifumill.data.openings.harvest import STATE_FORMAT, Harvest, State, Tally
from kifumill.data.openings.job import OpeningsOrder, make_openings
from kifumill.data.openings.lines import replayed
from kifumill.data.openings.scout import Method, _bounds
from kifumill.data.positions.work_folder import WorkFolder
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.config.loading import load_config
from kifumill_core.formats.books.openings import load_openings
from kifumill_core.network.initial import random_model
from kifumill_core.shogi.notation import move_to_usi
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.versioned_json import read_stored
from tests.books import MATED, write_book
from tests.cases import CASES

SETTINGS = ["search.simulations=4", "search.dfpn_nodes=0", "worker.cache_mb=1"]
ANY_SCORE = 29_999
GAMES = [
    "startpos moves 7g7f 3c3d 2g2f 8c8d 2f2e 8d8e",
    "startpos moves 2g2f 8c8d 7g7f 3c3d 6i7h",  # a transposition of the first
    "startpos moves 7g7f 8c8d",
    "startpos moves 7g7f 3c3d 6g6f 8c8d",
    "lnsgkgsnl/1r5b1/pppppp1pp/6p2/9/2P6/PP1PPPPPP/1B5R1/LNSGKGSNL b - 3 moves 5g5f 5c5d 2h5h",
    "startpos moves 7g7f 7g7f",
    "4k4/9/4P4/9/9/9/9/9/4K4 b G 5",  # mate in one
    "4k4/4G4/4P4/9/9/9/9/9/4K4 w - 5",
]


@pytest.fixture
def order(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "read_model_to_play", lambda path: (path.name.encode(), None))
    monkeypatch.setattr(DeviceOrder, "open", lambda _: StandIn())
    monkeypatch.setattr(job, "PATIENCE", 100)
    config = load_config(None, [*SETTINGS, "worker.batch_size=8"])
    paths = tmp_path / "m.onnx", tmp_path / "roots.sfen"
    return OpeningsOrder(*paths, 12, 150, Method(6, 1, 1.0), config, seed=1)


def made(order, name="roots.sfen", **changes):
    order = replace(order, out=order.out.with_name(name), **changes)
    return make_openings(order), order.out


def ends(path):
    """Without their move numbers."""
    return [
        replayed(each.sfen, each.moves).sfen().rsplit(" ", 1)[0] for each in load_openings(path)
    ]


def test_openings_are_legal_distinct_and_at_the_ply(order):
    summary, out = made(order, method=Method(2, 1, 1.0), count=30, max_score=ANY_SCORE)
    boards = [cshogi.Board() for _ in range(30)]
    for board, line in zip(boards, out.read_text().splitlines(), strict=True):
        board.set_position(line.removeprefix("position "))
        assert board.move_number == 3
    assert len({board.sfen() for board in boards}) == 30
    assert summary.tally.repeats > 0
    assert [path.name for path in out.parent.iterdir()] == [out.name]


def test_exactly_the_balanced_ones_are_kept(order):
    summary, balanced = made(order, "balanced.hcpe")
    judged = summary.tally.kept + summary.tally.unbalanced
    _, every = made(order, "every.hcpe", count=judged, max_score=ANY_SCORE)
    kept, tried = (np.fromfile(path, cshogi.HuffmanCodedPosAndEval) for path in (balanced, every))
    assert len(kept) == 12 < len(tried)
    assert kept.tobytes() == tried[abs(tried["eval"]) <= 150].tobytes()


@pytest.mark.parametrize(
    "extension", [".usi", ".csa", ".kif", ".hcp", ".hcpe", ".psv", ".hcpe3", ".db"]
)
def test_every_format_reads_back_as_the_same_roots(order, extension):
    _, plain = made(order, count=3)
    _, out = made(order, f"roots{extension}", count=3)
    assert ends(out) == (sorted(ends(plain)) if extension == ".db" else ends(plain))
    if extension in (".usi", ".csa", ".kif"):
        assert load_openings(out) == load_openings(plain)
    elif extension in (".psv", ".db"):
        assert all(opening.sfen.endswith(" 7") for opening in load_openings(out))


def test_hcpe3_holds_the_moves_and_each_format_has_its_own_scale(order):
    files = {name: made(order, f"x.{name}", count=1, max_score=300)[1] for name in ("hcpe3", "psv")}
    _, again = made(order, files=[files["hcpe3"]], count=1, max_score=ANY_SCORE)
    assert len(load_openings(again)[0].moves) == 6
    score = int(np.frombuffer(files["hcpe3"].read_bytes(), "<i2")[-4])
    psv_score = np.fromfile(files["psv"], cshogi.PackedSfenValue)["score"][0]
    assert abs(score) > 10 and psv_score == pytest.approx(score * 600 / 756, abs=1)


def test_a_seed_gives_the_same_openings_in_rounds_of_any_size(order):
    other = load_config(None, [*SETTINGS, "worker.batch_size=3"])
    assert ends(made(order)[1]) == ends(made(order, "b.sfen", config=other)[1])
    assert ends(order.out) != ends(made(order, "c.sfen", seed=2)[1])


def test_the_temperature_flattens_the_policy():
    policy = np.array([0.8, 0, 0.2], np.float32)
    assert _bounds(policy, 1) == pytest.approx([0.8, 0.8, 1])
    assert _bounds(policy, 2) == pytest.approx([2 / 3, 2 / 3, 1])


def test_records_give_their_positions_at_the_ply(order, tmp_path):
    games = write_book(tmp_path / "games.sfen", GAMES)
    summary, out = made(order, files=[games], method=Method(4, 8, 1.0), max_score=ANY_SCORE)
    assert [" ".join(map(move_to_usi, each.moves)) for each in load_openings(out)] == [
        "7g7f 3c3d 2g2f 8c8d",
        "7g7f 3c3d 6g6f 8c8d",
        "5g5f 5c5d",
    ]
    assert summary.tally == Tally(kept=3, unbalanced=1, repeats=1, over=1)
    assert (summary.written, summary.records) == (3, 8)


def test_single_positions_need_move_numbers_unless_all_are_wanted(order):
    psv, hcp = (made(order, name, count=3)[1] for name in ("a.psv", "a.hcp"))
    assert ends(made(order, files=[psv], max_score=ANY_SCORE)[1]) == ends(psv)
    with pytest.raises(KifumillError, match=r"no move numbers.*--plies 0"):
        made(order, files=[hcp])
    _, out = made(order, "b.sfen", files=[hcp], method=Method(0, 8, 1.0), max_score=ANY_SCORE)
    assert ends(out) == ends(hcp)


def test_too_few_are_written_and_reported(order, kifumill):
    command = "openings --model m.onnx --out roots.sfen --simulations 4 --count 31"
    status, said = kifumill(f"{command} --plies 1 --max-score {ANY_SCORE}")
    found = len(ends(order.out))
    assert status == 1 and f"found only {found} of the 31" in said and "--temperature" in said
    write_book(order.out.with_name("games.sfen"), [MATED])
    status, said = kifumill(f"{command} games.sfen")
    assert status == 1 and "no record has ply 24" in said and len(ends(order.out)) == found
    write_book(order.out.with_name("games.sfen"), [])
    assert "no sound record" in kifumill(f"{command} games.sfen")[1]


def test_what_cannot_be_written_is_refused_before_any_work(order, tmp_path):
    games = write_book(tmp_path / "games.sfen", GAMES)
    (tmp_path / "folder.sfen").mkdir()
    refusals = {"games.sfen": "an input", "folder.sfen": "is a folder", "x.txt": "end the name in"}
    for name, cause in refusals.items():
        with pytest.raises(KifumillError, match=cause):
            made(order, name, files=[games])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder.sfen", "games.sfen"]


def killed(order, monkeypatch, **changes):
    """In the third round, after its verdicts are written and before the state is."""
    save, saves = WorkFolder.save, iter([True, True])
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(WorkFolder, "save", lambda *arguments: next(saves) and save(*arguments))
        made(order, **changes)
    return read_stored(WorkFolder(order.out, "openings").state_path, State, STATE_FORMAT)


@pytest.mark.parametrize("from_records", [False, True])
def test_a_killed_job_goes_on_to_the_same_openings(order, monkeypatch, caplog, from_records):
    caplog.set_level("INFO")
    files = [made(order, "games.csa", count=60, max_score=ANY_SCORE)[1]] if from_records else []
    state = killed(order, monkeypatch, files=files, seed=None, count=20)
    assert state.tally.tried == 16 and not order.out.exists()
    summary, out = made(order, files=files, seed=None, count=20)
    whole, expected = made(order, "whole.sfen", files=files, seed=state.seed, count=20)
    assert out.read_bytes() == expected.read_bytes() and summary == whole
    assert f"going on after {state.tally.kept} openings" in caplog.text


def test_a_killed_job_with_other_options_starts_afresh(order, monkeypatch, caplog):
    killed(order, monkeypatch, count=30)
    _, out = made(order, method=Method(3, 8, 1.0))
    assert {len(each.moves) for each in load_openings(out)} == {3} and "afresh" in caplog.text


def test_the_stored_state_still_reads(tmp_path):
    folder = WorkFolder(tmp_path / "roots.sfen", "openings")
    shutil.copytree(CASES.parent / "formats" / "openings-job-1", folder.path)
    state = read_stored(folder.state_path, State, STATE_FORMAT)
    assert (state.seed, state.tally, state.size) == (1, Tally(1, 3), folder.piece(0).stat().st_size)
    kept = Harvest(folder, state, count=5, max_score=100, patience=9).openings()
    assert [(len(each.line.moves), each.score()) for each in kept] == [(4, 72)]


@pytest.mark.slow
def test_several_devices_find_what_one_does(kifumill, tmp_path):
    (tmp_path / "m.onnx").write_bytes(random_model(NetworkSettings(blocks=1, channels=8), 1))
    command = (
        f"openings --model m.onnx --count 5 --plies 3 --simulations 4 --seed 1 --json "
        f"--max-score {ANY_SCORE} --set search.simulations=2 --set evaluator.backend=onnxruntime"
    )
    for name, gpus in (("one", "-1"), ("two", "-1,-1")):
        status, said = kifumill(f"{command} --out {name}.sfen --gpus={gpus}")
        assert status == 0 and json.loads(said.splitlines()[0])["written"] == 5
    assert ends(tmp_path / "one.sfen") == ends(tmp_path / "two.sfen")
