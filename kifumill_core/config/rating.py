"""How a run rates its own models."""

from typing import Annotated

from kifumill_core.config.section import Section, doc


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
        float, doc("A model that scores this against the latest anchor becomes one.", ge=0.5, le=1)
    ] = 0.7
