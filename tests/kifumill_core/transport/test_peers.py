import os
import socket

import pytest

from kifumill_core.transport import peers
from kifumill_core.transport.address import Address


@pytest.mark.parametrize("missing", ["_ask_kernel", "_search_tables"])
@pytest.mark.parametrize(
    ("host", "dialled"),
    [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("127.0.0.1", "::ffff:127.0.0.1")],
)
def test_each_end_learns_the_others_user_until_it_is_closed(monkeypatch, missing, host, dialled):
    """A closed socket reads as root's, and must not pass for that."""
    monkeypatch.setattr(peers, missing, lambda *_: None)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        near = socket.create_connection((dialled, listener.getsockname()[1]))
    except OSError:
        pytest.skip("this machine has no IPv6")
    with listener, near, listener.accept()[0] as far:
        assert peers.peer_user(near.fileno()) == peers.peer_user(far.fileno()) == os.geteuid()
        address = Address(f"[{host}]" if ":" in host else host, listener.getsockname()[1])
        assert peers.listening_user(address) == os.geteuid()
        near.close()
        assert peers.peer_user(far.fileno()) is None
        assert peers.peer_user(listener.fileno()) is None


def test_a_descriptor_that_is_no_tcp_connection_has_no_user(tmp_path):
    one, other = socket.socketpair()
    with one, other, (tmp_path / "file").open("wb") as file:
        descriptors = one.fileno(), file.fileno(), 1 << 20
        assert [peers.peer_user(each) for each in descriptors] == [None] * 3
        file.write(b"it is still open")
