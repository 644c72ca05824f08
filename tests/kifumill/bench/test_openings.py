import pytest

from kifumill.bench import openings
from kifumill_core.formats.books.openings import OpeningBook
from kifumill_core.store.reader import read_games


@pytest.mark.slow
def test_the_benchmark_plays_first_moves_from_a_file_of_the_size_asked_for(tmp_path):
    path = openings._write_roots(tmp_path / "x.hcp", 200_001)
    assert len(OpeningBook(path)) == 200_001
    _, megabytes = openings._first_moves(path, tmp_path / "run", "random")
    games = list(read_games(tmp_path / "run"))
    assert [len(game) for game in games] == [1] * openings.GAMES
    assert len({game.start_sfen for game in games}) > openings.GAMES // 2
    assert megabytes > 50
