"""An overview on a terminal, once or live."""

import time
from collections import Counter

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from kifumill.monitor.alarms import brief_time
from kifumill.monitor.overview import Overview, follow_overview
from kifumill.monitor.settings import settings_rows
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.reports.collector import WorkerContact
from kifumill_core.run.reports.worker import PLAYING
from kifumill_core.system.text import printable

LISTED_WORKERS = 16
LISTED_DECISIONS = 4
_FIGURES_WIDTH = 58


def watch(run: RunFolder, console: Console) -> None:
    """Show the run live until Ctrl-C. A file or a pipe gets one overview after another."""
    if not console.is_interactive:
        for overview in follow_overview(run):
            console.print(_title(run))
            show(overview, console)
            console.print()
        return
    with Live(console=console, screen=True, auto_refresh=False) as live:
        for overview in follow_overview(run):
            head = Group(_title(run, "Ctrl-C leaves"), _summary(overview))
            room = console.height - len(console.render_lines(head)) - 3
            workers = _worker_table(overview, max(1, room), console.width)
            live.update(Group(head, *workers), refresh=True)


def show(overview: Overview, console: Console) -> None:
    """Print one overview."""
    workers = _worker_table(overview, LISTED_WORKERS, console.width)
    with console.capture() as capture:
        console.print(Group(_summary(overview), *workers))
    lines = (line.rstrip() for line in capture.get().splitlines())
    print(*lines, sep="\n", file=console.file, flush=True)


def _title(run: RunFolder, *notes: str) -> Text:
    title = Text(printable(str(run.path)), "bold", no_wrap=True, overflow="ellipsis")
    return title.append("  ".join(("", time.strftime("%H:%M:%S"), *notes)), "not bold dim")


def _summary(overview: Overview) -> Table:
    rows = overview.trainer_rows() + _strength_rows(overview)
    if overview.recent.games:
        rows.append(("latest", str(overview.recent)))
    rows.append(("disk", str(overview.disk)))
    rows += settings_rows(overview.settings, overview.setting_changes)
    if overview.workers or overview.silent_workers:
        limits = Counter(report.bottleneck for report in overview.playing if report.bottleneck)
        bound = [f"{count} {limit}-bound" for limit, count in limits.most_common(2)]
        rows.append(("workers", ", ".join([overview.workforce(), *bound])))
    table = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, text in rows:
        table.add_row(label, Text(printable(text)))
    for alarm in overview.warnings:
        table.add_row("warning", Text(printable(alarm.message)), style="yellow")
    return table


def _strength_rows(overview: Overview) -> list[tuple[str, str]]:
    rows = []
    if (rating := overview.elo) is not None:
        against = f" against {overview.elo_zero}" if overview.elo_zero else ""
        interval = f"95% interval {rating.low:+.0f} to {rating.high:+.0f}"
        model = f"model {rating.generation}{against}"
        rows.append(("Elo", f"{rating.elo:+.0f} for {model} ({interval})"))
    if overview.doubling is not None:
        rows.append(("gain", str(overview.doubling)))
    for decision in overview.decisions[-LISTED_DECISIONS:]:
        rows.append(("steering", f"at model {decision.generation}: {decision}"))
    if overview.awaits_grown_network:
        rows.append(("", f"model {overview.generation} plays until the grown network beats it"))
    return rows


def _worker_table(overview: Overview, most: int, width: int) -> list[RenderableType]:
    """Workers in trouble come first. If not all workers fit, the slowest come next."""
    entries = [(worker, "silent") for worker in overview.silent_workers]
    crowded = len(entries) + len(overview.workers) > most

    def urgency(worker: WorkerContact) -> tuple[bool, float, str]:
        rate = worker.report.positions_per_second if crowded else 0.0
        return worker.report.state == PLAYING, rate, worker.name

    entries += [(worker, worker.report.state) for worker in sorted(overview.workers, key=urgency)]
    if not entries:
        return []
    figures = ("pos/s", "evals/s", "fill", "hits", "model", "seen")
    table = Table(
        Column("worker", no_wrap=True),
        *(Column(name, justify="right", no_wrap=True) for name in figures),
        Column("bottleneck", overflow="ellipsis"),
        box=None,
        pad_edge=False,
    )
    for worker, state in entries[:most]:
        name = _shortened(worker.name, max(12, width - _FIGURES_WIDTH))
        cells = [name, *_cells(worker, state, overview.time)]
        texts = (Text(printable(cell), no_wrap=True) for cell in cells)
        table.add_row(*texts, style=None if state == PLAYING else "yellow")
    more = f"and {len(entries) - most:,} more: --json lists them all"
    return [Text(), table, *([Text(more, "dim")] if crowded else [])]


def _shortened(name: str, width: int) -> str:
    """Cut in the middle, since names differ at both ends: the host, and the spool."""
    if len(name) <= width:
        return name
    return f"{name[: width // 2]}…{name[-((width - 1) // 2) :]}"


def _cells(worker: WorkerContact, state: str, now: float) -> list[str]:
    report = worker.report
    rates = [""] * 4
    if state == PLAYING:
        rates = [f"{report.positions_per_second:,.0f}", f"{report.evaluations_per_second:,.0f}"]
        rates += [f"{report.batch_fill:.0%}", f"{report.cache_hit_rate:.0%}"]
    model = str(report.generation) if report.generation >= 0 else ""
    limit = report.bottleneck if state == PLAYING else state
    return [*rates, model, brief_time(now - worker.last_contact), limit]
