"""What a live learner does when a doubling of the run's games gains too little."""

from itertools import pairwise
from typing import Annotated, Literal

import msgspec

from kifumill_core.config.learning import MOST_BLOCKS, MOST_CHANNELS
from kifumill_core.config.section import Section, doc

Remedy = Literal["grow", "cut_rate"]
_Size = Annotated[list[int], msgspec.Meta(min_length=2, max_length=2)]


class SteeringSettings(Section, frozen=True, kw_only=True):
    """`[steering]`: how a run answers a falling gain. Gains are Elo for a doubling of games."""

    actions: Annotated[
        list[Remedy],
        doc('"grow" and "cut_rate", in order. Each is used up before the next. Empty: only warn.'),
    ] = msgspec.field(default_factory=lambda: ["grow", "cut_rate"])
    start_steps: Annotated[
        int, doc("Gains of models with fewer steps than this are too noisy to act on.", ge=0)
    ] = 30_000
    sizes: Annotated[
        list[_Size], doc("Sizes to grow through, each as [blocks, channels]. Empty: never grow.")
    ] = msgspec.field(default_factory=list)
    grow_below: Annotated[float, doc("A gain below this grows the network.", le=10_000)] = 150.0
    grown_rate: Annotated[
        float, doc("The share of its peak to which the learning rate then goes back.", gt=0, le=1)
    ] = 0.5
    cut_below: Annotated[float, doc("A gain below this cuts the rate.", le=10_000)] = 50.0
    cut_share: Annotated[float, doc("The share of the rate that a cut leaves.", gt=0, lt=1)] = 0.4
    cuts: Annotated[int, doc("Most cuts at one size.", ge=0, le=20)] = 2
    warn_below: Annotated[
        float, doc("With no action left, a gain below this is a warning.", le=10_000)
    ] = 50.0

    def __post_init__(self) -> None:
        for before, size in pairwise([[1, 4], *self.sizes]):
            if not (before[0] <= size[0] <= MOST_BLOCKS and before[1] <= size[1] <= MOST_CHANNELS):
                raise ValueError(
                    f"sizes has {size}: as [blocks, channels], each must be no smaller than the "
                    f"one before, and from 1x4 to {MOST_BLOCKS}x{MOST_CHANNELS}"
                )
