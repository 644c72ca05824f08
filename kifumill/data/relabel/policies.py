"""Writing relabelled positions as hcpe3 games, with the labels' policies as their visit counts."""

import numpy as np
from numpy.typing import NDArray

from generator.labelling.blocks import Labels
from generator.selfplay.targets import write_target
from kifumill.data.relabel.chunks import Chunk
from kifumill.data.relabel.outputs import Counts
from kifumill_core.formats.teacher.hcpe3 import Words, join_games
from kifumill_core.jit import kernel
from kifumill_core.shogi.moves import new_move_list


def games_with_policies(
    chunk: Chunk, scores: NDArray[np.int16], labels: Labels, tail: float, counts: Counts
) -> Words:
    """The records of a chunk that was read as games. The labels' policies are used up.

    A game of one move gets the label's best move if its own is not legal, and is left out if its
    position has no move at all. Both cases are added to `counts`.
    """
    moves = np.column_stack([chunk.moves, scores.view(np.uint16), np.zeros_like(chunk.moves)])
    visits = np.empty((labels.counts.sum(), 2), np.uint16)
    entries, supplied = _fill_visits(labels, tail, moves, visits)
    plies = chunk.headers["plies"]
    is_over = (plies == 1).repeat(plies) & (labels.counts == 0)
    headers = np.delete(chunk.headers, np.arange(len(plies)).repeat(plies)[is_over])
    counts.moves_supplied += supplied
    counts.without_moves += len(plies) - len(headers)
    counts.positions -= len(plies) - len(headers)
    return join_games(headers, moves[~is_over], visits[:entries])


@kernel
def _fill_visits(labels: Labels, tail: float, moves: Words, visits: Words) -> tuple[int, int]:
    """Complete `join_games`'s arguments. Gives the visits written, and the moves replaced."""
    codes, weights, entries, supplied = new_move_list(), new_move_list(), 0, 0
    for root in range(len(moves)):
        legal, count, is_legal = labels.codes[root], labels.counts[root], False
        if count == 0:  # the record went on where a search would have ended the game
            continue
        for index in range(count):
            is_legal |= legal[index] == moves[root, 0]
        if not is_legal:
            moves[root, 0], supplied = labels.moves[root], supplied + 1
        length = write_target(legal, labels.policies[root], count, 0, tail, codes, weights)
        for index in range(length):
            visits[entries + index, 0], visits[entries + index, 1] = codes[index], weights[index]
        moves[root, 2], entries = length, entries + length
    return entries, supplied
