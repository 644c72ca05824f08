"""A job of `train --epochs`: planning its schedule, or finding that it goes on with one.

A place in a schedule is the learner's count of samples. Checkpoints hold that, and a rollback lets
it count on, so the schedule itself is written only when a job begins or its epochs change.
"""

import logging
import threading
from collections.abc import Callable
from functools import partial

import msgspec

from kifumill_core.replay.samples import id_fractions, unroll_batches
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.training_files import Goal, Schedule, keep_schedule, read_job
from kifumill_core.store.reader import read_game_batches, read_totals
from trainer.learner.checkpoints import LearnerProgress
from trainer.learner.feeds.feed import Feed, FeedState
from trainer.learner.feeds.files import FileFeed
from trainer.learner.process import LearnerProcess

_COUNTED_POSITIONS = 4_000_000

log = logging.getLogger(__name__)


def schedule_for(process: LearnerProcess, feed: Feed, progress: LearnerProgress) -> Schedule | None:
    """The schedule that this start follows, if any. Call it before the feed begins to read."""
    run, (goal, earlier) = process.run, read_job(process.run)
    if goal is None:
        return None
    if isinstance(feed, FileFeed):
        count_samples: Callable[[], int] = feed.epoch_samples
    else:
        count_samples = partial(_game_samples, run, progress.feed, process.stop)
    schedule = plan(goal, earlier, progress, count_samples)
    if process.stop.is_set():  # the count may have been cut short
        return None
    if schedule != earlier:
        process.with_space(keep_schedule, run, schedule)
    if schedule and goal.epochs is None and schedule.is_done(progress.samples):
        log.info("the run's epochs are done, so these steps have the usual learning rate")
        return None
    if schedule:
        _announce(schedule, earlier, progress, process.config.learner.batch_size)
    return schedule


def plan(
    goal: Goal,
    earlier: Schedule | None,
    progress: LearnerProgress,
    count_samples: Callable[[], int],
) -> Schedule | None:
    """The `earlier` schedule with the goal's epochs if it is for this data, or else a new one."""
    if earlier and _goes_on(earlier, goal, progress):
        epochs = goal.epochs or earlier.epochs
        warm_step = progress.step if epochs > earlier.epochs else earlier.warm_step
        return msgspec.structs.replace(
            earlier, epochs=epochs, warm_step=min(warm_step, progress.step)
        )
    if goal.epochs is None:
        return None
    return Schedule(
        epochs=goal.epochs,
        data=goal.data,
        epoch_samples=max(1, count_samples()),
        first_sample=progress.samples,
        first_step=progress.step,
        warm_step=progress.step,
    )


def _goes_on(schedule: Schedule, goal: Goal, progress: LearnerProgress) -> bool:
    """Games that arrive in the middle of a job join it. After its end, they call for another."""
    if progress.samples < schedule.first_sample:  # the learner has begun anew
        return False
    is_on_games = not (goal.data.files or schedule.data.files)
    return goal.data == schedule.data or (is_on_games and not schedule.is_done(progress.samples))


def _game_samples(run: RunFolder, state: FeedState, stop: threading.Event) -> int:
    """Those of the games that are not held out, or of all if every game is.

    In a large run, they are estimated from an even spread of its game batches.
    """
    stride = 1 + read_totals(run).positions // _COUNTED_POSITIONS
    training = held_out = positions = counted = 0
    for number, batch in enumerate(read_game_batches(run)):
        if stop.is_set():
            break
        positions += batch.frame.header.positions
        if number % stride == 0:
            is_held_out = id_fractions(batch.columns.ids(), "held out") < state.held_out_of(batch)
            training += len(unroll_batches([batch.columns], ~is_held_out, 0).results)
            held_out += len(unroll_batches([batch.columns], is_held_out, 0).results)
            counted += batch.frame.header.positions
    return round((training or held_out) * positions / max(1, counted))


def _announce(
    schedule: Schedule, earlier: Schedule | None, progress: LearnerProgress, batch_size: int
) -> None:
    done, epochs = schedule.epochs_done(progress.samples), schedule.epochs
    if schedule.is_done(progress.samples):
        log.info("epoch %.2f of %g: nothing is left to train, so raise --epochs", done, epochs)
        return
    if earlier and (earlier.data, earlier.first_sample) != (schedule.data, schedule.first_sample):
        log.info("the data or the network has changed, so the epochs count from here")
    elif earlier and earlier.epochs != epochs:
        log.info("the job now has %g epochs in all, in place of %g", epochs, earlier.epochs)
    last_step = progress.step + schedule.steps_left(progress.samples, batch_size)
    log.info(
        "epoch %.2f of %g, each of %s samples: the learning rate anneals to 0 at step %s",
        *(done, epochs, f"{schedule.epoch_samples:,}", f"{last_step:,}"),
    )
