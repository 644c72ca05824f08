"""How a run rates its own models."""

from typing import Annotated, Literal

from kifumill_core.config.section import Section, doc

Rung = Literal[
    "", "fairy-skill-minus20", "fairy-skill0", "fairy-300", "fairy-1000", "gps-1", "gps-2", "gps-3"
]
"""An engine of the ladder, or none."""


class RatingSettings(Section, frozen=True, kw_only=True):
    """`[rating]`: the matches behind the Elo curve."""

    share: Annotated[
        float,
        doc("Most of one core's time, and of a GPU's, that rating may take. 0: none.", ge=0, le=1),
    ] = 0.1
    interval_seconds: Annotated[
        float, doc("Least time before the first rating, and between two.", gt=0, le=604_800)
    ] = 30.0
    games: Annotated[int, doc("Games against each anchor.", ge=2, le=100_000)] = 24
    simulations: Annotated[int, doc("Simulations a move in those games.", ge=1, le=100_000)] = 16
    anchors: Annotated[int, doc("A model plays this many of the latest anchors.", ge=1, le=16)] = 2
    anchor_score: Annotated[
        float,
        doc("After this score against the latest anchor, the next model is one.", ge=0.5, le=1),
    ] = 0.7
    doubling_games: Annotated[
        int,
        doc("Most games against the model of half as many positions. 0: none.", ge=0, le=100_000),
    ] = 400
    engine: Annotated[
        Rung,
        doc("A rung of the ladder to anchor the curve to, at 0 Elo. Empty: the first model."),
    ] = ""
    engine_games: Annotated[int, doc("Most games in a match against it.", ge=2, le=100_000)] = 100
