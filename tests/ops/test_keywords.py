"""The keywords by which an op takes on the work of its neighbours: a bias, a residual, an activation or rounding."""

import numpy as np
import pytest

from fuelcpu import FuelError, ops, reference
from fuelcpu._core.geometry import ACTIVATIONS
from fuelcpu._core.weight_formats import QUANTIZABLE
from tests.harness import FLOATS, Inputs, assert_close, assert_same_bits, guarded, wide


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("a", "b"), [((9,), (9, 20)), ((4, 5, 33), (2, 33, 70)), ((40, 4, 4), (40, 4, 4)), ((3, 0), (0, 5))]
)
def test_matmul_takes_a_bias_and_an_activation(a, b, activation, dtype):
    new = Inputs(dtype)
    a, b = new(*a), new(*b)
    for bias in (None, new(b.shape[-1])):
        options = {"bias": bias, "activation": activation}
        assert_close(ops.matmul(a, b, **options), reference.matmul(a, b, **options), slack=32)


@pytest.mark.parametrize("options", [{"bias": np.ones(2, np.int8)}, {"activation": "relu"}])
def test_an_integer_product_takes_neither(options):
    with pytest.raises(FuelError, match="a has dtype i8"):
        ops.matmul(np.ones((2, 2), np.int8), np.ones((2, 2), np.int8), **options)


def weights(new, format):
    w = ops.quantize(new(70, 256, dtype="f32"), format) if format else new(70, 256)
    return w, ops.pack(w)


@pytest.mark.parametrize(
    ("format", "dtype"), [(None, "f64"), *((x, y) for x in (None, *QUANTIZABLE) for y in ("f32", "bf16", "f16"))]
)
def test_a_residual_is_added_as_add_does(format, dtype):
    new = Inputs(dtype)
    for w in weights(new, format):
        for rows, activation in [((), None), ((2, 9), "relu"), ((3,), "gelu_tanh"), ((0,), "silu")]:
            x, bias, residual = new(*rows, 256), new(70), new(*rows, 140)[..., ::2]
            expected = ops.add(ops.linear(x, w, bias), residual)
            expected = getattr(ops, activation)(expected) if activation else expected
            assert_same_bits(ops.linear(x, w, bias, activation, residual=residual), expected)
            dense = residual.copy()
            assert ops.linear(x, w, bias, activation, residual=dense, out=dense) is dense
            assert_same_bits(dense, expected)


@pytest.mark.parametrize(("m", "n", "k"), [(5, 3, 300), (1, 1, 300), (4, 9, 0), (50, 70, 5000)])
def test_a_residual_matches_the_reference(m, n, k):
    new = Inputs("f32")
    x, w, residual = new.integers(m, k), new.integers(n, k), guarded(new.integers(m, n))
    assert_close(
        ops.linear(x, w, None, "relu", residual=residual), reference.linear(x, w, None, "relu", residual=residual)
    )


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("format", [None, "int8", "q4_0"])
def test_a_residual_must_be_like_the_result(format, dtype):
    new = Inputs(dtype)
    for w in weights(new, format):
        for residual, problem in [(new(70), "shape"), (new(70, 2), "shape"), (new(2, 70, dtype="f16"), "dtype")]:
            with pytest.raises(FuelError, match=f"linear: residual has {problem}"):
                ops.linear(new(2, 256), w, residual=residual)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (4, 2), (1, 3)])
def test_a_transposed_convolution_takes_an_activation(taps, stride, activation):
    new = Inputs("f32")
    operands = new(2, 16, 7, 9), new(16, 20, taps, taps), new(20), stride
    got = ops.conv_transpose2d(*operands, activation=activation)
    assert_close(got, reference.conv_transpose2d(*operands, activation=activation), slack=64)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(
    "options",
    [
        {"softcap": 1.5},
        {"window": (20, 3)},
        {"k_len": 101, "causal": True},
        {"k_len": np.array([131, 1])},
        {"sinks": np.float32([0, 3, -np.inf, 6])},
        {"k_len": np.array([77, 131]), "window": (30, 0), "softcap": 2.0, "sinks": np.float32([0, 3, 1, 2])},
    ],
    ids=" ".join,
)
def test_attention_may_round_with_any_option(options, dtype, isa):
    new = Inputs(dtype)
    q, k, v = new(2, 4, 75, 32), new(2, 2, 140, 32), new(2, 2, 140, 24)
    for at, length in enumerate(np.broadcast_to(options.get("k_len", 140), 2)):
        k[at, :, length:] = v[at, :, length:] = np.nan
    for more in ({}, {"alibi_slopes": np.abs(new(4)), "mask": new(75, 140)}):
        every = options | more | {"return_lse": True, "precision": "bf16"}
        (got, lse), (expected, expected_lse) = ops.attention(q, k, v, **every), reference.attention(q, k, v, **every)
        assert np.linalg.norm(wide(got) - expected) < 5e-3 * np.linalg.norm(expected)
        np.testing.assert_allclose(lse, expected_lse, atol=0.02)
