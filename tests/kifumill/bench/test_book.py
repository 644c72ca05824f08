import pytest

from generator.labelling.labeller import labelling_config
from kifumill.bench.book import bench_growth, bench_writing
from tests.models import foreign_model


def test_the_made_up_book_has_the_size_asked_for_and_transpositions():
    speed = bench_writing(600)
    assert speed.positions == 600 and speed.moves > 7 * 600 and speed.transpositions > 30


@pytest.mark.slow
def test_a_book_grows_in_turns_with_self_play():
    config = labelling_config(None, ["search.simulations=4", "evaluator.precision=fp32"], -1)
    speed = bench_growth(config, foreign_model(0).SerializeToString(), 10)
    assert speed.positions == 10 and speed.evals_per_second > 0 < speed.self_play_evals_per_second
