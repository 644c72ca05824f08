"""The result of `bench check`. It is a device report with more fields, so `--compare` takes it."""

import msgspec

from kifumill.bench.device_report import DeviceReport, print_reports


class Proof(msgspec.Struct, frozen=True):
    """One back end at one precision, with the config's network and batch sizes."""

    case: str
    agrees: bool
    """With ONNX Runtime in fp32 on the CPU, and if it can learn, with Chainer on the CPU."""
    largest_difference: float | None
    """None stands for NaN, here and in the next two."""
    policy_kl: float | None
    value_error: float | None
    evals_per_second: float
    tflops: float
    share_of_peak: float | None
    """Of the device's own rate for a large matrix product at this precision."""
    training_samples_per_second: float | None = None
    training_tflops: float | None = None


class PlayTrial(msgspec.Struct, frozen=True):
    """A spell of `kifumill run`. Rates are medians of the worker's own reports."""

    device: str
    seconds: float
    evals_per_second: float
    batch_fill: float
    device_busy: float
    """The share of the time for which the worker had a batch on the device."""
    gpu_utilisation: float | None
    """The share for which a kernel of any process ran, by `nvidia-smi`."""
    games: int
    steps: int
    generation: int
    """Of the model in play at the end."""


class CheckReport(DeviceReport, kw_only=True):
    """What `bench check` measured, and what failed."""

    software: dict[str, str]
    gflop_a_position: float
    peak_tflops: dict[str, float]
    """By precision."""
    proofs: list[Proof]
    worker: PlayTrial | None
    """The fastest back end that agreed, with no learner beside it."""
    loop: PlayTrial | None
    failures: list[str]
    seconds: float


def print_check(report: CheckReport) -> None:
    """Print the speeds, each back end's verdict and the trials of play."""
    print_reports([report])
    peaks = ", ".join(f"{name} {rate:.3g}" for name, rate in report.peak_tflops.items())
    print(f"\nTFLOP/s of a large matrix product: {peaks or 'not measured'}")
    for proof in report.proofs:
        share = "" if proof.share_of_peak is None else f", {proof.share_of_peak:.0%} of that"
        verdict = "agrees" if proof.agrees else "DISAGREES"
        print(f"  {proof.case}: {verdict} with the CPU; {proof.tflops:.3g} TFLOP/s{share}")
    for name, trial in (("worker alone", report.worker), ("whole loop", report.loop)):
        if trial:
            used = trial.gpu_utilisation
            kernels = "" if used is None else f" (kernels {used:.0%})"
            print(
                f"{name} ({trial.device}): {trial.evals_per_second:,.0f} evaluations/s, device "
                f"{trial.device_busy:.1%} busy{kernels}, {trial.games:,} games, "
                f"{trial.steps:,} steps, model {trial.generation} in play"
            )
    print(*(f"FAILED: {failure}" for failure in report.failures), sep="\n")
    print(f"{len(report.failures)} failures, in {report.seconds:.0f} s")
