import gzip
import zipfile
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import product

import cshogi
import cshogi.CSA
import numpy as np
import pytest

import kifumill
from kifumill.data.convert import job
from kifumill.data.convert.job import STATE_FORMAT, State, convert
from kifumill.data.positions import blocks, census, work_folder
from kifumill.data.positions.request import Request
from kifumill_core.formats.teacher.hcpe3 import write_hcpe3
from kifumill_core.formats.teacher.positions import HCPE, PSV, write_psv
from kifumill_core.formats.teacher.scale_marks import marked_scale
from kifumill_core.formats.text.csa.writer import write_csa
from kifumill_core.run.folder import RunFolder
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.versioned_json import read_stored
from tests.cases import CASES
from tests.games import random_game
from tests.kifumill.data.by_cshogi import command, counts_of, games_in, labels, positions_in
from tests.kifumill.data.examples import (
    BINARY_WRITERS,
    PUBLIC_DATA,
    SIX_PIECE_HANDICAP,
    as_bytes,
    chances,
    games_of_every_ending,
    hcpe3,
    import_into,
    needs_public_data,
    pack,
    scored_file,
    scripted_game,
    stored_values,
    story,
)

GAMES = games_of_every_ending()
SCORES = [0, 1, -250, 7777, 14_001, -29_999, 30_000, -31_996, 31_999, 32_000, -32_768, 32_767]


def written(path, games=GAMES):
    path.write_bytes(as_bytes(BINARY_WRITERS[path.suffix], games))
    return path


def converted(source, name, **options):
    convert(Request([source], out := source.with_name(name), **options))
    return out


@pytest.mark.parametrize(("source", "target"), [*product([".hcpe3", ".hcpe", ".psv"], repeat=2)])
def test_cshogi_reads_the_same_positions_after_a_conversion(tmp_path, source, target):
    file = written(tmp_path / f"a{source}")
    out = converted(file, f"b{target}")
    assert labels(positions_in(out)) == labels(positions_in(file))
    assert source != target or out.read_bytes() == file.read_bytes()


def test_positions_are_packed_byte_for_byte_as_cshogi_packs_them(tmp_path):
    hcpe = converted(written(tmp_path / "a.hcpe3"), "b.hcpe")
    psv, board, packed = (
        np.fromfile(converted(hcpe, "c.psv"), PSV),
        cshogi.Board(),
        np.zeros(32, "B"),
    )
    for ours, theirs in zip(psv["position"], np.fromfile(hcpe, HCPE)["position"], strict=True):
        board.set_hcp(theirs.copy())
        board.to_psfen(packed)
        assert ours.tolist() == packed.tolist()
        board.to_hcp(packed)
        assert theirs.tolist() == packed.tolist()


@needs_public_data
@pytest.mark.parametrize("target", [".hcpe", ".hcpe3"])
def test_a_psv_becomes_what_rshogi_makes_of_it(tmp_path, target):
    convert(Request([PUBLIC_DATA / "teacher/same-30.psv"], out := tmp_path / f"a{target}"))
    theirs = bytearray((PUBLIC_DATA / f"teacher/same-30{target}").read_bytes())
    if target == ".hcpe3":  # it writes a draw as 0, which dlshogi's tools do not know
        theirs[34::46] = theirs[34::46].replace(b"\0", b"\4")
    assert out.read_bytes() == theirs


def test_a_pack_keeps_its_games_and_move_numbers_and_loses_those_that_broke_off(tmp_path):
    late = replace(GAMES[7], start_sfen=GAMES[7].start_sfen.rsplit(" ", 1)[0] + " 41")
    (file := tmp_path / "a.pack").write_bytes(pack(GAMES[0]) + pack(late) + pack(late)[:-1] + b"\4")
    counts = counts_of("convert", file, "--out", psv := tmp_path / "b.psv")
    plies = [*range(1, len(GAMES[0]) + 1), *range(41, 41 + len(late))]
    assert ([each.ply for each in positions_in(psv)], counts["no_result"]) == (plies, len(late))
    games = games_in(converted(file, "b.hcpe3"))
    assert [[each.visits for each in game] for game in games] == [
        [{move: 1} for move in game.moves] for game in (GAMES[0], late)
    ]


@pytest.mark.parametrize("source", [".hcpe3", ".hcpe", ".psv", ".pack", ".csa"])
def test_scores_are_copied_exactly_through_every_format_and_keep_their_meaning(tmp_path, source):
    file = scored_file(tmp_path / f"a{source}", SCORES)
    scale = 600 if source in (".psv", ".pack") else 756.0864962951762
    for name in ("b.hcpe3", "c.psv", "d.hcpe"):
        file = converted(file, name)
        assert [each.score for each in positions_in(file)] == SCORES
        values = next(kifumill.batches(file, shuffle=0)).search_value
        assert values[1:4].tolist() == chances(SCORES[1:4], scale)


@pytest.mark.parametrize("text", [".csa", ".kif", ".kifu"])
def test_scores_come_back_exactly_from_text_and_import_reads_them_at_their_scale(tmp_path, text):
    file = converted(scored_file(tmp_path / "a.pack", SCORES), f"b{text}")
    assert [each.score for each in positions_in(converted(file, "c.psv"))] == SCORES
    assert marked_scale(tmp_path / "c.psv") == 600
    import_into(tmp_path / "run", file)
    assert stored_values(RunFolder.open(tmp_path / "run"))[:4] == chances(SCORES[:4], 600)


def test_a_scale_that_is_asked_for_converts_all_but_mates_and_replaces_the_mark(tmp_path):
    file, out = scored_file(tmp_path / "a.hcpe", SCORES), tmp_path / "b.psv"
    assert (
        "their scale is 756.086 and not PSV's usual 600"
        in command("convert", file, "--out", out).stdout
    )
    assert marked_scale(out) == pytest.approx(756.0865)
    command("convert", file, "--out", out, "--score-scale", 600)
    assert [each.score for each in positions_in(out)] == [
        0,
        1,
        -198,
        6172,
        11_111,
        -23_806,
        *SCORES[6:],
    ]
    assert marked_scale(out) is None
    converted(file, "b.psv", input_scale=465, score_scale=930)
    assert [each.score for each in positions_in(out)][2:7] == [
        -500,
        15_554,
        28_002,
        -29_999,
        30_000,
    ]
    assert marked_scale(out) == 930


def test_scores_of_different_scales_are_not_mixed(tmp_path):
    files = [scored_file(tmp_path / name, [756, 756]) for name in ("a.hcpe", "b.psv")]
    with pytest.raises(KifumillError, match=r"756.086, and .* at 600: give --score-scale 600"):
        convert(Request(files, out := tmp_path / "c.psv"))
    convert(Request(files, out, score_scale=600))
    assert [each.score for each in positions_in(out)] == [600, 600, 756, 756]


@pytest.mark.parametrize("text", [".csa", ".kifu"])
def test_games_and_their_endings_survive_text(tmp_path, text):
    file = written(tmp_path / "a.hcpe3")
    back = converted(converted(file, f"b{text}"), "c.hcpe3")
    before, after = (import_into(tmp_path / each.stem, each)[1] for each in (file, back))
    assert list(map(story, after)) == list(map(story, before))
    if text == ".csa":
        theirs = cshogi.CSA.Parser.parse_file(str(tmp_path / "b.csa"))
        moves = [list(map(cshogi.move_to_usi, game.moves)) for game in theirs]
        assert moves == [game.moves for game in GAMES]


def test_bare_positions_go_between_sfen_hcp_and_psv(tmp_path):
    lines = [f"position sfen {game.start_sfen}" for game in GAMES[6:12]]
    (file := tmp_path / "a.sfen").write_text("\n".join([*lines, "position sfen 9/9 b -", ""]))
    assert converted(converted(file, "b.hcp"), "c.sfen").read_text().splitlines() == lines
    counts = counts_of("convert", file, "--out", tmp_path / "d.psv")
    assert (counts["written"], counts["damaged"], counts["losses"]["unknown_results"]) == (6, 1, 6)
    with pytest.raises(KifumillError, match="they have no move, which hcpe3 needs"):
        converted(file, "e.hcpe3")
    assert not list(tmp_path.glob("*e.hcpe3*"))


def test_the_summary_counts_what_is_left_out_and_what_is_lost(tmp_path):
    plies = ("7g7f", {}), ("3c3d", {"3c3d": 5, "8c8d": 2}), ("2g2f", {"2g2f": 0, "6g6f": 0})
    (file := tmp_path / "a.hcpe3").write_bytes(hcpe3(*plies, ("8c8d", {"8c8d": 1})))
    assert command("convert", file, "--out", tmp_path / "b.hcp").stdout.splitlines()[1:] == [
        "Left out 2: moves that were played without a search.",
        "Lost the visit counts of 1 position.",
        *(f"Lost the {what} of 2 positions." for what in ("moves", "scores", "results")),
        "Lost the move numbers of 2 positions.",
    ]
    handicap = scripted_game(SIX_PIECE_HANDICAP, "5a5b 7g7f", "resign", "black")
    psv = written(tmp_path / "c.psv", [handicap, GAMES[-1]])
    assert counts_of("convert", psv, "--out", tmp_path / "d.hcpe3")["handicap"] == 2
    assert counts_of("convert", psv, "--out", tmp_path / "d.hcpe")["losses"]["handicaps"] == 2


def test_second_scores_are_copied_or_counted_and_an_older_move_encoding_is_refused(tmp_path):
    (dual := tmp_path / "a.psv").write_bytes((CASES / "dual_label.psv").read_bytes())
    assert converted(dual, "b.psv").read_bytes() == dual.read_bytes()
    doubled = np.fromfile(converted(dual, "b.psv", score_scale=1200), PSV)["move"].view("<i2")
    assert doubled.tolist() == (2 * np.fromfile(dual, PSV)["move"].view("<i2")).tolist()
    assert counts_of("convert", dual, "--out", tmp_path / "b.hcpe")["losses"]["second_scores"] == 24
    records = np.fromfile(written(file := tmp_path / "old.psv"), PSV)
    records["move"] = 5
    records.tofile(file)
    with pytest.raises(KifumillError, match="older encoding"):
        converted(file, "b.hcpe")
    assert converted(file, "b.hcp").stat().st_size == 32 * len(records)


def test_a_game_too_long_for_dlshogi_becomes_several(tmp_path):
    game = scripted_game(START_SFEN, "5i5h 5a5b 5h5i 5b5a " * 130, "resign", "white")
    games = games_in(converted(written(tmp_path / "a.pack", [game]), "b.hcpe3"))
    assert [len(each) for each in games] == [512, 8]


def entered(sfen):
    ranks = sfen.split()[0].split("/")
    return "K" in "".join(ranks[:3]) or "k" in "".join(ranks[6:])


@pytest.mark.parametrize("name", ["convert", "shuffle"])
@pytest.mark.parametrize(("source", "target"), [(".psv", ".psv"), (".pack", ".hcpe3")])
def test_each_filter_drops_what_cshogi_would(tmp_path, name, source, target):
    file = written(tmp_path / f"a{source}", [*GAMES, *GAMES[2:9]])
    everything = positions_in(converted(file, "all.psv"))
    test = written(tmp_path / "test.hcpe3", GAMES[:1])
    excluded = {each.sfen for game in games_in(test) for each in game}
    kept, reasons = {}, Counter()
    for each in everything:
        board = cshogi.Board(f"{each.sfen} 1")
        applies = {
            "beyond_score": abs(each.score) > 1000,
            "beyond_plies": not 3 <= each.ply <= 120,
            "in_check": board.is_check(),
            "captures": cshogi.move_cap(board.move_from_usi(each.move)) != 0,
            "excluded": each.sfen in excluded,
            "duplicates": each.sfen in kept,
            "written": True,
        }
        reasons[reason := next(key for key, does in applies.items() if does)] += 1
        if reason == "written":
            kept[each.sfen] = each[:4]
    words = name, file, "--out", (out := tmp_path / f"b{target}")
    filters = "--unique --skip-checks --skip-captures --max-score 1000 --min-ply 3 --max-ply 120"
    counts, order = counts_of(*words, *filters.split(), "--without", test), list
    if name == "shuffle":
        order = sorted
    assert len(reasons) >= 6 and {key: counts[key] for key in reasons} == reasons
    assert order(labels(positions_in(out))) == order(kept.values())
    command(*words, "--only-entering-king")
    wanted = [each for each in everything if entered(each.sfen)]
    assert wanted and order(labels(positions_in(out))) == order(labels(wanted))


def test_move_numbers_of_hcpe3_count_only_from_the_usual_start(tmp_path):
    file = written(tmp_path / "a.hcpe3", [GAMES[-1], GAMES[7]])
    counts = counts_of("convert", file, "--out", tmp_path / "b.hcpe3", "--min-ply", 2)
    assert (counts["beyond_plies"], counts["no_ply"]) == (1, len(GAMES[7]))
    assert [[each.move for each in game] for game in games_in(tmp_path / "b.hcpe3")] == [
        ["3c3d", "8h2b+"]
    ]


def test_a_move_number_of_0_is_within_no_range(tmp_path):
    records = np.fromfile(file := written(tmp_path / "a.psv"), PSV)
    records["ply"][-3:] = 0
    records.tofile(file)
    counts = counts_of("convert", file, "--out", tmp_path / "b.psv", "--max-ply", 9999)
    assert (counts["no_ply"], counts["written"]) == (3, len(records) - 3)


def test_a_compressed_input_does_not_get_the_mark_of_its_rescaled_output(tmp_path):
    data = as_bytes(BINARY_WRITERS[".psv"], GAMES[7:9])
    (file := tmp_path / "a.psv.gz").write_bytes(gzip.compress(data))
    with pytest.raises(KifumillError, match="would share its mark"):
        converted(file, "a.psv", score_scale=300)
    assert marked_scale(file) is None
    assert converted(file, "a.psv", score_scale=600).read_bytes() == data


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ("a.hcpe b.psv", {"min_ply": 2}, "hcpe has no move number"),
        ("a.hcpe3 b.psv", {"max_ply": 2}, "hcpe3 has no move number"),
        ("a.psv b.psv", {"max_ply": 2}, "first records have no move number"),
        ("a.psv b.psv", {"min_ply": 3, "max_ply": 2}, "swap them"),
        ("a.hcp b.psv", {"max_score": 2}, "HCP has no score"),
        ("a.hcp b.psv", {"skip_captures": True}, "HCP has no move"),
        ("a.sfen b.hcp", {"max_score": 2}, "SFEN has no score"),
        ("a.sfen b.psv", {}, "they have no result"),
        ("a.psv b.hcp", {"score_scale": 600}, "leave out --score-scale"),
        ("a.psv b.psv", {"input_scale": 0}, "--input-scale 0 is not between"),
        ("a.psv b.pack", {}, "end the name in"),
        ("a.psv a.psv", {}, "is an input"),
    ],
)
def test_a_mistake_is_refused_and_changes_nothing(tmp_path, names, options, message):
    name, out = names.split()
    file = converted(written(tmp_path / "first.hcpe", GAMES[7:9]), name)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with pytest.raises(KifumillError, match=message):
        converted(file, out, **options)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_a_folder_of_games_replaces_only_its_own_and_can_be_read_again(tmp_path):
    file = written(tmp_path / "a.hcpe3", GAMES[-3:])
    assert len(list(converted(file, "b.kif").iterdir())) == 3
    folder = converted(file, "b.kif", skip_captures=True)
    assert len(converted(folder, "c.sfen").read_text().splitlines()) == 3
    with pytest.raises(KifumillError, match="would be lost"):
        converted(written(tmp_path / "other.hcpe3", GAMES[:2]), "b.kif")
    with pytest.raises(KifumillError, match="holds an input"):
        convert(Request([folder / "000001.kif"], folder))


def test_bad_records_are_named_and_a_file_that_cannot_be_read_on_fails(tmp_path, caplog):
    records = np.frombuffer(bytearray(as_bytes(write_psv, GAMES[:1])), PSV)
    records["move"][2], records["result"][4], records["position"][6] = 5, 7, 255
    with zipfile.ZipFile(file := tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.psv", records.tobytes())
        archive.writestr("b.csa", as_bytes(write_csa, GAMES[-1:]).replace(b"-3334", b"-3335"))
    words = "convert", file, "--out", tmp_path / "b.hcpe", "--score-scale", 600
    result = command(*words)
    assert result.exit_code == 0 and "Left out 4: damaged." in result.stdout
    for fault in (
        "a.psv, record 3: move",
        "record 5: 7 is no result",
        "record 7: these",
        "b.csa, line",
    ):
        assert fault in result.stderr
    (broken := tmp_path / "c.hcpe3").write_bytes(as_bytes(write_hcpe3, GAMES[:3]) + bytes(100))
    result = command(*words, broken)
    assert result.exit_code == 1 and "Could not read 100 bytes" in result.stdout


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    ("name", "target", "unique"),
    [
        ("a.psv", ".hcpe", False),
        ("a.hcpe3.gz", ".hcpe3", False),
        ("a.csa", ".csa", False),
        ("a.pack", ".psv", True),
    ],
)
def test_a_conversion_that_is_killed_again_and_again_ends_as_a_whole_one(
    tmp_path, monkeypatch, name, target, unique
):
    games, file = [random_game(seed % 5, 12) for seed in range(7)], tmp_path / name
    data = as_bytes({**BINARY_WRITERS, ".csa": write_csa}[file.suffixes[0]], games)
    file.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    request = Request([file, file], tmp_path / f"b{target}", unique=unique, max_score=900)
    whole = convert(replace(request, out=tmp_path / f"whole{target}"))
    monkeypatch.setattr(blocks, "BLOCK_POSITIONS", 30)
    monkeypatch.setattr(census, "_WINDOW", 50)
    monkeypatch.setattr(work_folder, "SAVE_SECONDS", 0)
    save, saves = work_folder.WorkFolder.save, []

    def dying(*arguments):
        """Each run dies before its third save, with more than it has saved on the disk."""
        saves.append(1)
        if len(saves) % 3 == 0:
            raise Killed
        save(*arguments)

    monkeypatch.setattr(work_folder.WorkFolder, "save", dying)
    resumed = None
    while resumed is None:
        assert len(saves) < 60 and not request.out.exists()
        with suppress(Killed):
            resumed = convert(request)
    assert len(saves) > 6 and +resumed.counts == +whole.counts
    assert request.out.read_bytes() == (tmp_path / f"whole{target}").read_bytes()
    assert not list(tmp_path.glob(".b*"))


def test_a_killed_conversion_of_a_file_that_has_changed_starts_afresh(tmp_path, monkeypatch):
    file = written(tmp_path / "a.psv", GAMES[:1])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(job, "publish", lambda *_: 1 / 0)
        converted(file, "b.psv")
    assert converted(written(file, GAMES[1:2]), "b.psv").read_bytes() == file.read_bytes()


def test_the_stored_state_still_reads():
    state = read_stored(CASES.parent / "formats" / "convert-1.json", State, STATE_FORMAT)
    assert (state.place.records, state.size, state.census.bucket_marks) == (30, 1140, [2])
