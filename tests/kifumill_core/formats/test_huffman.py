from pathlib import Path

import cshogi
import numpy as np
import pytest

from kifumill_core.formats.teacher.huffman import HCP, PACKED_SFEN, encode_positions
from kifumill_core.formats.teacher.screening import decode_sfens
from kifumill_core.shogi.sfen import parse_sfen

ROOTS = (Path(__file__).parents[2] / "data" / "positions.sfen").read_text().splitlines()[::8]
WITH_PIECES_OUT_OF_PLAY = ["4k4/9/9/9/9/9/9/9/4K4 w - 1", "4k4/9/9/9/9/9/9/9/4K4 b G18p 1"]


@pytest.mark.parametrize(("codec", "method"), [(HCP, "to_hcp"), (PACKED_SFEN, "to_psfen")])
def test_positions_pack_and_unpack_as_in_cshogi(codec, method):
    sfens = [" ".join([*sfen.split()[:3], "1"]) for sfen in ROOTS + WITH_PIECES_OUT_OF_PLAY]
    theirs = np.zeros((len(sfens), 32), np.uint8)
    for sfen, row in zip(sfens, theirs, strict=True):
        board = cshogi.Board(sfen)
        getattr(board, method)(row)
        move = np.array([cshogi.move16(next(iter(board.legal_moves)))], np.uint16)
        assert encode_positions(codec, parse_sfen(sfen), move).tobytes() == row.tobytes()
    assert decode_sfens(codec, theirs) == sfens


@pytest.mark.parametrize("codec", [HCP, PACKED_SFEN])
def test_noise_is_no_position(codec):
    noise = np.random.default_rng(0).integers(256, size=(5000, 32), dtype=np.uint8)
    noise[0], noise[1], noise[2, 2:], noise[3, 2:] = 0, 255, 0, 255
    assert not any(decode_sfens(codec, noise))
