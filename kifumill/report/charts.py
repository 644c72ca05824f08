"""The pages' charts, as SVG text that stands alone or inside a page. Empty with no data.

No name from a run or a file is drawn here, and mathtext is off besides.
"""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from kifumill.monitor.latest import known_decisions
from kifumill.monitor.sampling import evenly
from kifumill_core.formats.scale_fit import ScoreTable
from kifumill_core.formats.scores import to_values
from kifumill_core.run.decisions import Decision
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_history import PublishedModel
from kifumill_core.run.ratings import Doubling, History, read_history
from kifumill_core.run.throughput import Throughput

Size = tuple[float, float]
SMALL, MEDIUM, LARGE = (3.7, 2.7), (5.0, 2.9), (7.0, 4.6)
"""In inches."""

_BLUE, _ORANGE, _FAINT, _RULE = "#27608f", "#d9822b", "#666d78", "#e4e1da"
_MOST_POINTS = 500
_MARKED_POINTS = 40
_MOST_BINS = 40
_BIN_WIDTHS = [1, 2, 4, 10, 20, 50, 100, 200, 500, 1000, 2000]
"""Even where they can be, since Black's and White's moves and wins would otherwise draw a comb."""
_TAIL = 0.01  # of a spread at either end, which may lie too far out to be drawn in its place
_SCORE_STEP = 200
_HIGHEST_GAIN = 400


def elo_chart(run: str | os.PathLike[str] | RunFolder, size: Size = LARGE) -> str:
    """A run's Elo by generation, with 95% intervals, as SVG text. Empty if no model is rated.

    Below it is what each doubling of games gained. Steering's decisions are marked on both.
    `run` is the run's folder, and `size` is the chart's width and height in inches.
    """
    folder = run if isinstance(run, RunFolder) else RunFolder.open(run)
    if not (history := read_history(folder)).ratings:
        return ""
    with _axes(size, "model", f"Elo against {history.zero}" if history.zero else "Elo") as axes:
        _draw_curve(axes, history)
        panels = [axes]
        if history.doublings:
            panels.append(_panel_below(axes, "Elo for a doubling"))
            _draw_doublings(panels[-1], history.doublings)
        _mark_decisions(panels, known_decisions(folder))
        _count_across(axes)
        return _svg(axes)


def _draw_curve(axes: Axes, history: History) -> None:
    """The line follows the anchors, which have played the most games. Other models are dots."""
    anchors = {*history.anchors, history.ratings[-1].generation}
    curve = [each for each in history.ratings if each.generation in anchors or not history.anchors]
    curve = evenly(curve, _MOST_POINTS)
    generations = [point.generation for point in curve]
    low, high = [point.low for point in curve], [point.high for point in curve]
    axes.fill_between(generations, low, high, color=_BLUE, alpha=0.15, linewidth=0)
    dots = evenly(history.ratings, _MOST_POINTS)
    across, upwards = [dot.generation for dot in dots], [dot.elo for dot in dots]
    axes.scatter(across, upwards, 5, color=_BLUE, alpha=0.4, linewidth=0)
    _line(axes, generations, [point.elo for point in curve], _BLUE)
    if history.zero:
        axes.axhline(0, color=_FAINT, linewidth=0.8)


def _draw_doublings(axes: Axes, doublings: Sequence[Doubling]) -> None:
    """A young run's gains would dwarf those that matter, so arrows stand for them."""
    top = max(_HIGHEST_GAIN, 1.1 * doublings[-1].high)
    shown = [each for each in doublings if each.elo <= top]
    across, low = [each.generation for each in shown], [each.low for each in shown]
    axes.vlines(across, low, [each.high for each in shown], color=_BLUE, alpha=0.5, linewidth=1)
    axes.scatter(across, [each.elo for each in shown], 14, color=_BLUE, linewidth=0)
    above = [each.generation for each in doublings if each.elo > top]
    axes.scatter(above, [top] * len(above), 16, _BLUE, marker="^", linewidth=0, clip_on=False)
    axes.axhline(0, color=_FAINT, linewidth=0.8)
    axes.set_ylim(max(-top, min(0, *low)) - top / 20, top)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))


def _mark_decisions(panels: Sequence[Axes], decisions: Sequence[Decision]) -> None:
    for decision in decisions:
        for panel in panels:
            panel.axvline(decision.generation, color=_ORANGE, linewidth=1, linestyle="--")
        panels[0].annotate(
            decision.deed,
            (decision.generation, 0),
            (-2, 4),
            xycoords=("data", "axes fraction"),
            textcoords="offset points",
            color=_ORANGE,
            rotation=90,
            horizontalalignment="right",
            bbox={"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 0.5},
        )


def loss_chart(history: Sequence[PublishedModel], head: Literal["policy", "value"]) -> str:
    """One head's training and held-out loss by step, as SVG. Empty with no data."""
    models = evenly([model for model in history if model.training], _MOST_POINTS)
    training = {model.step: getattr(model.training, head) for model in models}
    held_out = {model.step: getattr(model.held_out, head) for model in models if model.held_out}
    return _curves_by_step("loss", training=training, held_out=held_out)


def accuracy_chart(history: Sequence[PublishedModel]) -> str:
    """Accuracy on the test file by step, as SVG. Empty with no data."""
    tests = evenly([(model.step, model.test) for model in history if model.test], _MOST_POINTS)
    policy = {step: 100 * n for step, test in tests if (n := test.policy_accuracy) is not None}
    value = {step: 100 * n for step, test in tests if (n := test.value_accuracy) is not None}
    return _curves_by_step("accuracy, %", policy=policy, value=value)


def _curves_by_step(upwards: str, **curves: dict[int, float]) -> str:
    """Two curves, each named by its keyword. Empty if neither has a point."""
    if not any(curves.values()):
        return ""
    with _axes(MEDIUM, "step", upwards) as axes:
        for (name, curve), colour in zip(curves.items(), (_BLUE, _ORANGE), strict=True):
            if curve:
                _line(axes, list(curve), list(curve.values()), colour, name)
        axes.legend(frameon=False)
        _count_across(axes)
        return _svg(axes)


def throughput_chart(throughput: Throughput) -> str:
    """All workers' positions a second over the run, as SVG. Empty with no data."""
    if not throughput.workers:
        return ""
    edges = np.cumsum([0, *throughput.seconds])
    unit, length = ("hours", 3600) if edges[-1] > 7200 else ("minutes", 60)
    rates = np.sum([throughput.others, *throughput.workers.values()], axis=0) / throughput.seconds
    with _axes(MEDIUM, f"{unit} of running", "positions/s") as axes:
        axes.stairs(rates, edges / length, fill=True, color=_BLUE, alpha=0.15)
        axes.stairs(rates, edges / length, baseline=None, color=_BLUE, linewidth=1.4)
        axes.set_xlim(0, edges[-1] / length)
        axes.set_ylim(0, max(1, 1.1 * rates.max()))
        _count_upwards(axes)
        return _svg(axes)


def length_chart(lengths: Sequence[int]) -> str:
    """A histogram of games' plies, as SVG. Empty with no data."""
    if not lengths:
        return ""
    # An even width, or wins for Black and for White, which alternate, would draw a comb.
    width = 2 * (max(lengths) // (2 * _MOST_BINS) + 1)
    bins = (np.arange(0, max(lengths) + 2 * width, width) - 0.5).tolist()
    with _axes(MEDIUM, "plies", "games") as axes:
        axes.hist(lengths, bins=bins, color=_BLUE, rwidth=0.88)
        _count_across(axes)
        _count_upwards(axes)
        return _svg(axes)


def spread_chart(
    numbers: NDArray[np.int64], counts: NDArray[np.int64], across: str, things: str, size: Size
) -> str:
    """How often each of some rising whole numbers occurs, as SVG. Empty unless there are two.

    Those far from the rest are gathered in an orange bar at that end, if they are enough to see.
    """
    if len(numbers) < 2:
        return ""
    shares = counts / counts.sum()
    low, high = numbers[np.searchsorted(shares.cumsum(), [_TAIL, 1 - _TAIL])].tolist()
    margin = max((high - low) // 8, 10)
    low, high = max(low - margin, int(numbers[0])), min(high + margin, int(numbers[-1]))
    width = next(each for each in _BIN_WIDTHS if high - low < 1.5 * _MOST_BINS * each)
    edge = 1 if low > 0 else -(width // 2)  # bars begin at 1, or one has 0 in its middle
    first, last = (low - edge) // width - 1, (high - edge) // width + 1
    bars = ((numbers - edge) // width).clip(first, last) - first
    heights = np.bincount(bars, shares, last - first + 1)
    middles = edge + np.arange(first, last + 1) * width + (width - 1) / 2
    with _axes(size, across, f"share of {things}") as axes:
        axes.bar(middles[1:-1], heights[1:-1], 0.88 * width, color=_BLUE)
        if ends := [end for end in (0, -1) if heights[end] > heights.max() / 200]:
            axes.bar(middles[ends], heights[ends], 0.88 * width, color=_ORANGE, label="all beyond")
            axes.legend(frameon=False)
        _count_across(axes)
        _share_upwards(axes)
        return _svg(axes)


def scale_chart(table: ScoreTable, fitted: float | None, read_at: Sequence[float]) -> str:
    """The points won at each score, beside what each scale promises, as SVG. Empty with no data."""
    if not table.positions.any():
        return ""
    steps = np.rint(table.scores / _SCORE_STEP).astype(np.int64)
    columns = table.positions, table.positions * table.scores, table.points
    positions, scores, points = (np.bincount(steps - steps[0], each) for each in columns)
    met = positions > 0
    with _axes(MEDIUM, "score", "points won by the side to move") as axes:
        areas = 4 + 40 * np.sqrt(positions[met] / positions.max())
        means = scores[met] / positions[met], points[met] / positions[met]
        axes.scatter(*means, areas, color=_BLUE, linewidth=0, label="results", clip_on=False)
        curves = [(fitted, "fits", _BLUE, "-")] if fitted else []
        for scale, style in zip(read_at, ("--", ":", "-."), strict=False):
            curves.append((scale, "read at", _ORANGE, style))
        across = table.scores[:: _SCORE_STEP // 4]
        for scale, name, colour, style in curves:
            label = f"{name} {scale:,.0f}"
            axes.plot(across, to_values(across, scale), style, color=colour, lw=1.2, label=label)
        axes.legend(frameon=False, loc="upper left")
        axes.set_ylim(0, 1)
        _count_across(axes)
        _share_upwards(axes)
        return _svg(axes)


@contextmanager
def _axes(size: Size, across: str, upwards: str) -> Iterator[Axes]:
    with matplotlib.rc_context():
        matplotlib.rcdefaults()  # a user's matplotlibrc might ask for TeX
        matplotlib.rc("text", parse_math=False, color=_FAINT)
        matplotlib.rc("font", size=9)
        matplotlib.rcParams["font.sans-serif"] = ["DejaVu Sans"]
        matplotlib.rc("svg", fonttype="none", hashsalt="kifumill")
        axes = Figure(figsize=size, layout="constrained").add_subplot(axisbelow=True)
        _dress(axes, across, upwards)
        yield axes


def _panel_below(axes: Axes, upwards: str) -> Axes:
    """A lower panel in the same figure, which takes over the labels of the shared axis."""
    figure = axes.figure
    grid = figure.add_gridspec(2, height_ratios=(3, 2))
    axes.set_subplotspec(grid[0])
    panel = figure.add_subplot(grid[1], sharex=axes, axisbelow=True)
    _dress(panel, axes.get_xlabel(), upwards)
    axes.label_outer()
    return panel


def _dress(axes: Axes, across: str, upwards: str) -> None:
    axes.set_xlabel(across, color=_FAINT)
    axes.set_ylabel(upwards, color=_FAINT)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(_FAINT)
    axes.tick_params(colors=_FAINT, left=False)
    axes.grid(axis="y", color=_RULE)


def _line(axes: Axes, x: Sequence[int], y: Sequence[float], colour: str, name: str = "") -> None:
    marker = "o" if len(x) <= _MARKED_POINTS else ""
    axes.plot(x, y, color=colour, marker=marker, markersize=3.5, label=name.replace("_", " "))


def _count_across(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(_brief_count)


def _count_upwards(axes: Axes) -> None:
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(_brief_count)


def _share_upwards(axes: Axes) -> None:
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda share, _position: f"{100 * share:g}%")


def _brief_count(count: float, _position: float) -> str:
    for suffix, unit in (("M", 1e6), ("k", 1e3)):
        if abs(count) >= unit:
            return f"{count / unit:g}{suffix}"
    return f"{count:g}"


def _svg(axes: Axes) -> str:
    figure, text = axes.get_figure(root=True), io.StringIO()
    assert figure is not None
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
    )
    svg = text.getvalue()
    return svg[svg.index("<svg") :]
