"""A model that evaluates and searches positions for a Python caller."""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import msgspec

from kifumill.api.settings import AnyPath, overrides, whole_number, whole_path
from kifumill_core.network.onnx.model_file import Model
from kifumill_core.shogi.notation import move_to_usi
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.process import ChildProcess
from kifumill_core.system.text import as_text

if TYPE_CHECKING:
    from kifumill_core.shogi.position import Position

    Positions = Iterable[str | Position] | str | Position

_BATCHES_A_REQUEST = 16
_MOST_SIMULATIONS = 100_000
_usi = cache(move_to_usi)


class Answer(NamedTuple):
    """What a model makes of one position."""

    move: str | None
    """The best move in USI notation. None if there is no move to make."""
    value: float
    """The chance that the side to move wins, from 0 to 1."""
    policy: dict[str, float]
    """The probability of each legal move, by its USI notation."""


class EngineOrder(msgspec.Struct, tag=True):
    """The files that the first child process loads."""

    model: Path
    gpu: int
    config: Path | None
    overrides: list[str]


class Loaded(msgspec.Struct, tag=True):
    """What the first child found in those files. Later ones are given this, and read no file."""

    model: Model
    """The ONNX model itself, with its weights in it. Only a large model's stay in their files."""
    gpu: int
    config: bytes
    """A `Config` in MessagePack, which only the child needs to understand."""


class Request(msgspec.Struct):
    """`positions` holds SFENs or USI `position` lines, of which the first is number `first`."""

    positions: list[str]
    first: int
    simulations: int


class Reply(msgspec.Struct):
    """An entry for each position up to the first bad one, which `refusal` then names."""

    moves: list[int]
    values: list[float]
    codes: list[list[int]]
    policies: list[list[float]]
    refusal: str


class Engine:
    """An ONNX model, or a run folder's latest, loaded on a GPU or with -1 on the CPU.

    `config` is a TOML file, and `settings` overrides it as `--set` does, for example
    {"search.algorithm": "puct"}. Close the engine, or use it in a `with`, to free the device.

    An engine keeps the model and the settings that it was opened with, whatever becomes of their
    files. In a forked process it starts a child of its own at the first call.
    """

    def __init__(
        self,
        model: AnyPath,
        gpu: int = -1,
        *,
        config: AnyPath | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        gpu = whole_number("gpu", gpu, -1, 9999)
        self._order: EngineOrder | Loaded = EngineOrder(
            whole_path(model),
            gpu,
            None if config is None else whole_path(config),
            overrides(settings),
        )
        self._lock, self._closed = threading.Lock(), False
        self._start()
        _engines.add(self)

    def _start(self) -> None:
        self._service = ChildProcess("kifumill.api.engine_service")
        self._stop = weakref.finalize(self, self._service.close)
        loaded, self.description, self._batch_size, self._simulations = self._exchange(
            self._order, tuple[Loaded | None, str, int, int]
        )
        self._order = loaded or self._order

    def _leave_to_parent(self) -> None:
        """Runs in a fork: leave the child to the parent, and drop a lock that may be held."""
        self._lock = threading.Lock()
        self._stop.detach()

    def _exchange(self, message: object, kind: Any) -> Any:
        try:
            self._service.send(message)
            return self._service.receive(kind)
        except BaseException:  # Ctrl-C too: the reply would be taken for the next request's
            self._stop()
            raise

    def evaluate(self, positions: "Positions") -> Iterator[Answer]:
        """The network's own answer for each position, in order. `move` is its likeliest.

        A position is an SFEN, a USI line such as "startpos moves 7g7f", or a `Position`. They are
        read and answered a few batches at a time, as the result is iterated.
        """
        return self._answers(positions, 0)

    def search(self, positions: "Positions", simulations: int | None = None) -> Iterator[Answer]:
        """As `evaluate`, but each answer is that of a search, without noise.

        `simulations` defaults to the setting. Where the game is over, or the side to move may
        declare a win, the value is 0, 0.5 or 1, and there is no move and no policy.
        """
        wanted = self._simulations if simulations is None else simulations
        return self._answers(positions, whole_number("simulations", wanted, 1, _MOST_SIMULATIONS))

    def _answers(self, positions: "Positions", simulations: int) -> Iterator[Answer]:
        lines = map(_line, [positions] if _is_one(positions) else positions)  # type: ignore[arg-type]
        first = 0
        while some := list(islice(lines, _BATCHES_A_REQUEST * self._batch_size)):
            reply = self._ask(Request(some, first, simulations))
            rows = zip(reply.moves, reply.values, reply.codes, reply.policies, strict=True)
            for move, value, codes, policy in rows:
                shares = dict(zip(map(_usi, codes), policy, strict=True))
                yield Answer(_usi(move) if move else None, value, shares)
            if reply.refusal:
                raise KifumillError(reply.refusal)
            first += len(some)

    def _ask(self, request: Request) -> Reply:
        with self._lock:
            if self._closed:
                raise KifumillError("this Engine is closed: read its answers before closing it")
            if not self._stop.alive:
                self._start()
            return self._exchange(request, Reply)

    def close(self) -> None:
        """End the engine's process. It may be called more than once."""
        with self._lock:
            self._closed = True
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _leave_all_to_parent() -> None:
    for engine in list(_engines):
        engine._leave_to_parent()


_engines = weakref.WeakSet[Engine]()
os.register_at_fork(after_in_child=_leave_all_to_parent)


def _is_one(positions: object) -> bool:
    return isinstance(positions, str) or not isinstance(positions, Iterable)


def _line(position: "str | Position") -> str:
    if isinstance(position, str):
        return as_text(position)
    if not hasattr(position, "move_codes") or not hasattr(position, "sfen"):
        raise KifumillError(f"a position is an SFEN or a Position, not {type(position).__name__}")
    return " ".join([position.start_sfen, "moves", *map(_usi, position.move_codes)])
