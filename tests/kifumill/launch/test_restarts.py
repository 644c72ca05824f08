import signal

import pytest

from kifumill.launch.restarts import (
    LONGEST_DELAY,
    MOST_FAILURES,
    TRY_AGAIN,
    LearnerRestarts,
    Restarts,
)


def test_delays_double_up_to_a_limit_and_kills_never_end_the_restarts():
    restarts = Restarts()
    delays = [restarts.delay_after(-9, seconds_at_work=1) for _ in range(5000)]
    assert delays[:4] == [0.1, 0.2, 0.4, 0.8]
    assert set(delays[10:]) == {LONGEST_DELAY}


def test_a_full_disk_never_ends_the_restarts():
    restarts = Restarts()
    assert all(restarts.delay_after(TRY_AGAIN, seconds_at_work=1) for _ in range(100))


def test_a_child_that_keeps_failing_is_given_up():
    restarts = Restarts()
    delays = [restarts.delay_after(1, seconds_at_work=1) for _ in range(MOST_FAILURES)]
    assert all(delays[:-1])
    assert delays[-1] is None


def test_a_spell_of_work_clears_the_record():
    restarts = Restarts()
    assert {restarts.delay_after(1, seconds_at_work=3600) for _ in range(100)} == {0.1}


@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS])
def test_a_crash_is_a_failure(number):
    restarts = Restarts()
    assert [restarts.delay_after(-number, 1) for _ in range(MOST_FAILURES)][-1] is None


def test_a_child_that_keeps_being_killed_is_in_trouble_until_it_settles():
    restarts = Restarts()
    for _ in range(MOST_FAILURES):
        assert not restarts.is_troubled
        restarts.delay_after(-9, seconds_at_work=1)
    assert restarts.is_troubled
    restarts.note_work(3600)
    assert not restarts.is_troubled


@pytest.mark.parametrize("status", [-9, -11, 1])
def test_only_a_checkpoint_clears_a_learners_record(status):
    restarts = LearnerRestarts()
    for step in range(1, 20):
        restarts.note_checkpoint(step)
        assert not restarts.is_troubled
        assert restarts.delay_after(status, seconds_at_work=3600)
    delays = [restarts.delay_after(status, 3600) for _ in range(MOST_FAILURES - 1)]
    assert restarts.is_troubled and all(delays[:-1]) and delays[-1] is None


def test_a_learner_that_is_stopped_or_waits_for_room_is_in_no_trouble():
    restarts = LearnerRestarts()
    assert all(restarts.delay_after(status, 1) for status in [0, TRY_AGAIN] * 10)
    assert not restarts.is_troubled
