import json
import random

import cshogi
import pytest
from typer.testing import CliRunner

from kifumill import Position
from kifumill.bench.mate import is_proven
from kifumill.cli import app
from kifumill_core.shogi import mate_search
from kifumill_core.shogi.dfpn import MATE, NO_MATE, OUT_OF_NODES, SOLVING, new_solver
from kifumill_core.shogi.mate_search import MateSearch
from kifumill_core.shogi.notation import move_to_usi
from tests.kifumill_core.shogi.test_mate import PUBLIC_MATES, wild_positions


def solve(search, position, **options):
    return search.solve(position.boards, position.trail(), **options)


def mates_by_cshogi(search, board, plies, proven):
    """The proof's move is a legal check, and after each legal answer the proof goes on."""
    if proven.get(board.zobrist_hash(), plies + 1) <= plies:
        return True
    move = move_to_usi(search.line(Position(board.sfen()).boards)[0])
    if plies < 1 or move not in map(cshogi.move_to_usi, board.legal_moves):
        return False
    proven[board.zobrist_hash()] = plies
    board.push_usi(move)
    holds = board.is_check()
    for answer in list(board.legal_moves):
        board.push(answer)
        holds = holds and mates_by_cshogi(search, board, plies - 2, proven)
        board.pop()
    board.pop()
    return holds


@pytest.fixture(scope="module")
def long_mates():
    """Positions with a mate, but none within 5 plies."""
    search = MateSearch(31, 2000)
    positions = [each for each in wild_positions(1500) if solve(search, each) == MATE]
    return [each for each in positions if not each.outcome() and not each.find_mate(5)]


@pytest.mark.slow
@pytest.mark.parametrize("plies", [1, 2, 3, 5])
def test_within_a_depth_it_agrees_with_the_exact_search(plies):
    search = MateSearch(plies, 100_000)
    for position in wild_positions(600):
        expected = MATE if position.find_mate(plies) else NO_MATE
        assert solve(search, position) == expected, position.sfen()


@pytest.mark.slow
@pytest.mark.parametrize("plies", [9, 31])
def test_every_long_mate_holds_against_every_defence(long_mates, plies):
    search, mates = MateSearch(plies, 2000), 0
    for position in long_mates:
        if solve(search, position) == MATE:
            mates += 1
            assert mates_by_cshogi(search, cshogi.Board(position.sfen()), plies, {})
    assert mates > 15


def test_the_line_ends_in_mate_and_find_mate_starts_it(long_mates):
    search = MateSearch(31, 2000)
    for position in long_mates:
        solve(search, position)
        line, played = search.line(position.boards), position.copy()
        assert position.find_mate(31, 2000) == move_to_usi(line[0])
        for code in line:
            played.push_code(code)
        assert played.outcome() == (position.turn, "mate")


def test_searching_anew_at_each_move_still_mates(long_mates):
    draws = random.Random(0)
    for start in long_mates[:25]:
        position = start.copy()
        while not position.outcome():
            attacking = position.turn == start.turn
            position.push(
                position.find_mate(31) if attacking else draws.choice(position.legal_moves())
            )
        assert position.outcome() == (start.turn, "mate")


def test_slices_and_earlier_searches_change_nothing(long_mates, monkeypatch):
    def result(search, position):
        return solve(search, position), search.nodes_used, search.line(position.boards)

    fresh = [result(MateSearch(31, 2000), position) for position in long_mates]
    monkeypatch.setattr(mate_search, "_SLICE", 7)
    used = MateSearch(31, 2000)
    assert [result(used, position) for position in long_mates] == fresh
    hardest = long_mates[max(range(len(fresh)), key=lambda index: fresh[index][1])]
    assert (solve(used, hardest, go_on=lambda: False), used.nodes_used) == (SOLVING, 8)
    short = MateSearch(31, 50)
    assert (solve(short, hardest), short.nodes_used) == (OUT_OF_NODES, 50)


def test_a_pawn_drop_is_never_the_mate():
    search = MateSearch(31, 10_000)
    assert solve(search, Position("7nk/9/7G1/9/9/9/9/9/K8 b L 1")) == MATE
    assert solve(MateSearch(1, 100), Position("7nk/9/7G1/9/9/9/9/9/K8 b P 1")) == NO_MATE


def test_endless_checks_are_seen_to_be_no_mate():
    assert solve(MateSearch(255, 100), Position("8k/8s/5+R3/7G1/9/9/9/9/K8 b - 1")) == NO_MATE


@pytest.mark.parametrize(("rounds", "expected"), [(1, MATE), (2, NO_MATE)])
def test_a_mate_through_a_fourth_occurrence_is_not_claimed(rounds, expected):
    """The only mate starts with 4e1e, which leads back to the start."""
    position = Position("8k/7s1/5B3/9/8R/9/9/9/K8 w - 1")
    for move in ["2b1c", "1e4e", "1c2b", "4e1e"] * rounds + ["2b1c", "1e4e", "1c2b"]:
        position.push(move)
    assert solve(MateSearch(31, 1000), position) == expected


def test_the_confirmation_can_fail(long_mates):
    search, position = MateSearch(31, 2000), long_mates[0]
    solve(search, position)
    assert is_proven(search, position, 31, {})
    assert not is_proven(search, position, 5, {})
    assert not is_proven(search, Position(), 31, {})


@pytest.mark.slow
@pytest.mark.skipif(not PUBLIC_MATES.is_dir(), reason="the public mate problems are not here")
def test_public_problems():
    files = [str(PUBLIC_MATES / f"mate-{plies}-ply.sfen") for plies in (7, 9, 11)]
    words = ["bench", "mate", *files, "--no-confirm", "--json"]
    result = json.loads(CliRunner().invoke(app, words).stdout)
    assert result["mates"] >= 0.99 * result["positions"] > 800
    assert result["no_mate"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("plies", [7, 11])
def test_a_position_met_again_at_the_last_ply_is_not_searched_beyond_it(plies):
    search = MateSearch(plies, 5000)
    search._solver = roomy = new_solver(plies + 20, 5000)
    for position in wild_positions(600):
        solve(search, position)
    assert roomy.frames["key"][plies - 1] and not roomy.frames["key"][plies:].any()
