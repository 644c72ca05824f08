"""From a chunk of the input to its bytes in the output, by way of the labeller.

With `--expand` that takes two blocks. The first gets the stored positions' policies. Its sequel is
the chunk with their children in it, which is then treated like any other.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from generator.labelling.blocks import Block, Labels
from kifumill.data.relabel.chunks import Chunk, position_chunk
from kifumill.data.relabel.outputs import Counts, Output
from kifumill.data.relabel.policies import games_with_policies
from kifumill.data.relabel.recipe import is_mate
from kifumill.data.relabel.successors import (
    Indices,
    Mask,
    advance_records,
    leaves_of,
    likely_children,
)
from kifumill_core.formats.scores import Scores
from kifumill_core.formats.teacher.entering import entered_boards
from kifumill_core.formats.teacher.game_files import at_every_byte
from kifumill_core.formats.teacher.huffman import HCP, encode_boards
from kifumill_core.formats.teacher.records import PositionFormat
from kifumill_core.records.values import LEAST_MATE
from kifumill_core.shogi.board import NO_MOVE


class Rewritten(NamedTuple):
    """What became of a chunk."""

    data: memoryview
    counts: Counts
    """Without its bad records."""
    unscored: Indices
    """The roots to which an engine gave no score."""


Deliver = Callable[[Rewritten], None]


def rewriting_block(chunk: Chunk, output: Output, deliver: Deliver) -> Block:
    """The labeller calls `deliver` in the block's turn. The chunk's data is used up."""
    counts, roots = Counts(handicaps=chunk.handicaps), chunk.roots
    if (share := output.recipe.expand) is None:
        is_child = np.zeros(len(roots.boards), np.bool_)
        return _Rewriting(chunk, output, is_child, counts, deliver).block()
    sequel = partial(_expanded_block, chunk, output, share, counts, deliver)
    return Block(roots, np.arange(len(roots.boards)), True, lambda _: None, make_sequel=sequel)


def _expanded_block(
    chunk: Chunk, output: Output, share: float, counts: Counts, deliver: Deliver, labels: Labels
) -> Block:
    """Each record is followed by its children."""
    known, recipe = _position_format(output), output.recipe
    parents, boards, is_wanted = likely_children(chunk.roots.boards, labels, share)
    if recipe.keeps_entering_king:
        is_wanted &= ~entered_boards(boards)
    wanted = np.flatnonzero(is_wanted)
    counts.children, counts.children_left_out = len(wanted), len(parents) - len(wanted)

    stored = chunk.data.view(known.layout)
    families = 1 + np.bincount(chunk.record_indices[parents[wanted]], minlength=len(stored))
    records, is_child = stored.repeat(families), np.ones(families.sum(), np.bool_)
    is_child[families.cumsum() - families] = False
    plies, moves = np.ones(len(wanted), np.int64), np.zeros(len(wanted), np.uint16)
    advance_records(known, records, np.flatnonzero(is_child), boards.take(wanted), plies, moves)
    records["score"][is_child] = 0
    if not output.format.is_for_dlshogi:  # which would learn that every child is a draw
        records["result"][is_child] = known.result_codes[0]

    expanded = position_chunk(known, records, recipe.writes_policy)
    is_child = is_child[expanded.record_indices]
    return _Rewriting(expanded, output, is_child, counts, deliver).block(labels)


def _position_format(output: Output) -> PositionFormat:
    """The input's. `check_inputs` has refused games wherever this is needed."""
    assert isinstance(output.source_format, PositionFormat)
    return output.source_format


class _Rewriting:
    """One chunk, from the questions for the labeller to the bytes. Masks go by its n roots."""

    def __init__(
        self, chunk: Chunk, output: Output, is_child: Mask, counts: Counts, deliver: Deliver
    ) -> None:
        self._chunk, self._output, self._recipe = chunk, output, output.recipe
        self._is_child, self._counts, self._deliver = is_child, counts, deliver
        self._old = at_every_byte(chunk.data, "<i2")[chunk.score_places]
        self._is_kept = is_mate(self._old)
        counts.positions, counts.mates_kept = len(self._old), _count(self._is_kept)
        if self._recipe.keeps_entering_king:
            self._is_kept |= entered_boards(chunk.roots.boards)
            counts.entering_kings_kept = _count(self._is_kept) - counts.mates_kept
        self._leaves = leaves_of(chunk.roots, ~self._is_kept) if self._recipe.leaves else None
        self._is_new = is_child
        """Whether the output holds another position than a stored record did."""
        if self._leaves and self._recipe.leaves == "replace":
            self._is_new = is_child | (self._leaves.plies > 0)

    def block(self, of_parents: Labels | None = None) -> Block:
        """`of_parents` are labels that the roots other than children already have."""
        with_policy, leaves = self._recipe.writes_policy, self._leaves
        is_asked = ~self._is_kept | with_policy
        if leaves and not with_policy:
            is_asked[leaves.mates] = self._is_child[leaves.mates]  # which may need a move
        if of_parents:
            is_asked &= self._is_new
        with_move = self._is_new if self._output.format.is_for_dlshogi else None
        roots = leaves.roots if leaves else self._chunk.roots
        block = Block(roots, np.flatnonzero(is_asked), with_policy, self._finish, with_move)
        if of_parents:
            is_known = ~self._is_new[~self._is_child]
            for name in Labels._fields if with_policy else ["values"]:
                getattr(block.labels, name)[~self._is_new] = getattr(of_parents, name)[is_known]
        self._asked = block.asked
        return block

    def _finish(self, labels: Labels) -> None:
        unscored = self._asked[np.isnan(labels.values[self._asked])]
        self._counts.unscored, self._is_kept[unscored] = len(unscored), True
        if self._leaves:
            self._leaves.plies[unscored] = 0
            self._counts.leaves = _count(self._leaves.plies)
            self._counts.leaf_mates = len(self._leaves.mates)
            self._counts.leaf_searches_cut = self._leaves.cut
        self._deliver(Rewritten(self._data(self._scores(labels), labels), self._counts, unscored))

    def _scores(self, labels: Labels) -> Scores:
        """(n,), for the side to move in the position that is written."""
        recipe, written = self._recipe, self._output.format
        new, old = recipe.teacher_scores(labels), self._old
        if leaves := self._leaves:
            new[leaves.mates] = leaves.mate_scores
            sides = (1 - 2 * (leaves.plies & 1)).astype(np.int16)
            if recipe.leaves == "replace":
                old = sides * old
            else:
                new = sides * _with_later_mates(new, leaves.plies)
        scores = recipe.blended(new, old, written)
        if self._counts.children:
            scores = np.where(self._is_child, recipe.clipped(new, written), scores)
        return np.where(self._is_kept, recipe.kept(old), scores)

    def _data(self, scores: Scores, labels: Labels) -> memoryview:
        chunk, recipe = self._chunk, self._recipe
        if recipe.policy_tail is not None:
            self._start_games_at_leaves()
            return games_with_policies(chunk, scores, labels, recipe.policy_tail, self._counts).data
        if recipe.changes_positions:
            self._rewrite_records(labels)
        at_every_byte(chunk.data, "<i2")[chunk.score_places] = scores
        if recipe.writes_side_file:
            return chunk.data.view(_position_format(self._output).layout)["score"].copy().data
        return chunk.data.data

    def _rewrite_records(self, labels: Labels) -> None:
        """A new position has no move, except where dlshogi's loader would train on that."""
        known, indices = _position_format(self._output), self._chunk.record_indices
        records, moves = self._chunk.data.view(known.layout), labels.moves * known.is_for_dlshogi
        if self._counts.children:
            records["move"][indices[self._is_child]] = known.encode_moves(moves[self._is_child])
        if leaves := self._leaves:
            moved = np.flatnonzero(leaves.plies)
            boards, plies = leaves.roots.boards.take(moved), leaves.plies[moved]
            advance_records(known, records, indices[moved], boards, plies, moves[moved])

    def _start_games_at_leaves(self) -> None:
        """Each root is a game of one move here, whose result names the winner's colour."""
        if leaves := self._leaves:
            is_moved = leaves.plies > 0
            starts = encode_boards(HCP, leaves.roots.boards, is_moved)
            self._chunk.headers["start"][is_moved] = starts[is_moved]
            self._chunk.moves[is_moved] = NO_MOVE


def _with_later_mates(scores: Scores, plies: Indices) -> Scores:
    """The leaves' scores, with any mate so many plies further off."""
    return scores - (np.sign(scores) * plies * (np.abs(scores) >= LEAST_MATE)).astype(np.int16)


def _count(flags: Mask | Indices) -> int:
    return int(np.count_nonzero(flags))
