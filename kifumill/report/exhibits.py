"""The games that the page can step through, in the form that board.js reads."""

import math
from collections.abc import Sequence
from typing import Any

from kifumill_core.records.game import NO_MODEL, Game
from kifumill_core.shogi.sfen import parse_sfen
from kifumill_core.system.text import printable

ENDINGS = {
    "mate": "mate",
    "resign": "resignation",
    "declaration": "declaration",
    "repetition": "repetition",
    "perpetual_check": "perpetual check",
    "move_limit": "move limit",
    "unknown": "not recorded",
}


def choose_exhibits(recent: Sequence[Game], oldest: Game | None) -> list[dict[str, Any]]:
    """`recent` has the newest first. No game is shown twice."""
    wins = [game for game in recent if game.winner]
    choices = {
        "Newest game": next(iter(recent), None),
        "Recent win for Black": next((game for game in wins[1:] if game.winner == "black"), None),
        "Recent win for White": next((game for game in wins[1:] if game.winner == "white"), None),
        "Shortest recent win": min(wins, key=len, default=None),
        "Longest recent game": max(recent, key=len, default=None),
        "Oldest game kept": oldest,
    }
    exhibits: dict[str, dict[str, Any]] = {}
    for title, game in choices.items():
        if game is not None and game.id not in exhibits:
            exhibits[game.id] = _exhibit(title, game)
    return list(exhibits.values())


def _exhibit(title: str, game: Game) -> dict[str, Any]:
    setup = parse_sfen(game.start_sfen)
    chances = [
        None if math.isnan(value) else round(1 - value if (setup.turn + ply) % 2 else value, 3)
        for ply, value in enumerate(game.search_values[: len(game.moves)].tolist())
    ]
    return {
        "title": title,
        "result": _result(game),
        "source": ", ".join(filter(None, [printable(game.worker), _models(game)])),
        "board": setup.board.tolist(),
        "hands": setup.hands.tolist(),
        "turn": setup.turn,
        "moves": game.moves,
        "chances": chances,  # Black's, before each move
    }


def _result(game: Game) -> str:
    result = "Drawn" if game.has_result else "No result"
    if game.winner:
        result = f"{game.winner.title()} wins"
    return result if game.ending == "unknown" else f"{result} by {ENDINGS[game.ending]}"


def _models(game: Game) -> str:
    models = game.models[game.models != NO_MODEL]
    if not len(models):
        return ""
    first, last = models.min(), models.max()
    return f"model {first}" if first == last else f"models {first} to {last}"
