"""Making things ahead on a thread."""

from contextlib import closing

import pytest

from tests.learning import wait_until
from trainer.learner.prefetch import Prefetcher


@pytest.mark.parametrize("ahead", [0, 3])
def test_things_come_in_order_and_just_so_many_are_made_ahead(ahead):
    made = []
    with closing(Prefetcher(lambda: made.append(len(made)) or made[-1], ahead)) as things:
        assert [things.next() for _ in range(5)] == [0, 1, 2, 3, 4]
        wait_until(lambda: len(made) >= 5 + ahead)
    assert len(made) == 5 + ahead
