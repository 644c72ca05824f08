"""The words for how a game ended, and for who won. They need no kernel."""

from typing import Literal

Colour = Literal["black", "white"]
Ending = Literal[
    "mate", "resign", "declaration", "repetition", "perpetual_check", "move_limit", "unknown"
]
