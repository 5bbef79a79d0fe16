"""The paths for many small products, short axes, small images and large filters."""

import sys

import numpy as np
import pytest

from fuelcpu import ops, reference
from tests.harness import FLOATS, Inputs, assert_close, assert_same_bits, guarded, replayed, run_python
from tests.ops.test_conv import check

each_dtype = pytest.mark.parametrize("dtype", FLOATS)


@pytest.mark.emulated
@each_dtype
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 1, 1), (2, 2, 2), (3, 3, 3), (4, 4, 4), (1, 16, 1), (5, 1, 7), (2, 13, 9), (3, 131, 1), (12, 12, 12)],
)
def test_many_small_products(m, k, n, dtype, isa):
    new = Inputs(dtype)
    for batch in (19, 192):
        a, b = new(batch, m, k), new(batch, k, n)
        whole = check("matmul", a, b)
        assert_same_bits(ops.matmul(a[-1, -1:], b[-1]), whole[-1, -1:])
    check("matmul", a[0], b)
    check("matmul", a.reshape(4, 48, m, k), b[:48])
    assert_same_bits(ops.matmul(guarded(a)[1::2], guarded(b)[1::2]), whole[1::2])
    assert_close(ops.matmul(guarded(a.mT).mT, guarded(b.mT).mT), reference.matmul(a, b), slack=32)


@pytest.mark.emulated
@each_dtype
@pytest.mark.parametrize("k", [1, 3, 8, 31, 64, 127, 130, 1100])
def test_many_rows_against_few_columns(k, dtype, isa):
    new = Inputs(dtype)
    a = new(201, k)
    for b in (new(k), new(k, 2), new(k, 3)):
        assert_same_bits(ops.matmul(a[-1:], b), check("matmul", a, b)[-1:])
    check("matmul", a.reshape(3, 67, k), new(3, k, 1))
    w, bias = new(2, k), new(2)
    assert_close(ops.linear(a, w, bias, "silu"), reference.linear(a, w, bias, "silu"), slack=64)
    assert_close(ops.matmul(a.T.copy().T, w[0]), reference.matmul(a, w[0]), slack=64)


@pytest.mark.emulated
@each_dtype
@pytest.mark.parametrize("length", [1, 2, 3, 4, 5, 8, 9, 24, 25, 32])
def test_short_axes(length, dtype, isa):
    new = Inputs(dtype)
    for outer, inner in [(1, 1), (131, 1), (128, 1), (67, 2), (64, 4), (17, 7), (2, 3), (3, 531)]:
        x = new(outer, length, inner)
        assert_same_bits(ops.cumsum(x[-1:], axis=1), check("cumsum", x, axis=1)[-1:])
        x = new.special(outer, length, inner)
        check("cumsum", x, axis=1)
        x[-1] = np.nan
        for op in ("argmax", "argmin"):
            for nan in ("skip", "propagate"):
                check(op, x, axis=1, nan=nan)


@pytest.mark.emulated
@each_dtype
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((1, 70, 1, 1), (70, 300, 4, 4), {}),
        ((9, 300, 1, 1), (300, 23, 7, 7), {}),
        ((150, 16, 1, 1), (16, 3, 3, 5), {"groups": 2}),
        ((3, 5, 1, 1), (5, 1, 9, 9), {"groups": 5}),
        ((3, 40, 1, 1), (40, 9, 4, 4), {"stride": 2, "output_padding": 1}),
        ((7, 80, 2, 3), (80, 13, 7, 19), {"padding": ((1, 2), (3, 0)), "groups": 2}),
        ((2, 40, 2, 2), (40, 5, 5, 4), {"stride": (2, 3), "dilation": (3, 2), "padding": 2}),
        ((2, 40, 1, 155), (40, 20, 7, 2), {}),
        ((8, 20, 2, 1), (20, 2, 25, 25), {}),
    ],
)
def test_transposed_convolutions_of_small_images(x_shape, w_shape, options, dtype, isa):
    new = Inputs(dtype)
    x, w, bias = new(*x_shape), new(*w_shape, scale=0.3), new(w_shape[1] * options.get("groups", 1))
    whole = check("conv_transpose2d", x, w, bias, **options)
    assert_same_bits(ops.conv_transpose2d(x[-1:], ops.pack(w), bias, **options), whole[-1:])
    w[0, 0, -1, -1], x[0, 1, 0, 0] = np.inf, np.nan
    check("conv_transpose2d", x, w, **options)


def test_small_shapes_compile_to_the_same_bits(isa):
    def model(x, w):
        y = ops.relu(ops.conv_transpose2d(x, w)).reshape(-1, 4, 4)
        return ops.cumsum(ops.silu(ops.matmul(y, y)))

    x, w = Inputs("f32")(5, 40, 1, 1), Inputs("f32")(40, 9, 4, 4)
    assert_same_bits(replayed(model)(x, w), model(x, w))


@pytest.mark.parametrize("dtype", ["f32", "f64", "bf16"])
@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(1, 1030, 350), (2, 1030, 200), (5, 520, 150)])
def test_large_filters_give_the_same_bits_a_panel_at_a_time(groups, inputs, outputs, dtype, isa):
    new = Inputs(dtype)
    x, w, bias = new(2, groups * inputs, 8, 18), new(groups * outputs, inputs, 3, 3, scale=0.1), new(groups * outputs)
    x[1, 0, 0, 0] = np.inf  # which sends that image to the plain sum
    whole = check("conv2d", x, w, bias, padding=1, groups=groups)
    assert_same_bits(ops.conv2d(x, ops.pack(w), bias, padding=1, groups=groups), whole)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.measures_memory
@pytest.mark.parametrize("side", [4, 12])
def test_large_filters_are_not_copied_whole(side):
    program = f"""
        import numpy as np
        import fuelcpu

        def peak():
            return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) >> 10

        fuelcpu.set_num_threads(1)
        x, w = np.ones((1, 2048, {side}, {side}), np.float16), np.ones((2048, 2048, 3, 3), np.float16)
        before = peak()
        fuelcpu.ops.conv2d(x, w, padding=1)
        print(peak() - before)
    """
    assert int(run_python(program)) < 32
