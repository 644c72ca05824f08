import shutil
import threading
from pathlib import Path

import cshogi
import pytest

from kifumill.data.book import job
from kifumill.data.book.devices import open_devices
from kifumill.data.book.state import WorkFolder
from kifumill.data.output import sole_writer
from kifumill_core.system.errors import KifumillError
from tests.kifumill.data.book.examples import MODEL, START, after, grow, key, read, write
from tests.kifumill.data.relabel.examples import MATE_IN_3
from tests.models import foreign_model

pytestmark = pytest.mark.usefixtures("stand_in")


def test_a_book_has_legal_moves_whose_scores_are_those_of_best_play():
    summary, book = grow(300), read()
    assert len(book) == summary.positions == summary.searched == 300
    by_key = {key(sfen): (int(sfen.split()[-1]), moves) for sfen, moves in book.items()}
    plies = {key(START): [1]}
    for sfen, moves in book.items():
        legal = {*map(cshogi.move_to_usi, cshogi.Board(sfen).legal_moves)}
        assert len({move[0] for move in moves} & legal) == len(moves) == min(4, len(legal))
        assert moves == sorted(moves, key=lambda move: -move[2])
        for move, ponder, score, depth, count in moves:
            assert count == round(1000 * 0.5 ** ((moves[0][2] - score) / 20))
            if (child := key(reached := after(move, sfen))) in by_key:
                reply = by_key[child][1][0]
                assert (ponder, score) == (reply[0], -reply[2]) and depth > 16
                plies.setdefault(child, []).append(int(reached.split()[-1]))
            else:
                assert (ponder, depth) == ("none", 16)
    assert {each: min(found) for each, found in plies.items()} == {
        each: ply for each, (ply, _) in by_key.items()
    }
    assert any(len(found) > 1 for found in plies.values()), "no transposition was tried"
    assert (summary.score, summary.main_line[0]) == (book[START][0][2], book[START][0][0])


def test_the_lines_of_best_play_grow_first():
    given = {
        START: ["1g1f none -900", "2g2f none -12", "7g7f none 0"],
        after("7g7f"): ["8c8d none -20", "3c3d none 0"],
    }
    lines = ["7g7f 3c3d", "2g2f", "7g7f 8c8d", "1g1f"]
    for count in (1, 2, 3):
        grow(count, f"{count}.db", given=write(given))
        assert set(read(f"{count}.db")) == {*given, *map(after, lines[:count])}


def test_a_book_grows_from_openings():
    Path("roots.sfen").write_text("startpos moves 7g7f 3c3d\nstartpos moves 2g2f\n")
    assert grow(1, openings=Path("roots.sfen")).roots_left_out == 1
    summary, book = grow(20, openings=Path("roots.sfen")), read()
    assert (summary.roots_left_out, len(book)) == (0, 20)
    assert after("7g7f 3c3d") in book and after("2g2f") in book and START not in book


def test_a_mate_ends_its_line():
    Path("mate.sfen").write_text(MATE_IN_3)
    summary = grow(5, openings=Path("mate.sfen"))
    [[move, _, score, *_]] = read()[MATE_IN_3]
    assert (summary.searched, summary.stopped, score) == (1, False, 30000)
    assert cshogi.Board(after(move, MATE_IN_3)).is_check()


def stop_after(rounds, monkeypatch):
    stop, append, calls = threading.Event(), WorkFolder.append, []

    def append_and_count(self, searches):
        append(self, searches)
        calls.append(1)
        if len(calls) == rounds:
            stop.set()

    monkeypatch.setattr(WorkFolder, "append", append_and_count)
    return stop


@pytest.mark.parametrize("rounds", [1, 2, 4])
def test_a_stopped_book_is_written_and_goes_on_to_the_same_end(rounds, monkeypatch):
    grow(120, "whole.db")
    first = grow(120, stop=stop_after(rounds, monkeypatch))
    assert first.stopped and len(read()) == first.searched < 120
    with Path("book.db.work/searches").open("ab") as file:
        file.write(b"half a record")
    assert grow(120).searched_now == 120 - first.searched
    assert Path("book.db").read_bytes() == Path("whole.db").read_bytes()
    assert grow(120).searched_now == 0
    assert Path("book.db").read_bytes() == Path("whole.db").read_bytes()


def test_a_damaged_search_is_made_again(caplog):
    grow(20)
    data = bytearray((path := Path("book.db.work/searches")).read_bytes())
    data[5] ^= 1
    path.write_bytes(data)
    assert grow(20).searched_now == 1 and START in read()
    assert "left out damaged searches: 1" in caplog.text


def test_threads_and_devices_change_no_search():
    grow(40, "one.db")
    grow(40, settings=["worker.threads=3", "worker.batch_size=8"], gpus=[-1, -1])
    assert read() == read("one.db")


def test_a_device_that_fails_ends_the_command(monkeypatch):
    monkeypatch.setattr("generator.evaluators.standin.StandIn.evaluate", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        grow(5, settings=["worker.threads=2"])


@pytest.mark.slow
def test_several_devices_search_in_processes_of_their_own(monkeypatch):
    monkeypatch.setattr(job, "open_devices", open_devices)
    Path("m.onnx").write_bytes(foreign_model(0).SerializeToString())
    options = {"model": "m.onnx", "settings": ["evaluator.precision=fp32"]}
    grow(12, "one.db", **options)
    grow(12, gpus=[-1, -1], **options)
    assert read() == read("one.db")


def test_no_file_of_the_users_is_replaced():
    given = write({START: ["7g7f none 0 1 1"]})
    Path("link.db").symlink_to(given)
    grow(1)
    with Path("book.db").open("a") as file:
        file.write("# mine\n")
    before = {path: path.read_bytes() for path in Path().glob("*.db")}
    for message, out, options in [
        ("is an input", "link.db", {"given": given}),
        ("is an input", "given.db", {"openings": given}),
        ("given.db exists", "given.db", {}),
        ("has been changed since", "book.db", {}),
        ("ends in .db", "book.txt", {}),
    ]:
        with pytest.raises(KifumillError, match=message):
            grow(2, out, **options)
    assert before == {path: path.read_bytes() for path in Path().glob("*.db")}
    assert [path.name for path in Path().glob("*.work")] == ["book.db.work"]


def test_a_book_goes_on_only_as_it_began():
    grow(1)
    Path("other.onnx").write_bytes(b"other")
    for message, options in {
        "another --model": {"model": "other.onnx"},
        "--simulations 16": {"settings": ["search.simulations=8"]},
        "search.considered_moves = 4": {"settings": ["search.considered_moves=2"]},
        "--score-scale 600": {"score_scale": 756.0},
        "another --from": {"given": write({START: []})},
        "other --openings": {"openings": Path("given.db")},
    }.items():
        with pytest.raises(KifumillError, match=f"was begun with {message}:"):
            grow(2, **options)
    with sole_writer(Path("book.db.work")), pytest.raises(KifumillError, match="another command"):
        grow(2)


def test_a_run_folder_stands_for_the_model_that_the_book_began_with(monkeypatch):
    for name in ("1.onnx", "2.onnx"):
        Path(name).write_text(name)
        monkeypatch.setattr(
            "kifumill.data.begun_model.find_model", lambda run, name=name: Path(name)
        )
        assert grow(int(name[0]), model="run").searched_now == 1


def test_the_stored_work_of_format_1_goes_on():
    shutil.copytree(MODEL.with_name("book-work-1"), "book.db.work")
    assert grow(3).searched_now == 0
    assert Path("book.db").read_bytes() == Path("book.db.work/book.db").read_bytes()
    assert grow(4).searched_now == 1
