"""What a match showed, for people and as JSON. Scores and Elo are side A's."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from generator.matches.referee import Played
from kifumill.arena.contest import Contest
from kifumill.arena.elo import course, estimate_match
from kifumill.arena.sprt import SprtTally

_FIGURES = ("score", "score_low", "score_high", "elo", "elo_low", "elo_high")
_SWEEPS = {
    0.0: "Elo: {elo_high:+.0f} or less (95%). A lost every game, so there is no lower bound",
    1.0: "Elo: {elo_low:+.0f} or more (95%). A won every game, so there is no upper bound",
}
_VERDICTS = {
    "elo0": "accepts {elo0:+g} Elo and rejects {elo1:+g}",
    "elo1": "accepts {elo1:+g} Elo and rejects {elo0:+g}",
    None: "has not decided between {elo0:+g} and {elo1:+g} Elo",
}


def summarise(
    contest: Contest, ended: Sequence[Played], seconds: float, tally: SprtTally | None = None
) -> dict[str, Any]:
    """With no scored game, the score and Elo are None.

    Where an SPRT's verdict ends a match, the games that ended ahead of their turn are not scored.
    """
    end = tally.games_reached if tally and tally.verdict else contest.games
    finished = [played for played in ended if played.game.has_result]
    scored = [played for played in finished if played.number < end]
    results = Counter(played.score for played in scored)
    figures: dict[str, float | None] = dict.fromkeys(_FIGURES)
    if scored:
        estimate = estimate_match(scored)
        scores = (estimate.score, *estimate.score_interval())
        figures = dict(zip(_FIGURES, (*scores, *map(estimate.elo, scores)), strict=True))
    return {
        "a": contest.a.name,
        "b": contest.b.name,
        "games": len(scored),
        **figures,
        "wins": results[1.0],
        "draws": results[0.5],
        "losses": results[0.0],
        "distinct_games": len(set(map(course, scored))),
        "discarded": len(ended) - len(finished),
        "unplayed": contest.games - len(ended),
        "fouls": sum(played.foul for played in scored),
        "endings": dict(Counter(played.game.ending for played in scored).most_common()),
        "plies": sum(len(played.game) for played in scored),
        "seed": contest.seed,
        "seconds": round(seconds, 1),
        "saved": str(contest.folder),
        "sprt": _test_figures(tally, len(finished) - len(scored)) if tally else None,
    }


def _test_figures(tally: SprtTally, unscored: int) -> dict[str, Any]:
    lower, upper = tally.sprt.bounds
    return {
        **asdict(tally.sprt),
        "accepted": tally.verdict,
        "llr": tally.llr,
        "llr_low": lower,
        "llr_high": upper,
        "pairs": [tally.pairs[quarters / 4] for quarters in range(5)],
        "unscored": unscored,
    }


def was_interrupted(summary: dict[str, Any]) -> bool:
    """Whether the match ended before its last game, and not by an SPRT's verdict."""
    return bool(summary["unplayed"]) and not (summary["sprt"] and summary["sprt"]["accepted"])


def describe(summary: dict[str, Any]) -> str:
    """The lines that `arena` prints."""
    lines = ["A: {a}", "B: {b}"]
    if summary["games"]:
        lines += [
            "A won {wins}, drew {draws} and lost {losses}",
            "Score: {score:.1%} (95%: {score_low:.1%} to {score_high:.1%})",
            _SWEEPS.get(
                summary["score"], "Elo: {elo:+.0f} (95%: {elo_low:+.0f} to {elo_high:+.0f})"
            ),
        ]
    lines.append("Games: {games} scored, {distinct_games} distinct, {discarded} discarded")
    if summary["fouls"]:
        lines.append("Lost by an illegal move or a false declaration: {fouls}")
    if summary["sprt"]:
        lines += _describe_test(summary["sprt"])
    if was_interrupted(summary):
        lines.append("Stopped with {unplayed} to go, so short games weigh too much")
    lines.append("Seed {seed}, {seconds} s, saved in {saved}")
    return "\n".join(lines).format_map(summary)


def _describe_test(test: dict[str, Any]) -> list[str]:
    lines = [
        f"SPRT: {_VERDICTS[test['accepted']]} after {sum(test['pairs'])} pairs",
        "Log-likelihood ratio: {llr:+.2f} (bounds {llr_low:+.2f} and {llr_high:+.2f}, "
        "for alpha {alpha:g} and beta {beta:g})",
    ]
    if test["unscored"]:
        lines.append("Saved but not scored, since they began after the last pair: {unscored} games")
    return [line.format_map(test) for line in lines]
