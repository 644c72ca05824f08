"""`kifumill generate` for a Python caller."""

from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from kifumill.api.settings import AnyPath, overrides, whole_number, whole_path
from kifumill_core.system.process import ChildProcess


class Generated(NamedTuple):
    """What a call of `generate` has added to its run."""

    games: int
    positions: int
    trainable: int
    """Those of the positions that can be trained on."""
    repeats: int
    """Games that the run already held from the same seed, and so were not stored again."""


class GenerateOrder(msgspec.Struct):
    """What the child process is to play."""

    folder: Path
    games: int | None
    positions: int | None
    part: tuple[int, int]
    model: Path | None
    gpu: int
    seed: int | None
    config: Path | None
    overrides: list[str]


def generate(
    run: AnyPath,
    games: int | None = None,
    model: AnyPath | None = None,
    *,
    positions: int | None = None,
    part: tuple[int, int] = (0, 1),
    gpu: int = -1,
    seed: int | None = None,
    openings: AnyPath | None = None,
    config: AnyPath | None = None,
    settings: Mapping[str, Any] | None = None,
    on_progress: Callable[[Generated], object] | None = None,
) -> Generated:
    """Play `games` games, or until `positions` can be trained on, into the run folder `run`.

    `model` is an ONNX file. Without one, the run's newest plays, or else random weights. `config`
    is a TOML file, without which the run's own settings hold, and `settings` overrides either as
    `--set` does. `on_progress` is called about once a second. `part` is (I, N) as in `--part`. An
    interrupt keeps the games that have finished.
    """
    parts = whole_number("the number of parts", part[1], 1, 10**9)
    starts = {} if openings is None else {"selfplay.openings": openings}
    order = GenerateOrder(
        whole_path(run),
        None if games is None else whole_number("games", games, 1, 2**63 - 1),
        None if positions is None else whole_number("positions", positions, 1, 2**63 - 1),
        (whole_number("the part", part[0], 0, parts - 1), parts),
        None if model is None else whole_path(model),
        whole_number("gpu", gpu, -1, 9999),
        None if seed is None else whole_number("seed", seed, 0, 2**64 - 1),
        None if config is None else whole_path(config),
        overrides({**(settings or {}), **starts}),
    )
    with closing(ChildProcess("kifumill.api.generate_service")) as service:
        service.send(order)
        while True:
            done, totals = service.receive(tuple[bool, Generated])
            if done:
                return totals
            if on_progress:
                on_progress(totals)
