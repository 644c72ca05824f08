import math

import pytest

from generator.matches import engines
from generator.matches.opponent_choice import allowed_opponents, own_opponents
from generator.matches.usi_client import EngineSpec, ScoreNotes
from kifumill_core.config import Config
from kifumill_core.config.play import SelfPlaySettings
from kifumill_core.config.worker import WorkerSettings
from kifumill_core.system.errors import KifumillError


@pytest.fixture(autouse=True)
def ladder_is_installed(monkeypatch):
    monkeypatch.setattr(engines, "_installed", lambda spec: spec)


def test_a_pool_is_parted_by_semicolons_and_a_rung_takes_no_orders():
    settings = SelfPlaySettings(
        opponent="gps-1; usi:'./my;engine' -x ;", opponent_go="nodes 5", opponent_options="A=1; B=2"
    )
    assert list(own_opponents(settings).values()) == [
        engines.LADDER["gps-1"],
        EngineSpec(("./my;engine", "-x"), "nodes 5", {"A": "1", "B": "2"}),
    ]
    assert own_opponents(SelfPlaySettings(opponent="gps-1", opponent_share=0)) == {}


@pytest.mark.parametrize("name", ["gps1", "./engine", "usi:", "usi:'open"])
def test_a_mistake_names_the_setting(name):
    with pytest.raises(KifumillError, match=r"^selfplay\.opponent: "):
        own_opponents(SelfPlaySettings(opponent=name))


@pytest.mark.parametrize(
    ("asked", "is_allowed"),
    [
        ({"opponent": "usi:./engine"}, True),
        ({"opponent": "usi:./other"}, False),
        ({"opponent": "usi:./engine --more"}, False),
        ({"opponent": "usi:./engine", "opponent_options": "LogFile=a.txt"}, False),
        ({"opponent": "usi:./engine", "opponent_go": "nodes 1"}, False),
        ({"opponent": "gps-99"}, False),
    ],
)
def test_a_worker_runs_only_what_its_own_config_names(asked, is_allowed):
    own = Config(selfplay=SelfPlaySettings(opponent="usi:./engine", opponent_share=0))
    allowed, refusal = allowed_opponents(SelfPlaySettings(**asked), own)
    assert bool(allowed) == is_allowed == (not refusal)


def test_the_ladder_is_allowed_as_it_stands_unless_the_worker_says_no():
    asked = SelfPlaySettings(opponent="usi:./other; gps-1", opponent_options="LogFile=a.txt")
    allowed, refusal = allowed_opponents(asked, Config())
    assert allowed == {"gps-1": engines.LADDER["gps-1"]}
    assert "does not allow the opponent 'usi:./other'" in refusal
    assert allowed_opponents(asked, Config(worker=WorkerSettings(allow_ladder=False)))[0] == {}


@pytest.mark.parametrize(
    ("lines", "score"),
    [
        (["score cp 5 pv 2g2f", "depth 2 score cp -40 lowerbound pv 7g7f 3c3d", "nodes 9"], -40),
        (["score cp +7", "string score cp 900"], 7),
        (["multipv 1 score cp 50 pv 2g2f", "multipv 2 score cp 20 pv 7g7f"], 20),
        (["multipv 1 score cp 50 pv 2g2f", "multipv 12 score cp 20 pv 1g1f"], 50),
        (["score mate 3 pv 7g7f"], 30000),
        (["score mate +"], 30000),
        (["score mate -2 pv 7g7f"], -30000),
        (["score cp", "depth 1"], math.nan),
    ],
)
def test_the_score_is_the_latest_for_the_move_played(lines, score):
    notes = ScoreNotes()
    for line in lines:
        notes.read(f"info {line}")
    assert notes.score_of("7g7f") == pytest.approx(score, nan_ok=True)
