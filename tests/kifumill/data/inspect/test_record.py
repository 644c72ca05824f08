"""`--record` draws the record that messages name, and `--html` writes a page."""

import json
import re

import cshogi
import pytest

from kifumill.data.inspect.record import find_record
from kifumill_core.formats.imported import NO_POSITION
from tests.cases import CASES
from tests.kifumill.data.examples import hcpe, hcpe3
from tests.kifumill.data.inspect.examples import content, games, psv_records, written
from tests.kifumill.report.test_page import Page
from tests.kifumill_core.formats.packing import packed

DRAWING = """\
x.hcpe, record 2

  White holds: r2 b g4 s4 n4 l4 p14
  9  8  7  6  5  4  3  2  1
  .  .  .  .  .  .  .  k  .   a
  .  .  .  .  .  .  . +P  .   b
  .  .  .  .  .  .  .  .  .   c
  .  .  .  .  .  .  .  .  .   d
  .  .  .  .  .  .  .  .  .   e
  .  .  .  .  .  .  .  .  .   f
  .  .  .  .  .  .  .  .  .   g
  .  .  .  .  .  .  .  .  .   h
  K  .  .  .  .  .  .  .  .   i
  Black holds: B P3

SFEN          7k1/7+P1/9/9/9/9/9/9/K8 w B3P2rb4g4s4n4l14p 1
To move       White, in check
Move          2a2b
Score         -756 for the side to move: a chance of 26.9% at a scale of 756.09
Result        White won
"""


def test_a_position_is_drawn_with_its_fields(inspect, tmp_path):
    second = hcpe("2a2b", -756, 2, "7k1/7+P1/9/9/9/9/9/9/K8 w B3P2rb4g4s4n4l14p 1")
    written(tmp_path / "x.hcpe", hcpe("7g7f") + second)
    status, out, _ = inspect("x.hcpe", "--record", 2)
    assert status == 0 and out.startswith(DRAWING) and second[:32].hex() in out


@pytest.mark.parametrize("extension", [".psv", ".hcpe", ".hcp", ".hcpe3", ".pack", ".csa"])
def test_every_format_gives_the_same_position(tmp_path, extension):
    written(
        tmp_path / "set.zip", packed(".zip", {"a.psv": b"", f"b{extension}": content(extension)})
    )
    game, is_game = games()[2], extension in (".hcpe3", ".pack", ".csa")
    place = (3, 8) if is_game else (len(games()[0]) + len(games()[1]) + 8, 1)
    record, board = find_record(tmp_path / "set.zip" / f"b{extension}", *place), cshogi.Board()
    for move in game.moves[:7]:
        board.push_usi(move)
    assert record.sfen.split()[:3] == board.sfen().split()[:3] and not record.faults
    if extension != ".hcp":
        assert (record.move, record.result) == (game.moves[7], game.winner or "draw")
    if extension not in (".hcp", ".pack"):
        assert record.value == pytest.approx(game.search_values[7], abs=1e-3)
    if extension == ".hcpe3":
        assert record.policy == pytest.approx(game.policy(7), abs=1e-4)


def test_a_bad_record_is_shown_with_its_fault(inspect, tmp_path):
    path = written(tmp_path / "x.hcpe", hcpe("7g7f") + hcpe("7g7e") + bytes(38))
    assert "7g7e, is illegal" in find_record(path, 2).faults[0]
    assert (find_record(path, 3).sfen, find_record(path, 3).faults) == (None, [NO_POSITION])
    written(tmp_path / "x.hcpe3", hcpe3(("7g7f", {}), ("3c3e", {}), ("2g2f", {})))
    record = json.loads(inspect("x.hcpe3", "--record", 1, "--move", 2, "--json")[1])
    assert (record["move"], record["faults"]) == ("3c3e", ["move 2, 3c3e, is illegal"])
    assert "give a --move from 1 to 2" in inspect("x.hcpe3", "--record", 1, "--move", 3)[2]


def test_a_second_score_is_not_shown_as_a_move():
    record = find_record(CASES / "dual_label.psv", 2)
    assert (record.score, record.second_score, record.move, record.faults) == (-41, -113, None, [])


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("x.psv --record 6", "give a --record from 1 to 5"),
        ("x.psv --record 1 --move 2", "leave out --move"),
        ("x.psv --move 2", "give its number with --record"),
        ("x.psv --html x.psv", "ends in .html"),
        ("y.psv", "check the path"),
        ("x.psv/y.psv --record 1", "check the name"),
    ],
)
def test_a_mistake_gets_one_line(inspect, tmp_path, arguments, advice):
    path = written(tmp_path / "x.psv", psv_records(5))
    status, out, errors = inspect(*arguments.split())
    assert (status, out, errors.count("\n")) == (2, "", 1) and advice in errors
    assert path.read_bytes() == psv_records(5).tobytes()


@pytest.mark.slow
def test_the_page_stands_alone_and_shows_names_as_text(inspect, tmp_path):
    name = "<img src=x>\x1b[31m.hcpe3"
    written(tmp_path / name, content(".hcpe3")[:-1])
    status, out, _ = inspect(name, "--html", "out/x.html", "--record", 2)
    page = Page((tmp_path / "out" / "x.html").read_text())
    tags = [tag for tag, _ in page.tags]
    assert (status, tags.count("svg"), "img" in tags, "script" in tags) == (0, 5, False, False)
    links = [v for _, tag in page.tags for k, v in tag.items() if k.endswith(("src", "href"))]
    assert all(link.startswith("#") for link in links)
    assert f"<img src=x>?[31m.hcpe3, record {len(games())}: the file is truncated" in page.text
    assert out.strip() in page.text and "\x1b" not in out + page.text + inspect(name)[1]
    assert re.search(rf"Positions\s*{sum(map(len, games()[:-1])):,}", page.text)
