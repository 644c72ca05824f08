from kifumill.launch.restarts import LONGEST_DELAY, MOST_FAILURES, TRY_AGAIN, Restarts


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
