import pytest

from kifumill.data.book import job
from tests.kifumill.data.book.examples import stand_in_devices


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Books grow in `tmp_path`, by the stand-in network. A model is only told by its bytes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(job, "open_devices", stand_in_devices)
    monkeypatch.setattr(job, "read_model_to_play", lambda path: (path.read_bytes(), None))
    monkeypatch.setattr(job, "compile_ahead", lambda parts: None)
