"""The games that the benchmarks work on: seeded random ones, or a run's latest."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kifumill_core.records.game import POLICY_TOTAL, Game, unsearched_game
from kifumill_core.run.folder import RunFolder
from kifumill_core.shogi.position import Position
from kifumill_core.store.reader import cursor_before, read_game_batches
from kifumill_core.system.errors import KifumillError

_GUMBEL_MOVES = 32


def dense_games(count: int = 64, plies: int = 160) -> list[Game]:
    """Random games whose policy targets cover every legal move."""
    return [_random_game(np.random.default_rng(seed), plies) for seed in range(count)]


def random_games() -> list[Game]:
    """Random games with policy targets about as long as Gumbel's. Each is given a winner."""
    games = (_random_game(np.random.default_rng(seed), 150, _GUMBEL_MOVES) for seed in range(40))
    return [
        replace(game, ending="unknown", winner="white" if number % 2 else "black")
        for number, game in enumerate(games)
    ]


def latest_games(path: Path, positions: int = 20_000, least: int = 1) -> list[Game]:
    """The games of about the last `positions` of the run at `path`. Raises with under `least`."""
    run = RunFolder.open(path)
    batches = read_game_batches(run, cursor_before(run, positions))
    games = [game for batch in batches for game in batch.games]
    if (found := sum(map(len, games))) < least:
        held = f"has under {least} positions" if found else "holds no games"
        raise KifumillError(f"{path} {held}: generate more games, or name another run")
    return games


def policy_moves_per_position(games: Sequence[Game]) -> float:
    """The mean length of their policy targets, on which the cost of storing and loading depends."""
    return sum(len(game.policy_codes) for game in games) / sum(map(len, games))


def _random_game(rng: np.random.Generator, plies: int, most_moves: int | None = None) -> Game:
    """Each policy target has random weights for up to `most_moves`, and the heaviest is played."""
    position = Position()
    offsets, codes, weights = [0], [], []
    while position.outcome() is None and len(position.move_codes) < plies:
        moves = position.legal_codes()
        if most_moves:
            moves = rng.permutation(moves)[:most_moves].tolist()
        shares = np.exp(rng.normal(0, 1.5, len(moves)))
        weights.append(1 + (shares / shares.sum() * (POLICY_TOTAL - len(moves))).astype(np.uint16))
        codes += moves
        offsets.append(len(codes))
        position.push_code(moves[shares.argmax()])
    winner, ending = position.outcome() or (None, "move_limit")
    length = len(position.move_codes)
    return replace(
        unsearched_game(rng.bytes(16).hex(), position.start_sfen, position.move_codes),
        ending=ending,
        winner=winner,
        has_result=True,
        search_values=rng.random(length, np.float32),
        full_search=np.ones(length, np.bool_),
        policy_offsets=np.array(offsets, np.int32),
        policy_codes=np.array(codes, np.uint16),
        policy_weights=np.concatenate(weights),
    )
