"""AobaZero's inputs, worked out plainly from an SFEN, and ours to compare them with."""

import re

import cshogi
import numpy as np
import onnxruntime
from cshogi import dlshogi

from generator.evaluators.standin import StandIn
from kifumill_core.shogi.encoding import encode_positions, set_move_numbers, unpack_planes
from kifumill_core.shogi.leaves import new_leaves
from kifumill_core.shogi.packing import read_board

MOST_IN_HAND = {"P": 18, "L": 4, "N": 4, "S": 4, "G": 4, "B": 2, "R": 2}
FIRST_MOVES = [191, 230, 270, 310, 350, 390, 430, 470]
"""Of each of the eight planes for the move number."""
NUMBERS = [1, 190, 512, 513, 65535, *(first + step for first in FIRST_MOVES for step in (-1, 0))]


def _sfens():
    """Every number of pawns in either hand, with both turns, in and out of check."""
    for pawns in range(19):
        for turn, checked in (("b", "4k4/9/9/9/9/9/9/4g4/4K4"), ("w", "4k4/4G4/9/9/9/9/9/9/4K4")):
            for board, others in (
                (checked, "R2B3GS2n3l"),
                ("4k4/9/9/9/9/9/9/9/4K4", "2R2B4G4S4N4L"),
            ):
                others = others.swapcase() if pawns % 2 else others
                hands = others + f"{pawns}P" * (pawns > 0) + f"{18 - pawns}p" * (pawns < 18)
                yield cshogi.Board(f"{board} {turn} {hands} 1").sfen().removesuffix("1")


SFENS = [f"{sfen}{NUMBERS[index % len(NUMBERS)]}" for index, sfen in enumerate(_sfens())]


def plain_planes(sfen):
    """The 86 planes of `input2`, one number each."""
    _, turn, hands, number = sfen.split()
    held = {letter: int(count or 1) for count, letter in re.findall(r"(\d*)([A-Za-z])", hands)}
    planes = []
    for case in (str.upper, str.lower) if turn == "b" else (str.lower, str.upper):
        for letter, most in MOST_IN_HAND.items():
            planes += [index < held.get(case(letter), 0) for index in range(most)]
    planes += [cshogi.Board(sfen).is_check(), turn == "w"]
    reached = sum(int(number) >= first for first in FIRST_MOVES)
    return [int(plane) for plane in planes + [reached == plane for plane in range(1, 9)]]


def plain_values(model, sfens):
    """A model's chances to win, with none of our code. It may also have dlshogi's 57 planes."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    input1, input2 = (np.zeros((len(sfens), planes, 9, 9), np.float32) for planes in (62, 57))
    for row, sfen in enumerate(sfens):
        dlshogi.make_input_features(cshogi.Board(sfen), input1[row], input2[row])
    if session.get_inputs()[1].shape[1] == 86:
        input2 = np.tile(np.float32([*map(plain_planes, sfens)])[..., None, None], (9, 9))
    return session.run(["output_value"], {"input1": input1, "input2": input2})[0].ravel()


def leaves_of(sfens):
    boards, numbers = zip(*map(read_board, sfens), strict=True)
    leaves, packed = new_leaves(len(sfens)), np.concatenate(boards).view(np.uint8)
    encode_positions(packed.reshape(len(sfens), -1), np.zeros(len(sfens), bool), leaves)
    set_move_numbers(leaves.features, numbers)
    return leaves


def planes_in(features):
    """What `plain_planes` should give for each of these packed rows."""
    input1, input2 = (np.empty((len(features), planes, 9, 9), np.float32) for planes in (62, 86))
    unpack_planes(features, input1, input2)
    assert not np.ptp(input2, axis=(2, 3)).any()
    return input2[:, :, 0, 0].astype(int).tolist()


def sfens_along(start, codes):
    """Before each of the moves."""
    board, sfens = cshogi.Board(start), []
    for code in codes:
        sfens.append(board.sfen())
        board.push_move16(int(code))
    return sfens


class Watching(StandIn):
    """Keeps every row that it is asked about."""

    def __init__(self):
        super().__init__()
        self._seen = []

    def evaluate(self, leaves, rows):
        self._seen.append(leaves.features[:rows].copy())
        super().evaluate(leaves, rows)

    @property
    def features(self):
        return np.concatenate(self._seen)
