import threading

import pytest
from msgspec.structs import replace

from generator.evaluators.standin import StandIn
from generator.matches.model_match import model_games, play_match
from generator.matches.model_player import ModelPlayer
from generator.matches.openings import draw_openings
from generator.matches.referee import NoMove, Reply, referee
from kifumill.arena.sides import RandomPlayer
from kifumill_core.config.loading import load_config
from kifumill_core.formats.books.openings import parse_position
from kifumill_core.records.game import Opening
from kifumill_core.shogi.notation import START_SFEN, move_from_usi
from kifumill_core.system.errors import KifumillError
from tests.games import assert_legal

CONFIG = load_config(None, ["search.simulations=8", "selfplay.max_plies=60", "worker.cache_mb=0"])
DECLARABLE = "RBGGSS+N+N+L/RBK6/9/9/9/9/9/9/7k1 b 2P 1"


class Repeats:
    def __init__(self, move):
        self.move = move

    def play(self, queue):
        while game := queue.take():
            queue.replies.put(Reply(game, self.move))


def run(a, b, openings, max_plies=320):
    games = 2 * len(openings)
    played = referee([[a], [b]], openings, games=games, at_once=games, max_plies=max_plies, seed=1)
    return sorted(played, key=lambda each: each.number)


def courses(a, b, config=CONFIG, seed=1):
    played = model_games(a, b, config, 8, seed, lambda: True)
    return {each.number: each.game.moves for each in played}


def test_equal_models_play_each_opening_alike_whatever_noise_self_play_has():
    for algorithm in ("gumbel", "puct"):
        noisy = [f"search.algorithm={algorithm}", "search.full_search_share=0.5"]
        config = load_config(None, [*noisy, "search.simulations=12", "selfplay.max_plies=30"])
        games = courses(StandIn(), StandIn(), config)
        assert all(games[number] == games[number + 1] for number in range(0, 8, 2))
        assert len({tuple(moves) for moves in games.values()}) == 4


def test_a_pair_shares_its_opening_and_a_seed_repeats_the_match():
    games = courses(StandIn(1), StandIn(2))
    assert games[0][:4] == games[1][:4] != games[2][:4]
    assert games[0] != games[1]
    assert games == courses(StandIn(1), StandIn(2)) != courses(StandIn(1), StandIn(2), seed=2)


@pytest.mark.slow
def test_swapping_the_sides_mirrors_the_score():
    config = load_config(None, ["search.simulations=4"])
    score = play_match(StandIn(1), StandIn(2), config, 12, 3)
    assert score != 0.5
    assert play_match(StandIn(2), StandIn(1), config, 12, 3) == pytest.approx(1 - score)


@pytest.mark.slow
def test_search_beats_a_random_mover_in_legal_games():
    config = load_config(None, ["search.simulations=32"])
    played = run(ModelPlayer(StandIn(), config, 12), RandomPlayer(), draw_openings(12, 1, 320))
    assert [each.a_plays for each in played] == ["black", "white"] * 6
    assert sum(each.score for each in played) > 8
    for each in played:
        assert_legal(each.game)


@pytest.mark.slow
def test_a_game_that_takes_over_a_slot_is_searched_with_its_own_history():
    games = [
        courses(StandIn(1), StandIn(2), replace(CONFIG, worker=replace(CONFIG.worker, games=slots)))
        for slots in (1, 3, 8)
    ]
    assert games[0] == games[1] == games[2]


def test_a_model_that_returns_nan_ends_the_match_with_one_line():
    class Diverged(StandIn):
        def evaluate(self, leaves, rows):
            leaves.values[:rows] = float("nan")

    with pytest.raises(KifumillError, match="the model returns NaN"):
        play_match(StandIn(), Diverged(), CONFIG, 4, 1)


def test_an_evaluators_error_reaches_the_caller():
    class Broken(StandIn):
        def evaluate(self, leaves, rows):
            raise MemoryError

    with pytest.raises(MemoryError):
        play_match(StandIn(), Broken(), CONFIG, 4, 1)


def test_a_stopped_match_is_not_won():
    stop = threading.Event()
    stop.set()
    assert play_match(StandIn(), StandIn(), CONFIG, 4, 1, stop) == 0


@pytest.mark.parametrize(
    ("move", "ending", "foul"),
    [(NoMove.RESIGNS, "resign", False), (move_from_usi("5e5d"), "unknown", True)],
)
def test_resigning_and_illegal_moves_lose(move, ending, foul):
    played = run(Repeats(move), RandomPlayer(), [Opening(START_SFEN)])
    assert [(each.score, each.game.ending, each.foul) for each in played] == [(0, ending, foul)] * 2


def test_the_referee_declares_for_a_side_that_may():
    played = run(Repeats(NoMove.RESIGNS), Repeats(NoMove.RESIGNS), [Opening(DECLARABLE)])
    assert [(each.game.ending, each.score) for each in played] == [
        ("declaration", 1),
        ("declaration", 0),
    ]


@pytest.mark.parametrize(("hands", "winner"), [("9P2n2l3p", "white"), ("10P2n2l2p", "black")])
def test_a_player_may_declare_by_the_rule_for_handicaps(hands, winner):
    opening = Opening(f"8K/9/9/9/9/9/+p+p+p+p+p4/ggss+p4/k8 w RB2G2S2N2L{hands} 1")
    for played in run(Repeats(NoMove.DECLARES), Repeats(NoMove.DECLARES), [opening]):
        assert (played.game.winner, played.foul) == (winner, winner == "black")


def test_openings_differ_and_a_book_is_used_up_before_it_repeats():
    assert len(set(draw_openings(40, 1, 320, random_plies=1))) == 20
    book = [parse_position(f"startpos moves {file}g{file}f") for file in range(1, 6)]
    assert set(draw_openings(10, 1, 320, book)) == set(book)
