"""The check that answers pass before a search takes them."""

from kifumill_core.jit import kernel
from kifumill_core.shogi.leaves import VALUE_SLACK, Leaves

_LARGEST_LOGIT = 1e6


@kernel
def settle_answers(leaves: Leaves, rows: int) -> bool:
    """Clamp values that rounding left just outside 0 to 1.

    False if a value lies further out, or a logit is of no sane size. NaN is both.
    """
    sound = True
    for index in range(leaves.offsets[rows]):
        sound &= abs(leaves.logits[index]) <= _LARGEST_LOGIT
    for row in range(rows):
        value = leaves.values[row]
        sound &= -VALUE_SLACK <= value <= 1 + VALUE_SLACK
        if value < 0 or value > 1:
            leaves.values[row] = 0 if value < 0 else 1
    return sound
