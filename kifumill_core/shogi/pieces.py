"""Piece codes and the geometry of the board, as seen by the side to move.

That side always plays up the board, towards rank 0, as Black does. Its pieces are plain kinds and
the other side's are ENEMY + kind. A square is 9 x file + rank, both from 0.
"""

EMPTY = 0
PAWN, LANCE, KNIGHT, SILVER, BISHOP, ROOK, GOLD, KING = range(1, 9)
PROMOTED = 8
HORSE, DRAGON = BISHOP + PROMOTED, ROOK + PROMOTED
OWN, ENEMY = 0, 16
KIND_MASK = 15
BASE_KIND_MASK = 7
"""Strips promotion too. It leaves 0 of a king."""

BLACK, WHITE = 0, 1
LAST_SQUARE = 80

# In the order of dlshogi's policy labels. Left is towards higher files.
UP, UP_LEFT, UP_RIGHT, LEFT, RIGHT, DOWN, DOWN_LEFT, DOWN_RIGHT, JUMP_LEFT, JUMP_RIGHT = range(10)
STEPS = ((0, -1), (1, -1), (-1, -1), (1, 0), (-1, 0), (0, 1), (1, 1), (-1, 1), (1, -2), (-1, -2))
"""(files, ranks) for each direction."""

_STRAIGHT, _DIAGONAL = (UP, LEFT, RIGHT, DOWN), (UP_LEFT, UP_RIGHT, DOWN_LEFT, DOWN_RIGHT)
_GOLD_STEPS = (*_STRAIGHT, UP_LEFT, UP_RIGHT)
STEPS_OF: dict[int, tuple[int, ...]] = {
    PAWN: (UP,),
    KNIGHT: (JUMP_LEFT, JUMP_RIGHT),
    SILVER: (UP, *_DIAGONAL),
    GOLD: _GOLD_STEPS,
    **dict.fromkeys(range(PROMOTED + PAWN, PROMOTED + SILVER + 1), _GOLD_STEPS),
    **dict.fromkeys((KING, HORSE, DRAGON), _STRAIGHT + _DIAGONAL),
}
SLIDES_OF = {LANCE: (UP,), BISHOP: _DIAGONAL, HORSE: _DIAGONAL, ROOK: _STRAIGHT, DRAGON: _STRAIGHT}


def path(square: int, direction: int) -> list[int]:
    """The squares from `square` to the edge, nearest first."""
    file, rank = divmod(square, 9)
    files, ranks = STEPS[direction]
    places = ((file + files * distance, rank + ranks * distance) for distance in range(1, 9))
    return [9 * file + rank for file, rank in places if 0 <= file < 9 and 0 <= rank < 9]
