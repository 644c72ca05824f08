"""One device's labeller, and the child process that relabels on one of several devices."""

import logging

import msgspec

from generator.labelling.by_engine import EnginePool
from generator.labelling.labeller import Labeller, open_models
from generator.matches.usi_client import EngineSpec
from kifumill.data.relabel.outputs import Output, Piece
from kifumill.data.relabel.pieces import relabel_pieces
from kifumill_core.config import Config
from kifumill_core.network.onnx.model_file import Model
from kifumill_core.system.process import Parent, run_service

log = logging.getLogger(__name__)


class Teacher(msgspec.Struct):
    """What gives the labels: the mean of `models`, or else the engine."""

    config: Config
    models: list[Model]
    simulations: int
    engine: EngineSpec | None

    def open(self, gpu: int) -> Labeller | EnginePool:
        if self.engine:
            pool = EnginePool(self.engine, self.config.worker, gpu)
            log.info("relabelling with %s", pool.description)
            return pool
        evaluator = open_models(self.models, self.config, gpu)
        log.info("relabelling with %s", evaluator.description)
        return Labeller(evaluator, self.config, self.simulations, gpu)


class DeviceOrder(msgspec.Struct):
    """Every device gets all the pieces, and takes the next free one when it is ready."""

    teacher: Teacher
    gpu: int
    pieces: list[tuple[Output, int]]


def _serve(parent: Parent) -> None:
    order = parent.receive(DeviceOrder)
    labeller = order.teacher.open(order.gpu)
    relabel_pieces([Piece(*piece) for piece in order.pieces], labeller, parent.send)
    parent.send(None)


if __name__ == "__main__":
    run_service(_serve)
