"""Gathers a run's figures, charts and games into one page.

Everything reaches the page through Jinja's escaping, bar our own style, script and charts, and
the charts are given no names.
"""

import base64
import hashlib
import statistics
import time
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from kifumill.monitor.overview import read_overview
from kifumill.monitor.sampling import recent_games, spread_games
from kifumill.report import charts
from kifumill.report.exhibits import ENDINGS, choose_exhibits
from kifumill.report.rendering import asset, check_page_name, templates, write_page
from kifumill.report.statistics import GameStatistics, Results, count_games
from kifumill.report.workers import worker_rows
from kifumill_core.config import Config
from kifumill_core.config.schema import as_toml
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_history import read_learner_history
from kifumill_core.run.models import model_sources
from kifumill_core.run.settings_history import Value, Values, config_values, unusual
from kifumill_core.run.throughput import Throughput, read_throughput
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import printable

SAMPLED_GAMES = 4000
_EXHIBIT_POOL = 100
_ELO_SIZE = (5.0, 4.2)
_LISTED = 8
_LISTED_CHANGES = 200
_SIGN = b'<p class="note">kifumill run, as of '
"""Every report has it. The default name is ours, so it replaces no page that lacks this."""


def write_report(run: RunFolder, path: Path) -> None:
    """Write the run's report to an HTML file, whole or not at all."""
    check_page_name(path, "--out")
    if path == run.path / "report.html" and path.exists() and _SIGN not in path.read_bytes():
        raise KifumillError(f"{path} is no report of kifumill's: name another file with --out")
    write_page(path, render_report(run), "--out")


def render_report(run: RunFolder, sampled_games: int = SAMPLED_GAMES) -> str:
    """The report's HTML. Its statistics come from `sampled_games` spread over the run."""
    counts = count_games(spread_games(run, sampled_games))
    overview, throughput = read_overview(run), read_throughput(run)
    script = asset("board.js")
    return _template().render(
        name=printable(run.path.resolve().name),
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        overview=overview,
        warnings=[printable(alarm.message) for alarm in overview.warnings],
        charts=_charts(run, throughput, counts),
        workers=worker_rows(throughput),
        counts=counts,
        median_plies=statistics.median_low(counts.lengths or [0]),
        endings=[(ENDINGS[ending], results) for ending, results in _commonest(counts.endings)],
        openings=_commonest(counts.openings),
        listed=_LISTED,
        settings=_setting_rows(overview.settings),
        changes=overview.setting_changes[::-1][:_LISTED_CHANGES],
        sources=list(model_sources(run).items())[::-1][:_LISTED_CHANGES],
        exhibits=choose_exhibits(recent_games(run, _EXHIBIT_POOL), counts.first_game),
        style=Markup(asset("page.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _charts(run: RunFolder, throughput: Throughput, counts: GameStatistics) -> dict[str, Markup]:
    history = read_learner_history(run)
    drawn = {
        "elo": charts.elo_chart(run, _ELO_SIZE),
        "policy": charts.loss_chart(history, "policy"),
        "value": charts.loss_chart(history, "value"),
        "accuracy": charts.accuracy_chart(history),
        "throughput": charts.throughput_chart(throughput),
        "lengths": charts.length_chart(counts.lengths),
    }
    return {name: Markup(svg) for name, svg in drawn.items()}


def _setting_rows(values: Values) -> list[tuple[str, Value, Value | None]]:
    """Each key with its value, and its default where that differs. Those come first."""
    chosen, defaults = unusual(values), config_values(Config())
    rows = [(key, value, defaults.get(key)) for key, value in chosen.items()]
    return rows + [(key, value, None) for key, value in values.items() if key not in chosen]


def _commonest(tally: dict[Any, Results]) -> list[tuple[Any, Results]]:
    return sorted(tally.items(), key=lambda entry: -entry[1].games)[:_LISTED]


def _template() -> jinja2.Template:
    environment = templates()
    environment.filters.update(toml=lambda value: printable(as_toml(value)))
    return environment.get_template("page.html")
