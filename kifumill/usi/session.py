"""The engine's side of USI. The main thread reads commands, and each `go` searches on another.

Nothing slow is imported before `isready`, so `usiok` comes at once.
"""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from kifumill.usi.limits import Limits, after_ponder_hit, has_clock, read_limits, read_mate_limits
from kifumill.usi.options import Options, engine_name
from kifumill_core.config import Config
from kifumill_core.system.errors import KifumillError, brief

if TYPE_CHECKING:
    from kifumill.usi.book import EngineBook
    from kifumill.usi.search import Request, UsiSearch
    from kifumill_core.shogi.position import Position


LONGEST_COMMAND = 1 << 20
"""In bytes."""


@dataclass
class _Go:
    limits: Limits
    request: "Request"
    turn: str
    may_use_book: bool = True
    """Analysis asks for the search's own opinion."""
    may_answer: threading.Event = field(default_factory=threading.Event)

    def start_clock(self, now: float) -> None:
        if self.limits.seconds is not None:
            self.request.deadline = min(self.request.deadline, now + self.limits.seconds)
        self.may_answer.set()


class Session:
    """One GUI's commands. `write` gets each line of the answers."""

    def __init__(
        self,
        model: Path,
        config: Config,
        gpu: int,
        write: Callable[[str], None],
        book: Path | None = None,
    ) -> None:
        self._options = Options(model, book)
        self._config, self._gpu, self._write = config, gpu, write
        self._book: EngineBook | None = None
        self._loaded_as: tuple[Path, int] | None = None  # the model and the batch size
        self._hash_mb = 0  # that the searcher was last given
        self._searcher: UsiSearch | None = None
        self._position = "startpos"
        self._search: tuple[_Go, threading.Thread] | None = None
        self._writing = threading.Lock()

    def serve(self, lines: Iterable[str]) -> None:
        """Until `quit` or the end of the input. A model or book that does not load is an error."""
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

    def _remark(self, text: str) -> None:
        self._tell(f"info string {text}")

    def _introduce(self, _: list[str]) -> None:
        self._tell(f"id name {engine_name(self._options.model)}")
        self._tell("id author kifumill")
        for line in self._options.offers():
            self._tell(line)
        self._tell("usiok")

    def _set_option(self, words: list[str]) -> None:
        if complaint := self._options.set(words):
            self._tell(f"info string {complaint}")

    def _get_ready(self, _: list[str]) -> None:
        self._loaded()
        self._open_book()
        self._tell("readyok")

    def _open_book(self) -> None:
        """The one that the options ask for. It is read again if its file has changed."""
        from kifumill.usi.book import EngineBook

        path = self._options.book
        if not (path and self._options.checks["USI_OwnBook"]):
            self._book = None
        elif not (self._book and self._book.path == path and self._book.is_unchanged()):
            with self._reporting_refusal():
                self._book = EngineBook(path, self._remark)

    @contextmanager
    def _reporting_refusal(self) -> Iterator[None]:
        try:
            yield
        except (KifumillError, OSError) as error:
            self._tell(f"info string {error}")  # a GUI shows no stderr
            raise

    def _loaded(self) -> "UsiSearch":
        """The searcher that the options ask for. A search in progress keeps its own."""
        from kifumill.usi.compiling import engine_parts
        from kifumill.usi.search import UsiSearch, tree_bytes
        from kifumill_core.run.compilers import compile_ahead
        from kifumill_core.run.models import find_model

        wanted = self._options.model, self._options.spins["BatchSize"]
        hash_mb = self._options.spins["USI_Hash"]
        if self._searcher and (wanted, hash_mb) == (self._loaded_as, self._hash_mb):
            return self._searcher
        if (size := tree_bytes(hash_mb)) < hash_mb << 20:
            self._tell(f"info string USI_Hash is cut to {size >> 20} MB")
        with self._reporting_refusal():
            if self._searcher and wanted == self._loaded_as:
                self._searcher = self._searcher.resized(size)
            else:
                self._searcher, model = None, find_model(wanted[0])  # which frees the device first
                compile_ahead(engine_parts(self._gpu), tell=self._remark)
                self._searcher = UsiSearch.load(model, self._config, self._gpu, wanted[1], size)
                self._tell(f"info string {self._searcher.description}")
        self._loaded_as, self._hash_mb = wanted, hash_mb
        return self._searcher

    def _set_position(self, words: list[str]) -> None:
        self._position = " ".join(words)

    def _go(self, words: list[str]) -> None:
        asked = time.monotonic()
        self._stop()
        searcher, position = self._loaded(), self._read_position()
        if not self._book or self._book.path != self._options.book:
            self._open_book()  # for a GUI that sets an option and sends no `isready`
        turn, margin = position.turn if position else "black", self._options.spins["TimeMargin"]
        limits = read_mate_limits(words) if "mate" in words else read_limits(words, turn, margin)
        self._name_ignored("go", limits)
        search = _Go(limits, self._request(limits, position), turn)
        search.may_use_book = "infinite" not in words
        search.request.awaits_clock = "ponder" in words and not has_clock(words)
        if not limits.open_ended:
            search.start_clock(asked)
        answer = self._solve if "mate" in words else self._search_and_answer
        thread = threading.Thread(target=answer, args=(searcher, position, search), daemon=True)
        self._search = search, thread
        thread.start()

    def _name_ignored(self, command: str, limits: Limits) -> None:
        for clause in limits.ignored:
            self._tell(f"info string {command} ignores {brief(clause)}")

    def _request(self, limits: Limits, position: "Position | None") -> "Request":
        from kifumill.usi.search import Request

        spins = self._options.spins
        return Request(
            nodes=min(filter(None, (limits.nodes, spins["NodesLimit"])), default=None),
            saves_time=limits.saves_time,
            only=self._legal_among(limits.moves, position) if position and limits.moves else (),
            lines=spins["MultiPV"],
            resign_below=spins["ResignPermille"] / 1000,
            tell=self._tell,
        )

    def _read_position(self) -> "Position | None":
        from kifumill.usi.search import read_position

        try:
            return read_position(self._position)
        except KifumillError as error:
            self._tell(f"info string bad position: {error}")
            return None

    def _solve(self, searcher: "UsiSearch", position: "Position | None", search: _Go) -> None:
        from kifumill.usi.mates import solve_mate

        def go_on() -> bool:
            return time.monotonic() < search.request.deadline

        answer = "timeout"
        with self._reporting_failure():
            if position:
                answer = solve_mate(position, searcher.size, go_on, self._tell)
        self._tell(f"checkmate {answer}")

    def _search_and_answer(
        self, searcher: "UsiSearch", position: "Position | None", search: _Go
    ) -> None:
        moves = ["resign"]
        with self._reporting_failure():
            if position:
                from_book = self._book_moves(position, search)
                moves = from_book or searcher.best_moves(position, search.request)
        search.may_answer.wait()
        ponders = self._options.checks["USI_Ponder"]
        self._tell(f"bestmove {' ponder '.join(moves) if ponders else moves[0]}")

    def _book_moves(self, position: "Position", search: _Go) -> list[str]:
        book, options = self._book, self._options
        if not (book and search.may_use_book and options.checks["USI_OwnBook"]):
            return []
        try:
            return book.best_moves(position, options.book_rules(position.turn), search.request)
        except (KifumillError, OSError) as error:  # which is no reason to resign
            self._tell(f"info string playing without the book: {error}")
            return []

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever failed, the GUI is waiting for an answer
            self._tell(f"info string the search failed: {' '.join(str(error).split())}")

    def _legal_among(self, moves: tuple[str, ...], position: "Position") -> list[int]:
        legal = dict(zip(position.legal_moves(), position.legal_codes(), strict=True))
        if illegal := " ".join(move for move in moves if move not in legal):
            self._tell(f"info string searchmoves ignores what is not legal: {brief(illegal)}")
        return [legal[move] for move in moves if move in legal]

    def _ponder_hit(self, words: list[str]) -> None:
        """A GUI that ponders early sends a bare `go ponder`, and the clocks only now."""
        if not self._search:
            return
        hit, search = time.monotonic(), self._search[0]
        margin = self._options.spins["TimeMargin"]
        search.limits = after_ponder_hit(search.limits, words, search.turn, margin)
        self._name_ignored("ponderhit", search.limits)
        search.request.saves_time = search.limits.saves_time
        search.start_clock(hit)

    def _stop(self, _: object = None) -> None:
        if self._search:
            search, thread = self._search
            search.request.deadline = -math.inf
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
