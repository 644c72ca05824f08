"""`bench mate`: df-pn's speed on mate problems, and a check of every mate that it claims."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from kifumill.bench.games import dense_games
from kifumill_core.records.game import Opening
from kifumill_core.shogi.dfpn import MATE, NO_MATE, OUT_OF_NODES
from kifumill_core.shogi.mate_search import MateSearch
from kifumill_core.shogi.position import Position


class MateResult(NamedTuple):
    """What df-pn made of a set of positions."""

    positions: int
    mates: int
    confirmed: int
    """Mates whose proof holds against every legal defence."""
    no_mate: int
    out_of_nodes: int
    nodes: int
    seconds: float
    """Of CPU time, in the search alone."""
    positions_per_second: float


def random_problems() -> list[Opening]:
    """Positions from seeded random games, whose kings are exposed."""
    return [
        Opening(game.start_sfen, tuple(game.move_codes[:ply].tolist()))
        for game in dense_games()
        for ply in range(80, len(game), 16)
    ]


def is_proven(search: MateSearch, position: Position, plies: int, proven: dict[str, int]) -> bool:
    """Whether the search's moves mate within `plies`, by the rules and against every answer.

    `proven` gathers the positions that have passed, each with the plies that it was allowed.
    """
    sfen, line = position.sfen().rpartition(" ")[0], search.line(position.boards)
    if proven.get(sfen, plies + 1) <= plies:
        return True
    if plies < 1 or not line or line[0] not in position.legal_codes():
        return False
    checked = Position(position.sfen())
    checked.push_code(line[0])
    for answer in checked.legal_codes():
        answered = Position(checked.sfen())
        answered.push_code(answer)
        if not is_proven(search, answered, plies - 2, proven):
            return False
    proven[sfen] = plies
    return checked.in_check()


def bench_mate(problems: Sequence[Opening], plies: int, nodes: int, confirm: bool) -> MateResult:
    """Search each problem once, within the limits, and confirm the mates if asked."""
    search, statuses, used, confirmed, seconds = MateSearch(plies, nodes), [], 0, 0, 0.0
    search.solve(Position().boards, Position().trail())  # loads the kernels
    for problem in problems:
        position = Position(problem.sfen)
        for code in problem.moves:
            position.push_code(code)
        trail, began = position.trail(), time.process_time()
        statuses.append(search.solve(position.boards, trail))
        seconds += time.process_time() - began
        used += search.nodes_used
        confirmed += confirm and statuses[-1] == MATE and is_proven(search, position, plies, {})
    mates, no_mate, gave_up = map(statuses.count, (MATE, NO_MATE, OUT_OF_NODES))
    total = len(statuses)
    return MateResult(total, mates, confirmed, no_mate, gave_up, used, seconds, total / seconds)
