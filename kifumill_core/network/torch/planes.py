"""From packed features to a network's inputs, on the device that holds the features."""

import torch
from torch import Tensor

from kifumill_core.network.layers import SQUARES
from kifumill_core.shogi.leaves import BOARD_PLANES, HAND_OFFSET, HISTORY_OFFSET, PLANE_BYTES


def unpack_inputs(features: Tensor, hand_planes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Takes uint8 of (batch, FEATURE_BYTES), and never waits for the device.

    Gives `input1` as uint8 of (batch, 62, 9, 9) with its channels last, one uint8 for each constant
    plane of `input2` as (batch, hand_planes), and `history` as int32 of (batch, 16).
    """
    shifts = torch.arange(8, dtype=torch.uint8, device=features.device)
    bits = ((features[:, :HISTORY_OFFSET, None] >> shifts) & 1).flatten(1)
    planes = bits[:, : 8 * HAND_OFFSET].unflatten(1, (BOARD_PLANES, 8 * PLANE_BYTES))
    board = planes[:, :, :SQUARES].unflatten(2, (9, 9))
    return (
        board.contiguous(memory_format=torch.channels_last),
        bits[:, 8 * HAND_OFFSET :][:, :hand_planes],
        features[:, HISTORY_OFFSET:].view(torch.int16).int(),
    )
