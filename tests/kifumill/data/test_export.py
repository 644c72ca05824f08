"""cshogi reads the exports back. It knows no KIF diagram, so rsshogi reads those."""

import math
import os
import shutil
import struct
from dataclasses import replace
from functools import partial
from pathlib import Path

import cshogi
import numpy as np
import pytest
from cshogi import CSA, KIF
from rsshogi.record import Record

from kifumill.data.exports.game_folders import write_apart
from kifumill.data.exports.job import export_games
from kifumill.data.exports.selection import Bookmark, Selection, parse_generations, read_bookmark
from kifumill.data.output import write_joined
from kifumill_core.config.delivery import StorageSettings
from kifumill_core.formats.text.kif.notation import STARTS
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.store.reader import Cursor
from kifumill_core.store.shards import shard_path
from kifumill_core.store.writer import GameWriter
from kifumill_core.system.errors import KifumillError
from tests.games import random_game
from tests.kifumill.data.examples import (
    SIX_PIECE_HANDICAP,
    games_of_every_ending,
    import_into,
    run_with,
    scripted_game,
    story,
)

WINS = {None: cshogi.DRAW, "black": cshogi.BLACK_WIN, "white": cshogi.WHITE_WIN}


@pytest.fixture(scope="module")
def games():
    return [*games_of_every_ending(), random_game(20, start_sfen=SIX_PIECE_HANDICAP)]


def exported(folder, games, name, *selection, **options):
    report = export_games(run_with(folder / "run", games), folder / name, *selection, **options)
    return folder / name, report


def unnumbered(sfen):
    return cshogi.Board(sfen).sfen().split()[:3]


def positions_of(games):
    for game in games:
        board = cshogi.Board(game.start_sfen)
        for ply, move in enumerate(game.moves):
            yield game, ply, board
            board.push_usi(move)


def assert_score(score, value, scale=756.09):
    assert 1 / (1 + math.exp(-score / scale)) == pytest.approx(value, abs=2.2e-4)


def hcpe3_records(path):
    """Each is (SFEN, result, [(move, score, {move: visits})])."""
    with path.open("rb") as file:
        while header := file.read(36):
            board = cshogi.Board()
            board.set_hcp(np.frombuffer(header[:32], np.uint8).copy())
            plies, result, opponent = struct.unpack("<HBB", header[32:])
            assert opponent == 0
            moves = []
            for _ in range(plies):
                move, score, count = struct.unpack("<HhH", file.read(6))
                pairs = struct.iter_unpack("<HH", file.read(4 * count))
                visits = {cshogi.move_to_usi(code): n for code, n in pairs}
                moves.append((cshogi.move_to_usi(move), score, visits))
            yield board.sfen(), result, moves


def test_hcpe_has_every_position_with_its_move_score_and_winner(tmp_path, games):
    path, report = exported(tmp_path, games, "out.hcpe")
    records, read = np.fromfile(path, cshogi.HuffmanCodedPosAndEval), cshogi.Board()
    assert report.positions == len(records)
    for record, (game, ply, board) in zip(records, positions_of(games), strict=True):
        read.set_hcp(record["hcp"])
        assert unnumbered(read.sfen()) == unnumbered(board.sfen())
        assert cshogi.move_to_usi(read.move_from_move16(record["bestMove16"])) == game.moves[ply]
        assert record["gameResult"] == WINS[game.winner]
        assert_score(record["eval"], game.search_values[ply])


def test_psv_has_results_for_the_side_to_move_and_yaneuraou_moves(tmp_path, games):
    path, _ = exported(tmp_path, games, "out.PSV")
    records, read = np.fromfile(path, cshogi.PackedSfenValue), cshogi.Board()
    for record, (game, ply, board) in zip(records, positions_of(games), strict=True):
        read.set_psfen(record["sfen"])
        assert unnumbered(read.sfen()) == unnumbered(board.sfen())
        assert cshogi.move_to_usi(read.move_from_psv(record["move"])) == game.moves[ply]
        mover = ("black", "white")[board.turn]
        assert record["game_result"] == {None: 0, mover: 1}.get(game.winner, -1)
        assert record["gamePly"] == board.move_number
        assert_score(record["score"], game.search_values[ply], 600)


def test_hcpe3_keeps_each_target_exactly_and_leaves_out_handicap_games(tmp_path, games):
    path, report = exported(tmp_path, games, "out.hcpe3")
    assert report.remarks == {"left out: handicap games abort dlshogi's loader": 1}
    flags = {"repetition": 4, "declaration": 8, "move_limit": 16}
    for (sfen, result, moves), game in zip(hcpe3_records(path), games[:-1], strict=True):
        assert sfen == game.start_sfen
        assert result == WINS[game.winner] | flags.get(game.ending, 0)
        assert [move for move, _, _ in moves] == game.moves
        for ply, (_, score, visits) in enumerate(moves):
            total = sum(visits.values())
            assert {move: n / total for move, n in visits.items()} == game.policy(ply)
            assert_score(score, game.search_values[ply])


def test_a_game_too_long_for_dlshogi_is_split(tmp_path):
    game = next(g for g in (random_game(s, 600) for s in range(99)) if len(g) == 600)
    first, second = hcpe3_records(exported(tmp_path, [game], "out.hcpe3")[0])
    assert [move for move, _, _ in first[2] + second[2]] == game.moves
    board = next(board for _, ply, board in positions_of([game]) if ply == len(first[2]) == 512)
    assert unnumbered(second[0]) == unnumbered(board.sfen())


def test_opening_moves_are_replayed_and_not_trained_on(tmp_path):
    game = replace(random_game(1, 4), full_search=np.array([False, False, True, True]))
    ((_, _, moves),) = hcpe3_records(exported(tmp_path / "a", [game], "out.hcpe3")[0])
    assert [bool(visits) for _, _, visits in moves] == [False, False, True, True]
    records = np.fromfile(exported(tmp_path / "b", [game], "out.psv")[0], cshogi.PackedSfenValue)
    assert records["gamePly"].tolist() == [3, 4]


@pytest.mark.parametrize("name", ["out.hcpe3", "out.hcpe", "out.psv"])
def test_a_game_without_a_result_never_becomes_a_draw(tmp_path, name):
    game = replace(random_game(1), ending="unknown", winner=None, has_result=False)
    path, report = exported(tmp_path, [game], name)
    assert (path.read_bytes(), report.games, report.remarks.total()) == (b"", 0, 1)


def test_csa_reads_back(tmp_path, games):
    records = CSA.Parser.parse_file(str(exported(tmp_path, games, "out.csa")[0]))
    for record, game in zip(records, games, strict=True):
        assert unnumbered(record.sfen) == unnumbered(game.start_sfen)
        assert [cshogi.move_to_usi(move) for move in record.moves] == game.moves
        assert record.endgame and record.win == WINS[game.winner]
        for (_, ply, board), score in zip(positions_of([game]), record.scores, strict=True):
            assert_score(-score if board.turn else score, game.search_values[ply])


def test_kif_reads_back_from_a_file_a_game(tmp_path, games):
    folder, _ = exported(tmp_path, games, "out.kif")
    for path, game in zip(sorted(folder.iterdir()), games, strict=True):
        record = Record.from_kif_str(path.read_text("cp932"))
        assert unnumbered(record.init_position_sfen) == unnumbered(game.start_sfen)
        assert [entry.move.to_usi() for entry in record.moves] == game.moves
        assert record.result.is_black_win() == (game.winner == "black")
        assert record.result.is_white_win() == (game.winner == "white")
        if game.start_sfen in STARTS.values():
            record = KIF.Parser.parse_file(str(path))
            assert (record.sfen, record.win) == (game.start_sfen, WINS[game.winner])
            assert [cshogi.move_to_usi(move) for move in record.moves] == game.moves


def test_sfen_is_a_position_line_a_game(tmp_path, games):
    lines = exported(tmp_path, games, "out.sfen")[0].read_text().splitlines()
    for line, game in zip(lines, games, strict=True):
        board = cshogi.Board()
        board.set_position(line.removeprefix("position "))
        assert [cshogi.move_to_usi(move) for move in board.history] == game.moves
    assert lines[0].startswith("position startpos moves ")
    assert lines[-1].startswith(f"position sfen {SIX_PIECE_HANDICAP} moves ")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out.hcpe3", "out.csa", "out.kif", "out.kifu"])
def test_whole_games_come_back_through_import(tmp_path, games, name):
    _, back = import_into(tmp_path / "back", exported(tmp_path, games[:-1], name)[0])
    assert [story(game) for game in back] == [story(game) for game in games[:-1]]
    for copy, game in zip(back, games, strict=False):
        np.testing.assert_allclose(copy.search_values, game.search_values, atol=2e-4)
        if name == "out.hcpe3":
            assert all(copy.policy(ply) == game.policy(ply) for ply in range(len(game)))


@pytest.mark.parametrize(("name", "parser"), [("out.csa", CSA.Parser), ("out.kif", KIF.Parser)])
def test_a_name_cannot_break_a_record(tmp_path, name, parser):
    game = scripted_game(START_SFEN, "7g7f 3c3d", "resign", "white")
    worker = "a,%CHUDAN\n+2726FU\r/\u2028まで0手で中断\x1a\x00'\U0001f600"
    path, _ = exported(tmp_path, [replace(game, worker=worker)], name)
    (record,) = np.ravel(parser.parse_file(str(path)))
    assert ([cshogi.move_to_usi(move) for move in record.moves], record.win) == (game.moves, 2)
    assert [story(each) for each in import_into(tmp_path / "back", path)[1]] == [story(game)]


@pytest.mark.parametrize(
    ("selection", "lengths"),
    [
        (Selection(parse_generations("1")), [3]),
        (Selection(parse_generations("1:")), [3, 4]),
        (Selection(parse_generations(":1")), [2, 3]),
        (Selection(workers=("node1-*",)), [2, 3]),
        (Selection(workers=("node1-b", "old[1].csa")), [3, 5]),
        (Selection(parse_generations("0:1"), ("node2-a",)), []),
    ],
)
def test_filters_take_games_by_their_newest_model_and_their_worker(tmp_path, selection, lengths):
    sources = {"node1-a": [0, 0], "node1-b": [-1, 0, 1], "node2-a": [2] * 4, "old[1].csa": [-1] * 5}
    games = [
        replace(random_game(len(models), len(models)), worker=name, models=np.int32(models))
        for name, models in sources.items()
    ]
    lines = exported(tmp_path, games, "out.sfen", selection)[0].read_text().splitlines()
    assert [len(line.split()) - 3 for line in lines] == lengths


@pytest.mark.parametrize("text", ["", ":", "5:2", "x", "1:2:3", "1.5"])
def test_a_bad_generation_range_is_refused(text):
    with pytest.raises(KifumillError, match="is no range"):
        parse_generations(text)


def test_new_takes_each_game_once_for_each_format(tmp_path):
    run = run_with(tmp_path / "run", [random_game(1), random_game(2)])
    assert export_games(run, tmp_path / "1.hcpe3").games == 2
    GameWriter(run).append([random_game(3)])
    with pytest.raises(KifumillError, match="would lose its games"):
        export_games(run, tmp_path / "1.hcpe3", only_new=True)
    (tmp_path / "file").touch()
    with pytest.raises(KifumillError, match="cannot export"):
        export_games(run, tmp_path / "file" / "2.hcpe3", only_new=True)
    export_games(run, tmp_path / "2.hcpe3", only_new=True)
    ((_, _, moves),) = hcpe3_records(tmp_path / "2.hcpe3")
    assert [move for move, _, _ in moves] == random_game(3).moves
    assert export_games(run, tmp_path / "3.hcpe3", only_new=True).games == 0
    assert export_games(run, tmp_path / "1.csa", only_new=True).games == 3


def add_games(run, seeds, storage=None):
    for seed in seeds:
        GameWriter(run, storage).append([random_game(seed, 10)])


def new_games(run):
    path = run.path.parent / "new.sfen"
    path.unlink(missing_ok=True)
    return export_games(run, path, only_new=True).games


def test_a_plain_export_moves_the_bookmark_only_until_new_has_set_it(tmp_path):
    run = run_with(tmp_path / "run", [random_game(1)])
    for seed in (2, 3):
        export_games(run, tmp_path / "look.sfen")
        add_games(run, [seed])
    assert new_games(run) == 1
    add_games(run, [4, 5])
    assert export_games(run, tmp_path / "look.sfen").games == 5
    assert new_games(run) == 2


@pytest.mark.parametrize(
    ("fault", "games", "warning"),
    [
        (lambda run: os.truncate(shard_path(run, 0), 100), 5, "cut or cleared"),
        (lambda run: shard_path(run, 0).unlink(), 5, "cut or cleared"),
        (
            lambda run: [shutil.rmtree(run.path / "extent"), shard_path(run, 0).unlink()],
            5,
            "read again",
        ),
    ],
    ids=["cut", "cleared", "cleared with no trace"],
)
def test_new_skips_nothing_after_shards_were_lost(tmp_path, caplog, fault, games, warning):
    run = run_with(tmp_path / "run", [random_game(0, 10)])
    add_games(run, [1, 2])
    assert (new_games(run), new_games(run)) == (3, 0)
    fault(run)
    add_games(run, range(10, 15))
    assert new_games(run) == games
    assert any(text.startswith("since the last") and warning in text for text in caplog.messages)
    caplog.clear()
    assert (new_games(run), caplog.text) == (0, "")


def test_new_counts_the_games_that_retention_took_first(tmp_path, caplog):
    run = run_with(tmp_path / "run", [random_game(0, 10)])
    new_games(run)
    add_games(run, range(1, 9), StorageSettings(shard_mb=1e-6, keep_gb=1e-9))
    kept = new_games(run)
    assert 0 < kept < 8
    assert f"{8 - kept} games were deleted before they were read" in caplog.text


@pytest.mark.parametrize("name", ["good.hcpe3", "good.kif"])
def test_an_export_of_nothing_spares_a_good_file(tmp_path, caplog, name):
    run, path = run_with(tmp_path / "run", [random_game(1), random_game(2)]), tmp_path / name
    export_games(run, path)
    files = {each: each.read_bytes() for each in (path.iterdir() if path.is_dir() else [path])}
    assert not export_games(run, path, Selection(workers=("nobody",))).written
    assert {each: each.read_bytes() for each in files} == files
    assert f"{name} is left as it was" in caplog.text


def test_the_first_bookmark_format_still_opens():
    sample = Path(__file__).parents[2] / "data" / "formats" / "export-bookmark-1.json"
    selection = Selection((3, 9), ("node1-*",))
    assert read_bookmark(sample) == Bookmark(1, ".hcpe3", selection, Cursor(2, 4096))


@pytest.mark.parametrize("write", [write_joined, partial(write_apart, run_id="a")])
def test_an_interrupted_export_leaves_the_old_file_and_nothing_else(tmp_path, write):
    path = tmp_path / "out.kif"
    path.write_bytes(b"old")

    def records():
        yield from [b"new" * 10_000] * 2
        assert path.read_bytes() == b"old"
        with pytest.raises(KifumillError, match="another command"):
            write(path, [])
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write(path, records())
    assert [(each, each.read_bytes()) for each in tmp_path.iterdir()] == [(path, b"old")]


def test_kif_replaces_its_own_folder_and_no_other(tmp_path):
    path = tmp_path / "out.kif"
    write_apart(path, [b"1", b"2", b"3"], "a")
    write_apart(path, [b"4", b"5"], "a")
    assert [each.read_bytes() for each in sorted(path.iterdir())] == [b"4", b"5"]
    (path / "mine.kif").touch()
    with pytest.raises(KifumillError, match="other files"):
        write_apart(path, [b"6"], "a")
    assert len(list(path.iterdir())) == 3


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


def test_kif_files_of_another_run_or_of_the_user_are_never_replaced(kifumill, tmp_path):
    run_with(tmp_path / "other", [random_game(seed, 4) for seed in (5, 6, 7)])
    folder = tmp_path / "out.kif"
    assert kifumill("export other out.kif")[0] == 0
    before = contents(folder)
    status, said = kifumill("export run out.kif")
    assert (status, "000001.kif was changed or has another" in said, contents(folder)) == (
        2,
        True,
        before,
    )
    with (folder / "000003.kif").open("ab") as file:
        file.write(b"*my comment\n")
    before = contents(folder)
    assert (kifumill("export other out.kif")[0], contents(folder)) == (2, before)
    (tmp_path / "mine.kif").mkdir()
    (tmp_path / "mine.kif/202401.kif").write_text("my game")
    assert kifumill("export run mine.kif")[0] == 2
    assert contents(tmp_path / "mine.kif") == {"202401.kif": b"my game"}


def test_a_smaller_kif_export_leaves_nothing_of_the_last(kifumill, tmp_path):
    games = [replace(random_game(n, 4), worker=name) for n, name in enumerate("abbcc")]
    run_with(tmp_path / "five", games)
    for option, files in [("", 5), ("--worker b", 2), ("--worker c --score-scale 600", 2)]:
        assert kifumill(f"export five out.kif {option}")[0] == 0
        assert len(contents(tmp_path / "out.kif")) == files
    assert kifumill("export five out.kif --worker a")[0] == 0
    assert [each.is_file() for each in tmp_path.glob("*out.kif*")] == [True]


def test_a_folder_with_no_list_is_replaced_if_no_file_would_change(tmp_path):
    write_apart(path := tmp_path / "out.kif", [b"1", b"2"], "a")
    (tmp_path / ".out.kif.exported.json").unlink()
    with pytest.raises(KifumillError, match="000002"):
        write_apart(path, [b"1"], "a")
    write_apart(path, [b"1", b"2", b"3"], "a")
    assert sorted(contents(path).values()) == [b"1", b"2", b"3"]


def test_the_first_list_of_exported_files_still_opens(tmp_path):
    sample = Path(__file__).parents[2] / "data" / "formats" / "exported-files-1.json"
    shutil.copy(sample, tmp_path / ".out.kif.exported.json")
    (path := tmp_path / "out.kif").mkdir()
    (path / "000001.kif").write_bytes(b"1")
    write_apart(path, [b"3", b"4"], "0123456789abcdef0123456789abcdef")
    assert sorted(contents(path).values()) == [b"3", b"4"]
