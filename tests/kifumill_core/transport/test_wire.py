import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kifumill_core.run.reports.worker import WorkerReport
from kifumill_core.transport import wire

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
texts = st.text(max_size=20)
serials = st.integers(1, 2**62)
batch_ids = st.builds(wire.GameBatchId, st.binary(min_size=16, max_size=16), serials)
reports = st.builds(WorkerReport, state=texts, generation=serials, batch_fill=st.floats(0, 1))


@seeded
@given(
    st.builds(wire.Hello, texts, texts, st.none() | batch_ids, reports)
    | st.builds(wire.Deliver, texts, texts, batch_ids, serials, st.binary())
)
def test_a_request_comes_back_exactly_and_no_part_of_it_does(request):
    frame = wire.encode(request)
    assert wire.decode_request(frame) == request
    for length in range(len(frame)):
        with pytest.raises(wire.WireError):
            wire.decode_request(frame[:length])


@pytest.mark.parametrize(
    "request_",
    [
        wire.Hello(report=WorkerReport(state="x" * wire.MAX_CONTROL_BYTES)),
        wire.Hello(report=WorkerReport(batch_fill=float("nan"))),
        wire.Hello(worker="x" * 401),
        wire.Fetch(bytes(32), -1),
        wire.Deliver("run", "worker", wire.GameBatchId(bytes(16), 0), 1, b""),
        wire.Deliver("run", "worker", wire.GameBatchId(bytes(15), 1), 1, b""),
        wire.WrongRun("a reply"),
    ],
)
def test_a_request_beyond_the_limits_is_refused(request_):
    with pytest.raises(wire.WireError):
        wire.decode_request(wire.encode(request_))


def test_no_flipped_bit_passes_for_a_message_or_for_another_version():
    ack = wire.Ack(wire.GameBatchId(bytes(16), 5), 1)
    frame = wire.encode(ack)
    assert wire.decode_reply(frame) == ack
    for bit in range(8 * len(frame)):
        with pytest.raises(wire.WireError) as caught:
            wire.decode_reply((int.from_bytes(frame) ^ 1 << bit).to_bytes(len(frame)))
        assert not isinstance(caught.value, wire.VersionError)


def test_a_peer_cannot_write_lines_or_escapes_into_a_log():
    assert wire.one_line("a\n\x1b[2J将棋\udc80") == "a??[2J将棋?"
