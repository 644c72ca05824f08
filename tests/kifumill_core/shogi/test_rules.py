import json
from pathlib import Path

import pytest

from kifumill import Position

CASES = json.loads((Path(__file__).parents[2] / "data" / "rules.json").read_text())
REPETITIONS = {
    "none": None,
    "draw": (None, "repetition"),
    "black_loses": ("white", "perpetual_check"),
    "white_loses": ("black", "perpetual_check"),
}
SHUFFLE = ["2h3h", "8b7b", "3h2h", "7b8b"]


def after(moves, *arguments, **options):
    position = Position(*arguments, **options)
    for move in moves:
        position.push(move)
    return position


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_rule_case(case):
    position = after(case.get("moves", []), case["sfen"])
    legal = position.legal_moves()
    checks = {
        "perft": lambda counts: [position.perft(d + 1) for d in range(len(counts))] == counts,
        "legal": lambda moves: set(moves) <= set(legal),
        "illegal": lambda moves: not set(moves) & set(legal),
        "legal_exact": lambda moves: sorted(moves) == sorted(legal),
        "n_legal": lambda n: len(legal) == n,
        "in_check": lambda truth: position.in_check() == truth,
        "can_declare": lambda truth: position.can_declare() == truth,
        "repetition": lambda name: position.outcome() == REPETITIONS[name],
    }
    for name, expected in case["expect"].items():
        assert checks[name](expected), name


def test_no_legal_move_loses_even_without_check():
    assert Position("8k/6G2/8P/9/9/9/9/9/K8 w - 1").outcome() == ("black", "mate")


def test_move_limit_draws_but_a_mate_on_the_last_move_wins():
    assert after(["7g7f"], max_plies=2).outcome() is None
    assert after(["7g7f", "3c3d"], max_plies=2).outcome() == (None, "move_limit")
    mated = after(["1c1b"], "8k/9/6NGP/9/9/9/9/9/K8 b - 1", max_plies=1)
    assert mated.outcome() == ("black", "mate")


@pytest.mark.parametrize("move", ["7g7e", "3c3d", "P*5e", "7g7f+", "", "resign", "K*5e", "0a1a"])
def test_an_illegal_move_is_refused_and_changes_nothing(move):
    position = Position()
    with pytest.raises(ValueError, match=r"illegal|not a USI move"):
        position.push(move)
    assert position.sfen() == Position().sfen()


def test_no_move_follows_the_end():
    with pytest.raises(ValueError, match="ended by repetition"):
        after([*SHUFFLE * 3, "7g7f"])


def test_a_copy_keeps_the_history_and_goes_its_own_way():
    position = after(SHUFFLE * 2)
    twin = position.copy()
    for move in SHUFFLE:
        twin.push(move)
    assert twin.outcome() == (None, "repetition")
    assert position.outcome() is None
    assert position.sfen().endswith(" b - 9")


@pytest.mark.parametrize(
    ("sfen", "cause"),
    [
        ("", "0 fields"),
        ("4k4/9/9/9/9/9/9/4K4 b - 1", "8 ranks"),
        ("4k4/8/9/9/9/9/9/9/4K4 b - 1", "rank 2 has 8 squares"),
        ("4k4/45/9/9/9/9/9/9/4K4 b - 1", "'45' in rank 2"),
        ("4k4/4+G4/9/9/9/9/9/9/4K4 b - 1", r"'\+G' in rank 2"),
        ("4k4/9/9/9/9/9/9/9/4K4 x - 1", "turn"),
        ("4k4/9/9/9/9/9/9/9/4K4 b K 1", "hands"),
        ("4k4/9/9/9/9/9/9/9/4K4 b 0P 1", "hands"),
        ("4k4/9/9/9/9/9/9/9/4K4 b PP 1", "P twice"),
        ("4k4/9/9/9/9/9/9/9/4K4 b - 0", "move number"),
        ("4k4/9/9/9/9/9/9/9/4K4 b - ²", "move number"),
        ("4k4/9/9/9/9/9/9/9/9 b - 1", "Black has 0 kings"),
        ("3kk4/9/9/9/9/9/9/9/4K4 b - 1", "White has 2 kings"),
        ("4k4/9/9/9/+p8/9/9/9/4K4 b 9P9p 1", "19 pawns"),
        ("4k4/9/9/9/+R8/9/9/9/4K4 b Rr 1", "3 rooks"),
        ("4k4/9/9/P8/P8/9/9/9/4K4 b - 1", "two unpromoted pawns on file 9"),
        ("4k4/N8/9/9/9/9/9/9/4K4 b - 1", "knight on 9b"),
        ("4k4/9/9/9/9/9/9/9/4K3l b - 1", "lance on 1i"),
        ("4k4/9/9/9/4R4/9/9/9/4K4 b - 1", "not to move is in check"),
        ("9/9/9/4k4/4K4/9/9/9/9 w - 1", "not to move is in check"),
    ],
)
def test_a_bad_sfen_is_refused_with_its_cause(sfen, cause):
    with pytest.raises(ValueError, match=cause):
        Position(sfen)
