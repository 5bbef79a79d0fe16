"""int16 in layers, experts, convolutions and attention, against the float64 reference on the unrounded operands."""

import itertools

import numpy as np
import pytest

import fuelcpu
from fuelcpu import FuelError, ops, reference
from fuelcpu._core.runtime import int16_pays
from fuelcpu.ops._packed import pack_int16_filters
from tests.harness import Inputs, assert_close, assert_same_bits, guarded, wide
from tests.ops.test_narrowed import distance, masks, on_any_threads

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 200, 64), (2, 130, 513), (3, 256, 257), (7, 70, 31), (19, 192, 256), (101, 128, 1100), (250, 33, 1)],
)
@pytest.mark.parametrize("activation", [None, "relu", "gelu_erf"])
def test_a_layer_errs_by_under_2e_4_and_keeps_a_rows_bits(m, n, k, activation, every_level):
    new = Inputs("f32")
    x, w, bias, residual = guarded(new(m, k)), new(n, k), guarded(new(n)), guarded(new(m, n))
    coded = ops.quantize(guarded(w), "int16")
    got = on_any_threads(ops.linear, x, ops.pack(coded), bias, activation, residual=residual, like=residual)
    assert distance(got, reference.linear(x, w, bias, activation, residual=residual)) < 2e-4
    assert_same_bits(ops.linear(x, coded, bias, activation, residual=residual), got)
    assert_same_bits(ops.linear(x[-1:], ops.pack(coded), bias, activation, residual=residual[-1:]), got[-1:])


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_a_narrow_layer_is_the_f32_one_rounded_once(dtype, every_level):
    new = Inputs(dtype)
    x, w, bias = guarded(new(37, 300)), ops.pack(ops.quantize(new(128, 300), "int16")), new(128)
    expected = ops.linear(x.astype(np.float32), w, bias.astype(np.float32))
    assert_same_bits(ops.linear(x, w, bias), ops.cast(expected, dtype))


def test_an_empty_sum_gives_the_bias(isa):
    w = ops.quantize(np.zeros((64, 0), np.float32), "int16")
    assert (ops.linear(np.zeros((2, 0), np.float32), ops.pack(w), np.ones(64, np.float32)) == 1).all()


@pytest.mark.parametrize("live", [1, 2, 3, 4, 5, 16, 100, 256])
def test_parallel_rows_do_not_overflow(live, every_level):
    """They meet the bound of Cauchy and Schwarz."""
    rows = np.zeros((3, 512), np.float32)
    rows[:, :live] = [[1], [3], [7]]
    x = np.concatenate([rows, -rows])
    np.testing.assert_allclose(ops.linear(x, ops.quantize(x, "int16")), wide(x) @ wide(x).T, rtol=5e-4)


def test_zero_tiny_huge_and_non_finite_inputs(every_level):
    new = Inputs("f32")
    w, x = new(70, 300), new(20, 300) * np.float32([0, 1e-25, 1e-18, 1e20, 1e35] * 4)[:, None]
    x[7, 299], x[8, 0], x[12, :256] = np.nan, np.inf, 0
    got, expected = ops.linear(x, ops.quantize(w, "int16")), reference.linear(x, w)
    assert (got[::5] == 0).all()
    assert np.isnan(got[7:9]).all()
    assert all(distance(got[row], expected[row]) < 3e-4 for row in range(20) if row % 5 and row not in (7, 8))


def test_weights_of_any_finite_size(isa):
    w = np.float32([[np.finfo(np.float32).max, -1e38, 0], [1e-30, 3e-31, -2e-30], [0, 0, 0]])
    np.testing.assert_allclose(ops.dequantize(ops.quantize(w, "int16")), w, rtol=2e-4)
    with pytest.raises(FuelError, match="NaN or infinity"):
        ops.quantize(np.float32([[1, np.inf]]), "int16")


def test_experts_have_the_bits_of_layers(every_level):
    new = Inputs("f32")
    x, w, ids = new(30, 290), new(3, 70, 290), new.indices(3, 30, 2)
    layers = np.stack([ops.linear(x, ops.quantize(expert, "int16")) for expert in w], 1)
    for coded in (ops.quantize(w, "int16"), ops.pack(ops.quantize(w, "int16"))):
        assert_same_bits(ops.grouped_linear(x, coded, ids), np.take_along_axis(layers, ids[..., None].astype(int), 1))


@pytest.mark.parametrize("pixels", [False, True])
@pytest.mark.parametrize(
    ("inputs", "outputs", "taps", "options"),
    [
        (24, 64, (1, 1), {"activation": "relu"}),
        (50, 80, (3, 3), {"padding": 1, "stride": 2}),
        (32, 128, (3, 3), {"padding": 1, "winograd": False, "groups": 2}),
        (32, 32, (1, 7), {"padding": (0, 6), "dilation": 2}),
        (140, 96, (2, 2), {"stride": 3}),
        (82, 70, (3, 3), {"padding": 1, "activation": "relu"}),
        (300, 32, (3, 3), {}),
    ],
)
def test_a_convolution_errs_by_under_2e_4(inputs, outputs, taps, options, pixels, every_level):
    new = Inputs("f32")
    x, w, bias = new(2, inputs * options.get("groups", 1), 11, 10), new(outputs, inputs, *taps), new(outputs)
    expected = reference.conv2d(x, w, bias, **{name: x for name, x in options.items() if name != "winograd"})
    if pixels:
        x, expected, options = (
            np.moveaxis(x, 1, -1),
            np.moveaxis(expected, 1, -1),
            options | {"layout": "b01f_oi01_b01f"},
        )
    packed = pack_int16_filters(w)
    got = on_any_threads(ops.conv2d, guarded(x), packed, bias, **options, like=expected.astype(np.float32, "C"))
    assert 1e-5 < distance(got, expected) < 2e-4
    assert_same_bits(ops.conv2d(x[1:], packed, bias, **options), got[1:])


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(3, 64, 1), (32, 4, 1), (32, 84, 2), (1, 32, 32)])
def test_a_convolution_that_would_not_gain_stays_in_f32(inputs, outputs, groups, isa):
    new = Inputs("f32")
    x, w = new(1, inputs * groups, 9, 9), new(outputs, inputs, 3, 3)
    assert_close(ops.conv2d(x, pack_int16_filters(w), groups=groups), reference.conv2d(x, w, groups=groups), slack=64)


def test_an_infinite_pixel_spoils_only_its_own_windows(every_level):
    new = Inputs("f32")
    x, w = new(2, 32, 12, 12), new(64, 32, 3, 3)
    x[0, 5, 4, 4] = np.inf
    got, expected = ops.conv2d(x, pack_int16_filters(w)), reference.conv2d(x, w)
    assert (np.isfinite(got) == (is_finite := np.isfinite(expected))).all()
    assert distance(got[is_finite], expected[is_finite]) < 2e-4


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(("queries", "keys", "d", "dv"), [(33, 97, 6, 23), (230, 201, 64, 64), (70, 30, 128, 1)])
def test_attention_errs_by_under_2e_4(queries, keys, d, dv, dtype, every_level):
    new = Inputs(dtype)
    q, k, v = guarded(new(1, 4, queries, d, dtype="f32")), guarded(new(1, 2, keys, d)), guarded(new(1, 2, keys, dv))
    for mask, causal in zip(masks(queries, keys), itertools.cycle([True, False])):
        options = {"causal": causal, "align": "top_left", "mask": mask}
        expected = reference.attention(q, k, v, **options)
        got = on_any_threads(ops.attention, q, k, v, **options, precision="int16", like=expected.astype(np.float32))
        assert 1e-5 * int16_pays() < distance(got, expected) < 2e-4


@pytest.mark.parametrize("size", [0, 1e-20, 1, 3e38])
@pytest.mark.parametrize("sharpness", [0, 100])
def test_attention_does_not_overflow(size, sharpness, every_level):
    """Equal values meet the bound, whether the weights are flat or not."""
    new, v = Inputs("f32"), np.full((1, 1, 200, 16), size, np.float32)
    fuelcpu.set_num_threads(1)
    got = ops.attention(new(1, 1, 64, 16) * sharpness, new(1, 1, 200, 16), v, precision="int16")
    np.testing.assert_allclose(got, size, rtol=1e-3)
