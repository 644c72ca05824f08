"""All of loading a model that needs no device: checks, reference answers, and conversion.

It takes seconds for a large model, mostly under the GIL, so a worker in play has a child do it.
"""

import os
from typing import Any, Generic

import msgspec
import numpy as np

from generator.evaluators.accuracy import sound_answers
from generator.evaluators.back_end import Form, Order
from generator.evaluators.host import HostEvaluator
from generator.evaluators.table import BACK_ENDS
from kifumill_core.network.onnx.intake import admit_model
from kifumill_core.network.onnx.model_file import Model
from kifumill_core.shogi.leaves import Leaves
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.process import ask_child, serve

LOSSY = ("int8", "int16", "fp16")
"""The precisions whose answers are compared with fp32's."""
_NICENESS = 10


class Prepared(msgspec.Struct, Generic[Form]):
    """A checked model, ready for its back end to open."""

    form: Form | None = None
    """What the back end's `prepare` gave. None if it refused."""
    refusal: str = ""
    """Why the model cannot run at the order's precision, if it cannot."""
    reference: list[np.ndarray] = []
    """For a lossy precision, the arrays of fp32's `Answers` to the order's trial positions."""


def prepare(order: Order, model: Model) -> Prepared[Any]:
    """Raises if the model is of no use with any back end."""
    checked, prepared = admit_model(model, order.settings.cpu_threads), Prepared[Any]()
    if order.settings.precision in LOSSY:
        exact = HostEvaluator(checked.session, checked.spec)
        prepared.reference = list(sound_answers(exact, Leaves(*order.trial)))
    try:
        prepared.form = BACK_ENDS[order.settings.backend].prepare(order, checked)
    except KifumillError as error:
        prepared.refusal = str(error)
    return prepared


def prepare_in_child(order: Order, model: bytes) -> Prepared[Any]:
    """Check and convert an ONNX model in a child process, clear of this one's GIL."""
    form = BACK_ENDS[order.settings.backend].form
    return ask_child(__name__, order, model, Prepared[form])  # type: ignore[valid-type]


def _prepare_beside_play(order: Order, model: bytes) -> Prepared[Any]:
    if order.gpu >= 0:  # the search threads must keep the device fed
        os.nice(_NICENESS)
    return prepare(order, model)


if __name__ == "__main__":
    serve(Order, _prepare_beside_play)
