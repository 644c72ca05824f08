import pytest

from kifumill.data.relabel import planning


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(planning, "PIECE_EVALUATIONS", 64)
    monkeypatch.setattr(planning, "LEAST_PIECE_RECORDS", 64)
