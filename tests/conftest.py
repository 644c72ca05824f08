import gc
import os

import pytest

# Tests run many processes at once, and the idle threads of NumPy and PyTorch spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing makes many objects and little garbage, so the collector waits until it is over."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """A learner collects garbage at each start, and need not walk the libraries' objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def no_spools_in_the_real_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def few_health_samples(monkeypatch):
    """In the tests' small minibatches, the usual number takes most of a learner's time."""
    monkeypatch.setattr("trainer.learner.validation._HEALTH_SAMPLES", 32)
