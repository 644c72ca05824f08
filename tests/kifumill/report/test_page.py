import os
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import cshogi
import pytest

from kifumill.report.charts import elo_chart
from kifumill.report.exhibits import choose_exhibits
from kifumill.report.page import render_report, write_report
from kifumill.report.statistics import Line, Results, count_games
from kifumill.report.workers import worker_rows
from kifumill_core.config.loading import load_config
from kifumill_core.network.onnx.trial import Source
from kifumill_core.records.game import unsearched_game
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import publish_model
from kifumill_core.run.settings_history import remember_settings
from kifumill_core.run.throughput import Throughput, write_throughput
from kifumill_core.shogi.notation import START_SFEN, move_from_usi
from kifumill_core.system.errors import KifumillError
from tests.games import random_game
from tests.watching import HOSTILE, contact, decide, publish, rate, serve, store

HANDICAP = "lnsgkgsnl/9/ppppppppp/9/9/9/PPPPPPPPP/1B5R1/LNSGKGSNL w - 1"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def run(tmp_path):
    return RunFolder.create(tmp_path / "<img src=y>$x^$")


def scripted(moves, winner=None, start=START_SFEN):
    game = unsearched_game("0" * 32, start, [move_from_usi(move) for move in moves.split()])
    return replace(game, winner=winner, has_result=winner is not None)


def test_an_empty_run_has_a_page_that_says_so(run):
    assert "The run holds no games" in Page(render_report(run)).text


def test_an_imported_position_has_a_page_without_openings(run):
    store(run, [scripted("7g7f")])
    text = Page(render_report(run)).text
    assert "all 1 games" in text and "No model has been rated" in text
    assert "Common openings" not in text


@pytest.mark.slow
def test_a_full_page_is_self_contained_and_its_names_stay_text(run):
    store(run, [replace(random_game(seed, 12), worker=HOSTILE) for seed in range(30)])
    serve(run, contact(HOSTILE, ago=99))
    rate(run, 0, 250)
    publish(run, 1)
    history = Throughput()
    history.add(10, {HOSTILE: 123})
    write_throughput(run, history)

    page = Page(render_report(run, sampled_games=10))
    names = [tag for tag, _ in page.tags]
    assert "img" not in names and names.count("script") == 2 and names.count("figcaption") == 5
    links = [v for _, tag in page.tags for k, v in tag.items() if k.endswith(("src", "href"))]
    assert all(link.startswith("#") for link in links)
    assert page.text.count(HOSTILE.replace("\x1b", "?")) == 2  # the warning, and the table
    assert run.path.name in page.text and "+200 to +300" in page.text
    assert "a sample of 10 of the run's 30 games" in page.text


def test_openings_are_counted_by_start_and_moves():
    line, other = "7g7f 3c3d 2g2f 8c8d", "3c3d 7g7f 8c8d 2g2f"
    games = [scripted(line, "black"), scripted(f"{line} 2f2e", "white"), scripted(line)]
    counts = count_games([*games, scripted(other, "black", HANDICAP)])
    assert counts.openings == {
        Line("", line): Results(games=3, black=1, white=1),
        Line(HANDICAP, other): Results(games=1, black=1),
    }
    assert counts.first_moves == {"7g7f": 3} and counts.lengths == [4, 5, 4, 4]


def test_chances_are_blacks_whoever_moves_first():
    game = random_game(1, 2, HANDICAP)
    (exhibit,) = choose_exhibits([game], game)
    white, black = game.search_values
    assert exhibit["chances"] == pytest.approx([1 - white, black], abs=1e-3)


def test_a_workers_rate_leaves_out_the_time_that_it_was_away():
    history = Throughput()
    history.add(10, {"a": 100})
    history.add(10, {"a": 300, "b": 50})
    rows = [row[:3] for row in worker_rows(history)]
    assert rows == [("a", 4000, 200), ("b", 500, 50)]


def test_the_elo_chart_stands_alone(run):
    rate(run, 0, 250, 400)
    root = ElementTree.fromstring(elo_chart(run))
    assert {"Elo", "model", "400"} <= {text.strip() for text in root.itertext()}


def test_the_chart_and_the_page_have_the_gains_and_each_decision(run):
    rate(run, 0, 250, gain=115)
    for action in ("grow", "cut_rate"):
        decide(run, action)
    texts = {text.strip() for text in ElementTree.fromstring(elo_chart(run)).itertext()}
    assert {"Elo for a doubling", "grown to 3x48", "rate cut to 40%"} <= texts
    page = render_report(run)
    assert "+80 to +150" in page and page.count("grown to 3x48") == 2


@pytest.mark.parametrize("out", ["run.json", "models", "run.json/page.html"])
def test_a_bad_place_for_the_page_is_refused(run, out):
    with pytest.raises(KifumillError, match="--out"):
        write_report(run, run.path / out)
    assert RunFolder.open(run.path) == run


def pieces(html):
    """In SFEN's letters, with a dot for an empty square."""
    kanji = dict(zip("歩香桂銀角飛金玉", "PLNSBRGK", strict=True))
    kanji |= {name: f"+{letter}" for name, letter in zip("と杏圭全馬龍", "PLNSBR", strict=True)}
    cell = (
        r'"(?:square|held)[^"]*">(?:<div class="([^"]*)"[^>]*><span[^>]*>(.*?)</span></div>(\d*))?'
    )
    for classes, name, count in re.findall(cell, html):
        letter = kanji.get(name, name) or "."
        yield count + (letter.lower() if "down" in classes else letter)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_reaches_cshogis_position(run, tmp_path):
    game = random_game(3, 200, HANDICAP)
    store(run, [game])
    write_report(run, page := tmp_path / "report.html")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'browser'}"]
    address = f"{page.as_uri()}#game-1-move-{len(game)}"
    html = subprocess.run([*command, address], capture_output=True, check=True, timeout=300).stdout

    board = cshogi.Board(HANDICAP)
    for move in game.moves:
        board.push_usi(move)
    squares, _, hands, _ = board.sfen().split()
    assert "+" in squares and hands != "-"
    white, shown, black = re.split(r'id="(?:hand1|board|hand0|first)"', html.decode())[1:4]
    assert "".join(pieces(shown)) == re.sub(
        r"\d|/", lambda n: "." * int(n[0].strip("/") or 0), squares
    )
    assert "".join([*pieces(black), *pieces(white)]) == hands


def test_the_default_name_replaces_an_earlier_report_and_no_page_of_the_users(run):
    (page := run.path / "report.html").write_text("mine")
    with pytest.raises(KifumillError, match="no report of kifumill's"):
        write_report(run, page)
    assert page.rename(run.path / "mine.html").read_text() == "mine"
    write_report(run, page)
    earlier = page.stat().st_ino
    write_report(run, page)
    assert page.stat().st_ino != earlier


def test_the_page_has_the_settings_their_changes_and_each_models_file(run):
    remember_settings(run, load_config(None, ["learner.learning_rate=0.00123"]), "run", games=0)
    remember_settings(run, load_config(None, [f"selfplay.openings={HOSTILE}"]), "run", games=0)
    publish_model(run, b"model", "user", Source(HOSTILE, "ab" * 32))
    page = Page(render_report(run))
    assert re.search(r"learner.learning_rate\s+0.00123\s+0.008", page.text)
    assert "ab" * 32 in page.text and page.text.count("<img src=x") == 3
    assert "img" not in dict(page.tags) and "\x1b" not in page.text
