import pytest

from kifumill_core.shogi.handicap import white_may_declare
from kifumill_core.shogi.position import Position

ENTERED = "8K/9/9/9/9/9/+p+p+p+p+p4/ggss+p4/k8"


@pytest.mark.parametrize(
    ("sfen", "valid"),
    [
        (f"{ENTERED} w RB2G2S2N2L9P2n2l3p", True),  # 17 points, and 10 that were taken off
        (f"{ENTERED} w RB2G2S2N2L10P2n2l2p", False),
        (f"{ENTERED} w 2R2B2G2S2N2L9P2n2l3p", False),
        (f"{ENTERED} w RB2G2S2N2L9Prb2n2l3p", True),
        (f"{ENTERED} b RB2G2S2N2L9P2n2l3p", False),
        ("8K/9/9/9/9/9/+p+p+p+p+p4/ggss+p4/k7R w B2G2S2N2L9P2n2l3p", False),  # in check
        ("8K/9/9/9/9/9/+p+p+p+p5/ggss+p4/k8 w RB2G2S2N2L9P2n2l4p", False),  # nine pieces
        ("8K/9/9/9/9/k8/+p+p+p+p+p4/ggss+p4/9 w RB2G2S2N2L9P2n2l3p", False),
    ],
)
def test_white_counts_the_pieces_that_were_taken_off(sfen, valid):
    position = Position(sfen)
    assert white_may_declare(position.setup(), position.in_check()) == valid
