"""The page of `kifumill inspect --html`. Files' names reach it only through Jinja's escaping."""

from collections.abc import Sequence
from pathlib import Path

from markupsafe import Markup

from kifumill.data.inspect import wording
from kifumill.data.inspect.job import Inspection
from kifumill.report import charts
from kifumill.report.rendering import asset, templates, write_page
from kifumill_core.system.text import as_text, printable


def write_inspection(
    path: Path, files: Sequence[Path], inspection: Inspection, drawings: Sequence[str] = ()
) -> None:
    """`files` are as the user named them. `drawings` are the texts of single records."""
    summary, others = inspection.summary, len(files) - 1
    name = printable(as_text(files[0].resolve().name if files[0].is_dir() else files[0].name))
    template = templates().get_template("inspection.html")
    page = template.render(
        name=f"{name} and {others:,} more" if others else name,
        summary=summary,
        wording=wording,
        charts=_charts(inspection),
        drawings=drawings,
        style=Markup(asset("page.css")),
    )
    write_page(path, page, "--html")


def _charts(inspection: Inspection) -> dict[str, Markup]:
    tally, scale = inspection.tally, inspection.summary.score_scale
    size = charts.SMALL if inspection.summary.games else charts.MEDIUM  # three in a row, or two
    spreads = {
        "scores": (tally.scores, "score", "positions", charts.MEDIUM),
        "move_numbers": (tally.move_numbers, "move number", "positions", size),
        "policy_sizes": (tally.policy_sizes, "moves with visits", "positions", size),
        "lengths": (tally.game_lengths, "plies", "games", size),
    }
    drawn = {"scale": charts.scale_chart(tally.score_table, scale.fitted, scale.read_at)}
    for name, (histogram, across, things, inches) in spreads.items():
        drawn[name] = charts.spread_chart(*histogram.occurring(), across, things, inches)
    return {name: Markup(svg) for name, svg in drawn.items()}
