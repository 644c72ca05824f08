"""Where the weights of the user's own module come from: a checkpoint, a model, a file or a seed.

The code that runs is always what the settings name, and never what a checkpoint does. It may move
or change between two starts, so long as it gives the same answers with the same weights.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from kifumill_core.config import Config
from kifumill_core.network.onnx.trial import Source
from kifumill_core.network.weights import Weights
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import Descent, FirstModel, model_record, new_lineage
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import file_sha256
from kifumill_core.system.text import as_text
from trainer.backends.module_models import layout_difference, module_model, weights_in
from trainer.learner.beginning import Beginning
from trainer.learner.checkpoints import CHECKPOINT_FORMAT, Checkpoint, LearnerProgress
from trainer.learner.descent import asks_for_another_start, check_start

if TYPE_CHECKING:
    from trainer.backends.torch.module import UserModule


class ModuleBeginning(Beginning):
    """A `Beginning` for `network.module`. It needs no samples, so it has a checkpoint at once."""

    def __init__(self, run: RunFolder, config: Config, module: "UserModule") -> None:
        self._module = module
        self._named = msgspec.structs.replace(
            config.network, module=as_text(config.network.module), first_model=""
        )
        self._source: Source | None = None
        super().__init__(run, config)

    def first_model(self) -> FirstModel:
        assert self._saved
        model = module_model(self._saved.graph, self._saved.averages)
        return FirstModel(model, "user" if self.progress.started_from else "random", self._source)

    def _resumed(self, saved: Checkpoint) -> LearnerProgress:
        run, progress = self._run, saved.progress
        if not progress.network.module:
            raise KifumillError(
                "this run's network is not a module: go on with --set network.module='', "
                f"or move {run.checkpoints} away to train the module on the same games"
            )
        assert progress.descent
        check_start(run, progress.descent, self._config)
        self._note_changed_start(progress.descent)
        if change := layout_difference(self._module.first_weights(), saved.weights):
            raise self._other_network(progress, f"it {change}")
        graph = self._module.graph(saved.averages)
        if not weights_in(module_model(saved.graph, saved.averages), graph, saved.weights):
            raise self._other_network(progress, "it gives other answers with the same weights")
        self._saved = saved._replace(graph=graph)
        return msgspec.structs.replace(progress, format=CHECKPOINT_FORMAT, network=self._named)

    def _from_own_model(self) -> LearnerProgress | None:
        run = self._run
        if (generation := self._newest_own_model()) is None:
            return None
        descent = model_record(run, generation).descent or Descent()
        if not self._has_damage and asks_for_another_start(descent, self._config):
            return None
        check_start(run, descent, self._config)
        like = self._module.first_weights()
        graph = self._module.graph(like)
        if weights := weights_in(run.model(generation).read_bytes(), graph, like):
            return self._begin(self._after_model(generation, self._named, descent), weights, graph)
        if self._has_damage:
            raise KifumillError(
                f"network.module {self._named.module} did not make model {generation}, and no "
                f"checkpoint is sound: name the module that did, or move {run.checkpoints} away"
            )
        return None

    def _new(self) -> LearnerProgress:
        start = self._config.learner.start_from
        weights = self._module.first_weights(Path(start) if start else None)
        progress = LearnerProgress(
            lineage=new_lineage(),
            network=self._named,
            descent=Descent(),
            rollbacks=self._rollbacks(),
        )
        if start:
            self._source = Source(as_text(Path(start).name), file_sha256(Path(start)))
            self._descend_from(progress, self._source)
        return self._begin(progress, weights, self._module.graph(weights))

    def _begin(self, progress: LearnerProgress, weights: Weights, graph: bytes) -> LearnerProgress:
        self._saved = Checkpoint(progress, weights, {}, weights, graph, baseline=weights)
        return progress

    def _other_network(self, progress: LearnerProgress, how: str) -> KifumillError:
        return KifumillError(
            f"network.module {self._named.module} is not the network that this run has trained "
            f"({how}): go back to {progress.network.module} as it was, with the arguments "
            f"{progress.network.module_arguments}, or move {self._run.checkpoints} away to learn "
            "a new one from the same games"
        )
