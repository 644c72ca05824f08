"""`kifumill.batches`: runs and teacher files as NumPy minibatches, for training with other code."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.network.encoded import Encoded
from kifumill_core.replay.dense import DenseEncoder
from kifumill_core.replay.samples import Samples, concatenate, game_samples, take
from kifumill_core.replay.sharing import Loader, shared_among_processes
from kifumill_core.replay.sources import Source, Stripes, interleaved, open_sources
from kifumill_core.shogi.leaves import ENTERING_KING_HAND_PLANES, HAND_PLANES
from kifumill_core.system.errors import KifumillError

Remainder = Literal["keep", "drop", "pad", "error"]
StrPath = str | os.PathLike[str]
Rows = NDArray[np.int64]
_LEARNER = LearnerSettings()
_NO_SAMPLES = Encoded._make(np.zeros(0) for _ in Encoded._fields)


class Minibatch(NamedTuple):
    """Arrays with the batch dimension first, or (stack, batch, ...) when stacked.

    Everything is from the view of the side to move, as in dlshogi.
    """

    input1: NDArray[np.float32]
    """(batch, 62, 9, 9)."""
    input2: NDArray[np.float32]
    """(batch, 57, 9, 9), or 119 planes with `entering_king`."""
    policy: NDArray[np.float32]
    """(batch, 2187), summing to 1: the search's target, or else the move played. 0 if none."""
    legal: NDArray[np.bool_]
    """(batch, 2187)."""
    result: NDArray[np.float32]
    """(batch,): 1 for a win, 0.5 for a draw, 0 for a loss, NaN if the game has no result."""
    search_value: NDArray[np.float32]
    """(batch,): the search's chance to win, NaN if there is none."""
    history: NDArray[np.int32]
    """(batch, 16): the latest moves, newest first, as 1 + the label for their player, or 0."""
    valid: NDArray[np.bool_]
    """(batch,): False for the repeated samples that pad a remainder."""
    value: NDArray[np.float32] | None = None
    """(batch,): what the learner trains its value on, or NaN. None without `value_target`."""


class _Draw(NamedTuple):
    """A minibatch before it is encoded."""

    pool: Samples
    rows: Rows
    """Of the pool, in the minibatch's shape."""
    valid: NDArray[np.bool_]
    """In the same shape."""
    mirrored: NDArray[np.bool_]
    """Flat."""


def batches(
    run: StrPath | Sequence[StrPath],
    batch_size: int = 32,
    *,
    stack: int | None = None,
    remainder: Remainder = "keep",
    shuffle: int = 65_536,
    seed: int | None = 0,
    mirror: bool = False,
    loader: Loader | None = None,
    entering_king: bool = False,
    newest: int | None = None,
    value_target: bool = False,
    search_value_share: float = _LEARNER.search_value_share,
    value_horizon: float = _LEARNER.value_horizon,
    score_scale: float | None = None,
) -> Iterator[Minibatch]:
    """One pass over the training positions, each once, in bounded memory.

    run: a run's folder or an hcpe, hcpe3, PSV or .pack file, which may be compressed or in an
        archive. Or a list of those, from oldest to newest.
    stack: minibatches to yield at a time. 64 with a batch size of 32 gives (64, 32, ...).
    remainder: for samples too few to fill the last yield. "keep" yields them in smaller shapes,
        "drop" leaves them out, "pad" repeats them (see `valid`), and "error" raises.
    shuffle: samples in the shuffle buffer. 0 gives the stored order.
    seed: of the shuffling and mirroring. Give each epoch its own, or None for a random one.
    mirror: whether to mirror half of the samples left to right.
    loader: (index, count). Each of `count` loader processes gets its own share of the games.
        By default the workers of a PyTorch DataLoader do, and processes that were forked after
        this call share its minibatches. (0, 1) gives all to every process.
    entering_king: whether `input2` has dlshogi's entering-king planes.
    newest: how many of the newest samples to give, over all loaders. None gives all.
    value_target: whether to fill in `value`, the learner's target.
    search_value_share, value_horizon: as the learner's settings, for `value`.
    score_scale: a file's score s is a chance of 1 / (1 + exp(-s / score_scale)). By default it
        is the scale that `relabel` marked the file with, or else 600 for PSV and 756.09 for hcpe.
    """
    shuffle = 65_536 if shuffle is True else int(shuffle)
    _check_arguments(batch_size, stack, remainder, shuffle, (0, 1) if loader is None else loader)
    _check_targets(newest, search_value_share, value_horizon, score_scale)
    paths = [run] if isinstance(run, str | os.PathLike) else list(run)
    sources = open_sources(list(map(Path, paths)), value_horizon, score_scale)
    first = _keep_newest(sources, newest)
    # Drawn once, so that processes which share the minibatches agree on their order.
    entropy = seed if isinstance(seed, Integral) else np.random.default_rng(seed).integers(2**63)
    shape = (batch_size,) if stack is None else (stack, batch_size)
    hand_planes = ENTERING_KING_HAND_PLANES if entering_king else HAND_PLANES

    def drawn(own: Loader) -> Iterator[_Draw]:
        index, count = own
        # Each source's first stripe goes to another loader, so that many small ones are shared too.
        stripes = [Stripes((index + n) % count, count, newest) for n in range(first, len(sources))]
        rng = np.random.default_rng(int(entropy) if count == 1 else [int(entropy), *own])
        parts = interleaved(sources[first:], stripes, in_order=not shuffle)
        for pool, group in _groups(parts, math.prod(shape), shuffle, rng):
            for rows, valid in _fit(group, shape, remainder):
                yield _Draw(pool, rows, valid, rng.random(rows.size) < 0.5 * mirror)

    share = shared_among_processes(drawn) if loader is None else drawn(loader)
    search_share = float(search_value_share) if value_target else None
    encoder = DenseEncoder(hand_planes)
    return (_minibatch(each, encoder, search_share) for each in share)


def _check_arguments(
    batch_size: int, stack: int | None, remainder: str, shuffle: int, loader: Loader
) -> None:
    for name, count in (("batch_size", batch_size), ("stack", 1 if stack is None else stack)):
        if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
            raise KifumillError(f"{name} is {count!r}: give a count of at least 1")
    if remainder not in get_args(Remainder):
        raise KifumillError(f"remainder is {remainder!r}: give one of {get_args(Remainder)}")
    if shuffle < 0:
        raise KifumillError(f"shuffle is {shuffle}: give a number of samples, or 0 for none")
    if np.shape(loader) != (2,) or loader[0] not in range(loader[1]):
        raise KifumillError(f"loader is {loader!r}: give (index, count), the index from 0")


def _check_targets(newest: int | None, share: float, horizon: float, scale: float | None) -> None:
    if newest is not None and (
        isinstance(newest, bool) or not isinstance(newest, Integral) or newest < 1
    ):
        raise KifumillError(f"newest is {newest!r}: give a count of at least 1, or None for all")
    ranges = {"search_value_share": (share, 0, 1), "value_horizon": (horizon, 0, 10_000)}
    ranges |= {} if scale is None else {"score_scale": (scale, 1, 10_000)}
    for name, (number, low, high) in ranges.items():
        if not (isinstance(number, Real) and low <= number <= high):
            raise KifumillError(f"{name} is {number!r}: give a number from {low} to {high:,}")


def _keep_newest(sources: Sequence[Source], newest: int | None) -> int:
    """Limit the sources to the newest so many samples. Gives the index of the first with any."""
    for index in reversed(range(len(sources))):
        if newest is not None and not (newest := sources[index].keep_newest(newest)):
            return index
    return 0


def _groups(
    parts: Iterable[Samples], size: int, shuffle: int, rng: np.random.Generator
) -> Iterator[tuple[Samples, Rows]]:
    """The shuffle buffer and `size` of its rows at a time, and then what is left.

    Half of the buffer stays to mix with the next parts.
    """
    pool: list[Samples] = []
    pooled = 0

    def deal(hold_back: int, last: bool) -> Iterator[tuple[Samples, Rows]]:
        joined = concatenate(pool)
        order = rng.permutation(pooled) if shuffle else np.arange(pooled)
        dealt = pooled if last else (pooled - hold_back) // size * size
        pool[:] = [take(joined, order[dealt:])]
        for start in range(0, dealt, size):
            yield joined, order[start : start + size]

    for part in parts:
        pool.append(part)
        pooled += part.rows
        if pooled >= max(shuffle, shuffle // 2 + size):
            yield from deal(shuffle // 2, last=False)
            pooled = pool[0].rows
    if pooled:
        yield from deal(0, last=True)


def _fit(
    group: Rows, shape: tuple[int, ...], remainder: Remainder
) -> Iterator[tuple[Rows, NDArray[np.bool_]]]:
    """What to yield for a group: its rows in the shape to give them, and which are valid."""
    size = math.prod(shape)
    if len(group) == size:
        yield group.reshape(shape), np.ones(shape, np.bool_)
    elif remainder == "pad":
        yield np.resize(group, shape), (np.arange(size) < len(group)).reshape(shape)
    elif remainder == "keep":
        whole = len(group) // shape[-1] * shape[-1]
        for part in filter(len, (group[:whole], group[whole:])):
            width = min(len(part), shape[-1])
            kept_shape = (len(part) // width, width)[-len(shape) :]
            yield part.reshape(kept_shape), np.ones(kept_shape, np.bool_)
    elif remainder == "error":
        raise KifumillError(
            f"{len(group)} samples are left over, too few for {shape}: "
            'give remainder="keep", "drop" or "pad"'
        )


def _minibatch(draw: _Draw, encoder: DenseEncoder, search_share: float | None) -> Minibatch:
    """`search_share` is the search's share of `value`, or None to leave that out."""
    pool, rows, valid, mirrored = draw
    input1, input2, policy, legal, history = encoder.encode(pool, rows, mirrored)
    results, searched, value = pool.results.take(rows), pool.search_values.take(rows, axis=0), None
    if search_share is not None:
        targets = _NO_SAMPLES._replace(results=results, search_values=searched[..., 1])
        value = targets.value_targets(search_share)
    stored = searched[..., 0].copy()
    return Minibatch(input1, input2, policy, legal, results, stored, history, valid, value)


def compile_kernels() -> None:
    """Fill the kernel cache for `batches`, beyond what `teacher_files` does."""
    rows = np.zeros(0, np.int64)
    DenseEncoder(HAND_PLANES).encode(game_samples([]), rows, np.zeros(0, np.bool_))
