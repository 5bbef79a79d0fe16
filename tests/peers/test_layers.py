"""Pooling, resizing, norms over channels and training's gradients, against PyTorch and its autograd."""

import numpy as np
import pytest

from fuelcpu import check, ops, reference

pytestmark = pytest.mark.peers


@pytest.fixture
def new(torch):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.fixture
def functional(torch):
    return torch.nn.functional


def agree(op, expected, *args, **options):
    """Both our kernel and our reference."""
    expected = expected if isinstance(expected, tuple) else [expected]
    args = [x.detach().numpy() if hasattr(x, "detach") else x for x in args]
    for module in ops, reference:
        got = getattr(module, op)(*args, **options)
        for ours, theirs in zip(got if isinstance(got, tuple) else [got], expected, strict=True):
            np.testing.assert_allclose(ours, theirs.detach(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("window", [(2, None, 0, True), (3, 2, 1, True), ((3, 4), (1, 3), (1, 2), False)])
def test_average_pooling(window, new, functional, torch):
    x = new(2, 3, 11, 14)
    y = functional.avg_pool2d(x, *window[:3], count_include_pad=window[3])
    agree("avg_pool2d", y, x, *window)
    agree("avg_pool2d_backward", torch.autograd.grad(y, x, grad := new(*y.shape)), grad, x.shape, *window)


@pytest.mark.parametrize("size", [1, (1, 5), (4, 14), (23, 9), (22, 42)])
def test_any_size(size, new, functional, torch):
    x = new(2, 3, 11, 14)
    agree("adaptive_avg_pool2d", y := functional.adaptive_avg_pool2d(x, size), x, size)
    agree("adaptive_avg_pool2d_backward", torch.autograd.grad(y, x, grad := new(*y.shape)), grad, x.shape)
    agree("resize", functional.interpolate(x, size), x, size)
    for mode in "bilinear", "bicubic":
        for corners in False, True:
            agree("resize", functional.interpolate(x, size, mode=mode, align_corners=corners), x, size, mode, corners)


def test_nearest_picks_pytorchs_pixels(functional, torch):
    for width in range(1, 60):
        x = torch.arange(float(width)).reshape(1, 1, 1, -1)
        for size in range(1, 130):
            np.testing.assert_array_equal(ops.resize(x, (1, size)), functional.interpolate(x, (1, size)))


@pytest.mark.parametrize("shape", [(9, 6), (4, 6, 5), (3, 6, 7, 9)])
def test_norms_over_channels(shape, new, functional, torch):
    x, grad, weight, bias, axes = new(*shape), new(*shape), new(6), new(6), (0, *range(2, len(shape)))
    mean, var = x.mean(axes).detach(), x.var(axes, correction=0).detach()
    y = functional.batch_norm(x, None, None, weight, bias, training=True)
    agree("batch_norm_training", (y, mean, var), x, weight, bias)
    agree("batch_norm_backward", torch.autograd.grad(y, (x, weight, bias), grad), x, grad, mean, var, weight)
    agree("batch_norm", functional.batch_norm(x, var, mean**2, weight, bias), x, var, mean**2, weight, bias)
    agree("group_norm", functional.group_norm(x, 2, weight, bias), x, 2, weight, bias)


def test_gradients(new, functional, torch):
    x, grad, weight, bias = new(3, 5, 21), new(3, 5, 21), new(21), new(21)
    for op, y, wanted, options in [
        ("silu_backward", functional.silu(x), x, {}),
        ("gelu_backward", functional.gelu(x), x, {"approximate": "none"}),
        ("gelu_backward", functional.gelu(x, approximate="tanh"), x, {}),
        ("layer_norm_backward_weights", functional.layer_norm(x, [21], weight, bias), (weight, bias), {}),
        ("rms_norm_backward_weight", functional.rms_norm(x, [21], weight, 1e-6), weight, {}),
    ]:
        agree(op, torch.autograd.grad(y, wanted, grad), x, grad, **options)
    table, at = new(7, 21), torch.randint(7, (3, 5))
    agree("embedding_backward", torch.autograd.grad(functional.embedding(at, table, 2), table, grad), grad, at, 7, 2)


def test_conv1d(new, functional):
    x, weight, bias = new(2, 6, 50), new(8, 3, 5), new(8)
    agree("conv1d", functional.conv1d(x, weight, bias, 3, 4, 2, 2), x, weight, bias, 3, 4, 2, 2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_checker_passes_pytorch(dtype, new, functional, torch):
    x, weight, bias = (z.detach().to(getattr(torch, dtype)) for z in (new(4, 32, 20, 30) + 1, new(32), new(32)))
    for op, got, *args in [
        ("avg_pool2d", functional.avg_pool2d(x, 3, 2, 1), x, 3, 2, 1),
        ("adaptive_avg_pool2d", functional.adaptive_avg_pool2d(x, 1), x, 1),
        ("resize", functional.interpolate(x, 47, mode="bilinear"), x, 47, "bilinear"),
        ("resize", functional.interpolate(x, 47, mode="bicubic"), x, 47, "bicubic"),
        ("group_norm", functional.group_norm(x, 4, weight, bias), x, 4, weight, bias),
        ("batch_norm", functional.batch_norm(x, bias, weight**2, weight, bias), x, bias, weight**2, weight, bias),
        ("batch_norm_training", functional.batch_norm(x, None, None, weight, bias, True), x, weight, bias),
        ("top_k", tuple(x.topk(5)), x, 5),
    ]:
        check.assert_matches(op, got, *args, profile="tensor_core" if dtype == "bfloat16" else "ieee")
