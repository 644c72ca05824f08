"""The Triton convolution against its plain twin, in Triton's interpreter on the CPU.

With KIFUMILL_TEST_GPU=ID it runs compiled on that GPU instead.
"""

import os

import pytest

GPU = os.environ.get("KIFUMILL_TEST_GPU")
torch = pytest.importorskip("torch")
with pytest.MonkeyPatch.context() as patch:
    patch.setenv("TRITON_INTERPRET", "0" if GPU else "1")
    pytest.importorskip("triton")
    from kifumill_core.network.torch.convolution import Levels, plain_levels
    from kifumill_core.network.torch.squares import by_triton, levels_by_triton

DEVICE, BOARDS = (f"cuda:{GPU}", 131) if GPU else ("cpu", 2)


@pytest.fixture(autouse=True)
def _interpreter(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("TRITON_INTERPRET", "0" if GPU else "1")


def placed(tensor, dtype=torch.float16):
    tensor = tensor.to(DEVICE, dtype)
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def how(side):
    return [1, 1], [side // 2] * 2, [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inputs", "outputs", "side", "skip", "relu"),
    [(32, 192, 3, (9, 9), True), (48, 24, 1, (1, 1), False), (16, 136, 1, None, True)],
)
def test_fp16_agrees_with_the_twin_and_keeps_nan(inputs, outputs, side, skip, relu):
    x = placed(torch.randn(BOARDS, inputs, 9, 9))
    x[1, 0, 0, 8] = torch.nan
    operands = (
        *(x, placed(torch.randn(outputs, inputs, side, side) / 10), placed(torch.randn(outputs))),
        *(skip and placed(torch.randn(BOARDS, outputs, *skip)), how(side), relu),
    )
    on_cpu = [each.cpu() if torch.is_tensor(each) else each for each in operands]
    wanted, _ = plain_levels(*on_cpu, Levels(None, None, True))
    assert wanted.isnan().sum() == outputs * (4 if side == 3 else 1)
    found = by_triton(*operands).cpu()
    torch.testing.assert_close(found, wanted, rtol=2e-3, atol=2e-3, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("bulk", [False, True])
def test_int8_agrees_with_the_twin(monkeypatch, bulk):
    monkeypatch.setattr("kifumill_core.network.torch.squares.copies_in_bulk", lambda device: bulk)
    x, kernel = (
        placed(torch.randint(-128, 128, shape), torch.int8)
        for shape in ((BOARDS, 32, 9, 9), (64, 32, 3, 3))
    )
    floats = torch.randn(9, 9, 64), torch.rand(64) * 2e-5, torch.tensor([100.0])
    bias, scales, gain = (placed(each, torch.float32) for each in floats)
    operands = x, kernel, bias, placed(torch.randn(BOARDS, 64, 9, 9)), how(3), True
    y, levels = levels_by_triton(*operands, Levels(scales, gain, True))
    wanted, wanted_levels = plain_levels(*operands, Levels(scales, gain, True))
    torch.testing.assert_close(y, wanted, rtol=2e-3, atol=2e-3)
    assert (wanted_levels.min(), wanted_levels.max()) == (-128, 127)
    errors = (levels.float() - wanted_levels).abs()
    assert errors.max() <= 1 and errors.mean() < 0.01


def test_a_convolution_of_another_kind_is_declined():
    x, kernel = placed(torch.ones(1, 16, 9, 9)), placed(torch.ones(16, 16, 3, 3))
    with pytest.raises(NotImplementedError):
        by_triton(x, kernel, kernel[0, :, 0, 0], None, ([2, 2], [1, 1], [1, 1]), True)
