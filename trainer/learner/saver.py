"""Turns healthy weights into a checkpoint on disk and a published model.

That takes seconds for a large network. So beside a GPU a thread does it, one checkpoint at a time,
while training goes on. The learner goes back only to a checkpoint that has come through here.
"""

from concurrent.futures import Future, ThreadPoolExecutor

from kifumill_core.network.onnx.trial import try_model
from kifumill_core.run.learner_history import PublishedModel
from kifumill_core.run.models import says_nothing_of_the_model
from kifumill_core.system.errors import KifumillError
from trainer.backends.protocol import Backend
from trainer.learner.checkpoints import Checkpoint, save_checkpoint
from trainer.learner.process import LearnerProcess
from trainer.learner.publisher import Candidate, Publisher
from trainer.learner.validation import DivergenceError


class Saver:
    """Only the learner's thread calls it, and nothing else uses `publisher`."""

    def __init__(self, process: LearnerProcess, backend: Backend, publisher: Publisher) -> None:
        self._process, self._backend, self._publisher = process, backend, publisher
        self._thread = ThreadPoolExecutor(1, "saver")
        self._saving: Future[Checkpoint] | None = None

    def start(self, checkpoint: Checkpoint, entry: PublishedModel | None, last: bool) -> None:
        """Begin to save a checkpoint, and with an `entry` to offer its model to the publisher.

        `last` says that no other will follow. `collect` the one before first.
        """
        self._saving = self._thread.submit(self._save, checkpoint, entry, last)

    def collect(self, wait: bool) -> Checkpoint | None:
        """The checkpoint that was started, once it is saved. Raises what its saving raised.

        Without `wait`, it gives None if the saving is under way. But it always waits while the disk
        is full, and on the CPU, where there is no device to keep busy.
        """
        saving, saved = self._saving, None
        if saving:
            waits = wait or self._process.report.state == "paused" or not self._backend.on_gpu
            if not (waits or saving.done()):
                return None
            self._saving = None
            saved = saving.result()
        self._publisher.tend()
        return saved

    def close(self) -> None:
        self._thread.shutdown()

    def _save(self, checkpoint: Checkpoint, entry: PublishedModel | None, last: bool) -> Checkpoint:
        """The checkpoint comes first: after a kill in between, the restart offers the model."""
        model, progress = self._backend.export(checkpoint.averages), checkpoint.progress
        try:
            try_model(model, beside_work=self._backend.on_gpu)
        except KifumillError as error:
            if not says_nothing_of_the_model(error):
                raise DivergenceError(f"its model fails a trial run: {error}") from None
            self._write(checkpoint)
            raise KifumillError(
                f"step {progress.step} is saved, but there was too little memory or time to check "
                f"its model ({error}): free some, and start again"
            ) from None
        self._write(checkpoint)
        if entry:
            self._publisher.offer(Candidate(model, entry, progress), last=last)
        return checkpoint

    def _write(self, checkpoint: Checkpoint) -> None:
        run, keep = self._process.run, self._process.config.learner.keep_checkpoints
        self._process.with_space(save_checkpoint, run, checkpoint, keep)
