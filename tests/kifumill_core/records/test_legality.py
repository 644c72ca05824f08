from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kifumill import KifumillError
from kifumill_core.records.legality import check_game
from kifumill_core.shogi.notation import START_SFEN, move_from_usi
from tests.games import assert_legal, random_game

SHUFFLE = ["2h3h", "8b7b", "3h2h", "7b8b"]
MATE = ("8k/9/6NGP/9/9/9/9/9/K8 b - 1", ["1c1b"])
PERPETUAL = ("8k/9/9/9/7R1/9/9/9/K8 b - 1", ["2e1e", "1a2a", "1e2e", "2a1a"] * 3)
ENTERED = ("RBGG1SS2/4K4/PP+P+P5/9/9/9/9/4k4/9 b 10P 1", [])


def record(sfen, moves, ending, winner):
    blank = random_game(0, 0, sfen)
    return replace(
        blank,
        move_codes=np.array([move_from_usi(move) for move in moves], np.uint16),
        search_values=np.zeros(len(moves), np.float32),
        full_search=np.zeros(len(moves), bool),
        models=np.zeros(len(moves), np.int32),
        policy_offsets=np.zeros(len(moves) + 1, np.int32),
        ending=ending,
        winner=winner,
    )


@pytest.mark.parametrize(
    ("play", "true_endings"),
    [
        (MATE, {("mate", "black")}),
        (PERPETUAL, {("perpetual_check", "white")}),
        ((START_SFEN, SHUFFLE * 3), {("repetition", None)}),
        (
            (START_SFEN, SHUFFLE * 2),
            {("move_limit", None), ("resign", "black"), ("resign", "white")},
        ),
        (
            ENTERED,
            {
                ("declaration", "black"),
                ("move_limit", None),
                ("resign", "black"),
                ("resign", "white"),
            },
        ),
    ],
)
def test_only_an_ending_that_the_rules_allow_passes(play, true_endings):
    for ending in ("mate", "resign", "declaration", "repetition", "perpetual_check", "move_limit"):
        for winner in ("black", "white", None):
            game = record(*play, ending, winner)
            if (ending, winner) in true_endings:
                check_game(game)
            else:
                with pytest.raises(KifumillError, match="the rules give"):
                    check_game(game)
    check_game(record(*play, "unknown", None))


def test_faults_are_named_with_their_move():
    with pytest.raises(KifumillError, match="move 2, 7f7e, is illegal"):
        check_game(record(START_SFEN, ["7g7f", "7f7e"], "unknown", None))
    with pytest.raises(KifumillError, match="move 13 comes after the end by repetition"):
        check_game(record(START_SFEN, [*SHUFFLE * 3, "7g7f"], "unknown", None))
    game = random_game(3)
    twice = game.policy_codes.copy()
    twice[1] = twice[0]
    with pytest.raises(KifumillError, match=r"policy of move 1 .* listed twice"):
        check_game(replace(game, policy_codes=twice))
    with pytest.raises(KifumillError, match="differ in length"):
        check_game(replace(game, models=game.models[1:]))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from(["move_codes", "policy_codes", "policy_offsets"]),
    st.integers(0, 10_000),
    st.integers(-(2**31), 2**31 - 1) | st.integers(0, 2**15),
)
def test_a_corrupted_game_is_refused_or_still_legal(column, place, value):
    game = random_game(5, 20)
    values = getattr(game, column).copy()
    values[place % len(values)] = np.array(value).astype(values.dtype)
    game = replace(game, **{column: values})
    try:
        check_game(game)
    except KifumillError:
        return
    assert_legal(game)
