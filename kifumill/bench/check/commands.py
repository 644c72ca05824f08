"""Runs `kifumill relabel` and `kifumill arena` as a user would, on made-up input."""

import json
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill.bench.check.back_ends import reference_threads
from kifumill.bench.check.order import Order
from kifumill.bench.check.report import MatchTrial, RelabelTrial
from kifumill.bench.games import random_games
from kifumill.bench.peak import flops_a_position
from kifumill.machine.cases import lively_model
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.formats.scores import to_values
from kifumill_core.formats.teacher.positions import HCPE, write_hcpe
from kifumill_core.network.initial import random_model
from kifumill_core.shogi.sfen import parse_sfen
from kifumill_core.system.errors import KifumillError

_DISTINCT_RECORDS = 509
"""The input repeats them. A prime, so that each comes to lie in many rows of a batch."""
_GPU_FLOPS, _CPU_FLOPS, _FASTEST_RATE = 4e14, 3e10, 5e5
"""Rough rates a second, only to size the input."""
_LARGEST_VALUE_ERROR = 0.1
"""Of any one position. Rounding stays far below, and another position's answer does not."""
_MATCH_GAMES, _MATCH_PLIES, _MATCH_SIMULATIONS = 32, 32, 16


class Relabelled(NamedTuple):
    """What a `relabel` gave."""

    device: str
    scores: NDArray[np.int16]
    seconds: float


def relabel(order: Order, scratch: Path) -> Relabelled:
    """A few seconds' worth of positions."""
    flops = _CPU_FLOPS if order.gpu < 0 else _GPU_FLOPS
    rate = min(_FASTEST_RATE, flops / flops_a_position(order.config.network))
    return _relabel(order, scratch, max(_DISTINCT_RECORDS, round(2 * order.seconds * rate)))


def cpu_scores(order: Order, scratch: Path) -> NDArray[np.int16]:
    """Of the positions that `relabel` repeats, from ONNX Runtime in fp32."""
    exact = ["evaluator.backend=onnxruntime", "evaluator.precision=fp32", "worker.threads=1"]
    exact += ["worker.batch_size=32", f"evaluator.cpu_threads={reference_threads()}"]
    return _relabel(order._replace(gpu=-1, overrides=exact), scratch, _DISTINCT_RECORDS).scores


def compare_scores(found: Relabelled, wanted: NDArray[np.int16]) -> RelabelTrial:
    """`wanted` is from `cpu_scores`."""
    repeated = np.resize(wanted, len(found.scores))
    errors = np.abs(to_values(found.scores) - to_values(repeated))
    mean, largest = float(errors.mean()), float(errors.max())
    return RelabelTrial(
        device=found.device,
        positions=len(found.scores),
        positions_per_second=len(found.scores) / found.seconds,
        agrees=mean <= EvaluatorSettings().max_value_error and largest <= _LARGEST_VALUE_ERROR,
        value_error=mean,
        largest_value_error=largest,
        largest_score_difference=int(np.abs(found.scores.astype(np.int32) - repeated).max()),
        score_range=(int(wanted.min()), int(wanted.max())),
    )


def match(order: Order, scratch: Path) -> MatchTrial:
    """Short games between two models of the config's shape."""
    sides = [scratch / "a.onnx", scratch / "b.onnx"]
    for seed, path in enumerate(sides):
        path.write_bytes(random_model(order.config.network, seed))
    words = ["arena", *sides, "--games", _MATCH_GAMES, "--seed", 0, "--save", scratch / "games"]
    settings = [f"selfplay.max_plies={_MATCH_PLIES}", f"search.simulations={_MATCH_SIMULATIONS}"]
    summary, device, seconds = _run(order, words, settings, r"\d+ simulations, (.+)")
    if summary["games"] != _MATCH_GAMES or summary["fouls"]:
        raise KifumillError(
            f"{summary['games']} of {_MATCH_GAMES} games were scored, with {summary['fouls']} fouls"
        )
    return MatchTrial(device, summary["games"], summary["plies"] / seconds)


def _relabel(order: Order, scratch: Path, count: int) -> Relabelled:
    source, model, out = scratch / "in.hcpe", scratch / "model.onnx", scratch / "out"
    packed = b"".join(write_hcpe(game, parse_sfen(game.start_sfen)) for game in random_games())
    rng = np.random.default_rng(0)
    records = rng.choice(np.frombuffer(packed, HCPE), _DISTINCT_RECORDS, replace=False)
    records["score"] = 0  # a mate score would be kept
    np.resize(records, count).tofile(source)
    model.write_bytes(lively_model(order.config.network))
    words = ["relabel", source, "--out", out, "--model", model]
    _, device, seconds = _run(order, words, (), r"relabelling with (.+)")
    scores = np.fromfile(out / source.name, HCPE)["score"].copy()
    if len(scores) != count:
        raise KifumillError(f"{len(scores):,} of {count:,} positions were written")
    return Relabelled(device, scores, seconds)


def _run(
    order: Order, words: Sequence[object], settings: Sequence[str], loaded: str
) -> tuple[dict[str, Any], str, float]:
    """The command's JSON, its evaluator, and the seconds from loading that to printing the JSON.

    `loaded` finds the evaluator in the line that the command logs once a model is ready.
    """
    summary, device, began, seconds, line = None, "", time.monotonic(), 0.0, ""
    with order.start([*words, "--json"], settings, piped=True) as process:
        assert process.stdout
        for raw in process.stdout:
            print(line := raw.decode(errors="replace").rstrip(), flush=True)
            if found := re.search(loaded, line):
                device, began = found[1], time.monotonic()
            elif line.startswith('{"'):
                summary, seconds = json.loads(line), time.monotonic() - began
    if process.returncode or summary is None:
        raise KifumillError(f"the command ended with status {process.returncode}: {line}")
    return summary, device, seconds
