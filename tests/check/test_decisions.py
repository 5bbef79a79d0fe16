"""Inputs on which a worst-case allowance could not decide, or decided wrongly, and what deciding costs."""

import tracemalloc

import numpy as np
import pytest

from fuelcpu import check, ops
from fuelcpu.ops._registry import OPS
from tests.check.emulations import f32, flash, spoiled, winograd
from tests.harness import Inputs, to_dtype, wide


def verdict(op, got, *args, profile="tensor_core", **keywords):
    return check.compare(op, got, *args, profile=profile, **keywords).verdict


@pytest.mark.parametrize("columns", [4096, 8000, 32768])
def test_flat_f16_softmax(columns):
    y = ops.softmax(x := Inputs("f16")(4, columns, scale=0.1))
    assert verdict("softmax", y, x) == "pass"
    for row in (1 / columns, y[0], f32(y[1]) * 0.88):
        assert verdict("softmax", spoiled(y, 1, row), x) == "fail"


@pytest.mark.parametrize("kind", ["dense", "sparse image", "pruned filters"])
def test_winograd(kind):
    x, w, rng = Inputs("f32")(1, 32, 18, 18), Inputs("f32", 1)(16, 32, 3, 3), np.random.default_rng(0)
    x *= rng.random(x.shape) < (0.002 if kind == "sparse image" else 1)
    w *= rng.random(w.shape) < (0.02 if kind == "pruned filters" else 1)
    for got in (ops.conv2d(x, w), winograd(x, w, 2)):
        assert check.assert_matches("conv2d", got, x, w)
    large = winograd(x, w, 4)
    assert check.assert_matches("conv2d", large, x, w, profile="winograd")
    report = check.compare("conv2d", large, x, w)
    assert (report.verdict, 'profile="winograd"' in report.advice) == ("inconclusive", True)
    assert verdict("conv2d", ops.conv2d(f32(to_dtype(x, "f16")), w), x, w, profile="winograd") == "fail"


@pytest.mark.parametrize(("deviation", "outlier"), [(3, 1), (6, 1), (1, 30)])
def test_a_certain_failure_stands_beside_doubtful_rows(deviation, outlier):
    q, k, v = Inputs("bf16")(3, 1, 2, 256, 64, scale=deviation)
    q[..., 5] *= outlier
    got = flash(q, k, v, narrow=True)
    assert verdict("attention", got, q, k, v) == "pass"
    for wrong in (np.zeros_like(got), spoiled(got, (0, 1, slice(-8, None)), 0), flash(q, k, v, rescale=False)):
        assert verdict("attention", wrong, q, k, v) == "fail"


def test_rounded_scores_pass_and_a_wrong_scale_as_large_does_not():
    q, k, v = Inputs("bf16")(3, 1, 1, 64, 64, scale=3)
    assert verdict("attention", ops.matmul(ops.softmax(ops.div(ops.matmul(q, k.mT), 8)), v), q, k, v) == "pass"
    report = check.compare("attention", ops.attention(q, k, v, 1.05 / 8), q, k, v, profile="tensor_core")
    assert (report.verdict, "about 1.05 times" in report.cause) == ("fail", True)


def test_equal_values_that_round_alike_are_no_bias():
    for columns in range(1000, 1010):
        assert verdict("softmax", ops.softmax(x := to_dtype(np.zeros(columns), "bf16")), x) == "pass"


def test_long_f16_attention():
    q, (k, v) = Inputs("f16")(1, 1, 8, 64), Inputs("f16", 1)(2, 1, 1, 32768, 64)
    got = flash(q, k, v, narrow=True)
    assert verdict("attention", got, q, k, v) == "pass"
    for wrong in (got * np.float16(1.02), ops.attention(q, k, v, k_len=32768 - 64)):
        assert verdict("attention", wrong, q, k, v) == "fail"


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_attention_gradients_at_deviation_two(dtype):
    dq, dk, dv = ops.attention_backward(*(args := Inputs(dtype)(4, 1, 2, 200, 64, scale=2)))
    assert verdict("attention_backward", (dq, dk, dv), *args) == "pass"
    for wrong in ((spoiled(dq, (0, 0, -1), 0), dk, dv), (dq, to_dtype(wide(dk) * 1.5, dtype), dv), (dq, dk, dk)):
        assert verdict("attention_backward", wrong, *args) == "fail"


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(
    "make",
    [
        lambda new: ("sum", new(2_000_000)),
        lambda new: ("sum", new(1000, 2000), 0),
        lambda new: ("cross_entropy", new(64, 32000), np.arange(64)),
        lambda new: ("cross_entropy_backward", new(32, 32000), np.arange(32)),
        lambda new: ("linear", new(4, 1024), ops.quantize(new(4096, 1024), "q4_0")),
        lambda new: ("layer_norm", new(1000, 1000)),
        lambda new: ("attention", *new(3, 1, 8, 512, 64)),
    ],
)
def test_a_check_takes_at_most_eight_times_its_data(make, dtype):
    op, *args = make(Inputs(dtype))
    got = getattr(ops, op)(*args)
    tracemalloc.start()
    assert check.compare(op, got, *args)
    assert tracemalloc.get_traced_memory()[1] < 8 * sum(getattr(x, "nbytes", 0) for x in (got, *args))
    tracemalloc.stop()


def test_a_call_in_pieces_reports_as_a_whole():
    a, b = Inputs("f32")(2, 700, 700)
    report = check.compare("matmul", spoiled(got := a @ b, (slice(-3, None), 650), 0), a, b)
    assert {tuple(x["index"]) for x in report.worst[:3]} == {(697, 650), (698, 650), (699, 650)}
    assert report.findings[0].startswith("3 of 490000")
    assert check.compare("matmul", got.T, a, b).cause == "a transposed result"


@pytest.mark.parametrize("op", OPS)
def test_every_op_can_be_explored(op):
    report = check.explore(op, getattr(ops, op), trials=5)
    assert report.verdict == "pass", report


@pytest.mark.parametrize(
    ("op", "kernel", "profile"),
    [
        ("qmatmul", lambda x, w: -ops.qmatmul(x, w), "ieee"),
        ("concat", lambda arrays, axis: ops.concat(arrays[::-1], axis), "ieee"),
        ("conv2d_backward_input", lambda *x, **options: -ops.conv2d_backward_input(*x, **options), "winograd"),
    ],
)
def test_cases_of_version_2(op, kernel, profile, tmp_path):
    check.explore(op, kernel, profile=profile).save(path := tmp_path / "case.npz")
    assert '"format_version": 2' in str(np.load(path)["case"])
    assert [check.replay(path, x).verdict for x in (kernel, getattr(ops, op))] == ["fail", "pass"]
