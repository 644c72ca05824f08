"""A leaf goes to the network with its own move number and side to move, as AobaZero's need."""

import cshogi
import numpy as np
import pytest
from cshogi import dlshogi

from generator.evaluators.lineup import Lineup
from generator.search.driver import drive_here
from generator.search.lone_tree import LoneTree
from kifumill import Position
from kifumill_core.network.onnx.feeding import history_of
from kifumill_core.shogi.notation import START_SFEN, move_from_usi
from tests.aobazero import Watching, plain_planes, planes_in
from tests.generator.search.driving import search, started
from tests.generator.search.test_lone_tree import SETTINGS, Client


def start_at(number):
    return f"{START_SFEN.removesuffix('1')}{number}"


def assert_right_planes(start, features):
    """Each row's position is found again from its latest moves. The rows must cross a boundary."""
    wanted = []
    for history in history_of(features):
        board = cshogi.Board(start)
        for entry in history[history > 0][::-1]:
            moves = {1 + dlshogi.make_move_label(m, board.turn): m for m in board.legal_moves}
            board.push(moves[entry])
        wanted.append(plain_planes(board.sfen()))
    assert len({tuple(planes[78:]) for planes in wanted}) == 2
    assert planes_in(features) == wanted


@pytest.mark.parametrize("algorithm", ["gumbel", "puct"])
@pytest.mark.parametrize("first", [186, 225, 465])
def test_in_a_game_whose_tree_is_kept(algorithm, first):
    forest = started(
        start_at(first), ["7g7f"], algorithm=algorithm, simulations=40, reuse_tree=True
    )
    network = Watching()
    for _ in range(4):
        forest.advance(0, [move_from_usi(search(forest, network.evaluate).move)])
        forest.start(0)
    assert_right_planes(start_at(first), network.features)


def test_with_many_leaves_from_one_tree():
    tree, network = LoneTree(SETTINGS, 1 << 24, 1 << 20, 1, 16), Watching()
    position = Position(start_at(267))
    position.push("7g7f")
    tree.start(position, 200, gumbel=False, dfpn_nodes=0, early_stop=False)
    drive_here(Client(tree), Lineup(network))
    assert_right_planes(start_at(267), network.features)


def test_the_cache_answers_only_for_the_same_planes():
    forest = started(start_at(1), cache=1 << 22, simulations=8)

    def rows_asked(number):
        forest.set_root(0, start_at(number), [], 320)
        forest.start(0)
        rows = []

        def evaluate(leaves, count):
            rows.append(count)
            Watching().evaluate(leaves, count)

        search(forest, evaluate)
        return sum(rows)

    asked = [rows_asked(number) for number in (1, 100, 200, 210, 240)]
    np.testing.assert_array_equal(asked, [9, 0, 9, 0, 9])
