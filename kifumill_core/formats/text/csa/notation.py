"""How CSA spells pieces, sides, squares and endings."""

import re

from kifumill_core.formats.text.kifu import Claim
from kifumill_core.formats.text.pieces import square_digits

PIECE_NAMES = ("", *re.findall("..", "FUKYKEGIKAHIKIOUTONYNKNGUMRY"))
"""By piece kind."""
SIGNS = "+-"
"""Black's, then White's."""
SQUARES = {square_digits(square): square for square in range(81)}
"""By file and rank, such as "76"."""
ENDINGS: dict[str, Claim] = {
    "TORYO": "resign",
    "TSUMI": "mate",
    "KACHI": "declaration",
    "SENNICHITE": "repetition",
    "OUTE_SENNICHITE": "foul",
    "MAX_MOVES": "move_limit",
    "JISHOGI": "move_limit",  # what servers and match runners wrote before MAX_MOVES existed
    "HIKIWAKE": "draw",
    "ILLEGAL_MOVE": "foul",
    "+ILLEGAL_ACTION": "foul",
    "-ILLEGAL_ACTION": "foul",
    "TIME_UP": "aborted",
    "CHUDAN": "interrupted",
    "ERROR": "aborted",
    "FUZUMI": "none",
}
"""Without their %. JKF uses the same words."""
