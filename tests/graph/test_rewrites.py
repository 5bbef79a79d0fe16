"""The compiler's rewrites need no PyTorch. Each is held to the same function, run eagerly in float64."""

import math

import numpy as np
import pytest

from fuelcpu import ops
from tests.harness import Inputs, replayed

new = Inputs("f32")


def steps_of(function, *inputs):
    """The steps, once the result is known to be right."""
    compiled = replayed(function)
    wide = [x.astype(np.float64) if x.dtype == np.float32 else x for x in inputs]
    np.testing.assert_allclose(compiled(*inputs), function(*wide), rtol=2e-5, atol=2e-5)
    return [step.op for step in compiled.plan(*inputs).steps]


def rms(x, axis=-1):
    return x * ops.rsqrt((x * x).mean(axis, keepdims=True) + 1e-6)


def layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / ops.sqrt(ops.pow(centred, 2).mean(-1, keepdims=True) + 1e-5)


def rope(x, cos, sin, cut=4):
    return x * cos + ops.concat([-x[..., cut:], x[..., :cut]], -1) * sin


@pytest.mark.parametrize(
    ("function", "op", "is_found"),
    [
        (lambda x, t: rms(x) * t[0], "rms_norm", True),
        (lambda x, t: rms(x, -2), "rms_norm", False),
        (lambda x, t: layer_norm(x) * t[0] + t[1], "layer_norm", True),
        (lambda x, t: x * 0.5 * (ops.erf(x / math.sqrt(2)) + 1), "gelu_erf", True),
        (lambda x, t: x * 0.5 * (ops.erf(x / 1.414) + 1), "gelu_erf", False),
        (lambda x, t: x * ops.sigmoid(x), "silu", True),
        (lambda x, t: rope(x, t, t), "rope", True),
        (lambda x, t: rope(x, t, t, 3), "rope", False),
    ],
)
def test_an_op_that_is_spelled_out_is_one_step(function, op, is_found):
    steps = steps_of(function, new(2, 3, 8, 8), new(8, 8))
    assert steps == [op] if is_found else op not in steps


def causal(queries, keys):
    return ops.arange(keys) <= ops.arange(queries)[:, None] + (keys - queries)


SCORES = {
    "scaled": lambda s, bias, flags: s / 3,
    "biased": lambda s, bias, flags: s * 0.3 + bias,
    "capped": lambda s, bias, flags: ops.tanh(s / 5) * 5,
    "flags": lambda s, bias, flags: ops.where(flags, s * 0.3, -math.inf),
    "filled": lambda s, bias, flags: ops.masked_fill(s, ~flags, -3e38),
    "causal": lambda s, bias, flags: ops.where(causal(*s.shape[-2:]), s, -math.inf),
}


@pytest.mark.parametrize("zeroes", [False, True])
@pytest.mark.parametrize("scores", SCORES)
def test_attention_from_its_pieces(scores, zeroes):
    def attend(q, k, v, bias, flags):
        weights = ops.softmax(SCORES[scores](q @ k.mT, bias, flags))
        return (ops.where(weights != weights, 0, weights) if zeroes else weights) @ v

    flags = new.mask(2, 1, 5, 9)
    flags[0, 0, 2] = False  # This query sees no key.
    steps = steps_of(attend, new(2, 4, 5, 8), new(2, 4, 9, 8), new(2, 4, 9, 6), new(4, 5, 9), flags)
    assert "attention" in steps
    assert not {"softmax", "matmul"} & {*steps}


def test_weights_that_are_returned_too_are_not_hidden_in_attention():
    def attend(q):
        weights = ops.softmax(q @ q.mT)
        return weights @ q + weights.max()

    assert "attention" not in steps_of(attend, new(2, 4, 5, 8))


def test_layers_merge_and_skip_unwanted_rows():
    a, b = new(8, 8), new(8, 8)

    def block(x):
        return (ops.linear(x, a.astype(x.dtype)) * ops.linear(x, b.astype(x.dtype)))[:, -1]

    assert steps_of(block, x := new(2, 50, 8)).count("linear") == 1
    assert "f32[2,16] = linear" in replayed(block).plan(x).explain()


def test_a_batch_norm_folds_into_its_convolution():
    filters, statistics = new(16, 3, 3, 3), [new(16), new.positive(16), new(16), new(16)]

    def unit(x):
        return ops.relu(
            ops.batch_norm(ops.conv2d(x, filters.astype(x.dtype)), *(y.astype(x.dtype) for y in statistics))
        )

    assert steps_of(unit, new(2, 3, 9, 9)) == ["conv2d"]
