import io
import random
import shutil

import numpy as np
import pytest

from kifumill_core.formats.teacher import positions as teacher
from kifumill_core.formats.teacher.hcpe3 import write_hcpe3
from kifumill_core.formats.teacher.huffman import HCP, encode_positions
from kifumill_core.formats.teacher.screening import MATES, SOUND, decode_sfens, judge
from kifumill_core.formats.text.csa.writer import write_csa
from kifumill_core.formats.text.kif.writer import write_kifu
from kifumill_core.formats.text.kifu import Kifu, replay
from kifumill_core.formats.text.usi_lines import write_sfen
from kifumill_core.records.legality import check_game
from kifumill_core.shogi.notation import START_SFEN, move_from_usi
from kifumill_core.shogi.position import Position
from kifumill_core.shogi.sfen import parse_sfen
from kifumill_core.system.errors import KifumillError
from tests.games import random_game
from tests.kifumill.data.examples import (
    MATE_IN_ONE,
    PUBLIC_DATA,
    as_bytes,
    games_of_every_ending,
    hcpe,
    hcpe3,
    import_into,
    imported,
    needs_public_data,
    read_hcpe3,
    story,
)

TWO_MOVES = "PI\n+\n+7776FU\n'** 50\n-3334FU\n"
KIF_MOVES = "手合割：平手\n1 ７六歩(77)\n**評価値=50\n2 ３四歩(33)\n"
MATE = "P-51OU\nP+59OU53FU00KI\nP-00AL\n+\n+0052KI\n"


def unnumbered(game):
    return game.start_sfen.split()[:3], *story(game)[1:]


@needs_public_data
def test_real_games_get_the_results_that_a_replay_gives(tmp_path):
    report, games = import_into(tmp_path, PUBLIC_DATA / "games")
    assert (report.bad_records, report.refused) == (0, [])
    assert {g.worker: (len(g), g.ending, g.winner, g.has_result) for g in games} == {
        "floodgate-resign.csa": (158, "resign", "white", True),
        "habu-fujii-2006.kif": (181, "resign", "black", True),
        "jishogi_kachi.csa": (315, "declaration", "white", True),
        "kifu09136.csa": (102, "unknown", None, False),
        "kifu10616.csa": (165, "unknown", None, False),
        "kifu11058.csa": (117, "unknown", None, False),
        "max_moves_draw.csa": (256, "unknown", None, False),
        "oute_sennichite.csa": (110, "perpetual_check", "white", True),
        "uchifuzume.csa": (103, "unknown", None, False),
    }


@needs_public_data
def test_the_same_records_in_three_formats_import_alike(tmp_path):
    def records(extension):
        path = PUBLIC_DATA / f"teacher/same-30.{extension}"
        _, games = import_into(tmp_path / extension, path, score_scale=600)
        return [(unnumbered(game), game.search_values.tolist(), game.policy(0)) for game in games]

    assert len(expected := records("psv")) == 30
    assert records("hcpe") == records("hcpe3") == expected


@needs_public_data
def test_an_older_move_encoding_is_reported_and_adds_nothing(tmp_path, caplog):
    path = PUBLIC_DATA / "teacher/legacy-moves.psv"
    report, games = import_into(tmp_path, path)
    assert (games, report.refused) == ([], [path])
    assert "legacy-moves.psv, record 7: move 0x2917 is illegal" in caplog.text
    assert (tmp_path / "logs/import.log").read_text().count("\n") == report.bad_records == 36


def test_a_file_its_copy_and_its_text_saved_again_add_nothing(tmp_path):
    folder = tmp_path / "games"
    (folder / "deep").mkdir(parents=True)
    (folder / "a.hcpe").write_bytes(hcpe("7g7f") * 2)
    shutil.copy(folder / "a.hcpe", folder / "deep/B.HCPE")
    (folder / "a.kif").write_text(KIF_MOVES, "cp932")
    (folder / "b.kifu").write_text(KIF_MOVES + "\n", "utf-16", newline="\r\n")
    (folder / "notes.txt").write_text("not a game")
    (folder / "._a.kif").write_bytes(b"\0\5\x16\7")
    report, games = import_into(tmp_path / "run", folder)
    assert (report.known_files, report.refused, len({game.id for game in games})) == (2, [], 3)
    report, games = import_into(tmp_path / "run", folder)
    assert (report.known_files, report.games, len(games)) == (4, 0, 3)


def test_an_hcpe3_cut_anywhere_gives_its_whole_games():
    first, second = (as_bytes(write_hcpe3, [random_game(seed, 3)]) for seed in (1, 2))
    for size in range(1, len(second)):
        game, fault = read_hcpe3(io.BytesIO(first + second[:size]))
        assert game.game().moves == random_game(1, 3).moves
        assert (fault.place, "truncated" in fault.cause) == ("record 2", True)


def test_bad_hcpe3_records_are_named_and_the_rest_kept(tmp_path, caplog):
    records = [
        hcpe3(("7g7e", {})),
        hcpe3(("7g7f", {"7g7f": 0, "2g2f": 0}), ("3c3d", {"3c3d": 5, "8c8d": 0})),
        hcpe3(("7g7f", {"7g7f": 3, "5a5b": 1})),
        hcpe3(("7g7f", {"7g7f": 1}), result=3),
        hcpe3(("7g7f", {"7g7f": 60000, "2g2f": 60000})),
        b"\xff" * 80,
    ]
    report, (partly, large) = imported(tmp_path, "x.hcpe3", b"".join(records))
    assert (report.bad_records, report.unread_bytes) == (3, 80)
    for expected in (
        "x.hcpe3, record 1: move 1, 7g7e, is illegal",
        "x.hcpe3, record 2: the visits of move 1 are all zero",
        "x.hcpe3, record 3: the policy of move 1 has 5a5b, illegal",
        "x.hcpe3, record 4: 3 is no result",
        "x.hcpe3, record 6: the file is damaged",
    ):
        assert expected in caplog.text
    assert partly.full_search.tolist() == [False, True]
    assert [partly.policy(0), partly.policy(1)] == [{}, {"3c3d": 1}]
    assert large.policy(0) == {"7g7f": 0.5, "2g2f": 0.5}


def test_bad_hcpe_records_are_named_and_the_rest_kept(tmp_path, caplog):
    mate = hcpe("G*5b", score=32767, result=2, sfen=MATE_IN_ONE)
    records = [hcpe("7g7f", -756, 0), hcpe("3c3d"), bytes(38), hcpe("7g7f", result=7), mate, b"x"]
    _, (drawn, mated) = imported(tmp_path, "x.hcpe", b"".join(records))
    assert story(drawn) == (START_SFEN, ["7g7f"], "unknown", None, True)
    assert drawn.search_values[0] == pytest.approx(0.26896, abs=1e-5)
    assert (mated.ending, mated.winner, mated.search_values[0]) == ("mate", "black", 1)
    places = [message.split(", ")[1].split(":")[0] for message in caplog.messages]
    assert places == ["record 2", "record 3", "record 4", "record 6"]


def test_psv_and_hcpe_exports_import_to_the_same_positions(tmp_path):
    games = games_of_every_ending()
    _, from_psv = imported(tmp_path, "x.psv", as_bytes(teacher.write_psv, games))
    _, both = imported(tmp_path, "x.hcpe", as_bytes(teacher.write_hcpe, games))
    expected = [([move], game.winner) for game in games for move in game.moves]
    assert [(each.moves, each.winner) for each in from_psv] == expected
    assert list(map(unnumbered, both)) == 2 * list(map(unnumbered, from_psv))


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("x.csa", TWO_MOVES + "%TORYO\n'summary:toryo:a win:b lose", ("resign", "white", True)),
        ("x.csa", TWO_MOVES + "'summary:toryo:a lose:b win", ("unknown", None, False)),
        ("x.csa", TWO_MOVES + "%KACHI", ("unknown", None, False)),
        ("x.csa", TWO_MOVES + "%TSUMI", ("unknown", None, False)),
        ("x.csa", TWO_MOVES + "%SENNICHITE", ("unknown", None, True)),
        ("x.csa", TWO_MOVES + "%MAX_MOVES", ("move_limit", None, True)),
        ("x.csa", TWO_MOVES + "+7674FU\n%ILLEGAL_MOVE", ("unknown", None, False)),
        ("x.csa", MATE + "%TIME_UP", ("mate", "black", True)),
        ("x.csa", MATE + "-5152OU\n%HIKIWAKE", ("mate", "black", True)),
        ("x.kif", KIF_MOVES + "まで2手で後手の勝ち", ("resign", "white", True)),
        ("x.sfen", "startpos moves" + " 5i5h 5a5b 5h5i 5b5a" * 3, ("repetition", None, True)),
        ("x.sfen", "position startpos moves 7g7f resign", ("resign", "black", True)),
    ],
)
def test_the_rules_decide_before_the_record_does(tmp_path, name, text, expected):
    _, (game,) = imported(tmp_path, name, text)
    assert story(game)[2:] == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("x.csa", TWO_MOVES + "%TIME_UP"),
        ("x.csa", TWO_MOVES + "%CHUDAN"),
        ("x.csa", TWO_MOVES + "%TORYO\n'summary:abnormal:a lose:b win"),
        ("x.kif", KIF_MOVES + "3 切れ負け\nまで2手で後手の勝ち"),
        ("x.kif", KIF_MOVES + "*接続切れにて終局\n3 投了"),
        ("x.kif", KIF_MOVES + "まで2手で時間切れにより後手の勝ち"),
    ],
)
def test_a_time_out_or_a_lost_connection_gives_no_value_target(tmp_path, name, text):
    _, (game,) = imported(tmp_path, name, text)
    assert (game.has_result, game.policy(0)) == (False, {"7g7f": 1})
    assert np.isnan(game.search_values).all()


def test_huge_evaluations_clamp_and_keep_their_sign(tmp_path):
    text = "PI\n+\n+7776FU\n'** 100000\n-3334FU\n'** 100000\n+2726FU\n'** -100000\n%TORYO"
    _, games = imported(tmp_path, "x.csa", text)
    records = np.frombuffer(as_bytes(teacher.write_hcpe, games), teacher.HCPE)
    assert records["score"].tolist() == [30000, -30000, -30000]


def test_an_illegal_move_costs_its_game_only(tmp_path, caplog):
    text = f"{TWO_MOVES}+7674FU\n-8384FU\n%TORYO\n/\n{TWO_MOVES}%TORYO"
    report, (game,) = imported(tmp_path, "x.csa", text)
    assert (report.bad_records, game.moves) == (1, ["7g7f", "3c3d"])
    assert "x.csa, line 6: move 3, 7f7d, is illegal" in caplog.text


def test_screening_agrees_with_the_rules_on_damaged_positions():
    rng, game = np.random.default_rng(1), random_game(5, 200)
    packed = encode_positions(HCP, parse_sfen(START_SFEN), game.move_codes).repeat(60, axis=0)
    moves = game.move_codes.repeat(60)
    bits = rng.integers(256, size=len(packed))
    packed[np.arange(len(packed)), bits // 8] ^= (1 << bits % 8).astype(np.uint8)

    def plays_on(sfen, move):
        try:
            position = Position(sfen)
            position.push_code(move)
        except KifumillError:
            return False
        return position.outcome() is None

    sfens = decode_sfens(HCP, packed)
    expected = [plays_on(*pair) for pair in zip(sfens, moves, strict=True)]
    assert (judge(HCP, packed, moves).verdicts == SOUND).tolist() == expected
    assert 500 < sum(expected) < sum(map(bool, sfens)) - 500


@pytest.mark.parametrize(
    "sfen",
    [
        "lnsgk1snl/1r4g2/p1pppp1pp/6p2/1p7/2P6/PPSPPPPPP/7R1/LN1GKGSNL b Bb 1",
        "lnsgk1snl/1r4g2/p1pppp1pp/6p2/1p7/2P4P1/PPSPPPP1P/7R1/LN1GKGSNL w Bb 1",
        "4k4/+R1S3P1L/2N6/1B5L1/N3r4/2+p4b1/4S1G2/9/4K4 b GSNLP 1",
        "4k4/9/2g1s4/1B5+P1/4R3n/1l4b2/2n6/l1p3s1+r/4K4 w gsnlp 1",
        "4k4/9/9/9/4r4/9/3S5/9/4K4 b GN 1",
    ],
)
def test_screening_passes_exactly_the_legal_ones_of_all_16_bit_codes(sfen):
    codes = np.arange(1 << 16).astype(np.uint16)
    packed = encode_positions(HCP, parse_sfen(sfen), codes[:1]).repeat(len(codes), axis=0)
    passed = (judge(HCP, packed, codes).verdicts <= MATES) & (codes != 0)  # 0 is no move
    assert codes[passed].tolist() == sorted(Position(sfen).legal_codes())


@pytest.mark.parametrize("piece", [1, 2, 3, 17, 18, 19])
def test_screening_agrees_with_the_rules_on_where_a_pawn_lance_or_knight_may_stand(piece):
    start, move = parse_sfen("4k4/9/2p5p/9/9/9/P5P2/9/4K4 b - 1"), move_from_usi("3g3f")
    for square in np.flatnonzero(start.board == 0):
        (board := start.board.copy())[square] = piece
        moves = np.array([move], np.uint16)
        packed = encode_positions(HCP, start._replace(board=board), moves)
        sfens = decode_sfens(HCP, packed)
        fault = replay(Kifu(0, sfens[0], [move], [0]))[1]
        assert (judge(HCP, packed, moves).verdicts[0] == SOUND) == (fault is None), sfens


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "extension"), [(write_csa, "csa"), (write_kifu, "kifu"), (write_sfen, "sfen")]
)
def test_damaged_text_gives_only_legal_games(tmp_path, write, extension):
    rng = random.Random(3)
    texts = [as_bytes(write, [game]).decode() for game in games_of_every_ending()[6:]]
    for number in range(150):
        text = list(rng.choice(texts))
        text[rng.randrange(len(text))] = rng.choice(["", "0", "\n", *rng.sample(text, 5)])
        (tmp_path / f"{number}.{extension}").write_text("".join(text), "utf-8")
    report, games = import_into(tmp_path / "run", tmp_path)
    for game in games:
        check_game(game)
    assert games and report.bad_records
