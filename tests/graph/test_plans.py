import itertools
import re
import runpy

import numpy as np
import pytest

import fuelcpu
from fuelcpu import FuelMemoryError, graph, ops
from fuelcpu._core.geometry import ACTIVATIONS
from fuelcpu.dispatch import Cost, KernelTable, default_table
from tests.harness import ROOT, Inputs, assert_same_bits, replayed

new = Inputs("f32")
W, BIAS, FILTERS = new(16, 16, scale=0.25), new(16), new(4, 1, 3, 3)
QUANTIZED, NF4 = ops.quantize(new(16, 32), "q8_0"), ops.quantize(W, "nf4", 16)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, y: ops.gelu_tanh(ops.linear(x, W) + BIAS), ["linear"]),
        (lambda x, y: ops.relu(BIAS[None] + x @ W), ["matmul"]),
        (lambda x, y: ops.silu(ops.linear(x.reshape(8, 32), QUANTIZED) + y[0]), ["linear"]),
        (lambda x, y: ops.relu(ops.conv2d(x[None, None], FILTERS) + BIAS[:4, None, None]), ["conv2d"]),
        (lambda x, y: ops.gelu_erf(x + BIAS), ["bias_gelu"]),
        (lambda x, y: ops.layer_norm(x + y, BIAS, eps=0.1), ["add_layer_norm"]),
        (lambda x, y: y * ops.silu(x), ["silu_mul"]),
        (lambda x, y: ops.relu(y + ops.linear(x, W, BIAS)), ["linear"]),
        (lambda x, y: ops.relu(ops.linear(x, W)) + y, ["linear", "add"]),
        # A bias along the wrong axis, a sum that is needed elsewhere, and a fusion that would repeat work.
        (lambda x, y: ops.linear(x, W) + BIAS[:, None], ["linear", "add"]),
        (lambda x, y: ops.relu(ops.linear(x, W, None, "silu")), ["linear", "relu"]),
        (lambda x, y: [total := x + y, ops.layer_norm(total)], ["add", "layer_norm"]),
        (lambda x, y: ops.relu(ops.matmul(x, y) + BIAS), ["matmul"]),
        (lambda x, y: ops.relu(ops.fused_linear(x, W, BIAS)), ["matmul"]),
        (lambda x, y: ops.relu(ops.qmatmul(x.reshape(8, 32), QUANTIZED) + BIAS), ["linear"]),
        (lambda x, y: ops.relu(ops.nf4_matmul(x, NF4.data, NF4.absmax, 16) + BIAS), ["linear"]),
        (
            lambda x, y: ops.silu(ops.conv_transpose2d(x.reshape(1, 4, 8, 8), FILTERS) + y[:1, :1, None]),
            ["conv_transpose2d"],
        ),
        (
            lambda x, y: ops.relu(ops.conv2d_backward_input(x.reshape(1, 4, 8, 8), FILTERS, (1, 1, 18, 17), 2)),
            ["conv2d_backward_input"],
        ),
        (lambda x, y: ops.exp(-x * y + BIAS) / 2, ["chain"]),
        (lambda x, y: ops.softmax(x) + ops.softmax(x), ["softmax", "add"]),
        (lambda x, y: ops.layer_norm(total := x + y) - total, ["add", "layer_norm", "sub"]),
        (lambda x, y: ops.silu(x[0, 0]) * ops.concat([y] * 50), ["silu", "concat", "mul"]),
        (lambda x, y: ops.gelu_tanh([x + y, ops.neg(x, out=x)][0]), ["add", "neg", "gelu_tanh"]),
    ],
)
def test_fusions(function, expected):
    x, y = new(16, 16), new(16, 16)
    compiled = replayed(function)
    assert [step.op for step in compiled.plan(x, y).steps] == expected
    np.testing.assert_allclose(compiled(x.copy(), y), function(x.copy(), y), atol=1e-5)


@pytest.mark.emulated
@pytest.mark.parametrize("weight", [np.asarray, ops.pack, lambda w: ops.pack(ops.quantize(w, "int8"))])
def test_a_residual_rides_on_a_layer(weight, isa):
    for m, k, n in [(1, 64, 37), (3, 8, 2), (7, 700, 100), (70, 64, 530)]:
        w, bias = weight(new(n, k)), new(n)
        compiled, given = replayed(lambda x, y, w=w, b=bias: y + ops.linear(x, w, b)), (new(m, k), new(m, n))
        assert len(compiled.plan(*given).steps) == 1
        np.testing.assert_allclose(compiled(*given), given[1] + ops.linear(given[0], w, bias), atol=2e-6 * k**0.5)


@pytest.mark.parametrize(("cost", "steps"), [(1, 1), (3, 2), (None, 2)])
def test_the_table_decides(cost, steps):
    table = KernelTable()
    for op, overhead in {"silu": 1, "mul": 1, "silu_mul": cost}.items():
        if overhead:
            table.register(op, ["f32"] * 3, print, cost=Cost(0, 0, overhead))
    assert len(replayed(table=table)(lambda x: ops.silu(x) * x).plan(BIAS).steps) == steps


def random_function(seed, w):
    """Ops on earlier values, mostly the last, with views and writes in place among them."""
    choices = [
        lambda a, b: a + b, lambda a, b: a + BIAS, lambda a, b: a * ops.tanh(b), lambda a, b: ops.silu(a),
        lambda a, b: ops.gelu_tanh(a), lambda a, b: ops.relu(a), lambda a, b: ops.layer_norm(a, eps=1),
        lambda a, b: ops.linear(a, w), lambda a, b: ops.linear(a, w) + b[3], lambda a, b: ops.silu(a) * b[:, :1],
        lambda a, b: a.T, lambda a, b: a[::-1], lambda a, b: ops.concat([a, b, a])[8:24],
        lambda a, b: ops.tanh(a + b, out=b), lambda a, b: ops.write_slice(a, b[:5], (7, 0)),
        lambda a, b: ops.softmax(a, out=b),
    ]  # fmt: skip

    def function(*values):
        rng, values = np.random.default_rng(seed), list(values)
        for _ in range(25):
            a, b = values[-min(rng.geometric(0.6), len(values))], values[rng.integers(len(values))]
            values.append(choices[rng.integers(len(choices))](a, b))
        return [values[-1], *(values[at] for at in rng.integers(len(values), size=3))]

    return function


@pytest.mark.parametrize("seed", range(150))
def test_random_graphs(seed):
    inputs = Inputs("f32", seed)(2, 16, 16)
    eager_inputs = inputs.copy()
    expected = [*random_function(seed, ops.pack(W))(*eager_inputs), eager_inputs]
    for fuse in (False, True):
        compiled = replayed(random_function(seed, W), fuse=fuse)
        for _ in range(2):
            given = inputs.copy()
            for got, wanted in zip([*compiled(*given), given], expected, strict=True):
                np.testing.assert_allclose(got, wanted, atol=1e-4 * fuse * np.abs(wanted).max(), rtol=0)
        plan = compiled.plan(*given)
        for a, b in itertools.combinations(plan.profile(*given, repeats=1).buffers, 2):
            apart = a["last_step"] < b["first_step"] or b["last_step"] < a["first_step"]
            assert apart or a["offset"] + a["bytes"] <= b["offset"] or b["offset"] + b["bytes"] <= a["offset"]
        assert plan.peak_live_bytes <= plan.arena_bytes <= 1.35 * plan.peak_live_bytes


def test_a_chain_reuses_its_memory_and_a_budget_is_explained():
    def chain(x):
        for _ in range(20):
            x = ops.softmax(x)
        return x

    assert replayed(chain, memory_budget=2048).plan(W).arena_bytes == 2048
    message = (
        r"at step 1 \(softmax\), buffer t1 needs 1024 bytes, 1024 other bytes are live, "
        "and the largest free range is 976"
    )
    with pytest.raises(FuelMemoryError, match=f"chain: memory_budget is 2000 bytes, expected at least 2048: {message}"):
        replayed(chain, memory_budget=2000)(W)


def test_a_python_kernel_and_its_errors_in_a_plan():
    table = default_table()

    def halve(inputs, outputs, layouts, params):
        if (x := inputs[0].bytes.as_slice("f32"))[0] < 0:
            raise KeyError("negative")
        outputs[0].bytes.as_slice_mut("f32")[:] = x / params["by"]

    def function(x):
        return graph.call(table, "neg", graph.call(table, "halve", x[::2], params={"by": 2}))

    table.register("halve", ["f32", "f32"], halve)
    for run in (function, replayed(function)):
        assert run(np.float32([1, 2, 3])).tolist() == [-0.5, -1.5]
        with pytest.raises(KeyError, match="negative"):
            run(np.float32([-1, 2, 3]))


def test_numba_in_a_plan_and_a_plan_in_numba(capsys):
    runpy.run_path(ROOT / "examples/user_kernel.py", run_name="__main__")
    assert "leaky_relu(t0" in capsys.readouterr().out


def test_numba_cannot_pass_the_wrong_arrays():
    run, out = replayed(ops.neg).plan(BIAS).for_numba(), np.empty_like(BIAS)
    run(BIAS, out)
    assert_same_bits(out, -BIAS)
    for wrong in (out[1:], np.frombuffer(bytes(64), np.float32)):
        with pytest.raises(ValueError, match="expected these C-contiguous arrays"):
            run(BIAS, wrong)


def test_profiles(tmp_path):
    table, name = KernelTable(), "<script>alert('x')</script>"
    table.register(name, ["f32", "f32"], lambda *_: None)

    def function(x):
        return graph.call(table, name, ops.relu(ops.linear(x, W)))

    function.__name__ = name
    plan = replayed(function).plan(W)
    assert "# linear + relu" in plan.explain()
    profile = plan.profile(W)
    assert [step["flops"] for step in profile.steps] == [2 * 16**3, 0]
    assert re.search(r"linear +1 +[\d.]+ [um]s", str(profile))
    profile.save(tmp_path / "a.json")
    assert graph.Profile.load(tmp_path / "a.json") == profile
    profile.save(tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text("utf-8")
    assert "<script" not in page
    assert "http" not in page
    assert all(text in page for text in ("&lt;script&gt;", "Timeline", "linear + relu", "1.0 KiB"))
    with pytest.raises(fuelcpu.FuelError, match="expected the plan's"):
        plan.profile(BIAS)
    replayed(lambda: None).plan().profile().save(tmp_path / "empty.html")


def assert_fused_with_eager_bits(function, *arguments):
    compiled = replayed(function)
    assert len(compiled.plan(*arguments).steps) == 1
    with np.errstate(invalid="ignore"):
        got, expected = compiled(*arguments), function(*arguments)
    assert_same_bits(*(np.where(np.isnan(x), np.nan, x) for x in (got, expected)))


@pytest.mark.parametrize("format", ["f32", "f64", "bf16", "f8e4m3", "int8", "q4_0", "nf4"])
@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_a_layers_epilogue_gives_the_eager_bits(format, activation, isa):
    new, activate = Inputs("f64" if format == "f64" else "f32"), getattr(ops, activation)
    for m, k, n in [(1, 1024, 100), (3, 64, 1), (7, 576, 33), (70, 320, 130), (200, 64, 3)]:
        w = ops.pack(
            ops.cast(new(n, k), format) if format in ("f32", "f64", "bf16") else ops.quantize(new(n, k), format)
        )
        x, bias, residual = new(m, k), new.special(n), new.special(m, n)
        assert_fused_with_eager_bits(lambda x, b, w=w: activate(ops.add(ops.linear(x, w), b)), x, bias)
        if w._coding.kind.takes_residual and m > 1:
            assert_fused_with_eager_bits(lambda x, b, r, w=w: activate(r + ops.linear(x, w, b)), x, bias, residual)


@pytest.mark.parametrize("dtype", ["f32", "f64"])
@pytest.mark.parametrize(
    ("m", "k", "n"), [(2, 3, 2), (40, 4, 4), (5, 300, 2), (3, 70, 50), (50, 70, 50), (2, 40000, 17)]
)
def test_other_fusions_give_the_eager_bits(m, k, n, dtype, isa):
    new = Inputs(dtype)
    x, w, bias, y = new(20, m, k), new(n, k), new.special(n), new.special(20, m, n)
    assert_fused_with_eager_bits(lambda a, b, bias: ops.silu(ops.matmul(a, b) + bias), x, new(20, k, n), bias)
    assert_fused_with_eager_bits(lambda x, w, y: y + ops.linear(x, w), x, w, y)
    assert_fused_with_eager_bits(lambda a, b: ops.silu(a) * b, y, new.special(20, m, n))
    assert_fused_with_eager_bits(lambda a, b: ops.gelu_erf(a + b), y, bias)
    assert_fused_with_eager_bits(lambda a, b: ops.gelu_tanh(a + b), y, bias)
    assert_fused_with_eager_bits(lambda a, b: ops.layer_norm(a + b), x, new(20, m, k) + 100)


@pytest.mark.parametrize("format", ["int16", "int8", "q8_0", "nf4", None])
def test_a_step_names_its_weights_format(format):
    w = ops.pack(ops.quantize(new(16, 64), format) if format else new(16, 64))
    (step,) = fuelcpu.compile(lambda x: ops.linear(x, w), pure=True).plan(new(2, 64)).steps
    assert repr(step).endswith(f") in {format}" if format else ")")
