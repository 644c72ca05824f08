"""What the target format cannot say of the positions that are written, or has to make up."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from kifumill.data.positions.blocks import Block
from kifumill.data.positions.kinds import SFEN, Kind
from kifumill.data.positions.traits import HANDICAP, traits_of
from kifumill_core.formats.teacher.plies import LARGEST_SCORE, Flags, Plies
from kifumill_core.formats.teacher.records import NO_WINNER

Losses = Iterator[tuple[str, Flags | bool]]
"""Keys of `outcome.LOSSES`, each with the positions that it applies to, or a flag for all."""


def count_losses(block: Block, plies: Plies, target: Kind, counts: Counter[str]) -> None:
    """`plies` are those of the block that are written, in the games that they are written in."""
    source = block.source.kind
    if source.single and source == target:
        return
    for losses in (_dropped(block, plies, target), _made_up(block, plies, target)):
        for loss, applies in losses:
            each = len(plies.moves) if isinstance(applies, bool) else 1
            counts[loss] += each * int(np.count_nonzero(applies))


def _dropped(block: Block, plies: Plies, target: Kind) -> Losses:
    source, has_score = block.source.kind, ~np.isnan(plies.scores)
    yield "second_scores", block.source.head.is_dual_label
    yield "notes", source.binary is None and source is not SFEN
    if not target.has_visits:
        yield "visits", plies.candidates > 1
    if not target.has_moves:
        yield "moves", plies.moves != 0
    if not target.has_labels:
        yield "scores", has_score
        yield "results", plies.winners != NO_WINNER
    elif target.binary is None:
        yield "scores", has_score & (plies.moves == 0)
    if not target.has_numbers:
        # A game that is written from its first move on still shows its move numbers.
        firsts = np.flatnonzero(plies.begins_game)[plies.begins_game.cumsum() - 1]
        is_shown = (plies.numbers[firsts] == 1) & (target.single is None)
        yield "move_numbers", plies.is_numbered & (plies.numbers > 0) & ~is_shown


def _made_up(block: Block, plies: Plies, target: Kind) -> Losses:
    known, source = target.binary, block.source.kind
    if target.has_numbers:
        yield "unknown_move_numbers", ~plies.is_numbered
    if known and known.has_labels:
        is_trained_on = (plies.candidates > 0) | (plies.moves == 0)
        yield "unknown_scores", np.isnan(plies.scores) & is_trained_on
        yield "huge_scores", np.abs(plies.scores + 0.5) > LARGEST_SCORE + 1
        yield "unknown_results", plies.winners == NO_WINNER
        yield "unknown_moves", plies.moves == 0
    is_new_to_dlshogi = not (source.binary and source.binary.is_for_dlshogi)
    if target.single and target.single.is_for_dlshogi and is_new_to_dlshogi:
        yield "handicaps", traits_of(block.codec, plies.positions, plies.moves) & HANDICAP != 0
