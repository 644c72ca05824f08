"""The engine's side of USI. The main thread reads commands, and each `go` searches on another.

Nothing slow is imported before `isready`, so `usiok` comes at once.
"""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from kifumill.usi.limits import Limits, read_limits
from kifumill_core.config import Config
from kifumill_core.system.errors import KifumillError, brief

if TYPE_CHECKING:
    from kifumill.usi.search import UsiSearch
    from kifumill_core.shogi.position import Position


class Spin(NamedTuple):
    """A whole-number option, from 0 to `most`."""

    default: int
    most: int


SPINS = {
    "TimeMargin": Spin(150, 60_000),  # ms of each move's time that are left unused
    "NodesLimit": Spin(0, 100_000),
    "ResignPermille": Spin(0, 1000),
}


_NO_PATH = "<empty>"
"""A GUI may send back only the first word of a default, so a path is never offered as one."""
_LONGEST_PATH = 4096
LONGEST_COMMAND = 1 << 20
"""In bytes."""


@dataclass
class _Go:
    limits: Limits
    deadline: float = math.inf
    may_answer: threading.Event = field(default_factory=threading.Event)

    def start_clock(self, now: float) -> None:
        if self.limits.seconds is not None:
            self.deadline = min(self.deadline, now + self.limits.seconds)
        self.may_answer.set()


class Session:
    """One engine for one GUI. `write` sends the GUI a line."""

    def __init__(self, model: Path, config: Config, gpu: int, write: Callable[[str], None]) -> None:
        self._model, self._config, self._gpu, self._write = model, config, gpu, write
        self._given_model = model
        self._spins = {name: spin.default for name, spin in SPINS.items()}
        self._searcher: UsiSearch | None = None
        self._position = "startpos"
        self._search: tuple[_Go, threading.Thread] | None = None
        self._writing = threading.Lock()

    def serve(self, lines: Iterable[str]) -> None:
        """Until `quit` or the end of the input. A model that cannot be loaded is an error."""
        commands: dict[str, Callable[[list[str]], object]] = {
            "usi": self._introduce,
            "isready": self._get_ready,
            "setoption": self._set_option,
            "usinewgame": self._stop,
            "position": self._set_position,
            "go": self._go,
            "ponderhit": self._ponder_hit,
            "stop": self._stop,
            "gameover": self._stop,
        }
        for command, *words in filter(None, map(str.split, lines)):
            if command == "quit":
                break
            if command in commands:
                commands[command](words)
            else:
                self._tell(f"info string unknown command {brief(command)}")
        self._stop()

    def _tell(self, line: str) -> None:
        with self._writing:
            self._write(line.replace("\0", "?"))  # which would end the line for a GUI in C

    def _introduce(self, _: list[str]) -> None:
        self._tell("id name kifumill")
        self._tell("id author kifumill")
        self._tell(f"option name Model type filename default {_NO_PATH}")
        for name, spin in SPINS.items():
            self._tell(f"option name {name} type spin default {spin.default} min 0 max {spin.most}")
        self._tell("usiok")

    def _set_option(self, words: list[str]) -> None:
        name, _, value = " ".join([*words[1:], ""]).partition(" value ")
        name, value = name.strip(), value.strip()
        if name == "Model" and ("\0" in value or len(value) > _LONGEST_PATH):
            self._tell(
                f"info string Model stays {self._model}: "
                f"give a path with no NUL, of up to {_LONGEST_PATH} characters"
            )
        elif name == "Model":
            model = self._given_model if value in ("", _NO_PATH) else Path(value)
            if model != self._model:
                self._model, self._searcher = model, None
        elif name in SPINS:
            most = SPINS[name].most
            if value.isdecimal() and len(value) < 10 and int(value) <= most:
                self._spins[name] = int(value)
            else:
                self._tell(f"info string {name} stays {self._spins[name]}: give 0 to {most}")
        elif not name.startswith("USI_"):  # GUIs send USI_Hash and USI_Ponder to every engine
            self._tell(f"info string unknown option {brief(name)}")

    def _get_ready(self, _: list[str]) -> None:
        self._loaded()
        self._tell("readyok")

    def _loaded(self) -> "UsiSearch":
        if self._searcher is None:
            from kifumill.arena.sides import find_model
            from kifumill.usi.search import UsiSearch

            try:
                self._searcher = UsiSearch.load(find_model(self._model), self._config, self._gpu)
            except (KifumillError, OSError) as error:
                self._tell(f"info string {error}")  # a GUI shows no stderr
                raise
            self._tell(f"info string {self._searcher.description}")
        return self._searcher

    def _set_position(self, words: list[str]) -> None:
        self._position = " ".join(words)

    def _go(self, words: list[str]) -> None:
        asked = time.monotonic()
        self._stop()
        searcher, position = self._loaded(), self._read_position()
        if "mate" in words:
            self._solve(position)
            return
        turn = position.turn if position else "black"
        search = _Go(read_limits(words, turn, self._spins["TimeMargin"]))
        for clause in search.limits.ignored:
            self._tell(f"info string go ignores {brief(clause)}")
        if not search.limits.open_ended:
            search.start_clock(asked)
        thread = threading.Thread(
            target=self._search_and_answer, args=(searcher, position, search), daemon=True
        )
        self._search = search, thread
        thread.start()

    def _read_position(self) -> "Position | None":
        from kifumill.usi.search import read_position

        try:
            return read_position(self._position)
        except KifumillError as error:
            self._tell(f"info string bad position: {error}")
            return None

    def _solve(self, position: "Position | None") -> None:
        """`nomate` would claim a proof, and a longer mate may exist."""
        from kifumill.usi.analysis import mating_line

        line = mating_line(position.sfen()) if position else []
        self._tell(f"checkmate {' '.join(line) or 'timeout'}")

    def _search_and_answer(
        self, searcher: "UsiSearch", position: "Position | None", search: _Go
    ) -> None:
        move = "resign"
        nodes = min(filter(None, (search.limits.nodes, self._spins["NodesLimit"])), default=None)
        resign_below = self._spins["ResignPermille"] / 1000
        try:
            if position:
                only = self._legal_among(search.limits.moves, position)
                move = searcher.best_move(
                    position, nodes, lambda: search.deadline, self._tell, resign_below, only
                )
        except Exception as error:  # whatever failed, the GUI is waiting for an answer
            self._tell(f"info string the search failed: {' '.join(str(error).split())}")
        search.may_answer.wait()
        self._tell(f"bestmove {move}")

    def _legal_among(self, moves: tuple[str, ...], position: "Position") -> list[int]:
        legal = dict(zip(position.legal_moves(), position.legal_codes(), strict=True))
        if illegal := " ".join(move for move in moves if move not in legal):
            self._tell(f"info string searchmoves ignores what is not legal: {brief(illegal)}")
        return [legal[move] for move in moves if move in legal]

    def _ponder_hit(self, _: list[str]) -> None:
        if self._search:
            self._search[0].start_clock(time.monotonic())

    def _stop(self, _: object = None) -> None:
        if self._search:
            search, thread = self._search
            search.deadline = -math.inf
            search.may_answer.set()
            thread.join()
        self._search = None


def read_commands(source: BinaryIO) -> Iterator[str]:
    """Each line as text. Raises KifumillError for one over `LONGEST_COMMAND`."""
    while line := source.readline(LONGEST_COMMAND + 1):
        if len(line) > LONGEST_COMMAND:
            raise KifumillError(
                f"a command is over the limit of {LONGEST_COMMAND:,} bytes: send USI, line by line"
            )
        yield line.decode("utf-8-sig", "surrogateescape")


def write_line(line: str) -> None:
    """To standard output, unbuffered. The engine leaves quietly if its GUI has gone."""
    try:
        os.write(1, f"{line}\n".encode(errors="surrogateescape"))
    except BrokenPipeError:
        os._exit(0)
