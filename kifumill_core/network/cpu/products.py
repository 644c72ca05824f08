"""Small float32 matrix products, whose operands are already in the cache."""

from kifumill_core.jit import inline, routine
from kifumill_core.jit.wide import WIDTH, load, multiply_add, spread, spread_item, store
from kifumill_core.network.cpu.arrays import Floats

_Left = tuple[Floats, int, int, int]
"""An array, a matrix's first item in it, and the steps to the next row and to the next column."""
_Panel = tuple[Floats, int]
"""An array, and the first item of a matrix whose rows are one panel each."""


@inline
def _multiply_rows(
    left: _Left, right: _Panel, out: _Panel, inner: int, adds: bool, six: bool
) -> None:
    """Six rows or four, in registers."""
    (items, at, down, along), (panels, start), (sums, to) = left, right, out
    a = b = c = d = e = f = spread(0.0)
    if adds:
        a, b = load(sums, to), load(sums, to + WIDTH)
        c, d = load(sums, to + 2 * WIDTH), load(sums, to + 3 * WIDTH)
        if six:
            e, f = load(sums, to + 4 * WIDTH), load(sums, to + 5 * WIDTH)
    for index in range(inner):
        panel, item = load(panels, start + index * WIDTH), at + index * along
        a = multiply_add(spread_item(items, item), panel, a)
        b = multiply_add(spread_item(items, item + down), panel, b)
        c = multiply_add(spread_item(items, item + 2 * down), panel, c)
        d = multiply_add(spread_item(items, item + 3 * down), panel, d)
        if six:
            e = multiply_add(spread_item(items, item + 4 * down), panel, e)
            f = multiply_add(spread_item(items, item + 5 * down), panel, f)
    store(sums, to, a)
    store(sums, to + WIDTH, b)
    store(sums, to + 2 * WIDTH, c)
    store(sums, to + 3 * WIDTH, d)
    if six:
        store(sums, to + 4 * WIDTH, e)
        store(sums, to + 5 * WIDTH, f)


@routine
def multiply(left: _Left, right: _Panel, out: _Panel, rows: int, inner: int, adds: bool) -> None:
    """Set or add to `out` the product of (rows, inner) and (inner, 16). `rows` is even, from 4."""
    (items, at, down, along), (sums, to), row = left, out, 0
    while row < rows:
        part, target = (items, at + row * down, down, along), (sums, to + row * WIDTH)
        if rows - row in (4, 8):
            _multiply_rows(part, right, target, inner, adds, False)
            row += 4
        else:
            _multiply_rows(part, right, target, inner, adds, True)
            row += 6
