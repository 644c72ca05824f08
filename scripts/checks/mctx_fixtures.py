"""Write tests/data/mctx.json: what mctx's Gumbel search does on shogi with a hashed network.

It needs mctx and cshogi, and nothing of kifumill. From the checkout:
python -m scripts.checks.mctx_fixtures
"""

import functools
import json
from pathlib import Path
from typing import Any

import cshogi
import jax
import mctx
import numpy as np
from cshogi.dlshogi import make_move_label

from tests.generator.search import hashed_net

LABELS = 2187
WHITE_TO_MOVE = "lnsgk1snl/6gb1/p1pppp3/6pRp/9/1rP6/P2PPPP1P/1BG1K4/LNS2GSNL w 2P2p 22"
FIVE_MOVES = "lnsgk1snl/6gb1/p1pppp2p/6p2/9/9/PPPP1PPPP/1B2r2R1/LNSGKGSNL b P2p 1"
# SFEN, simulations, considered moves, Q scale, whether Q is rescaled.
CASES = [
    (cshogi.STARTING_SFEN, 200, 16, 0.1, True),
    (cshogi.STARTING_SFEN, 32, 16, 0.1, True),
    (cshogi.STARTING_SFEN, 7, 16, 0.1, True),
    (WHITE_TO_MOVE, 64, 16, 1.0, False),
    (WHITE_TO_MOVE, 100, 5, 0.1, True),
    (WHITE_TO_MOVE, 20, 1, 0.3, False),
    (FIVE_MOVES, 50, 16, 0.1, True),
]


def search(salt: int, sfen: str, simulations: int, moves: int, scale: float, rescale: bool) -> Any:
    paths: list[list[int]] = []

    def evaluate(path: list[int]) -> tuple[Any, Any, Any]:
        board, logits = cshogi.Board(sfen), np.full((1, LABELS), -1e9, np.float32)
        for label in path:
            board.push(
                next(m for m in board.legal_moves if make_move_label(m, board.turn) == label)
            )
        assert not board.is_game_over(), "mctx has no terminal nodes"
        for move in board.legal_moves:
            label = make_move_label(move, board.turn)
            logits[0, label] = hashed_net.logit(salt, path, label)
        paths.append(path)
        value = np.float32([2 * hashed_net.value(salt, path) - 1])
        return logits, value, np.int32([len(paths) - 1])

    def step(_params: Any, _key: Any, action: Any, node: Any) -> Any:
        logits, value, child = jax.pure_callback(
            lambda node, action: evaluate([*paths[int(node[0])], int(action[0])]),
            root,
            node,
            action,
        )
        turn = {"reward": 0 * value, "discount": 0 * value - 1}
        return mctx.RecurrentFnOutput(prior_logits=logits, value=value, **turn), child

    root = evaluate([])
    logits, value, node = map(jax.numpy.asarray, root)
    legal = root[0][0] > -1e9
    output = mctx.gumbel_muzero_policy(
        (),
        jax.random.PRNGKey(salt),
        mctx.RootFnOutput(prior_logits=logits, value=value, embedding=node),
        step,
        simulations,
        invalid_actions=jax.numpy.asarray(~legal[None], "float32"),
        max_num_considered_actions=moves,
        # mctx's values span 2 where ours span 1.
        qtransform=functools.partial(
            mctx.qtransform_completed_by_mix_value,
            value_scale=scale if rescale else scale / 2,
            rescale_values=rescale,
        ),
    )
    tree = output.search_tree
    settings = {"considered_moves": moves, "q_scale": scale, "q_rescale": rescale}
    return {
        "sfen": sfen,
        "salt": salt,
        "settings": {"simulations": simulations, **settings},
        "labels": np.flatnonzero(legal).tolist(),
        "noise": np.asarray(tree.extra_data.root_gumbel)[0, legal].tolist(),
        "policy": np.asarray(output.action_weights)[0, legal].tolist(),
        "move": int(output.action[0]),
        "leaves": paths,
    }


if __name__ == "__main__":
    cases = ",\n".join(json.dumps(search(salt, *case)) for salt, case in enumerate(CASES))
    Path("tests/data/mctx.json").write_text(f"[\n{cases}\n]\n")
