"""The devices that search for a book: one on a thread of this process, or several in children."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from queue import Empty, SimpleQueue

import msgspec

from generator.evaluators.interface import Evaluator
from generator.evaluators.registry import open_evaluator
from generator.labelling.move_values import Answers, MoveValuer, Questions
from kifumill_core.config import Config
from kifumill_core.network.onnx.model_file import Model
from kifumill_core.system.process import ChildProcess, Parent, run_service

_PATIENCE_SECONDS = 0.2
_ENDING_SECONDS = 10.0
"""A device that is still loading its model, which can take minutes, is not waited for longer."""

log = logging.getLogger(__name__)


class DeviceOrder(msgspec.Struct):
    """What one device searches with."""

    config: Config
    model: Model
    gpu: int

    def open(self) -> Evaluator:
        settings, batch_size = self.config.evaluator, self.config.worker.batch_size
        evaluator = open_evaluator(self.model, settings, self.gpu, batch_size)
        log.info("searching with %s", evaluator.description)
        return evaluator


class Devices:
    """Shares questions out evenly, and gathers the answers. Close it to end their work."""

    def __init__(self) -> None:
        self._askers: list[Callable[[Questions], None]] = []
        self._news, self._ends = SimpleQueue[Answers | Exception](), ExitStack()

    def add_here(self, load: Callable[[], Evaluator], config: Config, gpu: int) -> None:
        valuer = MoveValuer(config, gpu)
        self._start(lambda: valuer.serve(load(), self._news.put))
        self._ends.callback(valuer.close)
        self._askers.append(valuer.ask)

    def add_child(self, order: DeviceOrder) -> None:
        child = self._ends.enter_context(closing(ChildProcess("kifumill.data.book.devices")))
        self._start(partial(self._listen, child))
        self._ends.callback(child.stop)
        child.send(order)
        self._askers.append(child.send)

    def _listen(self, child: ChildProcess) -> None:
        while True:
            self._news.put(child.receive(Answers))

    def _start(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self._news.put(error)

        (thread := threading.Thread(target=guarded, name="device", daemon=True)).start()
        self._ends.callback(thread.join, _ENDING_SECONDS)

    def ask(self, questions: Questions) -> None:
        size, count = len(questions.boards), len(self._askers)
        for index, ask in enumerate(self._askers):
            share = questions.part(size * index // count, size * (index + 1) // count)
            if len(share.boards):
                ask(share)

    def answers(self, stop: threading.Event) -> Answers | None:
        """Wait for the next. None once `stop` is set. Raises what a device raised."""
        while not stop.is_set():
            try:
                news = self._news.get(timeout=_PATIENCE_SECONDS)
            except Empty:
                continue
            if not isinstance(news, Exception):
                return news
            if not stop.wait(_PATIENCE_SECONDS):  # Slurm's TERM may reach a child first
                raise news
        return None

    def close(self) -> None:
        self._ends.close()


@contextmanager
def open_devices(config: Config, model: Model, gpus: Sequence[int]) -> Iterator[Devices]:
    """They load the model in the background, and questions wait for that."""
    with closing(Devices()) as devices:
        for order in (DeviceOrder(config, model, gpu) for gpu in gpus):
            if len(gpus) == 1:
                devices.add_here(order.open, config, order.gpu)
            else:
                devices.add_child(order)
        yield devices


def _serve(parent: Parent) -> None:
    parent.die_together()
    order = parent.receive(DeviceOrder)
    valuer = MoveValuer(order.config, order.gpu)

    def listen() -> None:
        while True:
            valuer.ask(parent.receive(Questions))

    threading.Thread(target=listen, name="questions", daemon=True).start()
    valuer.serve(order.open(), parent.send)


if __name__ == "__main__":
    run_service(_serve)
