"""Scratch memory is bounded by tiles and blocks, and not by the operands."""

import sys

import pytest

from tests.harness import run_python

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc"), pytest.mark.measures_memory]

PROGRAM = """
    import numpy as np
    from fuelcpu import ops

    def peak():  # ru_maxrss would start from the parent's peak
        return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) >> 10

    x, out = np.ones((2, 1 << 24), np.float16), np.ones((2, 1 << 24), np.float16)
    tall, small = x.reshape(-1, 64), np.ones((64, 64), np.float16)
    before = peak()
    {call}
    print(peak() - before)
"""


@pytest.mark.parametrize(
    "call",
    [
        "ops.add(x, x[0], out=out); ops.mul(tall, tall[:, :1].copy(), out=out.reshape(-1, 64))",
        "ops.softmax(x, out=out); ops.layer_norm(x, x[0], x[1], out=out); ops.layer_norm_backward(x, x, out=out)",
        "ops.sum(x, 0, out=out[0]); ops.cumsum(x, out=out); ops.max_to_backward(x, x[0], out=out)",
        "ops.matmul(x, x.T); ops.matmul(tall, small, out=out.reshape(-1, 64)); ops.matmul(tall.T, tall)",
        "ops.causal_conv1d(x[None], x[:, :4], out=out[None])",
        "t = x.reshape(1, -1, 1, 64); ops.ssd_chunk_scan(t[..., :1], t[..., 0], -x[0, :1], t, t)",
        "t = x.reshape(1, -1, 64); ops.selective_scan(t[..., :1], t[..., :1], -small[:1], t, t)",
        "t = x.reshape(1, 32, 1024, -1); w = t[0, :, :32, :9].reshape(32, 32, 3, 3);"
        "ops.conv2d(t, w, padding=1, out=out.reshape(t.shape))",
        "t = x.reshape(1, 2, 4096, -1); ops.conv2d_backward_weight(t, t, (2, 2, 5, 5), padding=2)",
        "ops.attention(small[None, None], tall[None, None], tall[None, None])",
    ],
)
def test_an_op_on_64_mb_takes_under_16_more(call):
    assert int(run_python(PROGRAM.format(call=call))) < 16


@pytest.mark.parametrize(
    "call",
    [
        "ops.attention(q, q, q, causal=True, out=out[0, : 1 << 18].reshape(q.shape))",
        "ops.attention(q, q, q, window=(99, 0), mask=np.broadcast_to(True, (1 << 15, 1 << 15)))",
        "ops.attention_backward(q, q, q, q, window=(3000, 0))",
    ],
)
def test_attention_over_32k_tokens_takes_under_16_mb(call):
    assert int(run_python(PROGRAM.format(call=f"q = x[0, : 1 << 18].reshape(1, 1, 1 << 15, 8); {call}"))) < 16
