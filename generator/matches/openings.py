"""Where the games of a match start."""

import random
from collections.abc import Sequence

from generator.selfplay.roots import check_openings, wander
from kifumill_core.records.game import Opening
from kifumill_core.shogi.notation import START_SFEN

RANDOM_PLIES = 4
_TRIES_FOR_A_NEW_OPENING = 20


def draw_openings(
    games: int, seed: int, max_plies: int, book: Sequence[Opening] = (), random_plies: int = 0
) -> list[Opening]:
    """One for each pair of games: the shuffled book's next, or the start, then random moves."""
    check_openings(book, max_plies)
    draws = random.Random(seed)
    starts = draws.sample(book, len(book)) or [Opening(START_SFEN)]
    openings: list[Opening] = []
    reached: set[str] = set()
    for pair in range((games + 1) // 2):
        for _ in range(_TRIES_FOR_A_NEW_OPENING if random_plies else 1):
            position = wander(starts[pair % len(starts)], random_plies, max_plies, draws)
            if position.sfen() not in reached:
                break
        reached.add(position.sfen())
        openings.append(Opening(position.start_sfen, tuple(position.move_codes)))
    return openings
