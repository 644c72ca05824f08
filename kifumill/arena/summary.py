"""What a match showed, for people and as JSON. Scores and Elo are side A's."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from generator.matches.referee import Played
from kifumill.arena.contest import Contest
from kifumill.arena.elo import course, estimate_match

_FIGURES = ("score", "score_low", "score_high", "elo", "elo_low", "elo_high")


def summarise(contest: Contest, ended: Sequence[Played], seconds: float) -> dict[str, Any]:
    """With no scored game, the score and Elo are None."""
    scored = [played for played in ended if played.game.has_result]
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
        "discarded": len(ended) - len(scored),
        "unplayed": contest.games - len(ended),
        "fouls": sum(played.foul for played in scored),
        "endings": dict(Counter(played.game.ending for played in scored).most_common()),
        "plies": sum(len(played.game) for played in scored),
        "seed": contest.seed,
        "seconds": round(seconds, 1),
        "saved": str(contest.folder),
    }


def describe(summary: dict[str, Any]) -> str:
    lines = ["A: {a}", "B: {b}"]
    if summary["games"]:
        bound = {0.0: " or less", 1.0: " or more"}.get(summary["score"], "")
        lines += [
            "A won {wins}, drew {draws} and lost {losses}",
            "Score: {score:.1%} (95%: {score_low:.1%} to {score_high:.1%})",
            "Elo: {elo:+.0f}" + bound + " (95%: {elo_low:+.0f} to {elo_high:+.0f})",
        ]
    lines.append("Games: {games} scored, {distinct_games} distinct, {discarded} discarded")
    if summary["fouls"]:
        lines.append("Lost by an illegal move or a false declaration: {fouls}")
    if summary["unplayed"]:
        lines.append("Stopped with {unplayed} to go, so short games weigh too much")
    lines.append("Seed {seed}, {seconds} s, saved in {saved}")
    return "\n".join(lines).format_map(summary)
