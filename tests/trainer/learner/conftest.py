import hashlib

import pytest

from kifumill_core.network.onnx.trial import Source


@pytest.fixture
def quick_learner(monkeypatch, few_health_samples):
    """It reads sound models with no child process, takes no trial step, and checks few samples."""

    def read(path):
        model = path.read_bytes()
        return model, Source(path.name, hashlib.sha256(model).hexdigest())

    monkeypatch.setattr("trainer.learner.running.lead_trial", lambda *_: None)
    monkeypatch.setattr("kifumill_core.run.models.read_user_model", read)
    for module in ("adoption", "beginning", "inbox"):
        monkeypatch.setattr(f"trainer.learner.{module}.read_user_model", read)
