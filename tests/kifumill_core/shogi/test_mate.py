import random
from pathlib import Path

import cshogi
import pytest

from kifumill import Position

ROOTS = (Path(__file__).parents[2] / "data" / "positions.sfen").read_text().splitlines()
PUBLIC_MATES = Path(__file__).parents[4] / "shared" / "data" / "mates"


def forces_mate(board, move, plies):
    """The definition, tried move by move."""
    board.push(move)
    answers = list(board.legal_moves) if board.is_check() else None
    forced = answers is not None and all(still_mates(board, a, plies - 2) for a in answers)
    board.pop()
    return forced


def still_mates(board, answer, plies):
    board.push(answer)
    found = plies > 0 and has_mate(board, plies)
    board.pop()
    return found


def has_mate(board, plies):
    return any(forces_mate(board, move, plies) for move in list(board.legal_moves))


def wild_positions(count):
    """Real positions stirred with random moves, which expose kings."""
    rng = random.Random(0)
    for root in rng.sample(ROOTS, count):
        position = Position(root)
        for _ in range(rng.randrange(12)):
            if position.outcome() is None:
                position.push(rng.choice(position.legal_moves()))
        yield position


@pytest.mark.slow
@pytest.mark.parametrize(("plies", "count"), [(1, 3000), (3, 1500), (5, 250)])
def test_search_is_exact(plies, count):
    mates = 0
    for position in wild_positions(count):
        board, move = cshogi.Board(position.sfen()), position.find_mate(plies)
        if move is None:
            assert not has_mate(board, plies), position.sfen()
        else:
            mates += 1
            assert move in position.legal_moves()
            assert forces_mate(board, board.move_from_usi(move), plies), position.sfen()
            assert move == (position.find_mate(max(1, plies - 2)) or move)
    assert mates > count // 50


def test_a_side_in_check_can_mate_with_its_answer():
    position = Position("7lk/7p1/9/9/9/9/8b/9/6K1R b - 1")
    assert position.in_check()
    assert position.find_mate(1) == "1i1g"


def test_a_pawn_drop_is_never_the_mate():
    assert Position("7nk/9/7G1/9/9/9/9/9/K8 b L 1").find_mate(1) == "L*1b"
    assert Position("7nk/9/7G1/9/9/9/9/9/K8 b P 1").find_mate(1) is None


@pytest.mark.parametrize("plies", [0, 256])
def test_a_depth_out_of_range_is_refused(plies):
    with pytest.raises(ValueError, match="1 to 255 plies"):
        Position().find_mate(plies)


@pytest.mark.skipif(not PUBLIC_MATES.is_dir(), reason="the public mate problems are not here")
@pytest.mark.parametrize("name", ["mate-1", "mate-3", "mate-5", "no-mate-1"])
def test_public_problems(name):
    for sfen in (PUBLIC_MATES / f"{name}-ply.sfen").read_text().splitlines():
        assert (Position(sfen).find_mate(int(name[-1])) is None) == name.startswith("no"), sfen
