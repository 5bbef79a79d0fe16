"""Calls that use an op's keywords for a bias, a residual, an activation, a layout or rounding."""

import numpy as np
import pytest

from fuelcpu import check, ops, reference
from tests.harness import Inputs, to_dtype

CALLS = {
    "matmul": lambda new: ((new(3, 20, 64), new(64, 30)), {"bias": new(30), "activation": "silu"}),
    "linear": lambda new: ((new(3, 20, 64), new(30, 64), new(30), "relu"), {"residual": new(3, 20, 30)}),
    "conv_transpose2d": lambda new: ((new(2, 8, 6, 6), new(8, 5, 3, 3), new(5)), {"activation": "relu"}),
}


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
@pytest.mark.parametrize("op", CALLS)
def test_a_keyword_that_was_ignored_is_named(op, dtype):
    args, keywords = CALLS[op](Inputs(dtype))
    check.assert_matches(op, getattr(ops, op)(*args, **keywords), *args, **keywords)
    check.assert_matches(op, to_dtype(getattr(reference, op)(*args, **keywords), dtype), *args, **keywords)
    for name in keywords:
        report = check.compare(op, getattr(ops, op)(*args, **keywords | {name: None}), *args, **keywords)
        assert (report.verdict, report.cause) == ("fail", f"a missing {name}")


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(("m", "n"), [(2000, 200), (40, 9000)])
def test_a_residual_that_cancels_a_large_product(m, n, dtype):
    new = Inputs(dtype)
    x, w = new(m, 64), new(n, 64)
    for residual in (new(m, n), to_dtype(0.1 - reference.linear(x, w), dtype)):
        check.assert_matches("linear", ops.linear(x, w, residual=residual), x, w, residual=residual)


def test_max_pool_with_channels_last():
    x = Inputs("f32")(2, 6, 6, 6)
    check.assert_matches("max_pool2d", ops.max_pool2d(x, 3, 1, 1, channels_last=True), x, 3, 1, 1, channels_last=True)
    assert check.compare("max_pool2d", ops.max_pool2d(x, 3, 1, 1), x, 3, 1, 1, channels_last=True).verdict == "fail"


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("options", [{}, {"causal": True, "return_lse": True}, {"k_len": np.array([90, 3])}], ids=str)
def test_attention_may_round_but_not_err(options, dtype):
    new = Inputs(dtype)
    q, k, v = new(2, 4, 80, 64), new(2, 2, 100, 64), new(2, 2, 100, 64)

    def verdict(got, precision):
        return check.compare("attention", got, q, k, v, **options, precision=precision).verdict

    assert verdict(ops.attention(q, k, v, **options, precision="bf16"), "bf16") == "pass"
    assert verdict(ops.attention(q, k, v, 0.15, **options), "bf16") == "fail"
    rounded = ops.attention(*(ops.cast(ops.cast(x, "bf16"), dtype) for x in (q, k, v)), **options)
    assert (verdict(rounded, "bf16"), verdict(rounded, None)) == ("pass", "fail" if dtype == "f32" else "pass")


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_function_may_use_them(dtype):
    def block(x, w, residual):
        y = ops.linear(x, w, None, "relu", residual=residual)
        return ops.max_pool2d(ops.attention(y, x, x, precision="bf16"), 2, channels_last=True)

    new = Inputs(dtype)
    x, w, residual = new(1, 2, 40, 32), to_dtype(new(32, 32) / 6, dtype), new(1, 2, 40, 32)
    check.assert_function(block, (x, w, residual), block(x, w, residual))
    assert check.function(block, (x, w, residual), block(x, w, None)).verdict == "fail"
