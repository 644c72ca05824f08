"""Which positions `convert` and `shuffle` leave out, each under the first reason that applies."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from kifumill.data.positions.blocks import Block, Place, Reader, Reading
from kifumill.data.positions.identity import PositionSet
from kifumill.data.positions.kinds import Kind
from kifumill.data.positions.request import Request
from kifumill.data.positions.scales import Scales
from kifumill.data.positions.sources import Source
from kifumill.data.positions.traits import CAPTURES, HANDICAP, IN_CHECK, traits_of
from kifumill_core.formats.teacher.entering import entered_rows
from kifumill_core.formats.teacher.plies import Flags
from kifumill_core.formats.teacher.records import NO_WINNER
from kifumill_core.system.errors import KifumillError

Reasons = Iterator[tuple[str, Flags]]
"""Keys of `outcome.REASONS`, each with the positions of a block that it applies to."""

log = logging.getLogger(__name__)


def require_answerable(request: Request, sources: Sequence[Source]) -> None:
    """Refuse a filter that some source cannot answer."""
    for source in sources:
        kind, head, label = source.kind, source.head, source.label
        if request.max_score is not None and not kind.has_labels:
            raise KifumillError(f"{label}: {kind.name} has no score: leave out --max-score")
        if request.skip_captures and not kind.has_moves:
            raise KifumillError(f"{label}: {kind.name} has no move: leave out --skip-captures")
        if request.skip_captures and head.has_false_moves:
            raise KifumillError(
                f"{label} begins with mostly illegal moves, as a file with second scores in "
                "their place does: leave out --skip-captures"
            )
        if request.has_ply_range and not head.has_numbers:
            if kind.has_numbers:
                cause = "most of its first records have no move number"
            elif kind.single:
                cause = f"{kind.name} has no move number"
            else:
                cause = f"{kind.name} has no move number, and its first game begins in mid-play"
            raise KifumillError(f"{label}: {cause}: leave out --min-ply and --max-ply")


def require_true_moves(sources: Sequence[Source], reading: Reading) -> None:
    """Refuse to check and rewrite moves that are mostly illegal: the rest would pass by chance."""
    for source in sources:
        is_used = reading.target.has_moves and not reading.copies(source)
        if is_used and source.head.has_false_moves and not source.head.is_dual_label:
            raise KifumillError(
                f"most of the first moves of {source.label} are illegal, so none is used: check "
                "that they are not in an older encoding"
            )


class Sieve:
    """Applies the filters, bar `--unique`, and leaves out what the target cannot hold.

    `without` are the counted sources of `--without`. With `keeps_games`, moves that were played
    without a search are kept, since the game needs them.
    """

    def __init__(
        self, request: Request, target: Kind, without: Sequence[Source], keeps_games: bool = False
    ) -> None:
        self._request, self._target, self._keeps_games = request, target, keeps_games
        self._excluded = _positions_in(without, target) if without else None

    def sift(self, block: Block, counts: Counter[str]) -> Flags:
        """(n,): which are kept. The others are entered in `counts`."""
        kept = block.sound
        for reasons in (self._misfits(block), self._filtered(block)):
            for reason, applies in reasons:
                counts[reason] += int(np.count_nonzero(kept & applies))
                kept = kept & ~applies
        return kept

    def _misfits(self, block: Block) -> Reasons:
        source, target = block.source.kind, self._target
        if source.single and source == target:
            return
        plies = block.plies
        has_move = plies.moves != 0
        if not self._keeps_games:
            yield "unsearched", has_move & (plies.candidates == 0)
        if target.binary and target.has_labels:
            yield "no_result", (plies.winners == NO_WINNER) & (has_move | source.has_labels)
        if target.has_visits:
            yield "no_move", ~has_move
        if target.has_visits and source != target:
            yield "handicap", traits_of(block.codec, block.positions, plies.moves) & HANDICAP != 0

    def _filtered(self, block: Block) -> Reasons:
        request = self._request
        if request.max_score is not None:
            yield "beyond_score", np.abs(block.plies.scores) > request.max_score
        if request.has_ply_range:
            numbers = block.plies.numbers
            highest = np.inf if request.max_ply is None else request.max_ply
            yield "no_ply", ~block.plies.is_numbered | (numbers == 0)
            yield "beyond_plies", (numbers < (request.min_ply or 0)) | (numbers > highest)
        if request.only_entering_king:
            yield "no_entered_king", ~entered_rows(block.positions)
        if request.skip_checks or request.skip_captures:
            traits = traits_of(block.codec, block.positions, block.plies.moves)
            yield "in_check", (traits & IN_CHECK != 0) & request.skip_checks
            yield "captures", (traits & CAPTURES != 0) & request.skip_captures
        if self._excluded:
            yield "excluded", self._excluded.holds(block.identities)


def _positions_in(sources: Sequence[Source], target: Kind) -> PositionSet:
    room = sum(source.positions for source in sources)
    positions, counts = PositionSet(room), Counter[str]()
    copied = Scales(target.scale, None, [1.0] * len(sources))
    reading = Reading(target, copied, copies=lambda _: True)
    for block in Reader(sources, reading, counts).blocks(Place()):
        if (room := room - len(block.sound)) < 0:
            raise block.source.changed()
        positions.add(block.identities[block.sound])
    if counts["damaged"]:
        log.warning("%d records of --without are bad, so they exclude nothing", counts["damaged"])
    return positions
