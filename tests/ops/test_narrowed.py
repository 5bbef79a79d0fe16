"""The options and private weights behind the PyTorch backend's `precision` and layouts."""

import itertools

import numpy as np
import pytest

import fuelcpu
from fuelcpu import FuelError, ops, reference
from fuelcpu._core.runtime import int16_pays, rounding_pays
from fuelcpu.ops._packed import pack_for_rotation, pack_for_rounding
from tests.harness import FLOATS, Inputs, assert_close, assert_same_bits, guarded, poisoned, to_dtype, wide

pytestmark = pytest.mark.emulated


def rounded(x):
    return to_dtype(x, "bf16").astype(np.float32)


def distance(got, expected):
    return np.linalg.norm(wide(got) - expected) / np.linalg.norm(expected)


def on_any_threads(op, *args, like, **options):
    results = []
    for threads in (1, 3):
        fuelcpu.set_num_threads(threads)
        results.append(op(*args, **options, out=guarded(poisoned(like), writable=True)))
    assert_same_bits(*results)
    return results[0]


@pytest.mark.parametrize(("m", "n", "k"), [(1, 128, 64), (2, 70, 530), (7, 64, 46), (19, 192, 256), (101, 128, 300)])
@pytest.mark.parametrize("activation", [None, "relu", "gelu_erf"])
def test_a_layer_rounds_its_input_where_that_pays(m, n, k, activation, every_level):
    new = Inputs("f32")
    x, w, bias, residual = guarded(new(m, k)), new(n, k, dtype="bf16"), guarded(new(n)), guarded(new(m, n))
    packed = pack_for_rounding(w)
    got = on_any_threads(ops.linear, x, packed, bias, activation, residual=residual, like=residual)
    sums = reference.linear(rounded(x) if rounding_pays() else x, w.astype(np.float32), bias) + residual
    assert_close(got, getattr(reference, activation)(sums) if activation else sums, slack=32)
    assert_same_bits(ops.linear(x[-1:], packed, bias, activation, residual=residual[-1:]), got[-1:])


def test_experts_round_as_layers_do(every_level):
    new = Inputs("f32")
    x, w, ids = new(30, 64), new(3, 70, 64, dtype="bf16"), new.indices(3, 30, 2)
    expected = reference.grouped_linear(rounded(x) if rounding_pays() else x, w.astype(np.float32), ids)
    assert_close(ops.grouped_linear(x, pack_for_rounding(w), ids), expected, slack=32)


def test_rounding_keeps_odd_depths_and_special_values(every_level):
    new = Inputs("f32")
    x, w = rounded(new(30, 259)), new(64, 259, dtype="bf16")
    x[3, 5], x[4, 7], x[5, 258] = np.nan, np.inf, -np.inf
    assert_close(ops.linear(x, pack_for_rounding(w)), reference.linear(x, w.astype(np.float32)), slack=32)


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
@pytest.mark.parametrize(("m", "n", "k", "size"), [(1, 128, 64, 64), (9, 70, 96, 32), (100, 192, 1152, 128)])
def test_a_rotating_layer_is_its_two_ops(m, n, k, size, dtype, every_level):
    new = Inputs(dtype)
    x, w, bias = guarded(new(m, k)), ops.quantize(new(n, k, dtype="f32"), "int8"), new(n)
    balance = new(k, dtype="f32")
    apart = ops.linear(ops.hadamard(x.astype(np.float32), balance, size), w, bias.astype(np.float32), "relu")
    apart = ops.cast(apart, dtype)
    got = on_any_threads(ops.linear, x, pack_for_rotation(w, balance, size), bias, "relu", like=apart)
    assert_same_bits(got, apart)


@pytest.mark.parametrize("format", [None, "int8"])
@pytest.mark.parametrize(("m", "n", "k"), [(3, 256, 1100), (17, 192, 40), (50, 128, 1100), (50, 200, 64)])
def test_a_layer_takes_a_residual_with_the_bits_of_an_add(m, n, k, format, every_level):
    new = Inputs("f32")
    x, w, bias, residual = new(m, k), new(n, k), new(n), guarded(new(m, n))
    w = ops.pack(ops.quantize(w, format) if format else w)
    got = on_any_threads(ops.linear, x, w, bias, "relu", residual=residual, like=residual)
    assert_same_bits(got, ops.relu(ops.add(ops.linear(x, w, bias), residual)))


def test_a_rotation_must_fit_its_rows():
    new = Inputs("f32")
    with pytest.raises(FuelError, match="divisor"):
        ops.linear(new(2, 96), pack_for_rotation(ops.quantize(new(8, 96), "int8"), new(96), 64))


@pytest.mark.parametrize("pixels", [False, True])
@pytest.mark.parametrize(
    ("inputs", "outputs", "taps", "options"),
    [
        (16, 64, 1, {}),
        (50, 70, 3, {"padding": 1, "stride": 2}),
        (18, 128, 3, {"padding": 1, "winograd": False, "groups": 2}),
        (18, 80, 3, {"padding": 1, "groups": 2}),
        (82, 70, 3, {"padding": 1}),
        (530, 32, 3, {}),
        (3, 64, 5, {}),
        (16, 8, 3, {"dilation": 2}),
    ],
)
def test_a_convolution_rounds_no_more_than_its_factors(inputs, outputs, taps, options, pixels, every_level):
    """Small integers stay whole in bf16, even through Winograd's transforms."""
    new = Inputs("f32")
    shape = (2, inputs * options.get("groups", 1), 11, 10)
    plain = {name: value for name, value in options.items() if name != "winograd"}
    for draw in (new.integers, new):
        x, w, bias = draw(*shape), draw(outputs, inputs, taps, taps), draw(outputs)
        expected = reference.conv2d(x, w, bias, **plain)
        if pixels:
            x, expected = np.moveaxis(x, 1, -1), np.moveaxis(expected, 1, -1)
        operands = guarded(x), pack_for_rounding(w), bias
        layout = "b01f_oi01_b01f" if pixels else None
        got = on_any_threads(ops.conv2d, *operands, **options, layout=layout, like=expected.astype(np.float32, "C"))
        assert distance(got, expected) <= (0 if draw is not new else 6e-3 if rounding_pays() else 1e-6)


def masks(queries, keys):
    row, key = np.arange(queries)[:, None], np.arange(keys)
    runs = (key <= row + 3) & (key > row - 41)
    yield from (
        None,
        runs,
        runs & (key >= 7),
        key < keys - 5,
        (row + key) % 3 > 0,
        (row % 5 > 0) & (key >= row * 7 % keys),
    )
    yield np.stack([runs, ~np.tri(queries, keys, dtype=bool), runs, key + 0 * row < 1])


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
@pytest.mark.parametrize(("queries", "keys", "d", "dv"), [(3, 50, 16, 16), (33, 97, 6, 23), (230, 201, 32, 32)])
def test_attention_that_rounds(queries, keys, d, dv, dtype, every_level):
    new = Inputs(dtype)
    q, k, v = guarded(new(1, 4, queries, d)), guarded(new(1, 2, keys, d)), guarded(new(1, 2, keys, dv))
    for mask, causal in zip(masks(queries, keys), itertools.cycle([True, False])):
        options = {"scale": None, "causal": causal, "align": "top_left", "mask": mask}
        expected, exact = reference.attention(q, k, v, **options), ops.attention(q, k, v, **options)
        assert_close(exact, expected, slack=32)
        got = on_any_threads(ops.attention, q, k, v, **options, precision="bf16", like=exact)
        if rounding_pays() and dtype != "f16" and queries > 16:
            assert np.abs(wide(got) - expected).max() < 0.04
            assert distance(got, expected) < 5e-3
            assert got.tobytes() != exact.tobytes()
        elif int16_pays() and queries > 16:
            assert_same_bits(got, ops.attention(q, k, v, **options, precision="int16"))
        else:
            assert_same_bits(got, exact)


@pytest.mark.parametrize("spoiled", [1, 2], ids=["key", "value"])
@pytest.mark.parametrize("hidden", [slice(0, 7), slice(101, None)])
@pytest.mark.parametrize("precision", ["bf16", "int16"])
def test_rounding_leaks_no_hidden_nan(precision, spoiled, hidden, every_level):
    new = Inputs("f32")
    operands, mask = [new(1, 1, 140, 16) for _ in range(3)], np.ones((140, 140), bool)
    mask[:70, hidden] = False
    clean = ops.attention(*operands, mask=mask, precision=precision)
    assert distance(clean, reference.attention(*operands, mask=mask)) < 5e-3
    operands[spoiled][:, :, hidden] = np.nan
    got = ops.attention(*operands, mask=mask, precision=precision)
    assert_same_bits(got[:, :, :70], clean[:, :, :70])
    assert np.isnan(got[:, :, 70:]).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("channels", [0, 1, 19, 64])
@pytest.mark.parametrize("window", [(3, 2, 1), ((2, 5), (1, 3), (0, 2)), (7, 7, 0)])
@pytest.mark.parametrize("nan", ["skip", "propagate"])
def test_max_pool_with_channels_last(nan, window, channels, dtype, isa):
    x = Inputs(dtype).sparse_nan(2, channels, 9, 8)
    got = ops.max_pool2d(guarded(np.moveaxis(x, 1, -1)), *window, nan=nan, channels_last=True)
    assert_close(np.moveaxis(got, -1, 1), reference.max_pool2d(x, *window, nan=nan))
