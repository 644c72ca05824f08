"""One model's search for one move at a time."""

import gc
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from generator.evaluators.interface import IN_FLIGHT, Evaluator
from generator.evaluators.lineup import Lineup
from generator.evaluators.registry import open_evaluator
from generator.search.driver import Driver, Group, drive_here
from generator.search.lone_tree import MOST_BYTES, MOST_GUMBEL_SIMULATIONS, LoneTree
from generator.search.settings import at_full_strength
from kifumill.usi.analysis import Variation, proof_line, variations
from kifumill.usi.mates import short_mate, solve_mate
from kifumill_core.config import Config
from kifumill_core.formats.books.openings import parse_position
from kifumill_core.network.onnx.trial import read_model_to_play
from kifumill_core.shogi.notation import START_SFEN, move_to_usi
from kifumill_core.shogi.position import Position
from kifumill_core.system.memory import memory_limit

INFO_SECONDS = 0.5
CPU_BATCH, GPU_BATCH = 16, 256
TIMED_DFPN_NODES = 100_000
"""For a search with no node count. `search.dfpn_nodes` is meant for far shorter ones."""
_KEEPING_RATE = 500e6
"""A cautious guess at the bytes a second in which a tree is cut down to a new root."""
_MEASURING_SHARE = 0.1
"""Of a move's time, after which its speed tells how many simulations the rest can hold."""


def read_position(text: str) -> Position:
    """What follows `position`. A GUI may play on after a repetition: the count starts anew."""
    start, _, moves = " ".join(text.split()).partition(" moves")
    position = Position(parse_position(f"position {start}").sfen)
    for move in moves.split():
        position = _in_play(position)
        position.push(move)
    return _in_play(position)


def _in_play(position: Position) -> Position:
    return Position(position.sfen()) if position.outcome() else position


def tree_bytes(hash_mb: int) -> int:
    """As much of `USI_Hash` as a tree can use, and as this machine can spare."""
    return min(hash_mb << 20, MOST_BYTES, memory_limit().size // 2)


@dataclass
class Request:
    """What one `go` asks for. Another thread may change `deadline` and `saves_time` meanwhile."""

    nodes: int | None = None
    deadline: float = math.inf
    """On the monotonic clock."""
    saves_time: bool = False
    """Time that this move leaves unused is there for later moves."""
    awaits_clock: bool = False
    """Whether it `saves_time` is not known until `ponderhit`."""
    only: Sequence[int] = ()
    """If given, the codes of the legal moves to choose from."""
    lines: int = 1
    resign_below: float = 0.0
    tell: Callable[[str], None] = lambda _: None
    """Gets the `info` lines."""


class _TimedSearch:
    """The USI client of the search: it reads the clock at every step of a tree that is started."""

    def __init__(self, tree: LoneTree, white_moves: bool, request: Request) -> None:
        self.groups, self._tree = tree.groups, tree
        self._white_moves, self._request = white_moves, request
        self._began = self._reported = self._stepped = time.monotonic()

    def has_work(self) -> bool:
        return not self._tree.is_done

    def step(self, group: Group, model: int, first_row: int) -> None:
        if group is self.groups[0]:
            self._watch_clock()
        self._tree.step(group, model, first_row)

    def _watch_clock(self) -> None:
        tree, now = self._tree, time.monotonic()
        spent, left = now - self._began, self._request.deadline - now
        if left <= 2 * (now - self._stepped):  # a round of batches may be out, and one may follow
            tree.hurry()
        elif self._request.saves_time and spent > _MEASURING_SHARE * (spent + left):
            tree.allow(1 + int((tree.visits - tree.kept) / spent * left))
        if now > self._reported + INFO_SECONDS:
            self.report()
            self._reported = now
        self._stepped = now

    def report(self, chosen: str | None = None) -> list[Variation]:
        """Tell the best lines, and give them."""
        tree, seconds, count = self._tree, time.monotonic() - self._began, self._request.lines
        lines = variations(tree.trees, self._white_moves, count, chosen)
        speed = (tree.visits - tree.kept) / seconds
        effort = f"time {seconds * 1000:.0f} nodes {tree.visits} nps {speed:.0f}"
        for rank, (score, moves) in enumerate(lines, 1):
            self._request.tell(
                f"info {f'multipv {rank} ' * (count > 1)}depth {len(moves)} {effort} "
                f"hashfull {min(1000, int(1000 * tree.fill))} score {score} pv {' '.join(moves)}"
            )
        return lines


class UsiSearch:
    """A loaded model that answers one `go` at a time, with a tree of about `size` bytes.

    It evaluates up to `batch_size` leaves at once. A GPU gets further batches while it works.
    """

    def __init__(
        self, evaluator: Evaluator, config: Config, batch_size: int, size: int, gpu: int = -1
    ) -> None:
        self.description, self.size = evaluator.description, size
        self._evaluator, self._config, self._batch_size = evaluator, config, batch_size
        self._search, self._gpu = at_full_strength(config.search), gpu
        self._threaded = gpu >= 0 or evaluator.answers_later
        dfpn_nodes = self._search.dfpn_nodes
        self._timed_dfpn_nodes = dfpn_nodes and max(dfpn_nodes, TIMED_DFPN_NODES)
        search = replace(self._search, dfpn_nodes=self._timed_dfpn_nodes)
        groups = IN_FLIGHT + 1 if self._threaded else 1
        self._tree = LoneTree(search, size, config.worker.cache_mb << 20, groups, batch_size)

    @classmethod
    def load(cls, model: Path, config: Config, gpu: int, batch_size: int, size: int) -> "UsiSearch":
        """Ready for a first move that is as quick as any. A `batch_size` of 0 suits the device."""
        checked, _ = read_model_to_play(model)
        batch_size = batch_size or (GPU_BATCH if gpu >= 0 else CPU_BATCH)
        evaluator = open_evaluator(checked, config.evaluator, gpu, batch_size)
        searcher = cls(evaluator, config, batch_size, size, gpu)
        searcher.load_kernels()
        gc.freeze()  # a full collection of the libraries' objects would stall a move
        return searcher

    def load_kernels(self) -> None:
        """Use each kernel that a move or `go mate` needs."""
        position = read_position(f"sfen {START_SFEN} moves{' 5i5h 5a5b 5h5i 5b5a' * 3}")
        self._run(position, Request(nodes=4), gumbel=False)
        self._tree.take_result()
        self._tree.forget()
        solve_mate(Position("8k/9/6G2/9/6R2/9/9/9/K8 b - 1"), 1 << 20, lambda: True, print)

    def resized(self, size: int) -> "UsiSearch":
        """The same model, with an empty tree of about `size` bytes."""
        return UsiSearch(self._evaluator, self._config, self._batch_size, size, self._gpu)

    def best_moves(self, position: Position, request: Request) -> list[str]:
        """A move, `resign` or `win`. After a move comes the reply to ponder on, if there is one."""
        if outcome := position.outcome(declare=True):
            return ["win" if outcome.ending == "declaration" else "resign"]
        if request.only or not (mate := short_mate(position.sfen())):
            # Gumbel plans for a known number of simulations. PUCT can stop after any.
            plans = 0 < (request.nodes or 0) <= MOST_GUMBEL_SIMULATIONS
            search = self._run(position, request, plans and self._search.algorithm == "gumbel")
            if not self._tree.is_mating:
                return self._choose(search, request)
            mate = proof_line(self._tree.trees, position.turn == "white")
        request.tell(f"info depth {len(mate)} score mate {len(mate)} pv {' '.join(mate)}")
        return mate[:1]  # pondering on a wrong reply would lose the proof

    def _choose(self, search: _TimedSearch, request: Request) -> list[str]:
        result = self._tree.take_result()
        move = move_to_usi(result.move)
        if self._tree.fill >= 1:
            request.tell("info string the tree is full: raise USI_Hash")
        lines = search.report(move)
        if result.value < request.resign_below:
            return ["resign"]
        return lines[0].moves[:2] if lines and lines[0].moves[0] == move else [move]

    def _run(self, position: Position, request: Request, gumbel: bool) -> _TimedSearch:
        tree, lineup = self._tree, Lineup(self._evaluator)
        if tree.fill * self.size / _KEEPING_RATE > max(0.01, request.deadline - time.monotonic()):
            tree.forget()
        may_save_time = request.saves_time or (request.awaits_clock and not request.nodes)
        tree.start(
            position,
            request.nodes,
            gumbel=gumbel,
            dfpn_nodes=self._search.dfpn_nodes if request.nodes else self._timed_dfpn_nodes,
            early_stop=may_save_time or self._search.early_stop,
            only=request.only,
        )
        search = _TimedSearch(tree, position.turn == "white", request)
        try:
            if self._threaded:
                driver = Driver([search], lineup, self._batch_size)
                driver.start()
                driver.wait()
            else:
                drive_here(search, lineup)
        except BaseException:
            tree.forget()
            raise
        self._evaluator = lineup.in_use.evaluator  # which may now have a higher precision
        return search
