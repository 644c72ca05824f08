"""The result of `bench check`. It is a device report with more fields, so `--compare` takes it."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from kifumill.bench.device_report import DeviceReport, print_reports

State = Literal["waiting", "running", "passed", "failed", "timed out", "no time", "not installed"]
"""The first two stay only in the report of a check that was killed."""


class Outcome(msgspec.Struct):
    """How one case went."""

    name: str
    state: State = "waiting"
    seconds: float = 0.0
    gpu_memory_mb: int | None = None
    """The most that the device held, above what it held before the check."""


class Proof(msgspec.Struct):
    """One evaluator at one precision, with the config's network and batch size."""

    case: str
    agrees: bool
    """With ONNX Runtime in fp32 on the CPU."""
    largest_difference: float | None
    """None stands for NaN, here and in the next two."""
    policy_kl: float | None
    value_error: float | None
    evals_per_second: float
    tflops: float
    share_of_peak: float | None
    """Of the device's own rate for a large matrix product at this precision."""
    training_samples_per_second: float | None = None
    """Of the same library's learner at the nearest precision, if that agreed with the CPU."""
    training_tflops: float | None = None


class LearnerProof(msgspec.Struct, frozen=True):
    """One learner at one precision."""

    case: str
    agrees: bool
    loss_error: float | None
    """The largest relative difference from the CPU's losses in five steps. None stands for NaN."""
    samples_per_second: float
    tflops: float


class PlayTrial(msgspec.Struct, frozen=True):
    """A spell of `kifumill run`. Rates are medians of its processes' own reports."""

    device: str
    """The evaluator that played."""
    seconds: float
    evals_per_second: float
    batch_fill: float
    device_busy: float
    """The share of the time for which the worker had a batch on the device."""
    gpu_utilisation: float | None
    """The share for which a kernel of any process ran, by the driver."""
    games: int
    steps: int
    generation: int
    """Of the model in play at the end."""
    positions_per_second: float | None = None
    learner: str = ""
    samples_per_second: float | None = None
    """While the learner trains, its waits for games left out."""
    fallback: str = ""
    """Why the model played at a higher precision than was asked for, if it did."""
    start_seconds: float | None = None
    """From the command to the first play."""


class SwapTrial(msgspec.Struct, frozen=True):
    """A pause is the longest time in which a worker had no batch answered."""

    device: str
    pauses_ms: list[float]
    """For each new model, from its publication until it has played for a moment."""
    load_seconds: list[float]
    """For each, from its publication to its first batch."""
    quiet_pause_ms: float
    """With no new model, for comparison."""


class RelabelTrial(msgspec.Struct, frozen=True):
    """A `kifumill relabel`, with every score compared with the CPU's in fp32."""

    device: str
    positions: int
    positions_per_second: float
    """From when the model is loaded until the output is on disk."""
    agrees: bool
    value_error: float
    """The mean difference, as a chance to win."""
    largest_value_error: float
    largest_score_difference: int
    score_range: tuple[int, int]
    """Of the CPU's scores."""


class MatchTrial(msgspec.Struct, frozen=True):
    """A `kifumill arena` between two models."""

    device: str
    games: int
    plies_per_second: float
    """From when both models are loaded."""


class CheckReport(DeviceReport, kw_only=True):
    """What `bench check` measured, and what failed."""

    software: dict[str, str] = msgspec.field(default_factory=dict)
    gflop_a_position: float
    peak_tflops: dict[str, float] = msgspec.field(default_factory=dict)
    """By precision."""
    proofs: list[Proof] = msgspec.field(default_factory=list)
    worker: PlayTrial | None = None
    """With no learner beside it."""
    loop: PlayTrial | None = None
    """The first of `loops`."""
    failures: list[str] = msgspec.field(default_factory=list)
    seconds: float = 0.0
    cases: list[Outcome] = msgspec.field(default_factory=list)
    learners: list[LearnerProof] = msgspec.field(default_factory=list)
    loops: dict[str, PlayTrial] = msgspec.field(default_factory=dict)
    """By the learner's back end."""
    swap: SwapTrial | None = None
    relabel: RelabelTrial | None = None
    match: MatchTrial | None = None


def print_check(report: CheckReport) -> None:
    """Print the speeds, what each case measured, and how each ended."""
    print_reports([report])
    print("", *_back_ends(report), *_commands(report), "", sep="\n")
    for case in report.cases:
        if case.state != "not installed":
            memory = "" if case.gpu_memory_mb is None else f", {case.gpu_memory_mb:,} MB on the GPU"
            print(f"{case.name}: {case.state}, {case.seconds:.0f} s{memory}")
    print(*(f"FAILED: {failure}" for failure in report.failures), sep="\n")
    print(f"{len(report.failures)} failures, in {report.seconds:.0f} s")


def _back_ends(report: CheckReport) -> Iterator[str]:
    peaks = ", ".join(f"{name} {rate:.3g}" for name, rate in report.peak_tflops.items())
    yield f"TFLOP/s of a large matrix product: {peaks or 'not measured'}"
    for proof in report.proofs:
        share = "" if proof.share_of_peak is None else f", {proof.share_of_peak:.0%} of that"
        rate = f"{proof.tflops:.3g} TFLOP/s{share}"
        yield f"  evaluator {proof.case}: {_verdict(proof.agrees)}; {rate}"
    for learner in report.learners:
        yield (
            f"  learner {learner.case}: {_verdict(learner.agrees)}; "
            f"{learner.samples_per_second:,.0f} samples/s, {learner.tflops:.3g} TFLOP/s"
        )


def _commands(report: CheckReport) -> Iterator[str]:
    if report.worker:
        yield f"worker alone {_play(report.worker)}"
    for name, loop in report.loops.items():
        yield (
            f"loop with {name} {_play(loop)}, {loop.samples_per_second or 0:,.0f} samples/s, "
            f"{loop.steps:,} steps, model {loop.generation} in play"
        )
    if swap := report.swap:
        yield (
            f"model swap ({swap.device}): play pauses for up to {max(swap.pauses_ms):.0f} ms, "
            f"against {swap.quiet_pause_ms:.0f} ms with no swap"
        )
    if relabel := report.relabel:
        yield (
            f"relabel ({relabel.device}): {relabel.positions_per_second:,.0f} positions/s; "
            f"{_verdict(relabel.agrees)}, scores differ by up to {relabel.largest_score_difference}"
        )
    if match := report.match:
        yield f"match ({match.device}): {match.games} games, {match.plies_per_second:,.0f} plies/s"


def _play(trial: PlayTrial) -> str:
    kernels = "" if trial.gpu_utilisation is None else f" (kernels {trial.gpu_utilisation:.0%})"
    return (
        f"({trial.device}{trial.fallback and ': it '}{trial.fallback}): "
        f"{trial.evals_per_second:,.0f} evaluations/s, "
        f"{trial.positions_per_second or 0:,.0f} positions/s, "
        f"device {trial.device_busy:.1%} busy{kernels}"
    )


def _verdict(agrees: bool) -> str:
    return f"{'agrees' if agrees else 'DISAGREES'} with the CPU"
