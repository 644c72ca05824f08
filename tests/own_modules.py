"""PyTorch modules as users write them. Tests name this file in `network.module`."""

import torch
from torch import nn
from torch.nn import functional


class Plain(nn.Module):
    def __init__(self, channels=4, activation="relu", hand_planes=57):
        super().__init__()
        self.board = nn.Conv2d(62, channels, 1, bias=False)
        self.hands = nn.Conv2d(hand_planes, channels, 1, bias=False)
        self.norm = nn.BatchNorm2d(channels)
        self.policy = nn.Conv2d(channels, 27, 1)
        self.value = nn.Linear(channels, 1)
        self.activation = getattr(functional, activation)

    def trunk(self, board, hands):
        return self.activation(self.norm(self.board(board) + self.hands(hands)))

    def forward(self, board, hands):
        squares = self.trunk(board, hands)
        return self.policy(squares).flatten(1), self.value(squares.mean((2, 3)))


class Awkward(Plain):
    """It has each kind of tensor that is not simply learned, and PyTorch's own attention."""

    def __init__(self, frozen=True):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.frozen = nn.Parameter(torch.randn(4, 4), requires_grad=not frozen)
        self.unused = nn.Linear(4, 4)
        self.places = nn.Parameter(torch.randn(9, 4))
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.2, batch_first=True)
        self.rms = nn.RMSNorm(4)
        self.register_buffer("files", torch.arange(81) // 9)
        self.register_buffer("mask", torch.zeros(81, 81).fill_diagonal_(-torch.inf))
        self.register_buffer("passes", torch.tensor(2**40 + 1))
        self.register_buffer("noise", torch.randn(4), persistent=False)

    def no_weight_decay(self):
        return {"places"}

    def trunk(self, board, hands):
        if self.training:
            self.passes = self.passes + 1
        squares = super().trunk(board, hands).flatten(2).transpose(1, 2)
        squares = self.attention(squares + self.places[self.files] + self.noise, self.mask)
        squares = functional.scaled_dot_product_attention(*[squares[:, None]] * 3)[:, 0] + squares
        squares = self.rms(squares + self.second(self.first(squares)) @ self.frozen)
        return squares.transpose(1, 2).reshape(-1, 4, 9, 9)


class Faulty(Plain):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, board, hands):
        policy, value = super().forward(board, hands)
        match self.fault:
            case "labels":
                return policy[:, :81], value
            case "sigmoid":
                return policy, value.sigmoid()
            case "operator":
                return policy, torch.special.i0e(value)
            case "batch":
                return policy.view(len(board), 2187), value
            case "number":
                return policy + 10 * self.norm.bias.abs().sum().item(), value
            case "late":
                return policy + (1.0 if self.norm.num_batches_tracked > 5 else 0.0), value
            case "gradient":
                return policy.exp().add_(1), value


def no_module():
    return 7
