"""Each game comes in once: from files that grow, after a kill, and from other runs."""

import gzip
import hashlib
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from kifumill.data.imports import member, merging
from kifumill.data.imports.job import Importer
from kifumill_core.config.delivery import StorageSettings
from kifumill_core.formats.teacher import positions as teacher
from kifumill_core.formats.text.csa.writer import write_csa
from kifumill_core.formats.text.usi_lines import write_sfen
from kifumill_core.records import game_batch
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.reader import read_game_batches, read_games
from kifumill_core.store.shards import shard_path
from kifumill_core.store.sources import Copy, SourceLog, source_id
from kifumill_core.store.writer import GameWriter
from tests.delivery import assert_same_games, flip_byte, illegal_game
from tests.games import random_game
from tests.kifumill.data.examples import BINARY_WRITERS, as_bytes, import_into, imported

GAMES = [random_game(seed, 6) for seed in range(12)]
WRITERS = BINARY_WRITERS | {".csa": lambda *game: write_csa(*game) + b"/\n", ".sfen": write_sfen}
SAMPLES = Path(__file__).parents[2] / "data" / "formats"


def moves_of(games):
    return [move for game in games for move in game.moves]


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(game_batch, "MAX_GAMES", 3)
    monkeypatch.setattr("kifumill_core.formats.teacher.records.MAX_GAMES", 3)
    monkeypatch.setattr(member, "_COMMIT_PARTS", 1)


@pytest.mark.parametrize("extension", WRITERS)
def test_a_file_that_grows_adds_only_its_new_games(tmp_path, extension):
    for count in (1, 5, 5, 9):
        data = as_bytes(WRITERS[extension], GAMES[:count])
        _, games = imported(tmp_path, f"x{extension}", data)
        assert moves_of(games) == moves_of(GAMES[:count])
    data = gzip.compress(as_bytes(WRITERS[extension], GAMES))
    report, games = imported(tmp_path, f"renamed{extension}.gz", data)
    assert (moves_of(games), report.continued_files) == (moves_of(GAMES), 1)
    assert len({game.id for game in games}) == len(games)


@pytest.mark.parametrize("extension", BINARY_WRITERS)
def test_a_binary_file_may_have_ended_anywhere(tmp_path, extension):
    whole = as_bytes(WRITERS[extension], GAMES)
    for size in (*range(len(whole) // 5, len(whole), len(whole) // 7), len(whole)):
        _, games = imported(tmp_path, f"x{extension}", whole[:size])
    assert moves_of(games) == moves_of(GAMES)


@pytest.mark.parametrize(
    ("cut_after", "plies"),
    [
        ("+27", [1, 2]),
        ("+2726FU\n", [1, 1, 2]),
        ("-8384FU\n", [1, 2, 2]),
        ("-8384FU\n%TORYO", [1, 2]),
        ("'a comm", [1, 2]),
    ],
)
def test_a_game_that_was_still_being_written_is_added_when_it_is_whole(tmp_path, cut_after, plies):
    text = "PI\n+\n+7776FU\n%TORYO\n/\nPI\n+\n+2726FU\n-8384FU\n%TORYO\n'a comment\n"
    imported(tmp_path, "x.csa", text[: text.index(cut_after) + len(cut_after)])
    _, games = imported(tmp_path, "x.csa", text)
    assert (list(map(len, games)), games[-1].winner) == (plies, "white")


def test_an_edited_file_is_a_new_one_and_old_faults_are_not_named_again(tmp_path, caplog):
    lines = ["startpos moves 7g7f\n", "startpos moves 7g7e\n", "startpos moves 2g2f\n"]
    assert imported(tmp_path, "x.sfen", "".join(lines[:2]))[0].bad_records == 1
    report, _ = imported(tmp_path, "x.sfen", "".join(lines))
    assert (report.games, report.bad_records) == (1, 0)
    assert imported(tmp_path, "x.sfen", "".join(lines[::-1]))[0].games == 2


def test_a_text_is_known_by_the_digest_that_release_0_1_gave_it(tmp_path):
    imported(tmp_path, "x.kif", "先手：　Ａ\r\n\r\n   1 ７六歩(77)\r\n".encode("cp932"))
    (sources := SourceLog(RunFolder.open(tmp_path / "run"))).refresh()
    key = hashlib.sha256("先手: A\n1 7六歩(77)\n".encode()).hexdigest()
    assert sources.has_whole(source_id(key))


@pytest.mark.parametrize("sample", ["import-1", "import-2"])
def test_files_that_a_stored_run_imported_are_known_and_may_grow(tmp_path, sample):
    """The cut.* end inside a record. Release 0.1 made the first run, and kept no sizes of files.

    So there a file that has grown is a new file.
    """
    folder = shutil.copytree(SAMPLES / sample, tmp_path / "run")
    files = sorted((SAMPLES / "imported-files").iterdir())
    report, before = import_into(folder, *files)
    assert (report.known_files, report.games, len(before)) == (6, 0, 16)
    (tmp_path / "other.sfen").write_text("startpos moves 1g1f")
    import_into(folder, tmp_path / "other.sfen")
    for path in files:
        data, more = path.read_bytes(), as_bytes(WRITERS[path.suffix], GAMES[:1])
        if path.stem == "cut":  # the last 7 bytes of an unscored 7g7f that Black won
            data += {".psv": b"\0\x3b\x1e\1\0\1\0", ".hcpe3": b"\0\x3b\x1e\0\0\0\0"}[path.suffix]
        report, games = imported(tmp_path, path.name, data + more)
        new = moves_of(games[len(games) - report.games :])
        grown = ["7g7f"] * (path.stem == "cut") + GAMES[0].moves
        whole = moves_of(import_into(tmp_path / f"{path.name}-alone", tmp_path / path.name)[1])
        assert new == (whole if sample == "import-1" else grown), path.name


@pytest.mark.slow
@pytest.mark.parametrize("extension", WRITERS)
@pytest.mark.parametrize("later", [10, 12], ids=["the same file", "grown meanwhile"])
def test_a_killed_import_goes_on_where_it_stopped(
    tmp_path, monkeypatch, small_batches, extension, later
):
    add_parts, calls = SourceLog.add_parts, []

    def killed_at_the_third(*arguments, **options):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return add_parts(*arguments, **options)

    monkeypatch.setattr(SourceLog, "add_parts", killed_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        imported(tmp_path, f"x{extension}", as_bytes(WRITERS[extension], GAMES[:10]))
    report, games = imported(tmp_path, f"x{extension}", as_bytes(WRITERS[extension], GAMES[:later]))
    assert moves_of(games) == moves_of(GAMES[:later])
    assert 0 < report.games < len(games)


@pytest.mark.parametrize("extension", [".psv", ".hcpe3"])
def test_two_importers_of_one_file_store_each_game_once(
    tmp_path, monkeypatch, small_batches, extension
):
    add_parts, path = SourceLog.add_parts, tmp_path / f"x{extension}"
    path.write_bytes(as_bytes(WRITERS[extension], GAMES))

    def overtaken(log, content, parts, **options):
        monkeypatch.setattr(SourceLog, "add_parts", add_parts)
        first = game_batch.encode_game_batch(game_batch.decode_game_batch(parts[0].batch)[:1])
        ahead = parts[0]._replace(records=[1], batch=first)
        SourceLog(RunFolder.open(tmp_path / "run")).add_parts(content, [ahead], last=False)
        return add_parts(log, content, parts, **options)

    monkeypatch.setattr(SourceLog, "add_parts", overtaken)
    report, games = import_into(tmp_path / "run", path)
    assert (moves_of(games), report.games) == (moves_of(GAMES), len(games) - 1)


def played(folder, games, storage=None):
    run = RunFolder.create(folder)
    for game in games:
        GameWriter(run, storage).append([replace(game, worker="gpu7", seed=5, settings='{"a":1}')])
    return run


def test_a_merge_keeps_provenance_and_later_takes_only_new_games(kifumill, tmp_path):
    played(tmp_path / "a", GAMES[:3])
    assert kifumill("import a --dir b") == (0, "Imported 3 games (18 positions) into b.\n")
    assert kifumill("import a --dir b") == (0, "Imported 0 games (0 positions) into b.\n")
    played(tmp_path / "a", GAMES[3:5])
    assert kifumill("import a --dir b") == (0, "Imported 2 games (12 positions) into b.\n")
    assert_same_games(list(read_games("b")), list(read_games("a")))
    assert {(each.worker, each.seed) for each in read_games("b")} == {("gpu7", 5)}
    assert kifumill("verify b")[0] == 0


def test_a_game_comes_once_by_whatever_way(kifumill, tmp_path):
    played(tmp_path / "a", GAMES[:2])
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    for name, games in {"a": GAMES[2:4], "copy": GAMES[4:7], "b": GAMES[7:]}.items():
        played(tmp_path / name, games)
    for line in ("a --dir b", "b a copy a --dir c", "c --dir a", "a --dir b", "b --dir copy"):
        assert kifumill(f"import {line}")[0] == 0
    for name in ("a", "b", "c", "copy"):
        assert sorted(each.id for each in read_games(name)) == sorted(each.id for each in GAMES)


def test_a_file_that_either_run_imported_is_not_added_again(kifumill, tmp_path):
    for name, games in {"x.psv": GAMES[:2], "renamed.psv": GAMES[:2], "y.psv": GAMES[2:3]}.items():
        (tmp_path / name).write_bytes(as_bytes(teacher.write_psv, games))
    kifumill("import x.psv y.psv --dir a")
    assert "Passed over 12 games" in kifumill("import renamed.psv a y.psv --dir b")[1]
    assert moves_of(read_games("b")) == moves_of(GAMES[:3])


def test_games_that_retention_deleted_after_a_merge_do_not_come_back(kifumill, tmp_path):
    played(tmp_path / "a", GAMES[:3])
    kifumill("import a --dir b")
    played(tmp_path / "b", GAMES[3:6], StorageSettings(shard_mb=1e-6, keep_gb=1e-9))
    assert "Imported 0 games" in kifumill("import a --dir b")[1]
    assert "Could not merge 5 games" in kifumill("import b --dir c")[1]


def test_damage_in_the_other_run_fails_and_its_repair_is_merged_later(kifumill, tmp_path):
    run = played(tmp_path / "a", GAMES[:3])
    frame, sound = list(read_game_batches(run))[1].frame, shard_path(run, 0).read_bytes()
    flip_byte(shard_path(run, 0), frame.end - 5)
    status, said = kifumill("import a --dir b")
    assert (status, "Imported 2 games" in said) == (2, True)
    assert f"{frame.end - frame.start:,} bytes were not read" in said
    shard_path(run, 0).write_bytes(sound)
    assert kifumill("import a --dir b")[0] == 0
    assert sorted(each.id for each in read_games("b")) == sorted(each.id for each in GAMES[:3])


def test_an_illegal_game_is_not_merged(kifumill, tmp_path):
    batch = game_batch.encode_game_batch([illegal_game()])
    SourceLog(played(tmp_path / "a", GAMES[:1])).add_batches([Copy(batch)], {})
    assert kifumill("import a --dir b")[0] == 2
    assert moves_of(read_games("b")) == GAMES[0].moves


def test_a_killed_merge_goes_on_where_it_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "_COMMIT_BYTES", 1)
    other = played(tmp_path / "a", GAMES)

    def killed_half_way(done, total):
        if 2 * done > total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Importer(RunFolder.create(tmp_path / "b"), killed_half_way).add_files([other.path])
    report, games = import_into(tmp_path / "b", other.path)
    assert (moves_of(games), report.known_games) == (moves_of(GAMES), 0)
    assert 0 < report.games < len(GAMES)
