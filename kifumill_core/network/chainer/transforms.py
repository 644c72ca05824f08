"""The transforms of Winograd's F(3, 3) on a 9x9 board, which is 3x3 tiles of 3x3 outputs.

Boards are (9, 9, batch, channels), tiles (25, 9 * batch, channels), and kernels (3, 3, in, out).
NumPy multiplies by one large matrix. A GPU's thread transforms one axis and then the other, in
registers, and skips the zeros.
"""

import numpy as np

from kifumill_core.network.chainer.columns import Array, blank, twin_of

_POINTS = (0.0, 1.0, -1.0, 2.0)  # and infinity


def _evaluation(terms: int) -> np.ndarray:
    """(5, terms): takes a polynomial's coefficients to its values at the five points."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _line(tile: np.ndarray) -> np.ndarray:
    """A (5, width) transform of each tile of a line: 9 squares to (5, 3) values."""
    width = tile.shape[1]
    padding = (width - 3) // 2
    padded = np.zeros((5, 3, 9 + 2 * padding))
    for index in range(3):
        padded[:, index, 3 * index : 3 * index + width] = tile
    return padded.reshape(15, -1)[:, padding : padding + 9]


def _macro(name: str, matrix: np.ndarray) -> str:
    """C for `to = matrix @ from`, without the zeros. It reads `from(i)`, and calls `to(i, sum)`.

    NVRTC would drop the zeros from unrolled loops too, but takes many seconds over them.
    """
    sums = (
        " + ".join(f"{value:.9e}f * from({index})" for index, value in enumerate(row) if value)
        for row in matrix
    )
    statements = " ".join(f"to({index}, {each or 0});" for index, each in enumerate(sums))
    return f"#define {name}(from, to) {{ {statements} }}\n"


# `x` is a column's 9x9 squares. Each of its 15 rows of tiles passes through `y`.
_BOARD_SOURCE = """
#define TILE(c) tiles[((r / 3 * 5 + c / 3) * 9 + r % 3 * 3 + c % 3) * count + i]
#define SET_TILE(c, value) TILE(c) = value
#define X(a) x[a * 9 + b]
#define Y(b) y[b]
#define SET_Y(b, value) y[b] = value
#define T(c) t[c]
KERNEL(to_tiles, In board, Out tiles) {
    THREAD
    float x[81], y[9];
    EACH(s, 81) x[s] = board[s * count + i];
#define ROW(row, mix) { const int r = row; EACH(b, 9) y[b] = mix; SPREAD(Y, SET_TILE) }
    SPREAD_ROWS
}
KERNEL(to_board, In tiles, In rows, In addend, Out board) {
    THREAD
    const float start = rows ? rows[i] : 0.f;
    float x[81], y[9], t[15];
    EACH(s, 81) x[s] = start;
    if (addend) { EACH(s, 81) x[s] += addend[s * count + i]; }
#define LOAD(row) { const int r = row; EACH(c, 15) t[c] = TILE(c); GATHER(T, SET_Y) }
    ADD_ROWS
    EACH(s, 81) board[s * count + i] = x[s];
}
"""


def _board_source(line: np.ndarray) -> str:
    """A macro cannot call itself, so the outer axis is written out, a row of tiles at a time."""
    spread, gathered = [], []
    for row, weights in enumerate(line):
        terms = [(f"{value:.9e}f", index) for index, value in enumerate(weights) if value]
        mix = " + ".join(f"{value} * X({index})" for value, index in terms)
        shares = " ".join(f"X({index}) += {value} * y[b];" for value, index in terms)
        spread.append(f"ROW({row}, {mix or 0})")
        gathered.append(f"LOAD({row}) EACH(b, 9) {{ {shares} }}")
    source = _BOARD_SOURCE.replace("SPREAD_ROWS", "\n".join(spread))
    source = source.replace("ADD_ROWS", "\n".join(gathered))
    return _macro("SPREAD", line) + _macro("GATHER", line.T) + source


class BoardTransform:
    """A linear map from boards to tiles, and its transpose."""

    def __init__(self, tile: np.ndarray) -> None:
        line = _line(tile)
        points_first = np.arange(225).reshape(5, 3, 5, 3).transpose(0, 2, 1, 3).ravel()
        matrix = np.kron(line, line)[points_first]

        def to_tiles(board: Array, tiles: Array) -> None:
            np.matmul(matrix.astype(board.dtype), board.reshape(81, -1), out=tiles.reshape(225, -1))

        def to_board(tiles: Array, rows: Array | None, addend: Array | None, board: Array) -> None:
            flat = board.reshape(81, -1)
            np.matmul(matrix.T.astype(board.dtype), tiles.reshape(225, -1), out=flat)
            for each in (rows, addend):
                if each is not None:
                    board += each

        kernel = twin_of(_board_source(line))
        self._to_tiles, self._to_board = kernel(to_tiles), kernel(to_board)

    def to_tiles(self, board: Array, tiles: Array) -> Array:
        """Fills and gives `tiles`."""
        self._to_tiles(board.size // 81, board.shape[3], board, tiles)
        return tiles

    def to_board(self, tiles: Array, rows: Array = None, addend: Array = None) -> Array:
        """Adds `rows` of (batch, channels) to every square, and the board `addend`, if given."""
        board = blank(tiles, (9, 9, tiles.shape[1] // 9, tiles.shape[2]))
        self._to_board(board.size // 81, tiles.shape[2], tiles, rows, addend, board)
        return board


INPUT = BoardTransform(np.linalg.inv(_evaluation(5)).T.round(12))
OUTPUT = BoardTransform(_evaluation(3))

_TAPS = np.kron(_evaluation(3), _evaluation(3))
_kernel = twin_of(
    _macro("SPREAD", _TAPS)
    + _macro("GATHER", _TAPS.T)
    + """
#define X(index) x[index]
#define STORE(index, value) result[index * count + i] = value
KERNEL(to_points, In kernel, Out result) {
    THREAD
    float x[9];
    EACH(t, 9) x[t] = kernel[t * count + i];
    SPREAD(X, STORE)
}
KERNEL(to_taps, In points, long long parts, Out result) {
    THREAD
    float x[25] = {};
    for (long long part = 0; part < parts; ++part) {
        EACH(p, 25) x[p] += points[(p * parts + part) * count + i];
    }
    GATHER(X, STORE)
}
"""
)


@_kernel
def _to_points(kernel: Array, points: Array) -> None:
    points.reshape(25, -1)[:] = _TAPS @ kernel.reshape(9, -1)


@_kernel
def _to_taps(points: Array, parts: int, kernel: Array) -> None:
    kernel.reshape(9, -1)[:] = _TAPS.T @ points.reshape(25, parts, -1).sum(axis=1)


def transform_kernel(kernel: Array) -> Array:
    """(3, 3, in, out) to (25, in, out)."""
    points = blank(kernel, (25, *kernel.shape[2:]))
    _to_points(kernel.size // 9, kernel.shape[3], kernel, points)
    return points


def kernel_gradient(point_grads: Array) -> Array:
    """(25 * parts, in, out) to (3, 3, in, out). Each point's gradient is the sum of its parts."""
    kernel = blank(point_grads, (3, 3, *point_grads.shape[1:]))
    _to_taps(kernel.size // 9, kernel.shape[3], point_grads, len(point_grads) // 25, kernel)
    return kernel
