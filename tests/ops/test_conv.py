import pickle

import numpy as np
import pytest

import fuelcpu
from fuelcpu import FuelError, ops, reference
from tests.harness import FLOATS, Inputs, assert_close, assert_same_bits, guarded, poisoned, to_dtype, wide


def random_geometry(rng):
    """Small enough to be quick, and often at an edge: empty, one pixel, or padded wider than the image."""

    def pick(*choices, size=None):
        return np.asarray(rng.choice(choices, size)).tolist()

    kernel, dilation, stride = pick(1, 2, 3, 3, 5, size=2), pick(1, 1, 1, 2, 7, size=2), pick(1, 1, 2, 3, 4, size=2)
    if rng.random() < 0.25:
        kernel, dilation, stride = [3, 3], [1, 1], [1, 1]
    padding, groups = pick(0, 1, 1, 2, 11, size=2), pick(1, 1, 2, 5)
    size = [
        max(pick(0, 1, 6, 13, 16, 35), (k - 1) * d + 1 - 2 * p)
        for k, d, p in zip(kernel, dilation, padding, strict=True)
    ]
    inputs, outputs = pick(0, 1, 1, 3, 17, 18, 33), pick(1, 1, 2, 3, 8, 16, 23)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return (pick(0, 1, 1, 2, 3, 7), groups * inputs, *size), (groups * outputs, inputs, *kernel), options


def check(op, *operands, **options):
    expected = getattr(reference, op)(*operands, **options)
    fuelcpu.set_num_threads(1)
    alone = getattr(ops, op)(*operands, **options)
    assert_close(alone, expected, slack=64)
    fuelcpu.set_num_threads(3)
    fenced = [guarded(x) if isinstance(x, np.ndarray) else x for x in operands]
    assert_same_bits(getattr(ops, op)(*fenced, **options, out=guarded(poisoned(alone), writable=True)), alone)
    return alone


@pytest.mark.emulated
@pytest.mark.parametrize("seed", range(120))
def test_random_geometries(seed, isa):
    new = Inputs(FLOATS[seed % 7 % 5], seed)
    x_shape, w_shape, options = random_geometry(new.rng)
    x, w, bias = new(*x_shape), new(*w_shape, scale=0.3), new(w_shape[0])
    y = check("conv2d", x, w, bias, **options)
    assert_same_bits(ops.conv2d(x[-1:], ops.pack(w), bias, **options), y[-1:])
    grad = new(*y.shape)
    check("conv2d_backward_input", grad, w, x_shape, **options)
    check("conv2d_backward_weight", x, grad, w_shape, **options)

    orders = [new.rng.permutation(4) if seed % 2 else [0, 2, 3, 1] for _ in range(3)]
    layout = "_".join(
        "".join(code[at] for at in order) for code, order in zip(["bf01", "oi01", "bf01"], orders, strict=True)
    )
    moved = check("conv2d", x.transpose(orders[0]), w.transpose(orders[1]), bias, **options, layout=layout)
    assert_same_bits(moved, y.transpose(orders[2]))

    pooling = (
        [(k - 1) * d + 1 for k, d in zip(w_shape[2:], options["dilation"], strict=True)],
        options["stride"],
        options["padding"],
    )
    x = new.special(x_shape[0], 3, *x_shape[2:])
    check("max_pool2d_backward", x, new(*check("max_pool2d", x, *pooling).shape), *pooling)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "padding"),
    [
        ((1, 2, 3, 3), (3, 2, 3, 3), (2, 700)),
        ((1, 16, 3, 3), (16, 16, 3, 3), (20, 150)),
        ((3, 300, 12, 12), (100, 300, 3, 3), 1),
        ((9, 70, 5, 5), (200, 70, 5, 5), 1),
        ((2, 3, 9, 9), (4, 3, 2, 4), ((0, 3), (2, 1))),
    ],
)
def test_wide_padding_and_long_sums(x_shape, w_shape, padding, isa):
    new = Inputs("f32")
    x, w = new(*x_shape), new(*w_shape)
    grad = check("conv2d", x, w, padding=padding, activation="gelu_erf")
    check("conv2d_backward_input", grad, w, x_shape, padding=padding)
    check("conv2d_backward_weight", x, grad, w_shape, padding=padding)


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", ["f32", "f64", "bf16", "f16"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "stride", "padding", "dilation"),
    [
        ((2, 18, 23, 25), (70, 18, 1, 1), 1, 0, 1),
        ((3, 260, 3, 5), (45, 260, 1, 1), 2, 0, 1),
        ((2, 3, 21, 300), (32, 3, 4, 4), 4, 0, 1),
        ((2, 64, 9, 8), (128, 32, 3, 3), 2, 1, 1),
        ((1, 36, 6, 7), (80, 18, 5, 2), 1, 3, (1, 9)),
        ((5, 40, 9, 11), (94, 20, 3, 3), 1, 1, 1),
        ((1, 270, 8, 7), (64, 270, 3, 3), 1, 1, 1),
        *(((2, 37, 9, 19), (37, 1, taps, taps), stride, taps // 2, 1) for taps in (3, 5, 7) for stride in (1, 2)),
        ((1, 16, 5, 5), (16, 1, 3, 3), 1 << 31, 1, 1),
        ((1, 16, 40, 70), (16, 1, 2, 9), (1, 3), 2, 2),
    ],
)
def test_each_method_keeps_its_bits_in_any_layout_and_batch(
    x_shape, w_shape, stride, padding, dilation, dtype, every_level
):
    new = Inputs(dtype)
    x, w, bias = new(*x_shape), new(*w_shape, scale=0.2), new(w_shape[0])
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": x_shape[1] // w_shape[1]}
    y = check("conv2d", x, w, bias, **options, activation="silu")
    last, packed = np.ascontiguousarray(x.transpose(0, 2, 3, 1)), ops.pack(w)
    assert_same_bits(ops.conv2d(x[-1:], packed, bias, **options, activation="silu"), y[-1:])
    for weight, order in [(packed, "oi01"), (w.transpose(2, 3, 1, 0), "01io")]:
        out = guarded(poisoned(np.ascontiguousarray(y.transpose(0, 2, 3, 1))), writable=True)
        ops.conv2d(guarded(last), weight, bias, **options, activation="silu", layout=f"b01f_{order}_b01f", out=out)
        assert_same_bits(out, y.transpose(0, 2, 3, 1))
    check("conv2d_backward_weight", x, y, w_shape, **options)


@pytest.mark.emulated
@pytest.mark.parametrize("groups", [1, 32])
def test_padding_adds_nothing_to_a_weight_that_is_not_finite(groups, isa):
    new = Inputs("f32")
    x, w = new(1, 32, 5, 5), new(32, 32 // groups, 5, 5)
    w[17, 0, 0, 0] = -np.inf
    assert np.isfinite(check("conv2d", x, w, padding=2, groups=groups, activation="relu")[0, 17, :2]).all()


@pytest.mark.emulated
@pytest.mark.parametrize("tiny", ["x", "w"])
@pytest.mark.parametrize("taps", [1, 2])
def test_bf16_subnormals_are_not_flushed(tiny, taps, every_level):
    new = Inputs("bf16")
    x = new(1, 16, 24, 24, scale=1e-39 if tiny == "x" else 1e30)
    w = new(64, 16, taps, taps, scale=1e-39 if tiny == "w" else 1e30)
    assert_same_bits(ops.conv2d(x, ops.pack(w)), check("conv2d", x, w))


def test_a_sliced_weight_is_read_where_it_lies():
    w = np.arange(1, 9, dtype=np.float32).reshape(2, 4, 1, 1)[:, 2:]
    assert ops.conv2d(np.ones((1, 2, 1, 1), np.float32), w).ravel().tolist() == [7, 15]


@pytest.mark.emulated
@pytest.mark.parametrize("channels", [2, 16])
@pytest.mark.parametrize("spoiled", ["x", "w"])
def test_an_infinity_reaches_only_the_sums_that_hold_it(spoiled, channels, isa):
    new = Inputs("f32")
    x, w = new(2, channels, 12, 12), new(channels, channels, 3, 3)
    clean = ops.conv2d(x, w, padding=1)
    (x if spoiled == "x" else w)[0, 1, 0, 0] = np.inf
    x[0, 0, 5, 5] = 0
    y = check("conv2d", x, w, padding=1)
    if spoiled == "x":
        assert_same_bits(y[1], clean[1])
    assert np.isnan(check("conv_transpose2d", x, w, stride=2, padding=1)).any() == (spoiled == "w")
    check("conv2d_backward_weight", x, clean, w.shape, padding=1)
    check("conv2d_backward_weight", clean, x, w.shape, padding=1)


def test_winograd_errs_no_more_than_the_plain_sum_and_can_be_turned_off(isa):
    new = Inputs("f32")
    x, w = new(1, 64, 28, 28), new(64, 64, 3, 3)
    fast, plain = (ops.conv2d(x, w, winograd=on) for on in (True, False))
    assert fast.tobytes() != plain.tobytes()
    assert_same_bits(plain[..., :3], ops.conv2d(x[..., :5], w))
    errors = [np.std(y - reference.conv2d(x, w)) / np.std(y) for y in (fast, plain)]
    print("RMS errors, with Winograd and without:", errors)
    assert errors[0] < errors[1] < 4e-7


def test_packed_filters_pickle_and_suit_only_convolutions():
    x, w = Inputs("bf16")(1, 16, 14, 14), Inputs("bf16")(16, 16, 3, 3)
    packed = pickle.loads(pickle.dumps(ops.pack(w)))
    assert_same_bits(packed.unpack(), w)
    assert_same_bits(ops.conv2d(x, packed), ops.conv2d(x, w))
    for call in (
        lambda: ops.linear(x, packed),
        lambda: ops.index_select(packed, [0]),
        lambda: ops.conv2d(x, ops.pack(w[0, 0])),
    ):
        with pytest.raises(FuelError, match="axes"):
            call()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": 3}, "groups is 3, expected a divisor"),
        ({"groups": 2}, r"the weight's channels are \(6, 4\), expected \(6, 2\)"),
        ({"groups": 0}, "groups is 0"),
        ({"stride": (1, 0)}, "stride is 0"),
        ({"stride": (1, 1, 1)}, "stride has 3 entries"),
        ({"padding": -1}, "padding is -1"),
        ({"padding": "same"}, "padding has 4 entries"),
        ({"dilation": 3}, r"the image is \(5, 5\), expected at least \(7, 7\)"),
        ({"stride": 1 << 40}, "stride is 1099511627776"),
        ({"weight": np.ones((6, 4, 0, 3))}, "the kernel's size is 0"),
        ({"bias": np.ones(5)}, "bias has shape"),
        *(({"layout": code}, "layout is") for code in ("nchw", "bf01_oi01", "bf01_oi01_bf00", "bf01_bf01_bf01", 3)),
    ],
)
def test_bad_calls_are_named(change, message):
    with pytest.raises(FuelError, match=f"conv2d: {message}"):
        ops.conv2d(**{"x": np.ones((1, 4, 5, 5)), "weight": np.ones((6, 4, 3, 3))} | change)


@pytest.mark.parametrize("window", [(3, 2, 1), (2, 1, 0), ((9, 12), 5, 2)])
def test_max_pooling_may_propagate_nan(isa, window):
    x = np.random.default_rng(0).standard_normal((2, 3, 21, 37), np.float32)
    x[0, 1, 0, 0] = x[1, 2, 20, 33] = x[1, 0, 7, 9] = np.nan
    got = ops.max_pool2d(x, *window, nan="propagate")
    assert 0 < np.isnan(got).mean() < 0.5
    np.testing.assert_array_equal(got, reference.max_pool2d(x, *window, nan="propagate"))


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("nan", ["skip", "propagate"])
def test_max_pooling_of_random_windows(nan, dtype, isa):
    new = Inputs(dtype)
    for trial in range(40):
        fuelcpu.set_num_threads(1 + trial % 3)
        kernel, stride, padding = new.rng.integers([[1], [1], [0]], [[7], [4], [5]], (3, 2))
        x = new(2, 5, *np.maximum(kernel - 2 * padding, 1) + new.rng.integers(0, [30, 70]))
        x[new.rng.random(x.shape) < 0.02] = np.nan
        expected = reference.max_pool2d(x, kernel, stride, padding, nan=nan)
        out = guarded(poisoned(expected.astype(x.dtype, "C")), writable=True)
        ops.max_pool2d(guarded(x), kernel, stride, padding, nan=nan, out=out)
        np.testing.assert_array_equal(wide(out), wide(to_dtype(expected, dtype)))


@pytest.mark.parametrize("dtype", ["f32", "f64", "bf16"])
@pytest.mark.parametrize(
    ("size", "taps", "padding"),
    [((8, 26), 3, 1), ((13, 37), 5, ((0, 3), (4, 1))), ((21, 530), 3, 0), ((3, 2), 3, ((4, 5), (20, 9)))],
)
def test_wide_depthwise_planes_have_the_bits_of_pixels(size, taps, padding, dtype, isa):
    new = Inputs(dtype)
    x, w, bias = guarded(new(2, 17, *size)), new(17, 1, taps, taps), new(17)
    w[3, 0, 0, 0] = np.inf
    options = {"padding": padding, "groups": 17, "activation": "relu"}
    expected = reference.conv2d(x, w, bias, **options)
    got = ops.conv2d(x, w, bias, **options, out=guarded(poisoned(expected.astype(x.dtype, "C")), writable=True))
    assert_close(got, expected, slack=32)
    assert_same_bits(got, ops.conv2d(np.moveaxis(x, 1, -1), w, bias, **options, layout="b01f_oi01_bf01"))
