"""Networks in the styles that dlshogi's users have, as PyTorch's own exporter writes them."""

import io
import warnings

import torch
from torch import nn
from torch.nn import functional

STYLES = ("resnet", "swish", "senet", "wideresnet")
WIDTH = 12  # no multiple of 8, so every layer is padded


class Net(nn.Module):
    def __init__(self, style, hand_planes):
        super().__init__()
        self.style = style
        shapes = [(62, WIDTH, 3), (62, WIDTH, 1), (hand_planes, WIDTH, 1), *[(WIDTH, WIDTH, 3)] * 4]
        shapes += [(WIDTH, 27, 1), (WIDTH, 27, 1), (WIDTH, 3, 1), (3, WIDTH, 1)]
        self.convolutions = nn.ModuleList(
            nn.Conv2d(*shape, padding=shape[2] // 2, bias=3 in shape[:2]) for shape in shapes
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for width in [WIDTH] * 5 + [27])
        self.policy_bias = nn.Parameter(torch.randn(2187))
        self.hidden, self.outcome = nn.Linear(2187, 16), nn.Linear(16, 1)
        with torch.no_grad():
            for layer in (*self.convolutions, self.hidden, self.outcome):
                layer.weight *= 2.5
            for norm in self.norms:
                for part in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                    part += torch.rand_like(part) / 2 - 0.25

    def activate(self, x):
        return functional.silu(x) if self.style == "swish" else x.relu()

    def block(self, x, index):
        first, second = self.convolutions[3 + 2 * index : 5 + 2 * index]
        before, after = self.norms[1 + 2 * index : 3 + 2 * index]
        if self.style == "wideresnet":
            y = functional.dropout(first(before(x).relu()), 0.1, self.training)
            return x + second(after(y).relu())
        y = after(second(self.activate(before(first(x)))))
        if self.style == "senet":
            narrow, widen = self.convolutions[-2:]
            y = y.relu()
            y = y * widen(narrow(y.mean((2, 3), keepdim=True)).relu()).sigmoid()
        return self.activate(y + x)

    def forward(self, board, hands):
        x = self.convolutions[0](board) + self.convolutions[1](board) + self.convolutions[2](hands)
        if self.style == "wideresnet":
            x = self.norms[0](self.block(self.block(x, 0), 1)).relu()
        else:
            x = self.block(self.block(self.activate(self.norms[0](x)), 0), 1)
        policy = self.convolutions[7](x)
        policy = policy.view(-1, 2187) if self.style == "swish" else policy
        value = self.activate(self.norms[5](self.convolutions[8](x)))
        value = self.activate(self.hidden(value.view(value.size(0), -1)))
        return policy.flatten(1) + self.policy_bias, self.outcome(value).sigmoid()


class Transformer(nn.Module):
    """Three attentions, each written in another of the ways that people write them."""

    def __init__(self, hand_planes):
        super().__init__()
        self.board, self.hands = (
            nn.Conv2d(62, 8, 3, padding=1),
            nn.Conv2d(hand_planes, 8, 1, bias=False),
        )
        self.mix, self.norm = nn.Conv2d(8, 24, 1), nn.LayerNorm(8)
        self.halves = nn.ParameterList(torch.randn(12, 8) / 2 for _ in range(2))
        self.table, self.gain = nn.Parameter(torch.randn(2, 81)), nn.Parameter(torch.rand(4) + 1)
        self.policy, self.outcome = nn.Linear(8, 27), nn.Linear(8, 1)
        distance = (torch.arange(81)[:, None] - torch.arange(81)).abs()
        self.register_buffer("distance", distance)
        self.register_buffer("mask", torch.zeros(81, 81).masked_fill(distance > 40, -100))
        self.register_buffer("near", distance < 20)

    def forward(self, board, hands):
        x = 4 * (self.board(board) + self.hands(hands))
        q, k, v = (each.reshape(-1, 2, 4, 81) for each in self.mix(x).split(8, 1))
        weights = (q.transpose(2, 3) @ k * 0.5 + self.mask).softmax(3)
        x = (x + (v @ weights.transpose(2, 3)).reshape(-1, 8, 9, 9)).flatten(2).transpose(1, 2)
        mixed = functional.linear(self.norm(x), torch.cat(list(self.halves)))
        q, k, v = mixed.view(-1, 81, 3, 2, 4).permute(2, 0, 3, 1, 4)
        q = q * (q.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * self.gain
        y = (q @ k.transpose(2, 3) + self.table[:, self.distance]).softmax(-1) @ v
        y = y + functional.scaled_dot_product_attention(q, k, v, self.near)
        x = x + functional.gelu(y.transpose(1, 2).flatten(2))
        return self.policy(x).transpose(1, 2).flatten(1), self.outcome(x.mean(1)).sigmoid()


def exported_model(
    style, hand_planes=57, fixed_batch=None, opset=17, fold=True, seed=0, dtype=torch.float32
):
    torch.manual_seed(seed)
    inputs = tuple(torch.zeros(fixed_batch or 1, n, 9, 9, dtype=dtype) for n in (62, hand_planes))
    module = Transformer(hand_planes) if style == "transformer" else Net(style, hand_planes)
    names, file = ["input1", "input2", "output_policy", "output_value"], io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.to(dtype).eval(),
            inputs,
            file,
            input_names=names[:2],
            output_names=names[2:],
            dynamic_axes=None if fixed_batch else {name: {0: "batch"} for name in names},
            opset_version=opset,
            do_constant_folding=fold,
            dynamo=False,
        )
    return file.getvalue()
