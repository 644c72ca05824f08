"""A short run of `make fuzz`. `make test` runs it in its pass with bounds checks."""

import json
import os
import subprocess
import sys

import pytest

from tests.delivery import SCRIPTS


@pytest.mark.skipif(not os.environ.get("NUMBA_BOUNDSCHECK"), reason="it runs with bounds checks")
def test_fuzzed_readers_give_clean_errors_and_stay_within_their_arrays():
    command = [sys.executable, SCRIPTS / "fuzz.py", "--cases", "200"]
    outcomes = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert all(outcome["refused"] > 50 for outcome in outcomes.values()), outcomes
    assert outcomes["batch columns"]["accepted"] > 0, "mutations must get past the checksum"
    assert {"relabel .hcpe3", "convert or shuffle .psv", "train .hcpe"} <= outcomes.keys()
