import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import fuelcpu
from fuelcpu import FuelError, FuelIndexError, ops
from fuelcpu.graph import Traced, TracingError
from tests.harness import Inputs, assert_same_bits, replayed
from tests.ops.cases import CASES
from tests.ops.test_against_reference import each_array, options_of

new = Inputs("f32")


def names(compiled, *args):
    return [step.op for step in compiled.plan(*args).steps]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_every_op_traces(case):
    operands = case.operands(Inputs(case.dtypes[0]), 21)
    arrays = {at: x for at, x in enumerate(operands) if isinstance(x, np.ndarray | list) and at != case.packed}

    def function(given):
        values = [given.get(at, ops.pack(x) if at == case.packed else x) for at, x in enumerate(operands)]
        result = getattr(ops, case.op)(*values, **options_of(case, 21))
        return result if case.result is None else result[case.result]

    def fresh():
        return {at: each_array(np.ndarray.copy, x) for at, x in arrays.items()}

    assert_same_bits(replayed(function)(fresh()), function(fresh()))


@pytest.mark.parametrize("format", [None, "q4_0", "q6_k", "nf4", "f8e4m3"])
def test_constant_weights_are_packed_once(format, monkeypatch):
    w, x, rows = new(40, 256), new(3, 256), np.array([39, 0])
    w = ops.quantize(w, format) if format else w
    packed, packings, lay_out = ops.pack(w), [], fuelcpu.PackedWeight._lay_out
    monkeypatch.setattr(fuelcpu.PackedWeight, "_lay_out", lambda *args: packings.append(lay_out(*args)))

    def function(x, rows, w=w):
        return ops.linear(x, w), ops.linear(ops.index_select(w, rows), w), ops.linear(ops.index_select(packed, rows), w)

    compiled = replayed(function)
    for batch in (x, x[:1], x):
        for got, expected in zip(compiled(batch, rows), function(batch, rows, packed), strict=True):
            assert_same_bits(got, expected)
    assert len(packings) == 1


def test_transposed_weights_and_filters_are_packed():
    w, filters = new(30, 12), new(16, 16, 3, 3)
    compiled = replayed(lambda x: ops.conv2d(x, filters) @ w.T)
    x = new(1, 16, 14, 14)
    assert_same_bits(compiled(x), ops.linear(ops.conv2d(x, filters), ops.pack(w)))
    convolution, product = compiled.plan(x).steps
    assert len(convolution._operands) == 4
    assert product._fields["b_packed"]


def test_layouts_are_copied_only_where_a_kernel_needs_it():
    x = new(4, 6, 8)
    assert names(replayed(lambda x: ops.exp(x.reshape(24, 8)[2:5, None])), x) == ["exp"]
    assert names(replayed(lambda x: x[1].T @ x[2, :, ::1]), x) == ["matmul"]
    assert names(replayed(lambda x: ops.exp(x.transpose(1, 0, 2))), x) == ["exp"]
    assert names(replayed(lambda x: ops.softmax(x.T)), x) == ["contiguize", "softmax"]
    for view in (lambda x: x.T.reshape(-1), lambda x: x[::-1, 2, 1::3], lambda x: x[1, 2, 3], lambda x: x[:0]):
        assert_same_bits(replayed(view)(x), np.array(view(x)))


def test_trees_operators_and_fixed_arguments():
    class Pair(NamedTuple):
        first: np.ndarray
        second: np.ndarray

    c = new(3, 3)

    def function(inputs, scale, *, axis):
        a, b = inputs["pair"]
        return {"pair": Pair(2 - a * scale, c @ b / (c + a)), "sums": [ops.sum(-a, axis), None]}

    compiled, inputs = replayed(function), {"pair": Pair(new(3, 3), new(3, 3))}
    for scale, axis in [(0.5, 0), (0.25, 1), (0.5, 1)]:
        got, expected = compiled(inputs, scale, axis=axis), function(inputs, scale, axis=axis)
        np.testing.assert_allclose(
            [*got["pair"], got["pair"].second], [*expected["pair"], expected["pair"][1]], rtol=1e-4
        )
        assert_same_bits(got["sums"][0], expected["sums"][0])


def test_a_decoding_step_is_traced_once_and_writes_its_cache():
    traces = []

    def step(x, position, cache, ring):
        traces.append(type(x))
        ops.write_slice(cache[0], x, (0, 0, position, 0))
        ops.write_slice(cache[1], ops.neg(x), [0, 0, position, 0])
        ops.write_slice_rotating(ring, x[0, 0], position)
        return ops.add(ops.attention(x, *cache, k_len=position + 1), ops.sum(ring, 0))

    ours, theirs = ([np.zeros((2, 1, 1, 9, 4), np.float32), np.zeros((3, 4), np.float32)] for _ in range(2))
    compiled = replayed(step)
    for position in range(9):
        x = new(1, 1, 1, 4)
        assert_same_bits(compiled(x, np.array(position), *ours), step(x, position, *theirs))
    assert traces.count(Traced) == 1
    for position in (9, -1, 2**63 - 1):
        with pytest.raises(FuelError, match="step: step 0, write_slice: "):
            compiled(x, np.array(position), *ours)


def test_what_is_computed_from_state_is_never_folded():
    @replayed
    def train(x, w):
        doubled = ops.mul(w, 2)
        ops.add(w[:, 1], 1, out=w[:, 1])
        return ops.linear(x, w), doubled, ops.exp(np.zeros(1))

    x, w = np.ones((1, 2), np.float32), np.ones((2, 2), np.float32)
    assert [(y.tolist(), doubled[0].tolist()) for y, doubled, _ in (train(x, w), train(x, w))] == [
        ([[3, 3]], [2, 2]),
        ([[4, 4]], [2, 4]),
    ]
    assert "exp" not in names(train, x, w)
    assert train(x, w)[2] is not train(x, w)[2]


def test_what_an_op_made_starts_afresh_and_arguments_are_written_in_place():
    @replayed
    def function(x):
        total = ops.contiguize(np.ones(3, np.float32))
        total += x[0]
        x *= 2
        ops.write_slice(x, x[:1, :2], (0, 1))
        ops.flip(x, 0, out=x)
        return total, x

    x = np.float32([[1, 4], [2, 5], [3, 6]]).T
    first, same = function(x)
    assert same is x
    assert (x.tolist(), function(x)[0].tolist(), first.tolist()) == ([[8, 10, 12], [2, 2, 4]], [9, 11, 13], [2, 3, 4])
    x.flags.writeable = False
    with pytest.raises(FuelError, match="read-only"):
        function(x)


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x if ops.sum(x) > 0 else -x, "ops.where"),
        (lambda x: x if ops.argmax(x) == 0 else -x, "ops.where"),
        (np.exp, "use fuelcpu.ops"),
        (np.asarray, "use fuelcpu.ops"),
        (lambda x: np.concatenate([x, x]), "use fuelcpu.ops"),
        (lambda x: float(x[0]), "return it"),
        (lambda x: ops.affine(x, x[0], 0), "return it"),
        (lambda x: x[[0, 1]], "ops.index_select"),
        (lambda x: ops.pack(x[None]), "outside the compiled function"),
    ],
)
def test_misuse_says_what_to_do(function, advice):
    with pytest.raises(TracingError, match=advice):
        replayed(function)(new(3))
    assert ops.neg([1]).tolist() == [-1]


def test_a_value_that_outlives_its_trace_is_refused():
    leaked = []
    replayed(lambda x: leaked.append(x for x in [x]))(new(3))
    leaked[0] = next(leaked[0])
    for function in (ops.neg, replayed(lambda x: x + leaked[0])):
        with pytest.raises(TracingError):
            function(leaked[0] if function is ops.neg else new(3))


def test_run_time_errors_name_the_step():
    with pytest.raises(FuelIndexError, match="step 1, index_select: indices holds 3"):
        replayed(lambda x, at: ops.index_select(-x, at))(new(3), np.array([3]))


def test_threads_share_a_function_and_trace_alone():
    w, inside, others_ran = new(64, 64), threading.Event(), threading.Event()
    inner = replayed(lambda x: ops.linear(x, w))

    @replayed
    def function(x):
        inside.set()
        assert others_ran.wait(30)
        return ops.tanh(inner(ops.tanh(inner(x))))

    inputs = [new(40, 64) for _ in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(function, inputs)
        assert inside.wait(30)
        expected = [ops.tanh(inner(ops.tanh(inner(x)))) for x in inputs]
        others_ran.set()
        for got, wanted in zip(results, expected, strict=True):
            assert_same_bits(got, wanted)
