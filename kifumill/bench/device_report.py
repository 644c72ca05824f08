"""The result of `bench devices`: its JSON form, the advice drawn from it, and its table."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from generator.selfplay.threads import threads_to_feed
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import read_text
from kifumill_core.system.versioned_json import DamagedFileError, decode_stored

REPORT_FORMAT = 1
NEAR_PEAK = 0.95
"""A larger batch needs more games in play, so the smallest with this share of the peak is best."""


class Speed(msgspec.Struct, frozen=True, omit_defaults=True):
    """The measured rates of one back end, precision and batch size on one device."""

    device: str
    backend: str
    precision: str
    cudnn: bool
    batch_size: int
    evals_per_second: float
    training_samples_per_second: float | None
    convolutions: str = ""
    """PyTorch's, on a GPU."""


class Recommendation(msgspec.Struct, frozen=True):
    """The settings that suit one device."""

    choice: Speed
    threads: int
    threads_needed: int
    """More than `threads` where the machine has too few cores to keep its devices busy."""


class DeviceReport(msgspec.Struct, kw_only=True):
    """One machine's speeds, as `bench devices --save` stores them."""

    format: int = REPORT_FORMAT
    machine: str
    cores: int
    devices: dict[str, str]
    network: str
    search_evals_per_second: float
    """What one search thread can send."""
    speeds: list[Speed]
    skipped: list[str]
    recommendations: list[Recommendation]


def recommend(speeds: Sequence[Speed], search_rate: float, cores: int) -> list[Recommendation]:
    """For each device, the smallest batch near its peak, and the threads to feed it."""
    devices = dict.fromkeys(speed.device for speed in speeds)
    gpus = len(devices.keys() - {"CPU"})
    spare_cores = max(1, cores // max(gpus, 1) - 1)  # each worker also has an evaluator thread
    advice = []
    for device in devices:
        own = [speed for speed in speeds if speed.device == device]
        peak = max(speed.evals_per_second for speed in own)
        near_peak = [speed for speed in own if speed.evals_per_second >= NEAR_PEAK * peak]
        choice = min(near_peak, key=lambda speed: (speed.batch_size, -speed.evals_per_second))
        needed = threads_to_feed(choice.evals_per_second, search_rate)
        advice.append(Recommendation(choice, min(needed, spare_cores), needed))
    return advice


def report_json(report: DeviceReport) -> bytes:
    """As `--json` prints it and `--save` stores it."""
    return msgspec.json.format(msgspec.json.encode(report)) + b"\n"


def read_report(path: Path) -> DeviceReport:
    """A report that `bench devices --save` wrote."""
    try:
        return decode_stored(read_text(path), DeviceReport, REPORT_FORMAT, path)
    except DamagedFileError as error:
        raise KifumillError(
            f"{error}, or is not a device report: make one with `bench devices --save`"
        ) from None


def print_reports(reports: Sequence[DeviceReport]) -> None:
    """Print one table of all machines' speeds, and then each one's summary."""
    Console(width=10_000).print(_speed_table(reports))  # never cut a figure to fit
    for report in reports:
        print(*_summary(report), sep="\n")


def _speed_table(reports: Sequence[DeviceReport]) -> Table:
    """One row for each case that any report has, and two columns for each report."""
    table = Table("device", "back end", "precision", "cuDNN", box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("batch", justify="right")
    rows: dict[tuple[str, ...], list[str]] = {}
    for column, report in enumerate(reports):
        name = f"{report.machine}\n" if len(reports) > 1 else ""
        table.add_column(Text(f"{name}evals/s"), justify="right")
        table.add_column(Text(f"{name}trained/s"), justify="right")
        for speed in report.speeds:
            cudnn = "on" if speed.cudnn else "off"
            backend = f"{speed.backend} {speed.convolutions}".strip()
            case = speed.device, backend, speed.precision, cudnn, str(speed.batch_size)
            rates = speed.evals_per_second, speed.training_samples_per_second
            cells = rows.setdefault(case, ["-"] * 2 * len(reports))
            cells[2 * column : 2 * column + 2] = [f"{rate:,.0f}" if rate else "-" for rate in rates]
    for row in sorted(rows, key=lambda row: (row[:-1], int(row[-1]))):
        table.add_row(*map(Text, (*row, *rows[row])))
    return table


def _summary(report: DeviceReport) -> Iterator[str]:
    """Lines on the machine, what could not be measured, and the settings to use."""
    yield (
        f"{report.machine}: {report.cores} cores, a {report.network} network; one search thread "
        f"sends {report.search_evals_per_second:,.0f} positions/s"
    )
    yield from (f"  {device}: {name}" for device, name in report.devices.items())
    yield from (f"  not measured: {reason}" for reason in report.skipped)
    for advice in report.recommendations:
        choice = advice.choice
        yield (
            f"  recommended for {choice.device}: --set evaluator.backend={choice.backend} "
            f"--set evaluator.precision={choice.precision} "
            + "--set evaluator.cudnn=false " * (choice.device != "CPU" and not choice.cudnn)
            + f"--set worker.batch_size={choice.batch_size} --set worker.threads={advice.threads}"
        )
        if advice.threads_needed > advice.threads:
            yield f"    it would take {advice.threads_needed} search threads to keep it busy"
