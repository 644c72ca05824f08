import itertools

import pytest

from kifumill.usi.limits import Limits, after_ponder_hit, read_limits


@pytest.mark.parametrize(
    ("go", "expected"),
    [
        ("nodes 200", Limits(200, None, False)),
        ("btime 0 wtime 0 byoyomi 0 nodes 200", Limits(200, None, False)),
        ("btime 0 wtime 0 byoyomi 1000", Limits(None, 0.9, False)),
        ("btime 1 wtime 60000 binc 1 winc 2000", Limits(None, 3.9, False, saves_time=True)),
        ("btime 9000 wtime -5", Limits(None, 0, False)),
        ("ponder byoyomi 1000", Limits(None, 0.9, True)),
        ("infinite", Limits(None, None, True)),
        ("depth 3 nodes many", Limits(None, 1, False, (), ("depth 3", "nodes many"))),
        ("btime 0 wtime 0 binc 5000 winc 5000", Limits(None, 4.9, False, saves_time=True)),
        ("searchmoves 9g9f P*5e nodes 5 x", Limits(5, None, False, ("9g9f", "P*5e"), ("x",))),
        ("rtime 5 infinite nodes 5", Limits(None, None, True, (), ("rtime 5", "nodes 5"))),
    ],
)
def test_whites_limits(go, expected):
    assert read_limits(go.split(), "white", 100) == expected


def test_a_move_never_plans_on_time_that_is_not_on_the_clock():
    for clock, increment, byoyomi in itertools.product((0, 50, 300, 5000, 600_000), repeat=3):
        go = f"btime {clock} wtime 999999 binc {increment} byoyomi {byoyomi}"
        allowed = max(0, clock + increment + byoyomi - 99)
        assert read_limits(go.split(), "black", 100).seconds * 1000 <= allowed


@pytest.mark.parametrize(
    ("go", "hit", "expected"),
    [
        ("", "btime 0 wtime 0 byoyomi 300", Limits(None, 0.2, True)),
        ("byoyomi 500", "", Limits(None, 0.4, True)),
        ("byoyomi 500", "wtime 60000 winc 2000", Limits(None, 3.9, True, saves_time=True)),
        ("nodes 9", "btime 0 wtime 0", Limits(9, None, True)),
        ("nodes 9", "nodes 5 byoyomi 300", Limits(9, 0.2, True, (), ("nodes 5",))),
    ],
)
def test_the_clocks_may_come_with_ponderhit(go, hit, expected):
    pondering = read_limits(["ponder", *go.split()], "white", 100)
    assert after_ponder_hit(pondering, hit.split(), "white", 100) == expected
