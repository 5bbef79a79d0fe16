"""Small inputs that other kernel libraries have got wrong, with the right results written out."""

import numpy as np
import pytest

import fuelcpu
from fuelcpu import CpuStorageBytes, byte_kernels, ops, reference
from tests.harness import DTYPES, FLOATS, Inputs, all_values, assert_close, assert_same_bits, wide

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("isa")]

f32, BF16 = np.float32, DTYPES["bf16"]
inf, nan = np.inf, np.nan
equal = np.testing.assert_array_equal


@pytest.mark.parametrize("repeats", [1, 11])
def test_rem_in_every_position(repeats):
    a, b = f32([1e20, 5.5, -7, 1e10, 7, -5, inf, 1]), f32([3, inf, 3, 3, -3, inf, 1, 0])
    equal(ops.rem(np.tile(a, repeats), np.tile(b, repeats)), [2, 5.5, 2, 1, -2, inf, nan, nan] * repeats)


def test_sin_and_cos_of_large_arguments():
    np.testing.assert_allclose(ops.sin(f32([1e9, 1e10])), [0.5458434, -0.4875060], atol=1e-7)
    np.testing.assert_allclose(ops.cos(f32([1e9, 1e10])), [0.8378872, 0.8731197], atol=1e-7)


@pytest.mark.parametrize("dtype", FLOATS)
def test_signed_zeros(dtype):
    x = np.array([-0.0, -0.5, nan] * 20, DTYPES[dtype])
    for op, negative in {"relu": [1, 0], "sign": [0, 1], "round": [1, 1], "ceil": [1, 1], "floor": [1, 1]}.items():
        equal(np.signbit(wide(getattr(ops, op)(x))).reshape(-1, 3)[:, :2], [negative] * 20, op)
    assert not np.signbit(wide(ops.affine(x, 1, 0.0))[0])
    assert np.signbit(wide(ops.affine(x, 1, -0.0))[0])
    assert wide(ops.powi(x, -1))[0] == (-448 if dtype == "f8e4m3" else -inf)


@pytest.mark.parametrize("op", ["floor", "ceil", "round"])
def test_rounding_of_halves_and_large_values(op):
    for x in (wide(all_values("bf16")).astype(f32), np.arange(-9, 9) / 2 + np.array([[0], [2**51], [-(2**52)]])):
        assert_close(getattr(ops, op)(x), getattr(reference, op)(x))


def test_powi_backward_at_the_extremes():
    equal(ops.powi_backward(f32([0, nan]), f32([1, 1]), 0), [0, 0])
    equal(ops.powi_backward(f32([1, -1, 2]), f32([1, 1, 1]), -(2**31)), [-(2**31), 2**31, 0])


def test_softplus_neither_overflows_nor_collapses():
    np.testing.assert_allclose(ops.softplus([1000, -40, -700]), [1000, np.exp(-40), np.exp(-700)], rtol=1e-15)


def test_narrow_sums_do_not_stall():
    ones = np.ones(512, BF16)
    assert (ops.sum(ones), ops.cumsum(ones)[-1], ops.cumsum(ones.reshape(-1, 1).repeat(2, 1), 0)[-1, 0]) == (512,) * 3
    assert (ops.softmax(np.zeros(512, BF16)) == 1 / 512).all()
    equal(ops.sum(np.ones((4096, 2), np.float16), 0), [4096, 4096])
    for op in (ops.index_add, ops.scatter_add):
        assert op(np.zeros(1, BF16), np.zeros(512, int), ones, 0)[0] == 512
    assert ops.pad_backward(ones, [(511, 0)], "replicate")[0] == 512


@pytest.mark.parametrize(
    ("shape", "axis"), [((65536, 2), 0), ((1 << 20,), 0), ((16384, 70), 0), ((20000, 2, 3), (0, 2))]
)
def test_long_sums_are_accurate_on_any_axis(shape, axis):
    assert np.abs(ops.mean(np.full(shape, 0.1, f32), axis) - f32(0.1)).max() <= 64 * np.spacing(f32(0.1))


def test_sums_beyond_the_integers_of_f32():
    equal(ops.mean(np.ones((20_000_000, 2), BF16), 0), [1, 1])
    assert ops.cumsum(np.ones(20_000_000, f32))[-1] == 20_000_000


def test_prefix_sums_of_probabilities_never_decrease():
    x = np.random.default_rng(0).random(200_000, f32) ** 40
    assert (np.diff(ops.cumsum(x)) >= 0).all()


def test_layer_norm_under_a_large_mean():
    np.testing.assert_allclose(
        ops.layer_norm(f32([40000, 40001, 40002, 40003])), [-1.341635, -0.447212, 0.447212, 1.341635], atol=1e-6
    )
    for width in (1000, 70_000):
        x, grad = Inputs("f32")(2, width) + f32(1e5), Inputs("f32", 1)(2, width)
        assert_close(ops.layer_norm(x), reference.layer_norm(x), slack=16)
        assert_close(ops.layer_norm_backward(x, grad), reference.layer_norm_backward(x, grad), slack=16)
        assert (ops.layer_norm(np.full(width, 12345.678, f32)) == 0).all()


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm", "softmax", "log_softmax"])
def test_a_long_row_has_the_same_bits_alone_and_in_a_batch(op):
    fuelcpu.set_num_threads(3)
    x = Inputs("f32")(4, 100_000)
    assert_same_bits(getattr(ops, op)(x[2]), getattr(ops, op)(x)[2])


def test_lanes_that_hold_only_minus_infinity():
    x, hot = np.full(8192, -inf, f32), np.arange(8192) == 5000
    x[5000] = 10
    assert ops.cross_entropy(x, 5000) == 0
    equal(ops.softmax(x), hot)
    equal(ops.log_softmax(x), np.where(hot, 0, -inf))


def test_softmax_keeps_subnormal_probabilities():
    x = f32([0, -90, -100, -103, -200])
    assert_close(ops.softmax(x), reference.softmax(x), ulps=1)


def test_cross_entropy_conventions():
    assert ops.cross_entropy(np.full((2, 3), nan, f32), [1, 1], ignore_index=1) == 0
    assert ops.cross_entropy(np.zeros((0, 3), f32), []) == 0
    equal(ops.cross_entropy(np.zeros((2, 0), f32), [5, -7], "none"), [0, 0])
    np.testing.assert_allclose(ops.cross_entropy(f32([20, 0]), 0), np.exp(-20), rtol=1e-6)


def test_a_leading_nan_does_not_win():
    x = f32([[nan, 1, 2, 2], [nan, nan, nan, nan], [nan, -inf, nan, -inf]])
    equal(ops.argmax(x), [2, 0, 1])
    equal(ops.argmax(x.T.copy(), 0), [2, 0, 1])
    equal(ops.max(x, 1), [2, -inf, -inf])
    equal(ops.min(x, 1), [1, inf, -inf])
    equal(ops.max_to_backward(x, f32([[inf], [1], [1]])), [[0, 0, inf, inf], [0] * 4, [0, 0.5, 0, 0.5]])


def test_reductions_of_nothing_and_over_nothing():
    equal(ops.sum(np.zeros((0, 2), f32), 0), [0, 0])
    assert (ops.max(f32([])), ops.min(f32([])), ops.sum(f32(3))) == (-inf, inf, 3)
    equal(ops.mean(f32([1, 2]), ()), [1, 2])
    assert ops.mean(np.zeros((0, 2), f32), 1).shape == (0,)


def test_extreme_shifts_and_diagonals():
    x = np.arange(6).reshape(2, 3)
    equal(ops.roll([1, 2, 3], 1, 0), [3, 1, 2])
    equal(ops.roll(x, 2**63 - 1, 1), np.roll(x, (2**63 - 1) % 3, 1))
    equal([ops.triu(x, -(2**63)), ops.tril(x, 2**63 - 1), ops.triu(x, 2**63 - 1)], [x, x, 0 * x])
    equal(ops.pad([1, 2, 3], [(2, 2)], "reflect"), [3, 2, 1, 2, 3, 2, 1])


def test_sum_of_read_only_memory_at_an_odd_address():
    x, out = (
        CpuStorageBytes.borrow(memoryview(b"\0" + np.arange(1, 18, dtype=f32).tobytes())[1:]),
        CpuStorageBytes.alloc(4),
    )
    byte_kernels.sum_reduce_f32(x, out, [17], [0])
    assert out.as_slice("f32")[0] == 153


def test_outputs_too_large_for_the_caches():
    x = np.arange(2051 * 2050, dtype=f32).reshape(2051, 2050)
    assert_same_bits(ops.sub(x, x[0]), x - x[0])
    assert_same_bits(ops.contiguize(x.T), x.T.copy())
