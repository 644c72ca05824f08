"""What a tournament showed, for people and as JSON."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from rich.cells import cell_len

from kifumill.arena.elo import estimate_pairs
from kifumill.data.stamps import shown
from kifumill.ratings.fit import Meeting
from kifumill.tournament.job import Tournament
from kifumill.tournament.playing import Outcome, unscored
from kifumill.tournament.standings import Interval, Standings
from kifumill.tournament.state import Result
from kifumill_core.system.text import printable

Figures = dict[str, Any]


def summarise(tournament: Tournament, outcome: Outcome) -> Figures:
    """The JSON. Players are ranked, and those whom no game links to the rest come last."""
    contests, names = tournament.contests(), [each.side.name for each in tournament.competitors]
    pairings = [(contest.a.name, contest.b.name) for contest in contests]
    matches = {pair: list(outcome.results.get(pair, {}).values()) for pair in pairings}
    results = [result for match in matches.values() for result in match]
    players = [
        {"name": name, "given": each.given, "model": each.entrant.model}
        | _bounded("elo", None)
        | _bounded("lead", None)
        | _record(name, results)
        | {"discarded": outcome.discarded[name]}
        for name, each in zip(names, tournament.competitors, strict=True)
    ]
    meetings = [_meeting(match, names) for match in matches.values() if match]
    ranking, zero = _rate(players, meetings) if meetings else ([], [])
    unranked = [index for index in range(len(players)) if index not in ranking]
    return {
        "players": [players[index] for index in (*ranking, *unranked)],
        "zero": [names[index] for index in zero],
        "matches": [
            {"a": a, "b": b, **_record(a, match), "distinct_games": _distinct(match)}
            for (a, b), match in matches.items()
        ],
        "games": len(results),
        "distinct_games": sum(map(_distinct, matches.values())),
        "discarded": outcome.discarded.total(),
        "unplayed": sum(len(unscored(contest, outcome.results)) for contest in contests),
        "faults": outcome.faults,
        "seed": tournament.state.seed,
        "seconds": round(outcome.seconds, 1),
        "saved": shown(tournament.run.path),
    }


def _meeting(match: Sequence[Result], names: Sequence[str]) -> Meeting:
    estimate = estimate_pairs((each.number, each.course, each.score) for each in match)
    a, b = names.index(match[0].a), names.index(match[0].b)
    return Meeting(a, b, estimate.score, estimate.effective_games)


def _rate(players: list[Figures], meetings: Sequence[Meeting]) -> tuple[list[int], list[int]]:
    """Fills in the players' Elo. Gives their ranking, and those whose mean is 0."""
    standings = Standings(len(players), meetings)
    for player in standings.ranking:
        players[player] |= _bounded("elo", standings.elo(player))
    for player, below in pairwise(standings.ranking):
        players[player] |= _bounded("lead", standings.lead(player, [below]))
    return standings.ranking, standings.zero


def _bounded(key: str, interval: Interval | None) -> Figures:
    return dict(zip((key, f"{key}_low", f"{key}_high"), interval or [None] * 3, strict=True))


def _record(name: str, results: Iterable[Result]) -> Figures:
    """From that player's side, of the games that it played."""
    own = [
        (each.score if each.a == name else 1 - each.score, each.foul)
        for each in results
        if name in (each.a, each.b)
    ]
    scores = Counter(score for score, _ in own)
    return {
        "games": len(own),
        "score": sum(scores.elements()) / len(own) if own else None,
        "wins": scores[1.0],
        "draws": scores[0.5],
        "losses": scores[0.0],
        "fouls": own.count((0.0, True)),
    }


def _distinct(match: Sequence[Result]) -> int:
    return len({result.course for result in match})


def describe(summary: Figures) -> str:
    """The lines that `tournament` prints."""
    blocks = _cross_table(summary), _elo_table(summary["players"]), _remarks(summary)
    return "\n\n".join("\n".join(lines) for lines in blocks)


def _cross_table(summary: Figures) -> list[str]:
    """A cell has the row's points against the column, out of their games."""
    names, cells = [player["name"] for player in summary["players"]], {}
    for match in summary["matches"]:
        for pair, wins in (("ab", "wins"), ("ba", "losses")):
            points = f"{match[wins] + match['draws'] / 2:g}/{match['games']}"
            cells[match[pair[0]], match[pair[1]]] = points if match["games"] else "-"
    rows = [[name, *(cells.get((name, other), "") for other in names)] for name in names]
    return _table(["points against", *map(str, range(1, len(names) + 1))], rows)


def _elo_table(players: Sequence[Figures]) -> list[str]:
    rows = [
        [
            player["name"],
            f"{player['games']}",
            f"{player['score']:.1%}" if player["games"] else "-",
            *_figure(player, "elo", "-"),
            *_figure(player, "lead", ""),
        ]
        for player in players
    ]
    return _table(["player", "games", "score", "Elo", "95%", "over the next", "95%"], rows)


def _figure(player: Figures, key: str, blank: str) -> tuple[str, str]:
    elo, low, high = (player[key + end] for end in ("", "_low", "_high"))
    if elo is None:
        return blank, blank
    if low is None:
        bounds = "unbounded" if high is None else f"{high:+z.0f} or less"
    elif low == high:  # the player that is 0 by itself
        bounds = ""
    else:
        bounds = f"{low:+z.0f} or more" if high is None else f"{low:+z.0f} to {high:+z.0f}"
    return f"{elo:+z.0f}", bounds


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Numbered rows, with the names on the left of their column and all else on the right."""
    numbered = [["", *heads], *([str(rank), *row] for rank, row in enumerate(rows, 1))]
    widths = [max(map(cell_len, column)) for column in zip(*numbered, strict=True)]

    def padded(column: int, cell: str) -> str:
        room = " " * (widths[column] - cell_len(cell))
        return cell + room if column == 1 else room + cell

    return ["  ".join(padded(*each) for each in enumerate(row)).rstrip() for row in numbered]


def _remarks(summary: Figures) -> list[str]:
    players, lines = summary["players"], []
    rated = [player for player in players if player["elo"] is not None]
    if len(summary["zero"]) == len(players):
        lines.append("0 Elo is the players' mean")
    elif rated:
        ranks = [str(rank) for rank, each in enumerate(rated, 1) if each["name"] in summary["zero"]]
        whose = "the mean of players" if len(ranks) > 1 else "player"
        lines.append(f"0 Elo is {whose} {', '.join(ranks)}")
    if len(summary["zero"]) < len(rated):
        lines.append("Where one side won every game, go by the bound: the Elo is only a guess")
    lines += [
        f"{player['name']} {text}: {player[key]}"
        for key, text in (
            ("fouls", "lost by an illegal move or a false declaration"),
            ("discarded", "crashed or hung, in games that were discarded"),
        )
        for player in players
        if player[key]
    ]
    lines.append("Games: {games} scored, {distinct_games} distinct".format_map(summary))
    if summary["unplayed"]:
        lines.append(
            f"Unplayed: {summary['unplayed']}, so short games may weigh too much. "
            "The same command plays them"
        )
    return [*lines, printable("Seed {seed}, {seconds} s, saved in {saved}".format_map(summary))]
