from hypothesis import given, settings
from hypothesis import strategies as st

from kifumill_core.system.spans import Spans

spans = st.tuples(st.integers(0, 12), st.integers(0, 12))


def numbers(some):
    return [number for span in some for number in range(*span)]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.tuples(st.booleans(), spans), max_size=8), spans)
def test_spans_behave_as_a_set_of_numbers(changes, window):
    ours, plain = Spans(), set()
    for adds, span in changes:
        (ours.add if adds else ours.remove)(span)
        (plain.update if adds else plain.difference_update)(range(*span))
    assert numbers(ours) == sorted(plain)
    assert len(list(ours)) == sum(number - 1 not in plain for number in plain)
    assert numbers(ours.within(window)) == [each for each in range(*window) if each in plain]
    assert numbers(ours.gaps(window)) == [each for each in range(*window) if each not in plain]
