"""Where a network's weights come from: a checkpoint, a user's model, a seed, or a smaller net."""

import logging
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from kifumill_core.config import Config
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.model.growing import grown_weights
from kifumill_core.model.initial import random_weights
from kifumill_core.model.trial import read_user_model
from kifumill_core.model.unfolding import CALIBRATION_ROWS, StartingModel
from kifumill_core.model.weights import Weights
from kifumill_core.replay.window import Window
from kifumill_core.run.folder import RunFolder
from kifumill_core.system.errors import KifumillError
from trainer.learner.checkpoints import (
    CHECKPOINT_FORMAT,
    Checkpoint,
    Progress,
    check_foreign_network,
    check_network,
    load_checkpoint,
)

_TRIAL_CALIBRATION_ROWS = 32

log = logging.getLogger(__name__)


class Beginning:
    """What a learner starts from. A mistake is found at once, and not when the games have come."""

    def __init__(self, run: RunFolder, config: Config) -> None:
        self._saved, self._model = load_checkpoint(run), None
        self._network, path = config.network, config.learner.start_from
        if self._saved:
            check_network(run, self._saved, config)
            self.progress = msgspec.structs.replace(self._saved.progress, format=CHECKPOINT_FORMAT)
            if path and not self.progress.started_from:
                log.warning(
                    "the learner goes on from its checkpoint: to start from %s, move %s away",
                    *(path, run.checkpoints),
                )
            return
        network = msgspec.structs.replace(config.network, growth=[])
        self.progress = Progress(lineage=_new_lineage(), network=network)
        if path:
            self._model = self._read_model(Path(path), config)

    @property
    def is_foreign(self) -> bool:
        """Whether the network is another program's. Ask before `checkpoint`."""
        if self._saved:
            return bool(self._saved.graph)
        return self._model is not None and self._model.network is None

    def trial_checkpoints(self, features: np.ndarray) -> Iterator[Checkpoint]:
        """One of the largest size that the network will grow to, and one of its size now."""
        progress = self.progress
        if largest := self._network.larger_at(sys.maxsize, progress.network):
            weights = random_weights(largest, largest.seed)
            yield Checkpoint(Progress(lineage="", network=largest), weights, {}, weights)
        if self._saved:
            yield self._saved
        elif self._model and self.is_foreign:
            weights, graph = self._model.trainable(features[:_TRIAL_CALIBRATION_ROWS])
            yield Checkpoint(progress, weights, {}, weights, graph)
        else:
            weights = random_weights(progress.network, progress.network.seed)
            yield Checkpoint(progress, weights, {}, weights)

    def checkpoint(self, window: Window) -> Checkpoint:
        """Call it once. A user's model is fitted with batch norms on samples from the window."""
        saved, model, self._saved, self._model = self._saved, self._model, None, None
        if saved:
            return saved._replace(progress=self.progress)
        weights, graph = random_weights(self.progress.network, self.progress.network.seed), b""
        if model:
            rows, rng = CALIBRATION_ROWS, np.random.default_rng(0)
            given, graph = model.trainable(window.draw(rows, rng, mirror=False).features)
            weights = given if graph else weights | given  # no model holds training's own heads
        return Checkpoint(self.progress, weights, {}, weights, graph)

    def _read_model(self, path: Path, config: Config) -> StartingModel:
        data, source = read_user_model(path)
        try:
            model = StartingModel(data)
            if model.network is None:
                check_foreign_network(config)
        except KifumillError as error:
            raise KifumillError(f"{path}: {error}") from None
        progress = self.progress
        progress.network = model.network or progress.network
        progress.started_from = source.name
        progress.kin = "" if config.network.first_model else source.sha256
        return model


def grown_checkpoint(checkpoint: Checkpoint, network: NetworkSettings) -> Checkpoint:
    """The checkpoint's model at the size that `network.growth` now asks for.

    It answers as the smaller one does. Its lineage is new, so it must win a match to take over.
    """
    progress = checkpoint.progress
    larger = network.larger_at(progress.step, progress.network)
    assert larger
    log.info(
        "step %d: the network grows from %dx%d to %dx%d, and takes over when it wins",
        *(progress.step, progress.network.blocks, progress.network.channels),
        *(larger.blocks, larger.channels),
    )
    weights = grown_weights(checkpoint.averages, larger)
    changes = {"lineage": _new_lineage(), "kin": "", "network": larger, "began": progress.step}
    return Checkpoint(msgspec.structs.replace(progress, **changes), weights, {}, weights)


def untrained_weights(checkpoint: Checkpoint) -> Weights:
    """Weights that know nothing: the seed's, or zeros for a network with a graph of its own."""
    if checkpoint.graph:
        return {name: np.zeros_like(array) for name, array in checkpoint.weights.items()}
    weights = random_weights(checkpoint.progress.network, checkpoint.progress.network.seed)
    return {name: weights[name] for name in checkpoint.weights}  # which may lack some heads


def _new_lineage() -> str:
    return secrets.token_hex(8)
