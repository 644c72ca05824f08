"""Where a network's weights come from: a checkpoint, a model, a seed, or a smaller net."""

import logging
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from kifumill_core.config import Config
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.growing import grown_weights
from kifumill_core.network.initial import random_weights
from kifumill_core.network.onnx.trial import Source, read_user_model
from kifumill_core.network.onnx.unfolding import StartingModel
from kifumill_core.network.weights import Weights
from kifumill_core.replay.window import Window
from kifumill_core.run.decisions import Decision
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_history import read_learner_history
from kifumill_core.run.models import (
    Course,
    Descent,
    FirstModel,
    model_damage,
    model_record,
    model_sources,
    new_lineage,
)
from kifumill_core.run.rollbacks import Rollbacks
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import as_text
from trainer.backends.module_models import state_dict_in
from trainer.learner.adoption import adopted
from trainer.learner.checkpoints import (
    CHECKPOINT_FORMAT,
    Checkpoint,
    LearnerProgress,
    check_foreign_network,
    check_network,
    load_checkpoint,
)
from trainer.learner.descent import (
    asks_for_another_start,
    descent_from_history,
    shape_changes,
    shape_of,
    start_has_changed,
)
from trainer.learner.steering import sizes_ahead

_TRIAL_CALIBRATION_ROWS = 32

log = logging.getLogger(__name__)


class Beginning:
    """What a learner starts from: its newest checkpoint, or failing that its newest model.

    A new network is begun only if the run has neither, or if the user has moved the checkpoints
    away and asks for another network. Settings that do not fit are refused here, before any game.
    """

    def __init__(self, run: RunFolder, config: Config) -> None:
        self._run, self._config, self._network = run, config, config.network
        self._saved = load_checkpoint(run)
        self._model: StartingModel | None = None
        self._warning = ""
        self._has_damage = any(run.checkpoints.glob("*.damaged"))
        if self._saved:
            self.progress = self._resumed(self._saved)
        else:
            self.progress = self._from_own_model() or self._new()

    @property
    def is_foreign(self) -> bool:
        """Whether the network is another program's. Ask before `checkpoint`."""
        if self._saved:
            return bool(self._saved.graph)
        return self._model is not None and self._model.network is None

    def first_model(self) -> FirstModel | None:
        """For a new run's workers, if only the learner can make it. Ask before `checkpoint`."""
        return None

    def _steered_sizes(self, is_live: bool) -> list[NetworkSettings]:
        return sizes_ahead(self._config, self.progress) if is_live and not self.is_foreign else []

    def announce(self, is_live: bool) -> None:
        """Log whatever about this beginning the settings do not say."""
        if self._warning:
            log.warning("%s", self._warning)
        if sizes := self._steered_sizes(is_live):
            names = ", then ".join(f"{size.blocks}x{size.channels}" for size in sizes)
            log.info("as its gain falls, the network will grow to %s: see steering.sizes", names)
        if self.progress.is_fine_tuning:
            settings = self._config.learner
            log.info(
                "fine-tuning, at a rate of at most %g: learner.fine_tuning_rate limits it",
                min(settings.fine_tuning_rate, settings.learning_rate),
            )

    def trial_checkpoints(self, is_live: bool, features: np.ndarray) -> Iterator[Checkpoint]:
        """One of the largest size that the network may grow to, and one of its size now."""
        progress = self.progress
        steered = self._steered_sizes(is_live)
        scheduled = self._network.larger_at(sys.maxsize, progress.network)
        if largest := steered[-1] if steered else scheduled:
            yield _untrained(LearnerProgress(lineage="", network=largest))
        if self._saved:
            yield self._saved
        elif self._model and self.is_foreign:
            weights, graph = self._model.trainable(features[:_TRIAL_CALIBRATION_ROWS])
            yield Checkpoint(progress, weights, {}, weights, graph)
        else:
            yield _untrained(progress)

    def checkpoint(self, window: Window) -> Checkpoint:
        """Call it once. A model is fitted with batch norms on samples from the window."""
        saved, model, self._saved, self._model = self._saved, self._model, None, None
        progress = self.progress
        if saved and model:  # only as the baseline that the checkpoint lacks
            first = adopted(model, progress, window).weights
            first = first if saved.graph else grown_weights(first, progress.network)
            saved = saved._replace(baseline={name: first[name] for name in saved.weights})
        if saved:
            return saved._replace(progress=progress)
        return adopted(model, progress, window) if model else _untrained(progress)

    def _resumed(self, saved: Checkpoint) -> LearnerProgress:
        run, config, progress = self._run, self._config, saved.progress
        descent = progress.descent or descent_from_history(run, progress.started_from, None)
        check_network(run, progress.network, descent, bool(saved.graph), config)
        self._note_changed_start(descent)
        progress = msgspec.structs.replace(progress, format=CHECKPOINT_FORMAT, descent=descent)
        if descent.sha256 and not saved.baseline:
            for generation, source in model_sources(run).items():
                if source.sha256 == descent.sha256 and run.model(generation).exists():
                    self._model, _ = self._read_model(run.model(generation))
                    progress.baseline = descent.name
                    break
        return progress

    def _note_changed_start(self, descent: Descent) -> None:
        if start_has_changed(descent, self._config):
            self._warning = (
                f"{self._config.learner.start_from} has changed since the learner started from it, "
                "and is not read again: to start from it as it is now, give another --dir"
            )

    def _from_own_model(self) -> LearnerProgress | None:
        """None if the learner has published no model, or the user asks for a new network."""
        run, config, has_damage = self._run, self._config, self._has_damage
        if (generation := self._newest_own_model()) is None:
            return None
        record, history = model_record(run, generation), read_learner_history(run)
        first = history[0].generation if history else self._own_models()[0]
        descent = record.descent or descent_from_history(run, None, first)
        if not has_damage and asks_for_another_start(descent, config):
            return None
        data = read_user_model(run.model(generation))[0]
        if state_dict_in(data) is not None:
            if not has_damage:
                return None
            raise KifumillError(
                f"a module made model {generation}, and no checkpoint is sound: set "
                f"network.module to go on from it, or move {run.checkpoints} away"
            )
        model = StartingModel(data)
        asked = msgspec.structs.replace(config.network, growth=[])
        network = model.network or msgspec.structs.replace(asked, **descent.overruled)
        is_resized = shape_changes(network, descent, config.network)
        if is_resized and not has_damage and not config.learner.start_from:
            return None
        check_network(run, network, descent, model.network is None, config)
        self._model = model
        network = msgspec.structs.replace(network, seed=asked.seed)
        return self._after_model(generation, network, descent)

    def _own_models(self) -> list[int]:
        run = self._run
        return [each for each in run.generations() if model_record(run, each).origin == "learner"]

    def _newest_own_model(self) -> int | None:
        """The newest that is sound. Raises if the learner has worked, and left nothing sound."""
        run, own = self._run, self._own_models()
        generation = next((each for each in reversed(own) if not model_damage(run, each)), None)
        if generation is None and (own or self._has_damage):
            raise KifumillError(
                f"the learner has no sound checkpoint or model to go on from: restore one, or "
                f"to begin anew move away {run.models if own else run.checkpoints}"
            )
        return generation

    def _after_model(
        self, generation: int, network: NetworkSettings, descent: Descent
    ) -> LearnerProgress:
        """For a learner that goes on from the weights of one of its own models."""
        run, history = self._run, read_learner_history(self._run)
        self._warning = (
            f"{run.checkpoints} has no sound checkpoint: "
            f"the learner goes on from the weights of model {generation}"
        )
        step, samples = (history[-1].step, history[-1].samples) if history else (0, 0)
        return LearnerProgress(
            lineage=model_record(run, generation).lineage or new_lineage(),
            network=network,
            started_from=descent.name,
            descent=descent,
            baseline=f"model {generation}",
            rollbacks=self._rollbacks(up_to=generation),
            began=step,
            from_model=True,
            step=step,
            samples=samples,
            offered_step=step,
        )

    def _new(self) -> LearnerProgress:
        config, path = self._config, self._config.learner.start_from
        progress = LearnerProgress(
            lineage=new_lineage(),
            network=msgspec.structs.replace(config.network, growth=[]),
            descent=Descent(),
            rollbacks=self._rollbacks(),
        )
        if path:
            self._model, source = self._read_model(Path(path))
            progress.network = self._model.network or progress.network
            self._descend_from(progress, source)
        return progress

    def _descend_from(self, progress: LearnerProgress, source: Source) -> None:
        """Note in a new network's `progress` that its weights are those of `learner.start_from`."""
        network, path = self._config.network, as_text(self._config.learner.start_from)
        progress.started_from = progress.baseline = source.name
        progress.kin = "" if network.first_model else source.sha256
        progress.descent = Descent(
            source.name, path, source.sha256, shape_of(network), fine_tuning=True
        )
        progress.from_model = True

    def _rollbacks(self, up_to: int | None = None) -> list[str]:
        """Those that came before the weights that the learner starts from."""
        (rollbacks := Rollbacks(self._run)).pending([])
        return rollbacks.lineages(up_to)

    def _read_model(self, path: Path) -> tuple[StartingModel, Source]:
        if path.suffix in (".pt", ".pth", ".ckpt"):
            raise KifumillError(
                f"{path} has weights but no network: name its module with network.module"
            )
        data, source = read_user_model(path)
        try:
            model = StartingModel(data)
            if model.network is None:
                check_foreign_network(self._config)
        except KifumillError as error:
            raise KifumillError(f"{path}: {error}") from None
        return model, source


def _untrained(progress: LearnerProgress) -> Checkpoint:
    weights = random_weights(progress.network, progress.network.seed)
    return Checkpoint(progress, weights, {}, weights)


def grown_checkpoint(checkpoint: Checkpoint, larger: NetworkSettings, course: Course) -> Checkpoint:
    """The checkpoint's model at a larger size, and on a new course.

    It answers as the smaller one does. Its lineage is new, so it must win a match to take over.
    """
    progress = checkpoint.progress
    descent = msgspec.structs.replace(
        progress.descent or Descent(), fine_tuning=False, course=course
    )
    log.info(
        "step %d: the network grows from %dx%d to %dx%d, and takes over when it wins",
        *(progress.step, progress.network.blocks, progress.network.channels),
        *(larger.blocks, larger.channels),
    )
    weights = grown_weights(checkpoint.averages, larger)
    grown = msgspec.structs.replace(
        progress,
        lineage=new_lineage(),
        kin="",
        network=larger,
        descent=descent,
        began=progress.step,
        from_model=False,
    )
    baseline = checkpoint.baseline and grown_weights(checkpoint.baseline, larger)
    return Checkpoint(grown, weights, {}, weights, baseline=baseline)


def following(decision: Decision, checkpoint: Checkpoint, config: Config) -> Checkpoint:
    """What takes the checkpoint's place once a decision of steering is followed."""
    replace, progress = msgspec.structs.replace, checkpoint.progress
    descent = replace(progress.descent or Descent(), course=decision.course)
    if decision.action != "grow":
        return checkpoint._replace(progress=replace(progress, descent=descent))
    # With `overruled`, the same settings go on to describe the larger network.
    progress = replace(progress, descent=replace(descent, overruled=shape_of(config.network)))
    larger = replace(progress.network, blocks=decision.blocks, channels=decision.channels)
    grown = grown_checkpoint(checkpoint._replace(progress=progress), larger, decision.course)
    return grown._replace(progress=replace(grown.progress, from_model=True))  # a slow warm-up


def baseline_weights(checkpoint: Checkpoint) -> Weights:
    """What held-out losses are compared with: the model that it started from, or untrained weights.

    Those are the seed's, or zeros for a network with a graph of its own.
    """
    if checkpoint.baseline:
        return checkpoint.baseline
    if checkpoint.graph:
        return {name: np.zeros_like(array) for name, array in checkpoint.weights.items()}
    weights = random_weights(checkpoint.progress.network, checkpoint.progress.network.seed)
    return {name: weights[name] for name in checkpoint.weights}  # which may lack some heads
