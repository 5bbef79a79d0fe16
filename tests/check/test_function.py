"""`check.function` on functions of our ops. tests/peers/test_corpus.py has PyTorch's, and other libraries' outputs."""

import tracemalloc

import numpy as np
import pytest

from fuelcpu import FuelError, check, ops
from fuelcpu.ops._registry import OPS
from fuelcpu.ops._samples import Draw
from tests.check.emulations import f32, spoiled, truncated
from tests.harness import Inputs, to_dtype, wide
from tests.test_registry import small_sizes

TYPES = ("f32", "bf16", "f16")


def block(x, gain, w_in, w_out, w_up, w_down, heads=2, fault=None):
    def step(name, op, *args, **keywords):
        return fault[1](*args, **keywords) if fault and fault[0] == name else op(*args, **keywords)

    qkv = ops.linear(step("norm", ops.rms_norm, x, gain), w_in).reshape(1, len(x), 3, heads, -1)
    mixed = step("attention", ops.attention, *qkv.transpose(2, 0, 3, 1, 4), causal=True)
    x = step("residual", ops.add, x, ops.linear(mixed[0].swapaxes(0, 1).reshape(x.shape), w_out))
    hidden = step("activation", ops.gelu_erf, ops.linear(ops.layer_norm(x), w_up))
    return ops.add(x, step("down", ops.linear, hidden, w_down))


def block_arguments(dtype, tokens=24, width=64):
    new, shapes = Inputs(dtype), [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return new(tokens, width), new.positive(width), *(new(n, k, scale=k**-0.5) for n, k in shapes)


def unrounded(fn, args, **keywords):
    return ops.cast(fn(*map(f32, args), **keywords), args[0].dtype)


@pytest.mark.parametrize("dtype", [*TYPES, "f64"])
def test_a_device_may_round_each_intermediate_or_not(dtype):
    args = block_arguments(dtype)
    for got in (block(*args), *[unrounded(block, args)] * (dtype != "f64")):
        check.assert_function(block, args, got)


FAULTS = [
    ("activation", ops.silu, "gelu_erf, op 8 of 10: another activation"),
    ("residual", lambda x, y: y, "add, op 5 of 10: it is left out"),
    ("attention", lambda *qkv, causal: ops.attention(*qkv), "attention, op 3 of 10: a missing causal mask"),
    ("attention", lambda *qkv, causal: ops.attention(*qkv, 0.2, causal), "attention, op 3 of 10: a wrong scale of"),
    ("down", lambda x, w: ops.linear(x[:, :-4], w[:, :-4]), "linear, op 9 of 10: a dropped tail, of about 4"),
    ("norm", lambda x, gain: ops.rms_norm(x), "rms_norm, op 1 of 10: a missing weight"),
]


@pytest.mark.parametrize("dtype", TYPES[:2])
@pytest.mark.parametrize(("step", "wrong", "cause"), FAULTS)
def test_the_op_at_fault_is_named(dtype, step, wrong, cause):
    args = block_arguments(dtype)
    report = check.function(block, args, block(*args, fault=(step, wrong)))
    assert (report.op, report.verdict) == ("block", "fail")
    assert report.cause.startswith(cause), report
    assert report.error_map


def test_small_faults_show_in_f32():
    args = block_arguments("f32")
    assert "the other GELU" in check.function(block, args, block(*args, fault=("activation", ops.gelu_tanh))).cause
    report = check.function(block, args, spoiled(got := block(*args), (5, 7), got[5, 7] + 2e-3))
    assert (report.verdict, report.worst[0]["index"]) == ("fail", [5, 7])
    with pytest.raises(check.Mismatch, match="op 10 of 10: its result is rounded to bf16"):
        check.assert_function(block, args, f32(to_dtype(got, "bf16")))


def test_the_last_rounding_is_still_judged():
    def fused(x, residual):
        return ops.rms_norm(total := ops.add(x, residual)), total

    args = [*Inputs("bf16")(2, 16, 256)]
    y, total = fused(*args)
    assert check.function(fused, args, (y, total))
    report = check.function(fused, args, (y, truncated(wide(args[0]) + wide(args[1]), y.dtype)))
    assert (report.verdict, report.output, "truncation" in report.cause) == ("fail", 1, True)


def test_writes_are_judged_and_not_made():
    def append(cache, x, at):
        ops.write_slice(cache, ops.silu(x), (at, 0))
        return ops.sum(cache, 0)

    cache, x = Inputs("f32")(6, 8), Inputs("f32", 1)(2, 8)
    before, after = cache.copy(), cache.copy()
    total = append(after, x, 3)
    assert "writes 1 more" in str(check.assert_function(append, (cache, x, 3), total))
    assert check.function(append, (cache, x, 3), (total, after))
    assert check.function(append, (cache, x, 3), (total, spoiled(after, (0, 0), 1))).output == 1
    assert check.function(lambda x: ops.exp(x, out=x)[:0].shape, (x,), np.exp(x))
    np.testing.assert_array_equal(cache, before)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: ops.relu(ops.linear(ops.silu(x), w)),
        lambda x, w: ops.where(ops.gt(y := ops.linear(ops.rms_norm(x), w), 1), y, ops.neg(y)),
        lambda x, w: ops.argmax(ops.linear(ops.layer_norm(x), w), -1),
        lambda x, w: ops.cast(ops.round(ops.mul(ops.layer_norm(x), 20)), "i8"),
        lambda x, w: ops.cast(ops.mul(ops.rms_norm(x), 0.3), "f8e4m3", True),
        lambda x, w: ops.div(x, ops.sum(ops.sqr(x))),
        lambda x, w: ops.mean(ops.softmax(ops.mul(x, 1e-3)), -1),
        lambda x, w: x * f32(np.arange(96)) / 7,
    ],
)
def test_kinks_choices_and_shared_errors(fn):
    args = [*Inputs("bf16")(2, 200, 96)]
    got = fn(*args)
    for honest in (got, ops.cast(fn(*map(f32, args)), got.dtype)):
        assert check.assert_function(fn, args, honest)
    assert check.function(fn, args, ops.cast(wide(got) * 1.3 + (got.dtype.kind in "iu"), got.dtype)).verdict == "fail"


def test_an_intermediate_that_may_overflow_is_no_failure():
    def norm(x):
        return ops.mul(x, ops.rsqrt(ops.mean(ops.sqr(x), -1, True)))

    args = (Inputs("f16")(8, 64, scale=200),)
    assert [check.function(norm, args, x).verdict for x in (unrounded(norm, args), norm(*args))] == [
        "pass",
        "inconclusive",
    ]


@pytest.mark.parametrize("op", [op for op in OPS.values() if not op.makes_weight], ids=str)
def test_every_op_may_be_in_a_function(op):
    sample, function = op.samples[0], getattr(ops, op.name)
    args, options = sample.arguments(Draw("f32"), small_sizes(sample))
    got = function(*[x.copy() if isinstance(x, np.ndarray) else x for x in args], **options)
    assert check.assert_function(lambda *args: function(*args, **options), args, got)


def test_quantised_and_closed_over_weights():
    new = Inputs("f32")
    w, packed, gain, x = ops.quantize(new(32, 256), "q4_k"), ops.pack(new(8, 32)), new(256), new(5, 256)

    def layer(x):
        return ops.linear(ops.linear(ops.rms_norm(x, ops.add(gain, 1)), w, activation="silu"), packed)

    assert check.assert_function(layer, (x,), layer(x))
    assert check.function(layer, (x,), layer(x) * np.float32(1.2)).verdict == "fail"


def test_a_block_takes_at_most_eight_times_its_data():
    args = block_arguments("bf16", 256, 384)
    got = block(*args)
    tracemalloc.start()
    assert check.function(block, args, got)
    assert tracemalloc.get_traced_memory()[1] < 8 * sum(x.nbytes for x in (*args, got))
    tracemalloc.stop()


@pytest.mark.parametrize(
    ("fn", "args", "got", "message"),
    [
        ("exp", (), 0, "fn is a str"),
        (ops.exp, np.ones(3), np.ones(3), "expected a tuple"),
        (np.exp, (np.ones(3),), np.ones(3), "NumPy cannot read"),
        (lambda x: None, (np.ones(3),), np.ones(3), "returns no array"),
        (lambda x: (x + 1, x + 2), (np.ones(3),), np.ones(3), "got has 1 arrays"),
        (lambda x: (x + 1).view(np.int64) + 1, (np.ones(3),), np.ones(3, int), "views the bits"),
    ],
)
def test_a_wrong_call_is_an_error(fn, args, got, message):
    with pytest.raises(FuelError, match=message):
        check.function(fn, args, got)


def test_explore_takes_a_function(tmp_path):
    def gated(x, w):
        return ops.silu_mul(ops.linear(x, w), ops.sum(x, -1, True))

    def by_eights(x, w):
        return ops.silu_mul(ops.linear(x, w), ops.sum(x[:, : max(x.shape[1] // 8 * 8, 8)], -1, True))

    assert check.explore(gated, gated, "bf16", shapes="mk nk", trials=6)
    assert check.explore(gated, by_eights, shapes=[(3, 16), (5, 16)], trials=2)
    report = check.explore(gated, by_eights, shapes="mk nk")
    assert (report.verdict, [x.shape for x in report.inputs]) == ("fail", [(1, 9), (1, 9)])
    report.save(path := tmp_path / "case.npz")
    assert [check.replay(path, kernel, gated).verdict for kernel in (by_eights, gated)] == ["fail", "pass"]
    with pytest.raises(FuelError, match="the function as fn"):
        check.replay(path, gated)
    with pytest.raises(FuelError, match="needs shapes"):
        check.explore(gated, gated)
