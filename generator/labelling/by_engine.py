"""Scores from a pool of USI engines. Each process has a thread, which takes a block at a time."""

import logging
import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from generator.labelling.blocks import Block, BlockQueue, Roots
from generator.matches.usi_client import EngineError, EngineRunner, EngineSpec
from kifumill_core.config.worker import WorkerSettings
from kifumill_core.formats.scores import to_values
from kifumill_core.formats.teacher.screening import sfens_of
from kifumill_core.formats.text.usi_lines import format_usi_line
from kifumill_core.records.values import MATE
from kifumill_core.shogi.board import NO_MOVE
from kifumill_core.shogi.position import Position
from kifumill_core.system.errors import KifumillError, brief

TRIES = 3
_PLAIN_SFEN = "ln1gk2nl/1r1s2gb1/p1pppsppp/1p3p3/7P1/2P1P4/PP1P1PP1P/1BGS2SR1/LN1K1G1NL b - 41"
"""A quiet position that no book should have. An engine that cannot score it is out of order."""
_MASK = "CUDA_VISIBLE_DEVICES"

log = logging.getLogger(__name__)


class _Verdict(NamedTuple):
    """An engine's word on one position."""

    score: int
    move: int


class _NoScoreError(KifumillError):
    """The message says what the engine did instead, as in "gave no score"."""


class EnginePool:
    """Labels with values, `scores` and moves, but no policies. A root may be left without one."""

    block_size = 32
    """How many positions a block should have."""

    def __init__(self, spec: EngineSpec, worker: WorkerSettings, gpu: int) -> None:
        self._spec, self._worker = _on_gpu(spec, gpu) if gpu >= 0 else spec, worker
        self._name = brief(Path(spec.command[0]).name)
        self.description = (
            f"{self._name}, go {spec.go}, worker.opponent_processes={worker.opponent_processes}"
        )

    def label(self, blocks: Iterable[Block]) -> None:
        """As `Labeller.label`. Raises `KifumillError` if the engine is out of order."""
        queue, failed, errors = BlockQueue(blocks), threading.Event(), list[Exception]()

        def serve() -> None:
            runner = EngineRunner(self._spec, self._worker.opponent_move_seconds, failed)
            try:
                with closing(runner):
                    while not failed.is_set() and (block := queue.take()):
                        self._label_block(runner, block)
                        queue.note_labelled(block, len(block.asked))
            except Exception as error:
                errors.append(error)
                failed.set()

        with ThreadPoolExecutor(self._worker.opponent_processes, "engine") as threads:
            for _ in range(self._worker.opponent_processes):
                threads.submit(serve)
        if errors:
            raise errors[0]

    def _label_block(self, runner: EngineRunner, block: Block) -> None:
        roots, labels = block.roots, block.labels
        sfens = sfens_of(roots.boards, roots.move_numbers.clip(1).tolist())
        starts = sfens_of(roots.starts, (roots.move_numbers - roots.plies).clip(1).tolist())
        for root in block.asked.tolist():
            line = format_usi_line(starts[root], _moves_to(roots, root))
            try:
                verdict = self._insist(runner, line, Position(sfens[root]))
            except _NoScoreError:
                self._require_working(runner)
            else:
                labels.scores[root], labels.moves[root] = verdict
                labels.values[root] = to_values(verdict.score)

    def _insist(self, runner: EngineRunner, line: str, position: Position) -> _Verdict:
        """Ask up to `TRIES` times. `line` is the USI command that leads to `position`."""
        if not position.legal_codes():  # some engines give no score for it, and some crash
            return _Verdict(-MATE, NO_MOVE)
        for _ in range(TRIES - 1):
            try:
                return self._ask(runner, line, position)
            except _NoScoreError:
                continue
        return self._ask(runner, line, position)

    def _ask(self, runner: EngineRunner, line: str, position: Position) -> _Verdict:
        runner.start()  # that it cannot is no fault of this position's
        try:
            answer = runner.ask_line(line)
            code, is_move = answer.code, answer.word not in ("resign", "win")
            if is_move and code not in position.legal_codes():
                runner.close()  # it may be answering an earlier question
                raise EngineError(f"played {brief(answer.word)!r}, which is no legal move")
        except EngineError as error:
            if runner.cancelled.is_set():
                raise
            log.warning("%s %s, and is started again", self._name, error)
            raise _NoScoreError(str(error)) from None
        if answer.word == "win" and position.can_declare():
            return _Verdict(MATE, NO_MOVE)
        if answer.position_score is None:
            raise _NoScoreError("gave no exact score")
        return _Verdict(answer.position_score, code or NO_MOVE)

    def _require_working(self, runner: EngineRunner) -> None:
        """Tells a position that the engine cannot score from an engine that can score none."""
        try:
            self._insist(runner, format_usi_line(_PLAIN_SFEN, []), Position(_PLAIN_SFEN))
        except _NoScoreError as error:
            raise KifumillError(
                f"{self._name} {error} at `go {self._spec.go}`, even in a plain position: check "
                "the engine, --go and worker.opponent_move_seconds"
            ) from None


def _moves_to(roots: Roots, root: int) -> list[int]:
    first = roots.firsts[root]
    codes: list[int] = roots.codes[first : first + roots.plies[root]].tolist()
    return codes


def _on_gpu(spec: EngineSpec, gpu: int) -> EngineSpec:
    """The engine sees only that one of the visible GPUs, as its GPU 0."""
    if _MASK not in os.environ:
        return replace(spec, variables={_MASK: str(gpu)})
    visible = [name for name in os.environ[_MASK].split(",") if name.strip()]
    if gpu >= len(visible):
        raise KifumillError(
            f"there is no GPU {gpu} with {_MASK}={os.environ[_MASK]!r}: give a lower ID, or -1"
        )
    return replace(spec, variables={_MASK: visible[gpu]})
