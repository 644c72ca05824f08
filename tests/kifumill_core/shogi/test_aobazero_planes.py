from pathlib import Path

import numpy as np

from tests.aobazero import NUMBERS, SFENS, leaves_of, plain_planes, planes_in

PLAYED = (Path(__file__).parents[2] / "data" / "positions.sfen").read_text().splitlines()[:300]


def test_the_86_planes_are_those_of_a_plain_reference():
    sfens = SFENS + PLAYED
    wanted = [plain_planes(sfen) for sfen in sfens]
    assert np.ptp(wanted, axis=0).all()  # each plane is both set and clear somewhere
    assert planes_in(leaves_of(sfens).features) == wanted


def test_every_move_number_sets_its_plane():
    numbers = [*range(1, 520), *NUMBERS, 999_999_999]
    sfens = [f"4k4/9/9/9/9/9/9/9/4K4 b - {number}" for number in numbers]
    assert planes_in(leaves_of(sfens).features) == [plain_planes(sfen) for sfen in sfens]
