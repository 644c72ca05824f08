"""Going on from a model's file, in place of a checkpoint: the user's, or one of the run's own."""

import logging

import msgspec
import numpy as np

from kifumill_core.config import Config
from kifumill_core.network.initial import random_weights
from kifumill_core.network.onnx.trial import read_user_model
from kifumill_core.network.onnx.unfolding import (
    CALIBRATION_ROWS,
    StartingModel,
    UntrainableModelError,
)
from kifumill_core.network.weights import Weights
from kifumill_core.replay.window import Window
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_history import read_learner_history
from kifumill_core.run.models import Course, model_record
from kifumill_core.run.rollbacks import checkpoints_at
from kifumill_core.store.reader import read_totals
from trainer.backends.module_models import layout_difference, weights_in
from trainer.learner.checkpoints import Checkpoint, LearnerProgress, read_checkpoint
from trainer.learner.descent import shape_of

_KEEPS_ITS_OWN = (
    "the learner cannot train the network of model %d: it keeps its own, and must beat it"
)

log = logging.getLogger(__name__)


def adopted(
    model: StartingModel, progress: LearnerProgress, window: Window, relative: Weights | None = None
) -> Checkpoint:
    """The model as a checkpoint, with batch norms fitted to samples from the window.

    A `relative` of the same shape lends what no model holds: training's heads, and kernels' sizes.
    A network that is fine-tuned does without those heads: new ones would pull its trunk apart.
    """
    features = window.draw(CALIBRATION_ROWS, np.random.default_rng(0), mirror=False).features
    weights, graph = model.trainable(features, relative)
    if relative:
        weights = relative | weights
    elif model.network and not progress.is_fine_tuning:
        weights = random_weights(model.network, progress.network.seed) | weights
    return Checkpoint(progress, weights, {}, weights, graph, baseline=weights)


def rolled_back(
    run: RunFolder, generation: int, present: Checkpoint, config: Config, window: Window
) -> Checkpoint:
    """What takes the place of `present` after the rollback that made this generation.

    Steps and samples count on, so that no later checkpoint takes the name of an earlier one.
    """
    record, now = model_record(run, generation), present.progress
    assert record.restores is not None and now.descent
    is_fine_tuning = record.origin == "user" or bool(record.descent and record.descent.fine_tuning)
    course = record.descent.course if record.descent else Course()
    progress = msgspec.structs.replace(
        now,
        lineage=record.lineage,
        kin="",
        descent=msgspec.structs.replace(
            now.descent,
            overruled=shape_of(config.network),
            fine_tuning=is_fine_tuning,
            course=msgspec.structs.replace(course, since=read_totals(run).positions),
        ),
        baseline=f"model {record.restores}",
        offered_step=now.step,
        rate_scale=1.0,
        first_held_out=None,
        held_out=None,
        held_out_positions=0,
        test=None,
    )
    own = _checkpoint_of(run, record.restores)
    if now.network.module:
        return _module_rolled_back(run, generation, present, progress, own)
    if own and not own.progress.network.module and (present.graph or not own.graph):
        log.info("the learner goes back to the checkpoint of model %d", record.restores)
        progress.network, progress.from_model = own.progress.network, own.progress.from_model
        progress.began = now.step - own.state().step
        return own._replace(progress=progress, baseline=own.averages)
    model = _trainable_model(run, generation)
    if model is None or not (model.network or present.graph):
        log.warning(_KEEPS_ITS_OWN, record.restores)
        return present
    log.info("the learner goes back to the weights of model %d", record.restores)
    if model.network:
        progress.network = msgspec.structs.replace(model.network, seed=now.network.seed)
    progress.began, progress.from_model = now.step, True
    is_like = not present.graph and shape_of(progress.network) == shape_of(now.network)
    is_relative = is_like and record.origin == "learner"
    return adopted(model, progress, window, present.averages if is_relative else None)


def _module_rolled_back(
    run: RunFolder,
    generation: int,
    present: Checkpoint,
    progress: LearnerProgress,
    own: Checkpoint | None,
) -> Checkpoint:
    """A module's model holds all its weights, so only the optimiser needs a kept checkpoint."""
    restores, model = model_record(run, generation).restores, run.model(generation).read_bytes()
    if (weights := weights_in(model, present.graph, present.weights)) is None:
        log.warning(_KEEPS_ITS_OWN, restores)
        return present
    if own and not layout_difference(own.weights, weights):
        log.info("the learner goes back to the checkpoint of model %d", restores)
        progress.began = progress.step - own.state().step
        progress.from_model = own.progress.from_model
        return own._replace(progress=progress, graph=present.graph, baseline=weights)
    log.info("the learner goes back to the weights of model %d", restores)
    progress.began, progress.from_model = progress.step, True
    return Checkpoint(progress, weights, {}, weights, present.graph, baseline=weights)


def _checkpoint_of(run: RunFolder, generation: int) -> Checkpoint | None:
    """The one that the learner made this model of, if it is still kept."""
    lineage = model_record(run, generation).lineage
    for entry in read_learner_history(run):
        for path in checkpoints_at(run, entry.step) if entry.generation == generation else ():
            if (found := read_checkpoint(path)) and found.progress.lineage == lineage:
                return found
    return None


def _trainable_model(run: RunFolder, generation: int) -> StartingModel | None:
    try:
        return StartingModel(read_user_model(run.model(generation))[0])
    except UntrainableModelError:
        return None
