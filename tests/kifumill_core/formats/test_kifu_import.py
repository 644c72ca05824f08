"""The results, values and policies that text records give."""

import json
from dataclasses import replace
from pathlib import Path

import cshogi
import numpy as np
import pytest
from cshogi import KI2
from hypothesis import given, settings
from hypothesis import strategies as st
from rsshogi.record import Record

from kifumill_core.formats.imported import MinorFault
from kifumill_core.formats.scores import SCALE
from kifumill_core.formats.text.csa.writer import write_csa
from kifumill_core.formats.text.kif.writer import write_kifu
from kifumill_core.formats.text.kifu import Fault
from kifumill_core.formats.text.kifu_import import from_kifus
from kifumill_core.formats.text.text_records import TEXT_READERS
from kifumill_core.formats.text.usi_lines import format_usi_line
from kifumill_core.records.game import unsearched_game
from kifumill_core.records.legality import check_game
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.shogi.sfen import parse_sfen
from kifumill_core.system.text import read_text
from tests.games import random_game

DATA = Path(__file__).parents[2] / "data"
ROOTS = [" ".join(line.split()[:3]) for line in read_text(DATA / "positions.sfen").splitlines()]
NONE = float("nan")
TWO_MOVES = "PI\n+\n+7776FU\n-3334FU\n"


def findings(extension, text):
    return list(from_kifus(TEXT_READERS[extension](text.split("\n"))))


def game_of(extension, text, warning=None):
    """The one game, which has no fault unless `warning` is in it."""
    *faults, found = findings(extension, text)
    expected = [(MinorFault, True)] if warning else []
    assert [(type(fault), bool(warning) and warning in fault.cause) for fault in faults] == expected
    check_game(found.game())
    return found.game()


def sample(name, warning=None):
    (path,) = (DATA / "records").glob(f"{name}_*")
    return game_of(path.suffix, read_text(path), warning)


def chance(score):
    return 1 / (1 + np.exp(-score / SCALE))


def values(*expected):
    return pytest.approx(expected, abs=1e-3, nan_ok=True)


@pytest.mark.parametrize(
    ("name", "moves", "ending", "winner"),
    [
        ("01", "5g5f 5c5d 2h5h", "resign", "black"),
        ("02", "5g5f 5c5d 2h5h 7a6b", "move_limit", None),
        ("03", "5g5f 5c5d 2h5h", "resign", "black"),
        ("04a", "5g5f 5c5d", "resign", "white"),
        ("04b", "5g5f 5c5d 2h5h 7a6b", "resign", "white"),
        ("08", "5g5f 5c5d 4i5h 4a5b 5f5e 5d5e", "resign", "white"),
        ("10b", "5g5f 5c5d 2h5h 7a6b", "resign", "white"),
        ("10c", "5g5f 5c5d 5f5e 5d5e", "resign", "white"),
        ("10d", "5a5b 5g5f", "resign", "black"),
        ("12", "5g5f 5c5d 2g2f", "resign", "black"),
    ],
)
def test_the_samples_give_their_games(name, moves, ending, winner):
    game = sample(name)
    assert (" ".join(game.moves), game.ending, game.winner) == (moves, ending, winner)
    assert game.has_result


def test_the_samples_give_their_values():
    assert sample("01").search_values.tolist() == values(0.55, 0.40, NONE)
    assert sample("04a").search_values.tolist() == values(0.598, 0.566)
    assert sample("04b").search_values.tolist() == values(0.598, 1, 0, NONE)


def test_aobazeros_visits_are_the_policy():
    assert [sample("01").policy(ply) for ply in range(3)] == [
        {"5g5f": 0.6, "2g2f": 0.4},
        {"8c8d": 0.7, "5c5d": 0.3},
        {"2h5h": 0.9, "3i4h": 0.1},
    ]


def test_aobazeros_promotions_drops_and_huge_counts():
    game = game_of(
        ".csa",
        f"{TWO_MOVES}+8822UM,v=1.000,900000,8822UM,600000z,8822KA,300000a,2726FU,0A\n-3122GI\n"
        "+0045KA,'v=0.000,r=0.1,4,0045KA,3,0065KA,1\n"
        "%TORYO,'autousi,resign-th=0.1,v=0.050,r=0.1,9,6152KI,9A\n'v=0.9,1,6152KI,1",
    )
    assert game.policy(2) == pytest.approx({"8h2b+": 2 / 3, "8h2b": 1 / 3})
    assert [game.policy(3), game.policy(4)] == [{"3a2b": 1}, {"B*4e": 0.75, "B*6e": 0.25}]
    assert game.search_values.tolist() == values(NONE, NONE, 1, NONE, 0)


def test_an_illegal_move_among_the_visits_costs_the_game():
    (fault,) = findings(".csa", "PI\n+\n+7776FU,'9,7776FU,5,2725FU,4\n%TORYO")
    assert (type(fault), "2g2e, illegal" in fault.cause) == (Fault, True)


@pytest.mark.parametrize(("plies", "ending"), [(512, "unknown"), (513, "move_limit")])
def test_aobazero_interrupts_a_game_at_its_move_limit(plies, ending):
    long_game = next(
        game for seed in range(99) if len(game := random_game(seed, 513)) == 513 and not game.winner
    )
    opening = unsearched_game("0", START_SFEN, long_game.move_codes[:plies])
    lines = write_csa(opening, parse_sfen(START_SFEN)).decode().splitlines()
    lines[-1] += f",'9,{lines[-1][1:]},9"
    assert game_of(".csa", "\n".join([*lines, "%CHUDAN"])).ending == ending


@pytest.mark.parametrize(
    ("comment", "score"),
    [
        ("* -200 +2726FU -8384FU #1234", -200),
        ("*+200", 200),
        ("*評価値=-200.5", -200.5),
        ("#評価値=200", 200),
        ("*詰み=先手勝ち:9手", 30000),
        ("#詰み=後手勝ち", -30000),
        ("*対局 時間 00:01.0 深さ 9/11 ノード数 900 評価値 -200↓ 読み筋 ▲２六歩(27)", -200),
        ("*対局 評価値 +詰 7", 30000),
        ("*解析 0 ○ 候補1 深さ 9 評価値 -詰3 読み筋", -30000),
        ("* Engines 0 HoneyWaffle 候補1 深さ 9 評価値 200 読み筋", 200),
        ("時間 00:01 深さ 9 評価値 200 読み筋 ▲２六歩(27)", 200),
        ("#形勢[-200] 後手やや良し", -200),
        ("\x1b[1;32m*評価値=-200\x1b[0m", -200),
        ("*評価値=\x1b[31m\x1b[K-200\x1b(B\x1b[m", -200),
        ("*解析 0  候補2 評価値 200 読み筋", NONE),
        ("* +2726FU -8384FU", NONE),
        ("* 2024年の名局", NONE),
        ("評価値 200 くらいか", NONE),
    ],
)
def test_a_score_reads_alike_in_every_format(comment, score):
    moves = [{"move": {"piece": "FU", "to": {"x": x, "y": y}}} for x, y in ((7, 6), (3, 4))]
    records = {
        ".csa": f"{TWO_MOVES}'*{comment}",
        ".kif": f"1 ７六歩(77)\n2 ３四歩(33)\n*{comment}",
        ".ki2": f"▲７六歩 △３四歩\n*{comment}",
        ".jkf": json.dumps(
            {"moves": [{}, moves[0], moves[1] | {"comments": [f"互角\n{comment}"]}]}
        ),
    }
    for extension, text in records.items():
        assert game_of(extension, text).search_values.tolist() == values(NONE, chance(-score))


def test_which_score_a_move_gets():
    text = (
        "*#評価値=50\n▲７六歩\n△３四歩\n*#評価値=1\n**評価値=-300\n**評価値=2\n"
        "▲２六歩\n*#評価値=400\n*#評価値=3\n△８四歩\n▲投了\n**評価値=-3000"
    )
    expected = values(chance(50), chance(300), chance(400), NONE)
    assert game_of(".ki2", text).search_values.tolist() == expected


@pytest.mark.parametrize(
    ("body", "scores"),
    [
        ("+7776FU|'* 30 -3334FU|-3334FU|+2726FU|'* 90 -4132KI|-8384FU", (30, NONE, 90, NONE)),
        ("+7776FU|'* 30 -3334FU|-3334FU|+2726FU|'* 90 -8384FU|-8384FU", (NONE, -30, NONE, -90)),
        ("'* 30|+7776FU|-3334FU|'* 90|+2726FU|-8384FU|'* -900|%TORYO", (30, NONE, 90, NONE)),
        ("+7776FU|T1,'* 30 -3334FU|-3334FU|%TORYO|'* -900", (30, NONE)),
    ],
    ids=["below", "above white's", "above black's", "beside"],
)
def test_a_sent_score_may_stand_above_its_move(body, scores):
    game = game_of(".csa", "PI\n+\n" + body.replace("|", "\n"))
    assert game.search_values.tolist() == values(*map(chance, scores))


@pytest.mark.parametrize(
    "comment",
    [
        "* 1\ufffd0",
        "*評\ufffd値=120",
        *(f"#{'評価値'.encode(each).decode('cp932')}=120" for each in ("utf-8", "euc_jp")),
    ],
)
def test_a_garbled_score_is_named_and_never_misread(comment):
    text = f"{TWO_MOVES}'*{comment}\n+2726FU\n'** 50 \ufffd\n'**読み\ufffd=8四歩"
    assert findings(".csa", text)[0].place == "line 5"
    game = game_of(".csa", text, "a score is garbled and left out:")
    assert game.search_values.tolist() == values(NONE, NONE, chance(50))


def test_a_score_as_an_engine_sent_it():
    game = game_of(".csa", "PI\n+\n+7776FU,'* 300 -3334FU\n-3334FU\n'* 2 minutes late")
    assert game.search_values.tolist() == values(chance(300), NONE)


@pytest.mark.parametrize(
    ("black", "white", "plies", "expected"),
    [
        (0, 0, 2, (NONE, NONE)),
        (0, 300, 18, (0.5, chance(-300))),
        (0, 300, 20, (NONE, chance(-300))),
    ],
)
def test_zeros_are_no_scores_if_there_is_nothing_else(black, white, plies, expected):
    game = unsearched_game("0", START_SFEN, random_game(1, plies).move_codes)
    lines = write_csa(game, parse_sfen(START_SFEN)).decode().splitlines()
    notes = {"+": f"\n'** {black}", "-": f"\n'** {white}"}
    text = "\n".join(line + (notes.get(line[0], "") if len(line) == 7 else "") for line in lines)
    assert game_of(".csa", text).search_values.tolist() == values(*expected * (plies // 2))


@pytest.mark.parametrize(("extension", "write"), [(".csa", write_csa), (".kifu", write_kifu)])
@pytest.mark.parametrize("value", [NONE, 0.5])
def test_an_export_tells_level_values_from_none(extension, write, value):
    game = replace(random_game(1, 30), search_values=np.full(30, value, np.float32))
    text = write(game, parse_sfen(START_SFEN)).decode()
    assert game_of(extension, text).search_values.tolist() == values(*[value] * 30)


@pytest.mark.parametrize(
    ("extension", "text", "ending"),
    [
        (".csa", f"$MAX_MOVES:2\n{TWO_MOVES}", "move_limit"),
        (".csa", f"Max_Moves:2\n{TWO_MOVES}%CHUDAN", "move_limit"),
        (".csa", f"'Max_Moves:2\n{TWO_MOVES}%TORYO", "resign"),
        (".csa", f"'Max_Moves:2\n{TWO_MOVES}%TIME_UP", "unknown"),
        (".csa", f"'Max_Moves:3\n{TWO_MOVES}", "unknown"),
        (".csa", f"'Max_Moves:0\n{TWO_MOVES}", "unknown"),
        (".ki2", "最大手数：２\n▲７六歩 △３四歩\nまで2手で中断", "move_limit"),
        (".kif", "最大手数：256\n255 ７六歩(77)\n256 ３四歩(33)", "move_limit"),
        (".kif", "最大手数：なし\n1 ７六歩(77)\n2 ３四歩(33)", "unknown"),
    ],
)
def test_a_game_that_reaches_its_own_move_limit_is_drawn(extension, text, ending):
    game = game_of(extension, text)
    assert (game.ending, game.has_result) == (ending, ending != "unknown")


@pytest.mark.parametrize(
    ("extension", "text"),
    [
        (".kif", "1 ７六歩(77)\n2 ３四歩(33)\n3 ５五角打\n*反則手にて終局"),
        (".ki2", "▲７六歩 △３四歩 ▲５五金\nまで3手で後手の反則勝ち"),
        (".csa", f"{TWO_MOVES}-8384FU\n%-ILLEGAL_ACTION"),
        (".csa", f"{TWO_MOVES}+2725FU\n#ILLEGAL_MOVE"),
    ],
)
def test_a_foul_is_dropped_and_the_game_before_it_kept(extension, text):
    game = game_of(extension, text, "the moves before it are kept")
    assert (game.moves, game.has_result) == (["7g7f", "3c3d"], False)


def test_81dojos_foul():
    game = sample("10a", "move 4, 1c1d, is illegal")
    assert (game.moves, game.has_result) == (["7g7f", "3c3d", "8h3c+"], False)


def test_evaluations_that_are_left_out_are_spoken_of():
    game = game_of(".csa", f"{TWO_MOVES}'** 50\n%CHUDAN", "evaluations are left out")
    assert game.search_values.tolist() == values(NONE, NONE)


@pytest.mark.parametrize(
    ("source", "black", "white"),
    [
        ("A new.onnx vs B gps-1", "A new.onnx", "B gps-1"),
        ("B x vs y.onnx vs A it's", "B x vs y.onnx", "A it_s"),
        ("Habu vs Fujii.kif", "Habu vs Fujii.kif", "Habu vs Fujii.kif"),
    ],
)
def test_an_arena_game_names_each_player(source, black, white):
    game, start = replace(random_game(1, 2), worker=source), parse_sfen(START_SFEN)
    assert f"\nN+{black}\nN-{white}\n" in write_csa(game, start).decode()
    assert f"\n先手：{black}\n後手：{white}\n" in write_kifu(game, start).decode()


def as_ki2(game):
    """The moves as cshogi spells them."""
    start = unsearched_game("0", game.start_sfen, [])
    text, board = (
        write_kifu(start, parse_sfen(game.start_sfen)).decode(),
        cshogi.Board(game.start_sfen),
    )
    for usi in game.moves:
        text += KI2.move_to_ki2(board.move_from_usi(usi), board)
        board.push_usi(usi)
    return text


def as_jkf(game):
    """As rsshogi writes it."""
    return Record.from_usi_position(
        format_usi_line(game.start_sfen, game.move_codes.tolist())
    ).to_jkf()


def as_aobazero(game):
    board = cshogi.Board(game.start_sfen)
    start = unsearched_game("0", game.start_sfen, [])
    text = write_csa(start, parse_sfen(game.start_sfen)).decode()
    for ply, usi in enumerate(game.moves):
        spelled = {move: cshogi.move_to_csa(board.move_from_usi(move)) for move in game.policy(ply)}
        counts = game.policy_weights[game.policy_offsets[ply] : game.policy_offsets[ply + 1]]
        visits = ",".join(f"{move},{n}A" for move, n in zip(spelled.values(), counts, strict=True))
        text += f"{'+-'[board.turn]}{spelled[usi]},'v={game.search_values[ply]:.3f},9,{visits}\n"
        board.push_usi(usi)
    return text


GAMES = st.builds(
    random_game, st.integers(0, 2**32), st.just(60), st.sampled_from([START_SFEN, *ROOTS[::40]])
)
SPELLERS = {".ki2": as_ki2, ".jkf": as_jkf, ".csa": as_aobazero}


@pytest.mark.slow
@settings(max_examples=60, deadline=None, derandomize=True)
@given(GAMES)
def test_games_that_other_libraries_spell_read_back(game):
    read = {extension: game_of(extension, spell(game)) for extension, spell in SPELLERS.items()}
    for each in read.values():
        assert (each.start_sfen, each.moves) == (game.start_sfen, game.moves)
    assert read[".csa"].policy_codes.tolist() == game.policy_codes.tolist()
    assert read[".csa"].policy_weights.tolist() == game.policy_weights.tolist()
    assert read[".csa"].search_values.tolist() == values(*game.search_values)


@pytest.mark.slow
@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(0, 9), st.sampled_from(list(SPELLERS)), st.data())
def test_a_damaged_record_gives_faults_or_legal_games(seed, extension, data):
    text = SPELLERS[extension](random_game(seed, 12, ROOTS[seed * 300]))
    at = data.draw(st.integers(0, len(text)))
    new = data.draw(st.text(st.sampled_from(sorted(set(text))), max_size=3))
    damaged = findings(extension, text[:at] + new + text[at + data.draw(st.integers(0, 3)) :])
    assert damaged, "the game was lost without a word"
    for found in damaged:
        if not isinstance(found, Fault):
            check_game(found.game())
