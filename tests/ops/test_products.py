import copy
import pickle
import tracemalloc

import numpy as np
import pytest

import fuelcpu
from fuelcpu import ops, reference
from tests.harness import DTYPES, FLOATS, Inputs, assert_close, assert_same_bits, guarded
from tests.ops.cases import matmul

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_packed_weight_keeps_its_type_and_its_bits(dtype, isa):
    w = Inputs(dtype).special(1000, 301)
    packed = ops.pack(w)
    assert (packed.shape, packed.dtype) == (w.shape, w.dtype)
    assert w.nbytes <= packed.nbytes <= 1.03 * w.nbytes
    for twin in (packed, copy.deepcopy(packed), *(pickle.loads(pickle.dumps(packed, protocol)) for protocol in (2, 5))):
        assert_same_bits(twin.unpack(), w)


@pytest.mark.parametrize(("dtype", "weight"), [("f32", "f32"), ("f32", "bf16"), ("f64", "f64"), ("f16", "f16")])
def test_a_row_has_the_same_bits_in_any_batch_on_packed_weights(dtype, weight, isa):
    new = Inputs(dtype)
    x, w, bias = new(70, 600), ops.pack(new(150, 600, dtype=weight)), new(150)
    whole = ops.linear(x, w, bias, "silu")
    for rows in (1, 2, 3, 5, 7, 16, 24, 25):
        assert_same_bits(ops.linear(x[-rows:], w, bias, "silu"), whole[-rows:])


@pytest.mark.parametrize("dtype", ["f32", "f64", "bf16"])
@pytest.mark.parametrize(("k", "n"), [(601, 530), (300, 12), (20, 40), (1100, 3), (33_000, 18)])
def test_a_row_has_the_same_bits_in_any_batch_on_a_row_major_b(k, n, dtype, every_level):
    new = Inputs(dtype)
    a, b = new(31, k), new(k, n)
    whole = ops.matmul(a, b)
    for rows in (1, 2, 5, 7, 24):
        assert_same_bits(ops.matmul(a[-rows:], b), whole[-rows:])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("transposed", [False, True])
def test_an_operand_that_is_packed_on_the_way_keeps_the_bits(transposed, dtype, every_level):
    new = Inputs(dtype)
    a, b = new(500, 37), new(83, 37).T if transposed else new(37, 83)
    assert_same_bits(ops.matmul(a, b)[-40:], ops.matmul(a[-40:], b))


@pytest.mark.parametrize("rows", [1, 2, 7, 40])
def test_a_packed_fp8_nan_reaches_its_column(rows, isa):
    x, w = Inputs("f32")(rows, 301), Inputs("f8e4m3")(150, 301)
    clean = ops.linear(x, ops.pack(w))
    w[[3, 149], [7, 300]] = np.nan
    clean[:, [3, 149]] = np.nan
    np.testing.assert_array_equal(ops.linear(x, ops.pack(w)), clean)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("count", [1, 300])
@pytest.mark.parametrize("k", [1, 131, 258])
def test_rows_of_a_packed_weight(k, count, dtype, isa):
    new = Inputs(dtype)
    w, indices = new(1001, k), new.rng.integers(900, 1001, count)
    assert_same_bits(ops.index_select(ops.pack(w), indices), w[indices].astype("f8" if dtype == "f64" else "f4"))


@pytest.mark.parametrize("tiny", ["", "a", "b"])
def test_bf16_keeps_subnormals_and_its_bits_on_every_path(tiny, every_level):
    new = Inputs("bf16")
    a, w = new(70, 301), new(70, 301)
    if tiny:
        {"a": a, "b": w}[tiny][40] *= DTYPES["bf16"].type(2.0**-130)
    # In f32 the same sums are taken by plain FMAs.
    expected = ops.cast(ops.linear(ops.cast(a, "f32"), ops.pack(w)), "bf16")
    for got in (ops.linear(a, ops.pack(w)), ops.linear(a, w), ops.matmul(a.T.copy().T, w.T.copy())):
        assert_same_bits(got, expected)


@pytest.mark.parametrize("dtype", ["f32", "f64", "bf16", "f8e4m3", "i8", "u8"])
@pytest.mark.parametrize("transposed", ["a", "b", "ab"])
def test_transposed_views(transposed, dtype, every_level):
    for m, k, n in [(1, 40, 70), (5, 2100, 19), (53, 300, 70), (30, 200, 2), (3, 2, 4)]:
        a, b = matmul((2, m, k), (2, k, n), transposed)(Inputs(dtype), 0)
        a, b = (guarded(x) if x.flags.c_contiguous else guarded(x.mT).mT for x in (a, b))
        assert_close(ops.matmul(a, b), reference.matmul(a, b), slack=32)


def test_views_are_read_in_place():
    a, out = np.ones((600, 600), np.float32), np.empty((300, 300), np.float32)
    tracemalloc.start()
    ops.matmul(a[:, 300:].T, a[::2].T, out=out)
    ops.linear(a[:300], a[:, :300].T, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50_000
    assert (out == 600).all()


def test_integer_products_do_not_saturate_midway(every_level):
    row, column = np.int8([100, 100, 100, 0, 100, 0, 1, 0]), np.int8([100, 100, -100, 0, -100, 0, 5, 0])
    assert ops.matmul(row, column) == 5
    a, b = (np.tile(np.pad(x, (0, 56)), (17, 1)) for x in (row, column))
    assert (ops.matmul(a, b.T.copy()) == 5).all()


@pytest.mark.parametrize("k", [3, 1030, 70_001])
def test_integer_products_are_exact_over_the_whole_range(k, every_level):
    """The second half cancels the first, so that the clamp hides nothing."""
    rng = np.random.default_rng(k)
    a, b = rng.integers(-128, 128, (7, k), np.int8), rng.integers(-127, 128, (k, 19), np.int8)
    a[0], b[:, 0], last = -128, 127, rng.integers(-128, 128, (1, 19), np.int8)
    assert (ops.matmul(np.hstack([a, a, np.ones((7, 1), np.int8)]), np.vstack([b, -b, last])) == last).all()
    unsigned = b.view(np.uint8)
    assert (ops.matmul(np.eye(7, k, dtype=np.uint8), unsigned)[:k] == unsigned[:7]).all()
    assert (ops.matmul(unsigned.T, np.eye(k, 3, dtype=np.uint8)) == unsigned[:3].T).all()


def test_integer_sums_do_not_wrap(every_level):
    for a, b, expected in [
        (np.int8(-128), np.int8(-128), 127),
        (np.int8(-128), np.int8(127), -128),
        (np.uint8(255), np.uint8(255), 255),
    ]:
        for k in (32_768, 33_100, 140_000):
            assert ops.matmul(np.full(k, a), np.full(k, b)) == expected


def test_a_deep_sum_is_accurate(isa):
    for n in (1, 20):
        sums = ops.matmul(np.full(1 << 19, 0.1, np.float32), np.ones((1 << 19, n), np.float16).astype(np.float32))
        np.testing.assert_allclose(sums, 0.1 * (1 << 19), rtol=1e-5)


def test_zero_sized_and_broadcast_batches():
    for a, b in [
        ((0, 2, 3), (3, 4)),
        ((1, 2, 3), (0, 3, 4)),
        ((2, 0), (0, 4)),
        ((0, 2, 3), (0, 3, 4)),
        ((2, 1, 2, 3), (5, 3, 1)),
    ]:
        assert_same_bits(ops.matmul(np.ones(a), np.ones(b)), np.ones(a) @ np.ones(b))
    shared = np.broadcast_to(np.arange(6.0).reshape(3, 2), (4, 3, 2))
    assert_same_bits(ops.matmul(shared.mT, shared), shared.mT @ shared)
    assert ops.matmul(np.ones((4, 1, 1)), [[[1]], [[2]]]).ravel().tolist() == [1, 1, 2, 2]


def test_a_product_may_be_written_into_its_operand():
    a = np.float32([[1, 2], [3, 4]])
    assert ops.matmul(a, a, out=a).tolist() == [[7, 10], [15, 22]]


def test_the_thread_count_never_changes_a_small_product(isa):
    new = Inputs("f32")
    a, b, results = new(1, 56), new(56, 444), set()
    for threads in (1, 2, 6):
        fuelcpu.set_num_threads(threads)
        results.add(ops.matmul(a, b).tobytes())
    assert len(results) == 1
