"""Every command that reads teacher files gives the same answers, whatever the format and packing.

Each command is a function from a file to the number of positions that it took from it.
"""

import logging
import re
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import kifumill
from generator.labelling.blocks import LONGEST_HISTORY
from kifumill.data.convert.job import convert
from kifumill.data.exports.job import export_games
from kifumill.data.inspect.job import inspect_files
from kifumill.data.positions.request import Request
from kifumill.data.shuffle.job import Shuffle, shuffle
from kifumill_core.config.learning import LearnerSettings
from kifumill_core.formats.books import index_cache
from kifumill_core.formats.books.openings import OpeningBook
from kifumill_core.formats.imported import MAX_PLIES
from kifumill_core.formats.teacher.positions import HCPE
from kifumill_core.formats.teacher.table import FORMATS
from kifumill_core.replay.accuracy import played_minibatches
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.system.errors import KifumillError
from tests.games import random_game
from tests.kifumill.data.examples import as_bytes, import_into, pack, run_with, story
from tests.kifumill.data.relabel.examples import SFENS, Constant, run_all
from tests.kifumill_core.formats.packing import COMPRESSIONS, packed
from trainer.learner.feeds.feed import FeedState, Share
from trainer.learner.feeds.files import FileFeed, TeacherData

PLIES = 3
GAMES = [
    replace(random_game(seed, PLIES, " ".join(sfen.split()[:3])), ending="resign", winner="black")
    for seed, sfen in enumerate(SFENS[20:140:20])
]
POSITIONS = PLIES * len(GAMES)
PACKINGS = ["", ".xz", ".zip", ".tar.gz"]


def imported(path):
    report, _ = import_into(path.parent / "run", path)
    if report.refused:
        raise KifumillError("refused")
    return report.positions


def inspected(path):
    summary = inspect_files([path]).summary
    if summary.refused:
        raise KifumillError(summary.refused[0])
    for damage in summary.damage:  # which the other commands log
        logging.warning(damage.cause)
    return summary.positions


def trained(path):
    settings = LearnerSettings(mirror=False, held_out=0)
    feed = FileFeed(TeacherData([path]), settings, FeedState(), Share(), seed=0)
    with feed.reading(threading.Event()):
        features = feed.draw(2 * POSITIONS, np.random.default_rng(0)).features
    return len(np.unique(features, axis=0))


def shuffled(path):
    extension = path.suffixes[0].replace("pack", "psv")
    return shuffle(Shuffle([path], path.with_name(f"out{extension}"))).written


COMMANDS = {
    "import": imported,
    "inspect": inspected,
    "relabel": lambda path: run_all([path], path.parent / "out").counts.positions,
    "convert": lambda path: convert(Request([path], path.with_name("out.psv"))).written,
    "shuffle": shuffled,
    "train --data": trained,
    "test": lambda path: sum(each.rows for each in played_minibatches(path, 64)),
    "batches": lambda path: sum(len(each.valid) for each in kifumill.batches(path)),
    "--openings": lambda path: len(OpeningBook(path)),
}


def manual():
    """From the table in formats.md: for each extension, the commands that take it."""
    text = (Path(__file__).parents[3] / "docs" / "formats.md").read_text()
    table = re.search(r"^\| extension \|.*?\n\n", text, re.DOTALL | re.MULTILINE)[0]
    (_, *names), _, *rows = (re.split(r" ?\| ?", line)[1:-1] for line in table.strip().split("\n"))
    return {
        extension: {
            name.strip("`") for name, cell in zip(names, cells, strict=True) if cell == "yes"
        }
        for extensions, *cells in rows
        for extension in re.findall(r"\.\w+", extensions)
    }


TAKEN = manual()
PAIRS = [(name, each) for name in COMMANDS for each in FORMATS if name in TAKEN[each]]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(index_cache, "cache_root", lambda: tmp_path / "cache")


def records_of(extension, games=GAMES):
    known = FORMATS[extension]
    write = known.writer or (lambda game, *_: pack(game))
    parts = [as_bytes(lambda *game: write(*game, known.scale), [game]) for game in games]
    if size := known.record_bytes:
        return [part[at : at + size] for part in parts for at in range(0, len(part), size)]
    return parts


def stored(folder, extension, packing, data):
    path = folder / (packing.strip(".") or "plain") / f"x{extension}{packing}"
    path.parent.mkdir()
    if packing in COMPRESSIONS:
        data = COMPRESSIONS[packing](data)
    elif packing:
        data = packed(packing, {"notes.txt": b"hello", f"in/a{extension}": data})
    path.write_bytes(data)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(("command", "extension"), PAIRS)
def test_a_sound_file_gives_every_position(tmp_path, command, extension):
    for packing in PACKINGS:
        path = stored(tmp_path, extension, packing, b"".join(records_of(extension)))
        assert COMMANDS[command](path) == POSITIONS, packing


@pytest.mark.slow
@pytest.mark.parametrize(("command", "extension"), PAIRS)
def test_a_damaged_record_and_a_cut_one_cost_only_themselves_and_are_reported(
    tmp_path, caplog, command, extension
):
    records = records_of(extension)
    records[1] = records[1][:1] + b"\xff" * 31 + records[1][32:]
    for packing in ("", ".zip"):
        caplog.clear()
        path = stored(tmp_path, extension, packing, b"".join(records)[:-1])
        assert COMMANDS[command](path) == POSITIONS - 2 * POSITIONS // len(records)
        assert re.search("no position|unreadable", caplog.text)
        assert re.search("truncated|cut short", caplog.text)


@pytest.mark.parametrize(("command", "extension"), PAIRS)
def test_a_file_of_any_other_format_is_refused_in_the_same_words(
    tmp_path, caplog, command, extension
):
    others = {each.name: name for name, each in FORMATS.items() if each is not FORMATS[extension]}
    for other, packing in zip(others.values(), PACKINGS * len(others), strict=False):
        (folder := tmp_path / other[1:]).mkdir()
        caplog.clear()
        with pytest.raises(KifumillError) as refusal:
            COMMANDS[command](stored(folder, extension, packing, b"".join(records_of(other))))
        assert f"is not {FORMATS[extension].name}, as" in f"{refusal.value} {caplog.text}", other


@pytest.mark.parametrize("command", COMMANDS)
def test_an_illegal_move_spoils_a_position_only_for_the_commands_that_use_its_move(
    tmp_path, command
):
    records = np.frombuffer(bytearray().join(records_of(".hcpe")), HCPE)
    records["move"][1] = 1
    keeps_it = command in ("inspect", "relabel", "shuffle", "--openings")
    assert (
        COMMANDS[command](stored(tmp_path, ".hcpe", "", records.tobytes()))
        == POSITIONS - 1 + keeps_it
    )


@pytest.mark.parametrize("extension", FORMATS)
def test_what_the_manual_does_not_promise_is_refused(tmp_path, extension):
    path = stored(tmp_path, extension, "", data := b"".join(records_of(extension)))
    for command in COMMANDS.keys() - TAKEN[extension]:
        with pytest.raises(KifumillError):
            COMMANDS[command](path)
    run, out = run_with(tmp_path / "games", GAMES), tmp_path / f"y{extension}"
    if "export" in TAKEN[extension]:
        export_games(run, out)
        assert out.read_bytes() == data
    else:
        with pytest.raises(KifumillError, match="names no format"):
            export_games(run, out)


@pytest.mark.parametrize("extension", TAKEN)
def test_convert_writes_what_export_writes(tmp_path, extension):
    request = Request(
        [stored(tmp_path, ".psv", "", b"".join(records_of(".psv")))], tmp_path / f"y{extension}"
    )
    if "export" in TAKEN[extension]:
        assert convert(request).written == inspected(request.out) == POSITIONS
    else:
        with pytest.raises(KifumillError, match="end the name in"):
            convert(request)


def test_relabel_changes_only_the_scores_of_a_pack_and_can_write_it_as_hcpe3(tmp_path):
    games = [*GAMES, replace(random_game(1, 4, START_SFEN), ending="move_limit", winner=None)]
    path = stored(tmp_path, ".pack", "", b"".join(map(pack, games)))
    run_all([path], out := tmp_path / "out", Constant(0.75))
    assert (out / "x.pack").read_bytes() == b"".join(
        pack(each, [659] * len(each)) for each in games
    )
    run_all([path], out, as_hcpe3=True)
    as_pack, as_hcpe3 = (
        [story(game)[1:] for game in import_into(tmp_path / name, out / name)[1]]
        for name in ("x.pack", "x.hcpe3")
    )
    assert as_hcpe3 == as_pack and len(as_pack) == len(games)


def test_relabel_gives_each_member_of_an_archive_a_file_inside_the_output_folder(tmp_path):
    psv, hcpe3 = (b"".join(records_of(extension)) for extension in (".psv", ".hcpe3"))
    members = {"z.psv": psv, "../../up.hcpe3": hcpe3, "/in/a.psv.gz": COMPRESSIONS[".gz"](psv[:80])}
    (archive := tmp_path / "set.tar.xz").write_bytes(packed(".tar.xz", members))
    summary = run_all([archive], out := tmp_path / "out", Constant(0.75))
    made = {str(path.relative_to(out)): path.stat().st_size for path in out.glob("set/**/*.*")}
    assert made == {"set/z.psv": len(psv), "set/up.hcpe3": len(hcpe3), "set/in/a.psv": 80}
    assert summary.finished == run_all([archive], out).skipped == 3
    values = np.concatenate([each.search_value for each in kifumill.batches(out / "set/z.psv")])
    assert values == pytest.approx(0.75, abs=1e-3)
    assert COMMANDS["batches"](archive) == COMMANDS["test"](archive) == 2 * POSITIONS + 2


def test_a_search_has_room_for_the_longest_game_that_is_read():
    assert LONGEST_HISTORY >= MAX_PLIES
