from contextlib import ExitStack
from itertools import count

import pytest

from scripts.checks.harness import Command


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def kifumill(tmp_path):
    """Starts `kifumill ARGUMENTS` in the test's folder. Nothing outlives the test."""
    numbers = count()
    with ExitStack() as stack:

        def start(*arguments):
            log, state = tmp_path / f"command-{next(numbers)}.log", str(tmp_path / "state")
            return stack.enter_context(Command(log, *arguments, XDG_STATE_HOME=state))

        yield start
