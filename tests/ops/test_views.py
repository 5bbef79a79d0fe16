"""Views are read and written where they lie."""

import threading
import tracemalloc

import numpy as np
import pytest

import fuelcpu
from fuelcpu import ops, reference
from tests.harness import Inputs, assert_close, assert_same_bits, guarded, poisoned, replayed
from tests.ops.cases import CASES
from tests.ops.test_against_reference import call, check, each_array

# A sum follows its operand's order in memory, and a product's loops follow its layout.
REORDERED = ("sum", "mean", "adaptive_avg_pool2d", "sum_to", "matmul", "fused_linear", "linear")


class Scattered:
    """A random view with x's values, whose first or last byte in memory touches a guard page."""

    def __init__(self, rng, x, writable=False, dense_rows=False):
        rank = x.ndim - (dense_rows and x.ndim > 0)
        order = [*rng.permutation(rank), *range(rank, x.ndim)] if rng.random() < 0.6 else [*range(x.ndim)]
        strides, step = [0] * x.ndim, x.itemsize
        for axis in reversed(order):
            step *= 1 if axis >= rank else int(rng.choice([1, 1, 1, 2]))
            strides[axis] = -step if axis < rank and rng.random() < 0.15 else step
            step = step * max(x.shape[axis], 1) + x.itemsize * int(rng.choice([0, 0, 3]))
        travels = [(size - 1) * stride for size, stride in zip(x.shape, strides, strict=True)] if x.size else []
        self.memory = np.full(sum(map(abs, travels)) + x.itemsize, 0x55, np.uint8)
        self.layout = x.shape, x.dtype, -sum(min(travel, 0) for travel in travels), strides
        self.view_of(self.memory)[...] = x
        self.memory = guarded(self.memory, writable, at_start=rng.random() < 0.5)
        self.view = self.view_of(self.memory)

    def view_of(self, memory):
        shape, dtype, offset, strides = self.layout
        return np.ndarray(shape, dtype, memory, offset, strides)

    def assert_gaps_are_untouched(self):
        gaps = self.memory.copy()
        self.view_of(gaps)[...] = poisoned(self.view, 0x55)
        assert (gaps == 0x55).all()


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        pytest.param(case, dtype, id=f"{case.op}-{at}-{dtype}")
        for at, case in enumerate(CASES)
        for dtype in sorted({case.dtypes[at % len(case.dtypes)], case.dtypes[0]})
    ],
)
def test_random_views_between_guard_pages(case, dtype, isa, pytestconfig):
    rng = np.random.default_rng([CASES.index(case), pytestconfig.getoption("fuzz_seed")])
    for length in (max(length, case.shortest) for length in (3, 18, 67, 150)):
        operands = case.operands(Inputs(dtype, length), length)
        clean = call(case, each_array(np.ndarray.copy, operands), length)
        for dense_rows in (False, True):
            views = each_array(lambda x, d=dense_rows: Scattered(rng, x, dense_rows=d).view, operands)
            out = Scattered(rng, poisoned(clean), True, dense_rows)
            got = call(case, views, length, out=out.view)
            out.assert_gaps_are_untouched()
            if case.op in (*REORDERED, "max", "min", "max_to"):
                check(case, got, operands, length)
            else:
                assert_same_bits(got, clean)


def random_shape(rng):
    while (
        np.prod(shape := tuple(int(rng.choice([1, 2, 3, 5, 17, 70, 130, 600])) for _ in range(rng.integers(1, 5))))
        > 2e5
    ):
        pass
    return shape


def fuzzed_calls(rng, new):
    """Functions of arrays, and whether each has the bits of its result on dense copies."""
    shape = random_shape(rng)
    x, axis = new(*shape), int(rng.integers(len(shape)))
    other = new(*[size if rng.random() < 0.7 else 1 for size in shape][rng.integers(len(shape)) :])
    axes, rows = tuple(np.flatnonzero(rng.random(len(shape)) < 0.5).tolist()), new.indices(shape[axis], 5)
    yield "add", (x, other), {}
    yield "lt", (np.broadcast_to(other, shape), x), {}
    yield "where", (new.mask(*other.shape), x, other), {}
    yield "where", (new.mask(*shape), *[np.arange(x.size).astype("S3").reshape(shape)] * 2), {}
    yield "cast", (np.broadcast_to(other, shape),), {"dtype": str(rng.choice(["f64", "f16", "f8e5m2"]))}
    yield "max", (x,), {"axis": axes}
    yield "sum", (new.integers(*shape),), {"axis": axes}
    yield "sum", (np.broadcast_to(new.integers(*other.shape), shape),), {"axis": axes, "keepdims": True}
    yield "add_layer_norm", (x, new(*shape)), {}
    yield "softmax", (x,), {"axis": axis}
    yield "index_select", (x, rows), {"axis": axis}
    yield "gather", (x, new.indices(shape[axis], *shape[:axis], 3, *shape[axis + 1 :])), {"axis": axis}
    added = new(*shape[:axis], 5, *shape[axis + 1 :])
    yield "index_add", (x, rows, added), {"axis": axis}
    yield "scatter_add", (x, new.indices(shape[axis], *added.shape), added), {"axis": axis}
    yield "write_rows", (x, new(5, *shape[1:]), new.indices(shape[0], 5)), {}
    yield "write_slice", (x, new(*[(size + 1) // 2 for size in shape])), {"start": [size // 3 for size in shape]}


@pytest.mark.emulated
@pytest.mark.parametrize("seed", range(12))
def test_fuzzed_layouts_eager_and_compiled(seed, isa, pytestconfig):
    rng = np.random.default_rng([seed, pytestconfig.getoption("fuzz_seed")])
    for name, operands, options in fuzzed_calls(rng, Inputs(["f32", "bf16", "f64"][seed % 3], seed)):
        op, writes = getattr(ops, name), name.startswith("write") or (name.endswith("_add") and rng.random() < 0.5)
        expected = op(*[x.copy() for x in operands], **options)

        def function(out, *views, op=op, options=options, writes=writes):
            keywords = options if op.__name__.startswith("write") else options | {"out": out}
            return op(out if writes else views[0], *views[1:], **keywords)

        for threads, run in ((1, function), (3, function), (2, replayed(function))):
            fuelcpu.set_num_threads(threads)
            dense_rows = rng.random() < 0.5
            views = [x if 0 in x.strides else Scattered(rng, x, dense_rows=dense_rows).view for x in operands]
            out = Scattered(rng, operands[0] if writes else poisoned(expected), True, dense_rows)
            run(out.view, *views)
            assert out.view.tobytes() == expected.tobytes(), (name, options, [(x.shape, x.strides) for x in views])
            out.assert_gaps_are_untouched()


@pytest.mark.emulated
@pytest.mark.parametrize("queries", [1, 2, 40])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_attention_on_a_fused_projection_and_an_interleaved_cache(queries, dtype, isa):
    new = Inputs(dtype)
    q, cache = new(3, queries, 3, 4, 24)[:, :, 0].swapaxes(1, 2), guarded(new(3, 1100, 2, 2, 24))
    k, v = (cache[:, :, which].swapaxes(1, 2) for which in range(2))
    out = poisoned(new(3, queries, 4, 24)).swapaxes(1, 2)
    for options in ({"causal": True, "k_len": 1000}, {"mask": new.mask(50, 1200)[:queries, :1100]}):
        expected = ops.attention(q.copy(), k.copy(), v.copy(), **options)
        assert_same_bits(ops.attention(q, k, v, **options, out=out), expected)


def frugal_calls():
    new, table = Inputs("f32"), np.zeros((8192, 512), np.float32)
    kv, cache, image = table.reshape(256, 2, 16, 8, 64), table.reshape(1, 8192, 8, 64), table.reshape(4, 64, 64, 256)
    q, rows, out = new(1, 8, 1, 64), np.arange(4), np.zeros((8192, 256), np.float32)
    left, right, channels = table[:, :256], table[:, 256:], image.transpose(0, 3, 1, 2)
    return [
        (lambda k, v: ops.paged_attention(q, k, v, rows[None], np.array([60])), kv[:, 0], kv[:, 1]),
        (lambda k: ops.attention(q, k, k, k_len=64), cache.swapaxes(1, 2)),
        (lambda x: ops.index_select(x, rows), left),
        (lambda x: ops.gather(x, np.zeros((8192, 1), int), 1), left),
        (lambda x: ops.write_rows(x, new(4, 256), rows), left),
        (lambda x, y: ops.write_slice(y, x, (0, 0)), left, out),
        (lambda a, b, y: ops.silu_mul(a, b, out=y), left, right, out),
        (lambda x, y: ops.neg(ops.exp(x), out=y), out, left),
        (lambda x, y: ops.cast(x, "f32", out=y), left.T, out.reshape(256, -1)),
        (lambda x, y: ops.rms_norm(x, out=y), left, out[::-1]),
        (lambda x: ops.sum(x, (2, 3)), channels),
        (lambda x, w: ops.linear(x, w), left, new(4, 256)),
        (lambda x, y: ops.index_add(x, rows, y, 0, out=x), left, new(4, 256)),
        (lambda x: ops.softmax(x, out=x), left),
    ]


@pytest.mark.parametrize("at", range(14))
def test_a_view_is_not_copied(at):
    function, *arrays = frugal_calls()[at]
    tracemalloc.start()
    function(*arrays)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20 or at == 7  # That one has an intermediate, unless it is compiled.
    compiled = replayed(function if at != 4 else lambda x: ops.write_rows(x, x[4:8] * 2, np.arange(4)))
    assert compiled._find(compiled._parse(tuple(arrays), {}))[1].placement.arena_bytes < 1 << 20


@pytest.mark.parametrize("wrap", [lambda f: f, replayed], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "write",
    [
        lambda k, x, at: ops.write_rows(k, x, at),
        lambda k, x, at: ops.write_slice(k, x, (at[0], 0)),
        lambda k, x, at: ops.index_add(k, at, x, 0, out=k),
    ],
)
def test_two_threads_lose_no_rows_of_a_strided_cache(write, wrap):
    kv, write = np.zeros((40, 2, 50_000), np.float32), wrap(write)

    def fill(first):
        for row in range(first, 40, 2):
            write(kv[:, 0], np.full((1, 50_000), row + 1, np.float32), np.array([row]))

    threads = [threading.Thread(target=fill, args=[first]) for first in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        [*map(step, threads)]
    assert (kv[:, 0] == np.arange(1, 41)[:, None]).all()
    assert not kv[:, 1].any()


def test_a_view_that_overlaps_an_input_gets_the_result_of_the_old_values():
    x = Inputs("f32")(200, 200)
    for out, given in ((lambda y: y.T, lambda y: y), (lambda y: y[:, ::2], lambda y: y[::-1, 1::2])):
        y = x.copy()
        assert_close(ops.neg(given(y), out=out(y)), reference.neg(given(x)))


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", ["bf16", "f8e4m3"])
def test_adding_in_place_gives_the_same_bits(dtype, isa):
    new = Inputs(dtype)
    x, source = new(3, 40, 150), new(3, 900, 150)
    for op, indices in ((ops.index_add, new.indices(30, 900)), (ops.scatter_add, new.indices(30, *source.shape))):
        y = guarded(x, writable=True)
        assert_same_bits(op(y, indices, source, 1, out=y), op(x, indices, source, 1))


def test_a_trace_leaves_another_threads_part_of_a_cache_alone():
    kv, rng, stop = np.zeros((8, 2, 4), np.float32), np.random.default_rng(0), threading.Event()
    k, v, one = kv[:, 0], kv[:, 1], np.ones((1, 4), np.float32)

    def function(k, x):
        if once.acquire(blocking=False):
            other = threading.Thread(target=ops.write_rows, args=(v, one, [5]))
            other.start(), other.join()
        return ops.write_slice(k, x, (int(rng.integers(8)), 0))

    once = threading.Lock()
    threading.Thread(target=stop.wait).start()
    try:
        replayed(function)(k, one)
    finally:
        stop.set()
    assert (v[5].tolist(), k.sum()) == ([1] * 4, 4)
