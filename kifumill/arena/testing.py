"""`kifumill test`: a model's accuracy on a file of teacher positions."""

from pathlib import Path

import numpy as np

from generator.evaluators.registry import open_evaluator
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.network.onnx.trial import read_model_to_play
from kifumill_core.replay.accuracy import Tally, played_minibatches
from kifumill_core.run.models import find_model
from kifumill_core.run.reports.learner import Accuracy
from kifumill_core.shogi.leaves import POLICY_LABELS, new_leaves

_CPU_ROWS, _GPU_ROWS = 64, 512


def model_accuracy(model: Path, file: Path, settings: EvaluatorSettings, gpu: int) -> Accuracy:
    """Of an ONNX file or a run's newest model, on every position of the file, in bounded memory."""
    size = _CPU_ROWS if gpu < 0 else _GPU_ROWS
    minibatches = played_minibatches(file, size)
    evaluator = open_evaluator(read_model_to_play(find_model(model))[0], settings, gpu, size)
    leaves, tally = new_leaves(size), Tally()
    for minibatch in minibatches:
        rows, (owners, labels) = minibatch.rows, np.divmod(minibatch.legal_indices, POLICY_LABELS)
        leaves.features[:rows], leaves.labels[: len(labels)] = minibatch.features, labels
        leaves.offsets[1 : rows + 1] = np.cumsum(np.bincount(owners, minlength=rows))
        evaluator.evaluate(leaves, rows)
        tally.add(minibatch, leaves.logits[: len(labels)], leaves.values[:rows])
    return tally.accuracy()
