"""RUN/status/learner.json: what the learner is doing. Reading it needs no Chainer."""

import time
from contextlib import suppress
from typing import Literal

import msgspec

from kifumill_core.run.folder import RunFolder
from kifumill_core.system.files import write_atomic
from kifumill_core.system.versioned_json import read_stored

REPORT_FORMAT = 1

State = Literal[
    "loading", "waiting", "training", "publishing", "paused", "stopped", "silent", "failing"
]
"""The last two are `status`'s verdicts: alive without reporting, and dying again and again."""


class Losses(msgspec.Struct, frozen=True, omit_defaults=True):
    """Mean cross-entropies, in nats."""

    policy: float
    value: float
    others: dict[str, float] = {}
    """Of any further heads, by name."""

    def __str__(self) -> str:
        losses = {"policy": self.policy, "value": self.value, **self.others}
        return ", ".join(f"{head} {loss:.3f}" for head, loss in losses.items())


class Accuracy(msgspec.Struct, frozen=True, kw_only=True):
    """A model's shares of right answers on a test file. None where no position counts."""

    positions: int
    policy_accuracy: float | None
    """How often the best legal move is the record's."""
    value_accuracy: float | None
    """How often the value lies on the side of the result."""
    policy_positions: int
    """Those that have a move."""
    value_positions: int
    """Those whose game was not drawn."""

    def __str__(self) -> str:
        parts = [
            f"{head} {share:.1%} of {count:,} positions"
            for head, share, count in (
                ("policy", self.policy_accuracy, self.policy_positions),
                ("value", self.value_accuracy, self.value_positions),
            )
            if share is not None
        ]
        return ", ".join(parts) or "no position has a move or a winner"


class LearnerReport(msgspec.Struct, kw_only=True):
    """The learner's state now, which it changes in place."""

    format: int = REPORT_FORMAT
    updated: float = 0.0
    """Unix time. A live learner rewrites its report every second."""
    state: State = "loading"
    message: str = ""
    """Why it is paused, or that it has diverged. Empty when all is well."""
    device: str = ""
    step: int = 0
    samples: int = 0
    samples_per_second: float = 0.0
    """While training, waits left out."""
    learning_rate: float = 0.0
    window: int = 0
    """Positions that minibatches are drawn from."""
    backlog: int = 0
    """Samples that new positions have paid for and that are not yet trained on."""
    samples_per_position: float = 0.0
    """The training that recent positions have had or will have. 0 unless the learner is live."""
    wanted_per_position: float = 0.0
    """What the settings allow of that."""
    divergences: int = 0
    first_training: Losses | None = None
    training: Losses | None = None
    first_held_out: Losses | None = None
    """Of the `baseline`, on the same positions as `held_out`."""
    baseline: str = "untrained"
    """What the learner started from: "untrained", a file's name, or such as "model 12"."""
    held_out: Losses | None = None
    held_out_positions: int = 0
    """Behind `held_out`. 0 if that is not known."""
    test: Accuracy | None = None
    """On `learner.test_file`."""

    @property
    def held_out_text(self) -> str:
        """The held-out losses with the number of their positions, for people to read."""
        count = f" on {self.held_out_positions:,} positions" if self.held_out_positions else ""
        return f"{self.held_out}{count}"


def write_learner_report(run: RunFolder, report: LearnerReport) -> None:
    """Stamp the report with the time and write it. A failure is passed over."""
    report.updated = time.time()
    path, text = run.status / "learner.json", msgspec.json.encode(report)
    try:
        write_atomic(path, text, durable=False)
    except OSError:  # on a full disk, the block that the last report has can still be rewritten
        with suppress(OSError), path.open("r+b") as file:
            file.write(text.ljust(path.stat().st_size))


def read_learner_report(run: RunFolder) -> LearnerReport | None:
    """None if there is none, or it cannot be read."""
    try:
        return read_stored(run.status / "learner.json", LearnerReport, REPORT_FORMAT)
    except OSError:
        return None
