"""What became of the positions of a conversion or a shuffle, as numbers and in words."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from kifumill.data.positions.kinds import Kind
from kifumill.data.positions.scales import Scales, is_same_scale
from kifumill_core.formats.teacher.records import is_too_damaged
from kifumill_core.system.errors import KifumillError

_MISFITS = {
    "damaged": "damaged",
    "unsearched": "moves that were played without a search",
    "no_result": "they have no result, which {target} would turn into a draw",
    "no_move": "they have no move, which {target} needs",
    "handicap": "they have a handicap, which aborts dlshogi's loader",
}
REASONS = {
    **_MISFITS,
    "beyond_score": "beyond --max-score",
    "no_ply": "their move numbers are not known",
    "beyond_plies": "outside --min-ply and --max-ply",
    "no_entered_king": "no king has entered",
    "in_check": "in check",
    "captures": "captures",
    "excluded": "in a --without file",
    "duplicates": "duplicates",
    "merged": "merged into another record of their position",
}
"""Why positions are left out, in the order in which the reasons are tried."""
LOSSES = {
    "visits": "Lost the visit counts of {}.",
    "moves": "Lost the moves of {}.",
    "scores": "Lost the scores of {}.",
    "second_scores": "Lost the second scores of {}, which stood in place of their moves.",
    "results": "Lost the results of {}.",
    "move_numbers": "Lost the move numbers of {}.",
    "notes": "Lost any names, times, comments and variations in the games of {}.",
    "past_the_end": "Lost the moves of {} that came after the rules had ended the game.",
    "huge_scores": "Wrote 30,000 or -30,000 for {} whose score needs over 16 bits.",
    "unknown_scores": "Wrote a score of 0 for {} without one.",
    "unknown_results": "Wrote a draw for {} without a result: do not train on these results.",
    "unknown_moves": "Wrote a move of 0 for {} without one: do not train a policy on these.",
    "unknown_move_numbers": "Made up the move numbers of {}, as the input has none.",
    "handicaps": "Wrote {} with a handicap, which cshogi reads and dlshogi's loader does not.",
}
"""What the output does not say of the positions that are in it, or had to make up."""
_ALWAYS_IN_JSON = ("damaged", "beyond_score", "in_check", "captures", "excluded", "duplicates")


class Outcome(NamedTuple):
    """Each position that was read is written, or is counted under one of `REASONS`."""

    counts: Counter[str]
    """`written`, the keys of `REASONS` and `LOSSES`, and those that a `Reader` counts."""
    target: Kind
    scales: Scales
    seed: int | None = None
    """A shuffle's."""

    @property
    def read(self) -> int:
        return self.counts["read"]

    @property
    def written(self) -> int:
        return self.counts["written"]

    @property
    def has_failed(self) -> bool:
        """Whether so much was damaged that the command fails, though its output is written."""
        counts = self.counts
        return bool(counts["unread_files"]) or is_too_damaged(counts["damaged"], counts["records"])

    def as_json(self) -> dict[str, Any]:
        counts = self.counts
        always = {key: counts[key] for key in ("read", "written", *_ALWAYS_IN_JSON)}
        others = {key: counts[key] for key in (*REASONS, "validation", "unread_bytes")}
        losses = {key: counts[key] for key in LOSSES if counts[key]}
        others_that_apply = {**others, "losses": losses, "score_scale": self.scales.mark}
        seed = {} if self.seed is None else {"seed": self.seed}
        return always | {key: value for key, value in others_that_apply.items() if value} | seed

    def remarks(self, is_marked: bool = True) -> Iterator[str]:
        """The summary's lines after the first. `is_marked` is False if the output takes no mark."""
        counts, target, (scale, _, factors) = self.counts, self.target, self.scales
        for reason, words in REASONS.items():
            if counts[reason]:
                yield f"Left out {counts[reason]:,}: {words.format(target=target.name)}."
        if counts["unread_bytes"]:
            yield f"Could not read {counts['unread_bytes']:,} bytes at the ends of files."
        for loss, words in LOSSES.items():
            if count := counts[loss]:
                yield words.format(f"{count:,} position{'' if count == 1 else 's'}")
        if is_rescaled := any(factor != 1 for factor in factors):
            yield f"Converted the scores to a scale of {scale:g}. Mates are unchanged."
        if not is_same_scale(scale, target.scale):
            custom = f"{target.name}'s usual {target.scale:g}"
            if not is_rescaled:
                yield f"Copied the scores, so their scale is {scale:g} and not {custom}."
            marked = "kifumill reads the scale from the output's mark. Give it to other programs"
            fix = marked if is_marked else "Give this scale to whatever reads these files"
            yield f"{fix}, or use --score-scale {target.scale:g}."


def require_some_fit(counts: Counter[str], target: Kind) -> None:
    """Refuse a job of which not one position could be written, whatever the filters are."""
    if 0 < counts["read"] == sum(counts[reason] for reason in _MISFITS):
        reason = max(_MISFITS, key=counts.__getitem__)
        if reason == "damaged":
            raise KifumillError("no record of the input is sound: correct the faults named above")
        raise KifumillError(
            f"no position can be written as {target.name} "
            f"({_MISFITS[reason].format(target=target.name)}): choose another format for --out"
        )
