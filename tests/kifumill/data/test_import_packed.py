"""Compressed files, archives and folders of mixed files, as `import` takes them."""

import gzip
import logging
import lzma
import zlib

import pytest

from kifumill.data.imports.job import Importer
from kifumill.data.imports.reading import MemberBytes
from kifumill_core.formats.packing import archives
from kifumill_core.formats.teacher.positions import write_psv
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.reader import read_games
from kifumill_core.system import progress
from tests.games import random_game
from tests.kifumill.data.examples import as_bytes, imported
from tests.kifumill_core.formats.packing import COMPRESSIONS, packed

CSA = b"PI\n+\n+7776FU\n-3334FU\n%TORYO\n"
KIF = "手合割：平手\n1 ２六歩(27)\n2 投了\n".encode("cp932")
PSV = as_bytes(write_psv, [random_game(seed, 40) for seed in range(10)])


@pytest.mark.parametrize("ending", COMPRESSIONS)
def test_a_compressed_file_is_the_same_file_as_the_plain_one(tmp_path, ending):
    _, (game,) = imported(tmp_path, f"a.csa{ending}", COMPRESSIONS[ending](CSA))
    assert (game.moves, game.winner, game.worker) == (["7g7f", "3c3d"], "white", "a.csa")
    assert imported(tmp_path, "b.csa", CSA)[0].known_files == 1


@pytest.mark.parametrize("ending", [".zip", ".7z", ".tar.xz"])
def test_an_archive_is_read_as_a_folder_is(kifumill, tmp_path, caplog, ending):
    files = {"a.csa": CSA, "README": b"", "copy.csa": CSA, "d/empty.csa": b"", "d/棋譜.kif": KIF}
    files |= {"d/._棋譜.kif": b"\0\5", "x.psv.gz": gzip.compress(PSV)}
    (tmp_path / f"all{ending}").write_bytes(packed(ending, files))
    status, said = kifumill(f"import all{ending} --dir new")
    assert (status, f"all{ending}/d/empty.csa holds no game" in caplog.text) == (2, True)
    assert "Passed over 1 file that the run already has" in said
    assert "2 files that import does not read: 1 with no extension, 1 hidden." in said
    assert [game.worker for game in read_games("new")] == ["a.csa", "棋譜.kif"] + ["x.psv"] * 400


def test_a_folder_counts_and_names_the_kinds_that_it_passes_over(kifumill, tmp_path):
    (folder := tmp_path / "games").mkdir()
    for name in ("a.txt", "b.TXT", "c.txt.gz", "d.pgn", ".DS_Store"):
        (folder / name).touch()
    (folder / "link").symlink_to(folder)
    status, said = kifumill("import games --dir new")
    assert (status, "file, only 3 .txt, 1 .pgn, 1 hidden, 1 link to a folder" in said) == (2, True)
    (folder / "a.csa.xz").write_bytes(lzma.compress(CSA))
    (folder / "photos.zip").write_bytes(packed(".zip", {"a.jpg": b""}))
    status, said = kifumill("import games --dir new")
    assert (status, "Imported 1 game" in said) == (0, True)
    assert "Passed over 7 files that import does not read: 3 .txt, " in said and "1 .jpg" in said


def test_an_archive_with_no_game_fails(kifumill, tmp_path):
    (tmp_path / "a.zip").write_bytes(packed(".zip", {"a.jpg": b""}))
    status, said = kifumill("import a.zip --dir new")
    assert (status, "1 .jpg" in said) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["x.psv.gz", "x.psv.xz", "x.tar.gz"])
def test_an_unfinished_download_gives_what_it_has_and_the_rest_later(
    kifumill, tmp_path, caplog, name
):
    whole = COMPRESSIONS[name[-3:]](
        packed(".tar", {"a.csa": CSA, "x.psv": PSV * 30}) if "tar" in name else PSV
    )
    (tmp_path / name).write_bytes(whole[: -len(whole) // 10])
    assert (kifumill(f"import {name} --dir new")[0], "is truncated" in caplog.text) == (0, True)
    first = len(list(read_games("new")))
    (tmp_path / name).write_bytes(whole)
    kifumill(f"import {name} --dir new")
    assert 0 < first < len(list(read_games("new"))) == (12001 if "tar" in name else 400)


@pytest.mark.parametrize("name", ["x.psv.gz", "x.csa.gz", "x.tar.gz"])
def test_nothing_is_taken_from_a_file_whose_checksum_is_wrong(tmp_path, name):
    content = {"x.psv.gz": PSV, "x.csa.gz": CSA, "x.tar.gz": packed(".tar", {"a.csa": CSA})}[name]
    data = bytearray(gzip.compress(content))
    data[-6] ^= 1
    report, games = imported(tmp_path, name, data)
    assert (games, report.refused) == ([], [tmp_path / name])


def test_a_damaged_member_of_a_zip_costs_no_other(tmp_path):
    data = bytearray(packed(".zip", {"x.psv": PSV, "a.csa": CSA}))
    data[500] ^= 1
    report, games = imported(tmp_path, "x.zip", data)
    assert (len(games), report.refused) == (1, [tmp_path / "x.zip" / "x.psv"])


@pytest.mark.parametrize("files", [{"b.csa": b"\n" * (1 << 22)}, {str(n): b"" for n in range(999)}])
def test_a_bomb_is_refused_before_any_of_it_is_read(tmp_path, monkeypatch, caplog, files):
    monkeypatch.setattr(archives, "FREE_BYTES", 1 << 16)
    report, games = imported(tmp_path, "x.tar.xz", packed(".tar.xz", {"a.csa": CSA} | files))
    assert (games, len(report.refused), "over 200 times" in caplog.text) == ([], 1, True)


def test_progress_rises_to_the_size_on_disk(tmp_path):
    path, seen = tmp_path / "x.psv", []
    path.write_bytes(PSV * 50)
    run = RunFolder.create(tmp_path / "run")
    Importer(run, lambda *progress: seen.append(progress)).add_files([path])
    assert seen == sorted(seen) and seen[-1] == (800_000, 800_000)
    assert any(200_000 < done < 600_000 for done, _ in seen)


def test_without_a_terminal_the_time_left_is_logged(monkeypatch, caplog):
    times = iter([0, 4, 20, 25])
    clock = type("Clock", (), {"monotonic": times.__next__})
    monkeypatch.setattr("kifumill_core.system.progress.time", clock)
    with caplog.at_level(logging.INFO), progress.progress_bar("Importing") as on_progress:
        for done in (300, 320, 400, 420):
            on_progress(done, 1000)
    assert caplog.messages == ["Importing: 40%, about 0:02:00 left"]


def test_reads_of_any_size_give_all_that_lies_before_a_cut(tmp_path):
    cut = gzip.compress(PSV)[:-100]
    (path := tmp_path / "a.psv.gz").write_bytes(cut)
    members = archives.members(path)
    stream = MemberBytes(next(members), lambda _: None, None)
    data = stream.read(10) + b"".join(iter(lambda: stream.read(1 << 20), b""))
    assert (data, stream.cut_short) == (zlib.decompressobj(wbits=31).decompress(cut), True)
