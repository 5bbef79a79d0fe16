"""Results that are exact, or finite, wherever the right answer is."""

import math

import numpy as np
import pytest

import fuelcpu
from fuelcpu import FuelError, ops, reference
from fuelcpu._core.weight_formats import GGML_FORMATS, QUANTIZABLE
from tests.harness import DTYPES, Inputs, assert_same_bits, guarded, poisoned, replayed

f32 = np.float32
each_working_type = pytest.mark.parametrize("dtype", ["f32", "f64"])


def assert_near(got, expected, tolerance=1e-5):
    """Relative to the largest result, however large or small that is."""
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@each_working_type
def test_logarithms_are_exact_on_powers(dtype, isa):
    info = np.finfo(DTYPES[dtype])
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    np.testing.assert_array_equal(ops.log2(np.ldexp(1.0, twos).astype(info.dtype)), twos)
    tens = np.arange(math.ceil(math.log10(info.tiny)), math.log10(info.max)).astype(int)
    np.testing.assert_array_equal(ops.log10(np.array([float(f"1e{n}") for n in tens], info.dtype)), tens)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int8, np.int16, np.uint32, np.int32])
def test_sums_of_integers_have_64_bits(dtype, isa):
    x = np.full((3, 300, 5), 1 if dtype is np.bool_ else np.iinfo(dtype).min or np.iinfo(dtype).max, dtype)

    def sums(module, x):
        return [module.sum(x), module.sum(x, 1), module.sum(x, (0, 2)), module.sum(x, ()), module.cumsum(x, 1)]

    for got in (sums(ops, x), sums(reference, x), replayed(lambda x: sums(ops, x))(x)):
        for ours, theirs in zip(got, sums(np, x), strict=True):
            assert_same_bits(ours, np.asarray(theirs))
    assert_same_bits(replayed(lambda x: x.sum(1))(x), x.sum(1))


def test_any_byte_but_zero_is_true(isa):
    odd = np.random.default_rng(0).choice(np.uint8([0, 0, 1, 2, 128, 255]), (2, 70, 150))
    calls = [lambda x, dtype=dtype: ops.cast(x, dtype) for dtype in (*DTYPES, "u8", "i8", "i16", "i32", "i64", bool)]
    for op in (ops.eq, ops.ne, ops.lt, ops.le, ops.gt, ops.ge, ops.logical_and, ops.logical_xor):
        calls += [lambda x, op=op: op(x[0], x[1]), lambda x, op=op: op(x, True)]
    for op in (ops.sum, ops.cumsum, ops.argmax, ops.argmin, ops.any, ops.all):
        calls += [lambda x, op=op, axis=axis: op(x, axis) for axis in (1, 2)]
    for queries in (3, 70):
        q, k = Inputs("f32")(2, 1, queries, 8), Inputs("f32", 1)(2, 1, 150, 8)
        calls += [
            lambda x, q=q, k=k, rows=rows: ops.attention(q, k, k, mask=x[:, None, :rows]) for rows in (1, queries)
        ]
    for call in calls:
        assert_same_bits(call(odd.view(bool)), call(odd != 0))


@pytest.mark.parametrize("count", [0, 1, 37, 4097, 300_001])
@pytest.mark.parametrize(
    ("dtype", "start", "step"),
    [("i32", 2**31 - 1, -7), ("i64", -(2**62) + 1, 2**41 + 1), ("f32", 1e7, 0.1), ("f64", -0.3, 1 / 3)],
)
def test_arange(count, dtype, start, step, isa):
    fuelcpu.set_num_threads(3)
    expected = (start + np.arange(count) * step).astype(f"{dtype[0]}{int(dtype[1:]) // 8}")
    assert_same_bits(ops.arange(count, dtype, start, step, out=guarded(poisoned(expected), True)), expected)
    assert_same_bits(reference.arange(count, dtype, start, step).astype(expected.dtype), expected)


def test_arange_in_a_plan():
    x = np.ones(50_000, np.int64)
    assert_same_bits(replayed(lambda x: ops.add(x, ops.arange(50_000)))(x), np.arange(1, 50_001))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [((-1,), "count"), ((3, "f16"), "f16"), ((3, "i64", 0.5), "start"), ((3, "i32", 2**31 - 2), "the last element")],
)
def test_arange_refuses(arguments, cause):
    with pytest.raises(FuelError, match=cause):
        ops.arange(*arguments)


@each_working_type
@pytest.mark.parametrize("shape", [(2, 2, 2), (3, 70, 50), (300, 2, 3), (2, 3, 140_000)])
def test_a_mean_does_not_overflow(shape, dtype, isa):
    largest = np.finfo(DTYPES[dtype]).max
    shares = np.random.default_rng(0).uniform(0.6, 0.9, shape).astype(largest.dtype)
    for axis in (None, 0, 1, 2, (0, 2)):
        for view in (shares, shares.T):
            assert_near(ops.mean(view * largest, axis) / largest, view.mean(axis, np.float64))


def test_a_sum_overflows_only_with_its_result(isa):
    x = f32([[3e38, -3e38] * 40, [3e38] * 80, [1, -np.inf] * 40, [np.nan, 3e38] * 40])
    for got in (ops.sum(x, 1), ops.sum(x.T.copy(), 0)):
        np.testing.assert_array_equal(got, [0, np.inf, -np.inf, np.nan])


@pytest.mark.parametrize(("mean", "spread"), [(3e38, 0), (0, 5e37), (0, 1e-30), (1e8, 4)])
def test_variance_has_the_range_and_digits_of_f64(mean, spread, isa):
    x = (mean + spread * np.random.default_rng(0).standard_normal((40, 3, 1100))).astype(f32)
    for axis in (None, 0, 2, (0, 2)):
        with np.errstate(over="ignore"):
            for name in ("var", "std"):
                expected = getattr(np, name)(x.astype(np.float64), axis, ddof=1).astype(f32)
                np.testing.assert_allclose(getattr(ops, name)(x, axis, correction=1), expected, rtol=2e-7)


@pytest.mark.parametrize("op", ["layer_norm_backward", "rms_norm_backward"])
@pytest.mark.parametrize("width", [20, 100, 4000])
@pytest.mark.parametrize(("dtype", "size"), [("f32", 1e36), ("f32", 5e37), ("f64", 1e307)])
def test_a_norms_gradient_does_not_overflow(op, width, dtype, size, isa):
    x = Inputs(dtype)(5, width) * 3
    x[1] += 100
    grad = 1 + Inputs(dtype, 1)(5, width) / 4 + np.sign(x)
    large = grad * size
    large[2] = grad[2]
    got, expected = getattr(ops, op)(x, large), getattr(reference, op)(x, grad)
    assert_near(np.delete(got, 2, 0) / size, np.delete(expected, 2, 0))
    assert_same_bits(got[2], getattr(ops, op)(x, grad)[2])


@pytest.mark.parametrize("shape", [(30, 3), (4, 3, 50)])
def test_norms_over_channels_at_the_ends_of_the_range(shape, isa):
    x, grad, ones = Inputs("f32")(*shape), Inputs("f32", 1)(*shape), np.ones(3, f32)
    lopsided = np.where(x > 0.8, f32(3e38), f32(-3e38))
    assert_near(ops.batch_norm_training(lopsided)[0], reference.batch_norm_training(lopsided)[0])
    assert_near(ops.group_norm(lopsided, 1, eps=1), reference.group_norm(lopsided, 1, eps=1))
    steep = x * f32(1e-10), 0 * ones, ones * f32(1e-20), ones * f32(1e30), None, 0
    assert_near(ops.batch_norm(*steep), reference.batch_norm(*steep))
    for spread, size in [(0.01, 5e35), (1e18, 1e-8)]:
        given = x * f32(spread), grad * f32(size), 0 * ones, ones * f32(spread**2)
        assert_near(ops.batch_norm_backward(*given)[0], reference.batch_norm_backward(*given)[0])


def test_the_delta_rule_normalises_huge_keys(isa):
    new = Inputs("f32")
    q, k, v, g, beta = *new(3, 1, 5, 2, 20), -new.positive(1, 5, 2), new.positive(1, 5, 2) / 4
    given = q * f32(1e30), k * f32(1e20), v, g, beta
    assert_near(ops.gated_delta_rule(*given, l2norm=True)[0], reference.gated_delta_rule(*given, l2norm=True)[0])


@pytest.mark.parametrize(("queries", "keys"), [(1, 30), (2, 2000), (70, 200)])
def test_attention_takes_huge_values(queries, keys, isa):
    new = Inputs("f32")
    q, k, v = new(2, 2, queries, 12, scale=0.2), new(2, 1, keys, 12), new.positive(2, 1, keys, 12)
    huge = v.copy()
    huge[0, ..., 1::2] *= f32(8e37)
    got, usual = ops.attention(q, k, huge, causal=True), ops.attention(q, k, v, causal=True)
    assert_near(got, reference.attention(q, k, huge, causal=True))
    assert_same_bits(got[..., ::2], usual[..., ::2])
    assert_same_bits(got[1], usual[1])


def test_attention_in_f64_keeps_its_scale_and_cap():
    q, k, v = Inputs("f64")(3, 1, 1, 5, 12)
    weights = np.exp(0.7 * np.tanh(q @ k.mT / math.sqrt(12) / 0.7))
    for module in (ops, reference):
        assert_near(module.attention(q, k, v, softcap=0.7), weights / weights.sum(-1, keepdims=True) @ v, 1e-14)


MASKS = {
    "a row": np.s_[:, :, 2],
    "a corner": np.s_[:, :, 2, 2],
    "a row of one kernel": np.s_[17, 3, 2],
    "a corner of one filter": np.s_[17, :, 2, 2],
    "a corner of one channel": np.s_[:, 3, 2, 2],
}


@pytest.mark.parametrize("hidden", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("side", [10, 40])
@pytest.mark.parametrize("remainder", [0, 1e-12])
def test_a_masking_kernel_takes_the_plain_sum(hidden, side, remainder, isa):
    x, w = Inputs("f32")(1, 32, side, side), Inputs("f32", 1)(32, 32, 3, 3)
    x[:, :, -1], w[hidden] = -9999, remainder
    for weight in (w, ops.pack(w)):
        assert_same_bits(ops.conv2d(x, weight), ops.conv2d(x, weight, winograd=False))
    assert_same_bits(ops.conv_transpose2d(x, w), ops.conv_transpose2d(x, w, winograd=False))


def test_pixels_behind_a_mask_change_nothing(isa):
    x, w = Inputs("f32")(1, 32, 10, 10), Inputs("f32", 1)(32, 32, 3, 3)
    x[:, :, -1], w[:, :, 2] = -9999, 0
    assert_near(ops.conv2d(x, w), reference.conv2d(x, w), 1e-6)


def test_a_lone_zero_and_empty_kernels_keep_winograds_method():
    x, w = Inputs("f32")(1, 32, 10, 10), Inputs("f32", 1)(32, 32, 3, 3)
    w[0, 0, 0, 0] = w[1] = 0
    assert_same_bits(ops.conv2d(x, ops.pack(w)), ops.conv2d(x, w))
    assert (ops.conv2d(x, w) != ops.conv2d(x, w, winograd=False)).any()


def test_winograds_sums_overflow_no_sooner_than_plain_ones(isa):
    x, w = np.zeros((1, 16, 10, 10), f32), np.full((16, 16, 3, 3), 1e-3, f32)
    x[0, 0] = 1e38
    assert_near(ops.conv2d(x, w), reference.conv2d(x, w))


@pytest.mark.parametrize("format", ["int8", "f8e4m3", "nf4"])
def test_the_largest_weights_stay_finite(format):
    w = np.finfo(f32).max * np.linspace(-1, 1, 64, dtype=f32)[None]
    assert_near(ops.dequantize(ops.quantize(w, format)), w.astype(np.float64), 0.005 if format == "int8" else 0.16)


@pytest.mark.parametrize("format", [name for name in GGML_FORMATS if name in QUANTIZABLE and name != "mxfp4"])
@pytest.mark.parametrize("size", [1e-4, 1e-5, 1e-6, 1e-7, 1e-9])
def test_tiny_weights_get_what_a_subnormal_scale_can_give(format, size, isa):
    w = Inputs("f32")(8, 512)
    usual = np.std(ops.dequantize(ops.quantize(w, format)) - w)
    quantised = ops.quantize(w * f32(size), format)
    values = ops.dequantize(quantised)
    # A step is at least the least f16, and iq4's are over ten of those.
    step = 2.0**-24 * (16 if "iq4" in format else 1)
    assert np.std(values / size - w) <= min(1.25 * np.hypot(usual, 0.4 * step / size), 1.05)
    for weight in (quantised, ops.pack(quantised)):
        assert_near(ops.linear(w[:2], weight), w[:2].astype(np.float64) @ values.T, 0.02)
