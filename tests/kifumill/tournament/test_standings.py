import numpy as np
import pytest

from kifumill.arena.elo import ELO_PER_LOGIT, estimate, estimate_pairs
from kifumill.ratings.fit import Meeting
from kifumill.tournament.standings import Standings


def simulate(elos, games, tournaments, seed=0):
    """How often the intervals hold each player's true Elo, and its true lead over the next."""
    rng, elos = np.random.default_rng(seed), np.array(elos, float)
    held_elo, held_lead = [], []

    def holds(interval, truth):
        above = interval.low is None or interval.low - 1e-6 <= truth
        return above and (interval.high is None or truth <= interval.high + 1e-6)

    for _ in range(tournaments):
        meetings = []
        for a, b in zip(*np.triu_indices(len(elos), 1), strict=True):
            wins = rng.random(games) < 1 / (1 + np.exp((elos[b] - elos[a]) / ELO_PER_LOGIT))
            found = estimate_pairs((game, game, float(win)) for game, win in enumerate(wins))
            meetings.append(Meeting(a, b, found.score, found.effective_games))
        standings = Standings(len(elos), meetings)
        for player, truth in enumerate(elos - elos[standings.zero].mean()):
            held_elo.append(holds(standings.elo(player), truth))
        for player, truth in enumerate(elos[:-1] - elos[1:]):
            held_lead.append(holds(standings.lead(player, [player + 1]), truth))
    return np.mean(held_elo), np.mean(held_lead)


def test_the_intervals_hold_the_truth_as_often_as_they_say():
    for share in simulate([300, 200, 100, 0], games=40, tournaments=150):
        assert 0.92 < share < 0.985


def test_consistent_scores_give_their_elo_about_the_mean():
    meetings = [Meeting(1, 0, 0.75, 4000), Meeting(1, 2, 0.25, 4000), Meeting(2, 0, 0.9, 4000)]
    standings = Standings(3, meetings)
    assert (standings.ranking, standings.zero) == ([2, 1, 0], [0, 1, 2])
    elos = [standings.elo(player).elo for player in range(3)]
    assert elos == pytest.approx([-190.85, 0, 190.85], abs=0.2)


def test_a_sweep_has_the_bound_that_arena_gives_it():
    swept = estimate([[1, 1]] * 10)
    standings = Standings(2, [Meeting(0, 1, 0.0, swept.effective_games)])
    bound = swept.elo(swept.score_interval()[0])
    assert standings.ranking == [1, 0]
    assert standings.lead(1, [0])[1:] == (pytest.approx(bound), None)
    assert standings.lead(0, [1])[1:] == (None, pytest.approx(-bound))


def test_a_player_that_lost_everything_does_not_blur_the_others():
    close = Meeting(1, 2, 0.6, 100)
    alone = Standings(3, [close])
    standings = Standings(3, [Meeting(0, 1, 0, 50), Meeting(2, 0, 1, 50), close])
    assert (standings.ranking, standings.zero) == ([1, 2, 0], [1, 2])
    assert standings.elo(1) == pytest.approx(alone.elo(1), abs=1)
    elo, low, high = standings.elo(0)
    assert low is None
    assert elo < high == pytest.approx(-ELO_PER_LOGIT * np.log(100 / 1.96**2), abs=10)


def test_only_linked_players_are_ranked_and_only_those_that_met_are_bounded():
    meetings = [Meeting(1, 2, 1, 10), Meeting(1, 3, 1, 10), Meeting(4, 5, 1, 10)]
    standings = Standings(6, meetings)
    assert standings.ranking == [1, 2, 3]
    assert standings.lead(2, [3]) == (pytest.approx(0, abs=1e-6), None, None)
