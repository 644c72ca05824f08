import numpy as np
import pytest

from kifumill_core.formats.teacher.entering import entered_boards, entered_rows, has_entered_king
from kifumill_core.formats.teacher.huffman import HCP, PACKED_SFEN, encode_positions
from kifumill_core.formats.teacher.screening import judge
from kifumill_core.shogi.sfen import parse_sfen


def kings_on(black_rank, white_rank, turn):
    ranks = [
        ("K" if rank == black_rank else "1") + "7" + ("k" if rank == white_rank else "1")
        for rank in range(9)
    ]
    board = "/".join(ranks).replace("171", "9").replace("71", "8").replace("17", "8")
    return parse_sfen(f"{board} {turn} - 1")


@pytest.mark.parametrize("codec", [HCP, PACKED_SFEN])
def test_a_king_has_entered_in_the_far_three_ranks_whoever_is_to_move(codec):
    cases = [(black, white, turn) for black in range(9) for white in range(9) for turn in "bw"]
    no_move = np.zeros(1, np.uint16)
    rows = np.concatenate([encode_positions(codec, kings_on(*case), no_move) for case in cases])
    expected = [black in (0, 1, 2) or white in (6, 7, 8) for black, white, _ in cases]
    assert entered_rows(rows).tolist() == expected
    assert [has_entered_king.py_func(row) for row in rows] == expected
    assert entered_boards(judge(codec, rows).boards).tolist() == expected
