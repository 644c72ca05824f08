"""The child process of an `Engine`."""

import numpy as np

from generator.evaluators.interface import Evaluator
from generator.labelling.blocks import LONGEST_HISTORY, Block, Labels, Roots
from generator.labelling.labeller import Labeller, labelling_config, open_models
from kifumill.api.engine import EngineOrder, Loaded, Reply, Request
from kifumill.data.relabel.compiling import relabel_parts
from kifumill_core.config import Config
from kifumill_core.formats.text.usi_lines import parse_usi_line
from kifumill_core.network.onnx.trial import read_model_to_play
from kifumill_core.run.compilers import compile_ahead
from kifumill_core.run.models import find_model
from kifumill_core.shogi.board import BOARD
from kifumill_core.shogi.packing import read_board
from kifumill_core.shogi.position import Position
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.messages import decode_message, encode_message
from kifumill_core.system.process import Parent, run_service


def _read(line: str) -> tuple[bytes, bytes, list[int], int]:
    """A line's first board and its last, the moves between, and the last one's move number."""
    kifu = parse_usi_line(line)
    start, move_number = read_board(kifu.start_sfen)
    if not kifu.moves:
        return start.tobytes(), start.tobytes(), [], move_number
    if len(kifu.moves) > LONGEST_HISTORY:
        raise KifumillError(f"it has over {LONGEST_HISTORY} moves: give its SFEN")
    position = Position(kifu.start_sfen)
    for code in kifu.moves:
        position.push_code(code)
    board, move_number = read_board(position.sfen())
    return start.tobytes(), board.tobytes(), position.move_codes, move_number


def _roots(request: Request) -> tuple[Roots, str]:
    """Those before the first bad position, and what is wrong with that one."""
    starts, boards, codes, plies, refusal = bytearray(), bytearray(), list[int](), [], ""
    move_numbers = []
    for number, line in enumerate(request.positions, request.first):
        try:
            start, board, moves, move_number = _read(line)
        except KifumillError as error:
            refusal = f"position {number} (counting from 0): {error}"
            break
        starts += start
        boards += board
        codes += moves
        plies.append(len(moves))
        move_numbers.append(move_number)
    lengths, numbers = np.array(plies, np.int32), np.array(move_numbers, np.int32)
    firsts = np.cumsum(lengths, dtype=np.int32) - lengths
    arrays = np.frombuffer(boards, BOARD), np.frombuffer(starts, BOARD)
    return Roots(*arrays, np.array(codes, np.uint16), firsts, lengths, numbers), refusal


def _answer(request: Request, labeller: Labeller) -> Reply:
    roots, refusal = _roots(request)
    reply = Reply([], [], [], [], refusal)

    def add(labels: Labels) -> None:
        reply.moves += labels.moves.tolist()
        reply.values += labels.values.tolist()
        for count, codes, policy in zip(labels.counts, labels.codes, labels.policies, strict=True):
            reply.codes.append(codes[:count].tolist())
            reply.policies.append(policy[:count].tolist())

    size = labeller.block_size
    parts = (roots.part(slice(first, first + size)) for first in range(0, len(roots.boards), size))
    labeller.label(Block(part, np.arange(len(part.boards)), True, add) for part in parts)
    return reply


def _load(order: EngineOrder) -> Loaded:
    config = labelling_config(order.config, order.overrides, order.gpu)
    model, _ = read_model_to_play(find_model(order.model))
    return Loaded(model, order.gpu, encode_message(config))


def _open(parent: Parent) -> tuple[Evaluator, Config, int]:
    """The evaluator, its settings and its GPU."""
    order: EngineOrder | Loaded = parent.receive(EngineOrder | Loaded)  # type: ignore[arg-type]
    loaded = _load(order) if isinstance(order, EngineOrder) else order
    config = decode_message(loaded.config, Config)
    evaluator = open_models([loaded.model], config, loaded.gpu)
    sizes = config.worker.batch_size, config.search.simulations
    parent.send((None if loaded is order else loaded, evaluator.description, *sizes))
    return evaluator, config, loaded.gpu


def _serve(parent: Parent) -> None:
    evaluator, config, gpu = _open(parent)
    labellers: dict[int, Labeller] = {}  # by simulations: the network's, and the latest search's
    while True:
        request = parent.receive(Request)
        if (simulations := request.simulations) not in labellers:
            labellers = {0: labellers[0]} if 0 in labellers else {}
            compile_ahead(relabel_parts(simulations, gpu))
            labellers[simulations] = Labeller(evaluator, config, simulations, gpu)
        parent.send(_answer(request, labellers[simulations]))


if __name__ == "__main__":
    run_service(_serve)
