import json
from dataclasses import replace

import numpy as np
import pytest

from generator.selfplay.provenance import settings_text
from generator.selfplay.resignation import THRESHOLDS, Resignation, resignations
from generator.selfplay.starts import GameStarter
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.records.game import unsearched_game
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.system.errors import KifumillError
from tests.delivery import SAMPLES


def played_out(values, winner, sfen=START_SFEN):
    game = unsearched_game("0" * 32, sfen, [0] * len(values))
    return replace(game, search_values=np.float32(values), winner=winner, played_out=True)


def fair_game(rng):
    """Black's true chance takes a fair random walk, so a value of v is wrong v of the time."""
    chances = [0.5]
    while 0 < chances[-1] < 1:
        chances.append(round(chances[-1] + rng.choice([-0.05, 0.05]), 2))
    values = [c if ply % 2 == 0 else 1 - c for ply, c in enumerate(np.repeat(chances, 2))]
    return played_out(values, "black" if chances[-1] else "white")


def test_the_first_side_below_the_threshold_resigns_and_a_draw_makes_it_wrong():
    values, at = [np.nan, 0.155, 0.055, 0.9], list(THRESHOLDS).index
    resigned, wrong = resignations(played_out(values, "white"))
    assert [(resigned[at(t)], wrong[at(t)]) for t in (0.05, 0.1, 0.2)] == [(0, 0), (1, 0), (1, 1)]
    assert resignations(played_out(values, None))[1][at(0.1)]
    assert resignations(played_out(values, "white", START_SFEN.replace(" b ", " w ")))[1][at(0.1)]


@pytest.mark.slow
def test_the_tuned_threshold_keeps_false_resignations_under_the_limit():
    rng, tuner, counts = np.random.default_rng(0), Resignation(0.08), np.zeros(2)
    for _ in range(800):
        game = fair_game(rng)
        if tuner.threshold:
            counts += np.array(resignations(game))[:, list(THRESHOLDS).index(tuner.threshold)]
        tuner.learn(game)
    assert counts[0] > 700
    assert 0.02 < counts[1] / counts[0] < 0.08


def test_every_game_is_played_out_until_there_is_evidence_and_then_a_share():
    settings = SelfPlaySettings(false_resignations=0.05, played_out_share=0.25)
    starter = GameStarter(SearchSettings(), settings, "test", 0)
    assert all(starter.next_start().game.played_out for _ in range(20))
    for _ in range(40):
        starter.note_finished(played_out([0.01], "white"))
    starts = [starter.next_start() for _ in range(400)]
    assert {(start.game.played_out, start.resign_below) for start in starts} == {
        (True, 0),
        (False, 0.3),
    }
    assert 70 < sum(start.game.played_out for start in starts) < 130


def test_a_short_game_waits_for_the_long_ones_that_began_before_it():
    """Half the games are short and rightly resigned, and half are long and wrongly."""
    starter = GameStarter(SearchSettings(), SelfPlaySettings(false_resignations=0.05), "test", 0)
    begun = [starter.next_start().game for _ in range(200)]
    for games, winner in ((begun[::2], "white"), (begun[1::2], "black")):
        for game in games:
            starter.note_finished(replace(played_out([0.005], winner), id=game.id))
            assert starter.resignation.threshold == 0


@pytest.mark.parametrize(("gone", "threshold"), [(0, 0.3), (1, 0)])
def test_the_tuner_goes_on_after_a_restart_unless_a_game_it_awaits_is_gone(
    tmp_path, gone, threshold
):
    settings = SearchSettings(), SelfPlaySettings(false_resignations=0.05), "test"
    starter = GameStarter(*settings, 0)
    begun = [starter.next_start().game for _ in range(60)]
    for game in begun[2:]:
        starter.note_finished(replace(played_out([0.01], "white"), id=game.id))
    starter.resignation.save(tmp_path / "tuner")
    (tuner := Resignation(0)).load(tmp_path / "tuner")
    starter = GameStarter(*settings, 1, resumed=begun[gone:2], resignation=tuner)
    for game in begun[gone:2]:
        starter.note_finished(replace(played_out([0.01], "white"), id=game.id))
    tuner.save(tmp_path / "tuner")
    (tuner := Resignation(0.05)).load(tmp_path / "tuner")
    assert tuner.threshold == threshold
    never = SelfPlaySettings(false_resignations=0)
    assert (
        GameStarter(SearchSettings(), never, "test", 0, resignation=tuner).resignation.threshold
        == 0
    )


def test_the_sample_of_format_1_opens_whole_and_others_are_named(tmp_path, caplog):
    (tuner := Resignation(0.5)).load(SAMPLES / "resignation-1.json")
    tuner.save(path := tmp_path / "tuner")
    assert (tuner.threshold, path.read_bytes()) == (
        0.3,
        (SAMPLES / "resignation-1.json").read_bytes(),
    )
    path.write_text('{"format": 2}')
    with pytest.raises(KifumillError, match="upgrade"):
        Resignation(0.5).load(path)
    path.write_text("{")
    Resignation(0.5).load(path)
    assert "is damaged" in caplog.text


def saved_game(search, selfplay):
    text = settings_text(search, selfplay, 0.07)
    return replace(played_out([0.5] * 3, None), settings=text, played_out=False, seed=5)


def test_a_resumed_game_keeps_the_threshold_and_the_opening_of_its_record():
    search, selfplay = SearchSettings(), SelfPlaySettings(random_plies=6)
    game = saved_game(search, selfplay)
    start = GameStarter(search, selfplay, "test", 0, resumed=[game]).next_start()
    assert (start.game.settings, start.resign_below, start.opening_plies) == (
        game.settings,
        0.07,
        8,
    )
    changed = SelfPlaySettings(random_plies=0)
    assert GameStarter(search, changed, "test", 0, resumed=[game]).next_start()[1:3] == (0.07, 8)


def test_a_game_that_spans_changes_says_which_and_from_where():
    first = SearchSettings(), SelfPlaySettings()
    second = SearchSettings(algorithm="puct"), SelfPlaySettings(false_resignations=0)
    game = saved_game(*first)
    for settings in (second, second, first):
        game, threshold, *_ = GameStarter(*settings, "test", 0, resumed=[game]).next_start()
        assert threshold == 0
    record = json.loads(game.settings)
    assert record.pop("changes") == [
        {
            "ply": 3,
            "search": {"algorithm": "puct"},
            "selfplay": {"false_resignations": 0},
            "resign_below": 0,
        },
        {"ply": 3, "search": {"algorithm": "gumbel"}, "selfplay": {"false_resignations": 0.04}},
    ]
    assert record == json.loads(saved_game(*first).settings)
