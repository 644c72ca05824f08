"""The LSTM that reads the latest moves, oldest first.

Histories are packed, not padded: sorted by length, so that each time step holds only the rows that
still have a move. Chainer runs this on cuDNN's RNN when it may use cuDNN.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kifumill_core.network.chainer.setup import import_chainer


def read_history(history: NDArray[np.integer], tensors: dict[str, Any], xp: Any) -> Any:
    """The last state (batch, units) for host rows of (batch, 16), newest move first, 0 for none.

    An empty history gives zeros.
    """
    functions = import_chainer().functions
    lengths = np.count_nonzero(history, axis=1)
    order = np.argsort(-lengths, kind="stable")
    rows_at = [int((lengths > time).sum()) for time in range(lengths.max())]
    units = tensors["history/moves"].shape[1]
    if not rows_at:  # NStepLSTM refuses an empty sequence
        return import_chainer().as_variable(xp.zeros((len(history), units), np.float32))

    packed = [history[order[:n], lengths[order[:n]] - 1 - time] for time, n in enumerate(rows_at)]
    moves = xp.asarray(np.concatenate(packed).astype(np.int32))
    embedded = functions.embed_id(moves, tensors["history/moves"])
    steps = functions.split_axis(embedded, np.cumsum(rows_at[:-1], dtype=int).tolist(), axis=0)
    matrices = [
        *functions.separate(tensors["history/W"]),
        *functions.separate(tensors["history/R"]),
    ]
    biases = list(functions.separate(tensors["history/b"]))
    start = import_chainer().as_variable(xp.zeros((1, rows_at[0], units), np.float32))
    states, _, _ = functions.n_step_lstm(1, 0.0, start, start, [matrices], [biases], list(steps))

    # Back to the batch's order. Rows without a history take the extra row of zeros.
    with_zeros = functions.concat([states[0], xp.zeros((1, units), np.float32)], axis=0)
    places = np.minimum(np.argsort(order), rows_at[0]).astype(np.int32)
    return functions.embed_id(xp.asarray(places), with_zeros)
