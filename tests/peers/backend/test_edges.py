"""Ops that the backend builds from others, where eager PyTorch is exact or finite."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.peers.backend.harness import left, reported

pytestmark = pytest.mark.peers


def both_ways(function, *args):
    """Pairs of our results and eager's."""
    got, report = reported(lambda: torch.compile(function, backend="fuelcpu")(*args))
    assert not left(report)
    return zip(got, function(*args), strict=True)


def assert_as_eager(function, *args, rtol=0.0):
    for at, (ours, theirs) in enumerate(both_ways(function, *args)):
        torch.testing.assert_close(ours, theirs, rtol=rtol, atol=0, equal_nan=True, msg=f"result {at}: {{}}".format)


def gradient(function, x, grad):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x), x, grad)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_powers_and_logarithms_are_exact(dtype):
    def function(twos, tens):
        return torch.exp2(twos).log2(), (10**tens).log10(), 2**twos, 10**tens

    twos, tens = torch.arange(-120, 120, dtype=dtype), torch.arange(11, dtype=dtype)
    ours = [x.tolist() for x, _ in both_ways(function, twos, tens)]
    assert ours == [twos.tolist(), tens.tolist(), [2.0**n for n in range(-120, 120)], [10**n for n in range(11)]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_numbers_meet_narrow_floats(dtype):
    def function(x, ones, scalar):
        sums = x + 1.3, x - 1.3, 1.3 - x, x + 257, x + scalar, x.add(ones, alpha=1.3), x.sub(1.3, alpha=2)
        products = x * 1.3, torch.mul(1.3, x), x * scalar, scalar * x, x / 1.3, x / scalar, x // 1.3, x // scalar
        quotients = (torch.div(x, divisor, rounding_mode="trunc") for divisor in (1.3, scalar, ones * 1.3))
        return *sums, *products, *quotients, x == 1.3, x.clamp(-1.3, 1.3)

    x = torch.tensor([1.3, -1.3, 2.6, 0.3, -0.3, 1, -1, 1.5, 88, -100, 3.9, 0, 0.7, -3, 2, 9] * 4, dtype=dtype)
    assert_as_eager(function, x, torch.ones_like(x), torch.tensor(1.3))


def test_index_fill_counts_from_the_end():
    def function(x, indices, value):
        return x.index_fill(1, indices, 9.0), x.mT.index_fill(-1, indices[0], value)

    x, value = torch.rand(3, 4), torch.tensor(2.5)
    assert_as_eager(function, x, torch.tensor([-1, 0, -4]), value)
    for outside in (-5, 4):
        with pytest.raises(IndexError):
            torch.compile(function, backend="fuelcpu")(x, torch.tensor([0, 0, outside]), value)


def test_intermediates_stay_in_range():
    def function(pairs, huge, small):
        spreads = pairs.var(1), pairs.std(1), pairs.mT.std(0, correction=0)
        return *spreads, torch.addr(small, huge, small * 4, alpha=0.1)

    pairs = torch.tensor([[3e38, 3e38], [1e20, -1e20], [1e-30, 3e-30], [1e8, 1e8 + 8], [1.5e19, -1e19]])
    assert_as_eager(function, pairs, torch.tensor([3e38, -2e38]), torch.ones(2), rtol=3e-7)


@pytest.mark.parametrize(("dtype", "size", "tolerance"), [(torch.float32, 1e36, 1e-5), (torch.float16, 1e4, 1e-3)])
def test_a_norms_gradient_stays_in_range(dtype, size, tolerance):
    x, weight = (torch.randn(4, 1024) * 20).to(dtype), torch.full((1024,), 8, dtype=dtype)
    grad = ((1 + torch.rand(4, 1024)) * size).to(dtype)
    got = gradient(torch.compile(lambda x: F.layer_norm(x, [1024], weight), backend="fuelcpu"), x, grad)
    wanted = gradient(lambda x: F.layer_norm(x, [1024], weight.double()), x.double(), grad.double())
    torch.testing.assert_close(got.double(), wanted, rtol=0, atol=tolerance * float(wanted.abs().max()))


def test_the_gradient_of_smooth_l1_keeps_nan():
    def loss(x):
        return F.smooth_l1_loss(x, torch.ones_like(x), beta=0.5)

    x, grad = torch.tensor([math.nan, 1, 1.25, -7, math.inf]), torch.tensor(2.0)
    got = gradient(torch.compile(loss, backend="fuelcpu"), x, grad)
    torch.testing.assert_close(got, gradient(loss, x, grad), equal_nan=True)


def test_sums_of_integers_take_the_type_that_is_asked_for():
    def function(x):
        types = (None, torch.int8, torch.int32, torch.bool, torch.float32)
        return *(x.sum(dtype=dtype) for dtype in types), x.cumsum(0), x.cumsum(0, dtype=torch.int16), x[0].sum()

    assert_as_eager(function, torch.full((300,), 255, dtype=torch.uint8))


def test_any_byte_but_zero_is_true():
    def function(x):
        return x.float(), x.long(), x == x.flip(0), x > x.flip(0), x.sum(), x.cumsum(0), x.max(0)[1], x * 2.5

    odd = torch.tensor([0, 1, 2, 255, 0, 128, 3], dtype=torch.uint8)
    for ours, theirs in zip(
        torch.compile(function, backend="fuelcpu")(odd.view(torch.bool)), function(odd != 0), strict=True
    ):
        torch.testing.assert_close(ours, theirs)
