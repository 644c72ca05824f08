"""What a live learner does when the rater finds that a doubling of games has gained too little.

The leader alone decides. It stores each decision before it follows it, as `run/decisions.py` says.
"""

import logging
import math
import time

from msgspec.structs import replace

from kifumill_core.config import Config
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.run.decisions import Action, Decision, read_decisions
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import Course, latest_generation, model_record
from kifumill_core.run.ratings import Doubling, read_history
from kifumill_core.store.reader import read_totals
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.logs import warn_once
from trainer.learner.checkpoints import LearnerProgress

_DOUBT = 50.0
"""A gain is not acted on while its interval reaches this far above the gain that is wanted."""
_WARM_UPS_BEFORE_A_MATCH = 2
"""A grown network starts level with the old one, and could win a match by luck alone."""

log = logging.getLogger(__name__)


def steers(config: Config) -> bool:
    """Whether a live learner looks at the gains at all."""
    return config.rating.share > 0 and config.rating.doubling_games > 0


def sizes_ahead(config: Config, progress: LearnerProgress) -> list[NetworkSettings]:
    """The sizes that steering may still grow this network to, smallest first."""
    network, settings = progress.network, config.steering
    is_users = progress.is_fine_tuning or network.module or config.network.growth
    if is_users or "grow" not in settings.actions or not steers(config):
        return []
    return [
        replace(network, blocks=blocks, channels=channels)
        for blocks, channels in settings.sizes
        if blocks >= network.blocks and channels >= network.channels
        if (blocks, channels) != (network.blocks, network.channels)
    ]


def next_action(config: Config, progress: LearnerProgress) -> tuple[Action, float]:
    """The first action that is not used up, and the gain below which it is taken."""
    settings = config.steering
    may_cut = progress.course.cuts < settings.cuts and not progress.is_fine_tuning
    for action in settings.actions:
        if action == "grow" and sizes_ahead(config, progress):
            return action, settings.grow_below
        if action == "cut_rate" and may_cut:
            return action, settings.cut_below
    return "warn", settings.warn_below


def falls_short(doubling: Doubling, wanted: float, start_steps: int, course: Course) -> bool:
    """Only a doubling that began after the course last changed can judge that course."""
    counts = doubling.step >= start_steps and doubling.positions >= 2 * course.since
    return counts and doubling.elo < wanted and doubling.high < wanted + _DOUBT


def course_after(
    action: Action, config: Config, progress: LearnerProgress, positions: int
) -> Course:
    """The course once this action is taken, with so many positions in the run."""
    course, learner, settings = progress.course, config.learner, config.steering
    if action == "cut_rate":
        share = course.rate_share * settings.cut_share
        return replace(course, since=positions, cuts=course.cuts + 1, rate_share=share)
    if action == "grow":
        place = learner.warmup_steps - learner.halving_steps * math.log2(settings.grown_rate)
        warm_up = learner.fine_tuning_warmup_steps
        return Course(
            since=positions,
            steps_back=max(course.steps_back, progress.step - round(place)),
            first_match_step=progress.step + _WARM_UPS_BEFORE_A_MATCH * warm_up,
        )
    return course


def decision_due(
    run: RunFolder, config: Config, progress: LearnerProgress, is_foreign: bool
) -> tuple[Decision, bool] | None:
    """A decision to follow now, and whether it has yet to be stored.

    `is_foreign` says that the network has a graph of its own, and so cannot grow.
    """
    if is_foreign:
        config = replace(config, steering=replace(config.steering, sizes=[]))
    try:
        stored, doublings = read_decisions(run)[-1:], read_history(run).doublings[-1:]
    except KifumillError as error:
        warn_once(log, f"the run cannot steer itself: {error}")
        return None
    last = next((each for each in stored if each.lineage == progress.lineage), None)
    if last and last.course.since > progress.course.since:
        return last, False
    action, wanted = next_action(config, progress)
    if last and last.action == action == "warn":
        return None
    for doubling in doublings:
        is_short = falls_short(doubling, wanted, config.steering.start_steps, progress.course)
        if is_short and model_record(run, doubling.generation).lineage == progress.lineage:
            return _decision(run, config, progress, doubling), True
    return None


def _decision(
    run: RunFolder, config: Config, progress: LearnerProgress, cause: Doubling
) -> Decision:
    action, wanted = next_action(config, progress)
    network = sizes_ahead(config, progress)[0] if action == "grow" else progress.network
    positions = max(read_totals(run).positions, cause.positions)
    return Decision(
        time=time.time(),
        action=action,
        cause=cause,
        wanted=wanted,
        generation=latest_generation(run) or 0,
        step=progress.step,
        positions=positions,
        lineage=progress.lineage,
        blocks=network.blocks,
        channels=network.channels,
        course=course_after(action, config, progress, positions),
    )
