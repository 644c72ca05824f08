"""Games for tests to store, send and learn from, and cshogi's opinion of a game."""

import random
from collections import Counter

import cshogi
import numpy as np

from kifumill_core.records.game import Game
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.shogi.position import Position


def random_game(seed, max_plies=60, start_sfen=START_SFEN):
    """Random legal moves with random targets. If no rule ends it, it is resigned or drawn."""
    rng = random.Random(seed)
    position = Position(start_sfen)
    offsets, codes, weights = [0], [], []
    while position.outcome() is None and len(position.move_codes) < max_plies:
        legal = position.legal_codes()
        candidates = rng.sample(legal, min(len(legal), rng.randint(1, 12)))
        codes += candidates
        weights += sorted((rng.randint(1, 5000) for _ in candidates), reverse=True)
        offsets.append(len(codes))
        position.push_code(candidates[0])
    waiting = "white" if position.turn == "black" else "black"
    winner, ending = position.outcome() or rng.choice([(waiting, "resign"), (None, "move_limit")])
    plies = len(position.move_codes)
    return Game(
        id=f"{rng.getrandbits(128):032x}",
        start_sfen=position.start_sfen,
        move_codes=np.array(position.move_codes, np.uint16),
        ending=ending,
        winner=winner,
        has_result=True,
        search_values=np.array([rng.uniform(0.05, 0.95) for _ in range(plies)], np.float32),
        full_search=np.ones(plies, np.bool_),
        models=np.zeros(plies, np.int32),
        policy_offsets=np.array(offsets, np.int32),
        policy_codes=np.array(codes, np.uint16),
        policy_weights=np.array(weights, np.uint16),
        worker="test",
        seed=seed,
    )


def assert_legal(game):
    """By cshogi: every move and policy move is legal, and the ending is what the record says."""
    board = cshogi.Board(game.start_sfen)
    seen = Counter([board.zobrist_hash()])
    for ply, move in enumerate(game.moves):
        assert max(seen.values()) < 4, f"move {ply + 1} follows a fourfold repetition"
        legal = {cshogi.move_to_usi(move) for move in board.legal_moves}
        assert {move, *game.policy(ply)} <= legal, f"move {ply + 1} in {board.sfen()}"
        board.push_usi(move)
        seen[board.zobrist_hash()] += 1
    mover, other = ("black", "white") if board.turn == cshogi.BLACK else ("white", "black")
    if game.ending == "unknown":
        return
    assert board.is_game_over() == (game.ending == "mate")
    assert (max(seen.values()) == 4) == (game.ending in ("repetition", "perpetual_check"))
    if game.ending == "mate":
        assert game.winner == other
    elif game.ending == "declaration":
        assert board.is_nyugyoku() and game.winner == mover
    else:
        assert (game.winner is None) == (game.ending in ("repetition", "move_limit"))
