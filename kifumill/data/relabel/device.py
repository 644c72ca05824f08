"""The child process that relabels on one of several devices."""

import msgspec

from generator.labelling.labeller import Labeller, open_models
from kifumill.data.relabel.outputs import Output, Piece
from kifumill.data.relabel.pieces import relabel_pieces
from kifumill_core.config import Config
from kifumill_core.system.process import Parent, run_service


class DeviceOrder(msgspec.Struct):
    """Every device gets all the pieces, and takes the next free one when it is ready."""

    config: Config
    models: list[bytes]
    simulations: int
    gpu: int
    pieces: list[tuple[Output, int]]


def _serve(parent: Parent) -> None:
    order = parent.receive(DeviceOrder)
    evaluator = open_models(order.models, order.config, order.gpu)
    labeller = Labeller(evaluator, order.config, order.simulations, order.gpu)
    relabel_pieces([Piece(*piece) for piece in order.pieces], labeller, parent.send)
    parent.send(None)


if __name__ == "__main__":
    run_service(_serve)
