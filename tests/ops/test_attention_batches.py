"""Padded batches, sinks, and values of another width."""

import numpy as np
import pytest

from fuelcpu import FuelError, check, ops, reference
from tests.harness import DTYPES, Inputs, assert_close, assert_same_bits, replayed

new = Inputs("f32")
LENGTHS = np.array([700, 0, 1, 97, 333])


def padded(queries, kv_heads=2):
    q, k, v = new(5, 4, queries, 16), new(5, kv_heads, 700, 16), new(5, kv_heads, 700, 24)
    for at, length in enumerate(LENGTHS):
        k[at, :, length:] = v[at, :, length:] = np.nan
    return q, k, v


@pytest.mark.emulated
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "align": "top_left"}])
def test_each_example_has_the_bits_that_it_has_alone(queries, options, isa):
    q, k, v = padded(queries)
    got = ops.attention(q, k, v, k_len=LENGTHS, **options)
    for at, length in enumerate(LENGTHS):
        assert_same_bits(got[at], ops.attention(q[at, None], k[at, None], v[at, None], k_len=length, **options)[0])


@pytest.mark.emulated
@pytest.mark.parametrize("kv_heads", [2, 4])
@pytest.mark.parametrize("kind", ["right", "left", "holes", "biases", "by head"])
def test_a_mask_of_keys_gives_the_bits_of_a_whole_one(kind, kv_heads, isa):
    q, k, v = padded(40, kv_heads)
    mask = (np.arange(700) < LENGTHS[:, None])[:, None, None]
    if kind == "left":
        k, v, mask = k[:, :, ::-1], v[:, :, ::-1], mask[..., ::-1]
    elif kind != "right":
        mask = (
            np.where(mask, new(700), -np.inf)
            if kind == "biases"
            else mask & new.mask(4 if kind == "by head" else 1, 1, 700)
        )
    got = ops.attention(q, k, v, mask=mask)
    assert_same_bits(got, ops.attention(q, k, v, mask=mask.repeat(40, 2)))
    assert_close(got, reference.attention(q, k, v, mask=mask), slack=32)


def test_a_compiled_function_reads_the_lengths_in_each_call():
    q, k, v = padded(3)
    compiled = replayed(lambda q, lengths: ops.attention(q, k, v, k_len=lengths))
    for lengths in LENGTHS, LENGTHS // 2, (LENGTHS // 3).tolist(), (LENGTHS // 4).tolist(), LENGTHS[1:2]:
        assert_same_bits(compiled(q, lengths), ops.attention(q, k, v, k_len=lengths))
    with pytest.raises(FuelError, match="k_len holds 701 at position 0"):
        compiled(q, LENGTHS + 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k_len": [1, 2]}, r"k_len has shape \(2,\), expected \(5,\)"),
        ({"k_len": -LENGTHS}, "k_len holds -700"),
        ({"k_len": LENGTHS / 2}, "k_len has dtype f64"),
        ({"sinks": new(2)}, r"sinks has shape \(2,\), expected \(4,\)"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(FuelError, match=message):
        ops.attention(*padded(1), **options)


@pytest.mark.parametrize("dtype", ["f32", "f64"])
@pytest.mark.parametrize("queries", [1, 40])
def test_a_sink_is_counted_once_and_is_not_scaled_or_capped(dtype, queries, isa):
    q, k, v = np.zeros((2, 6, queries, 4), DTYPES[dtype]), *Inputs(dtype)(2, 2, 6, 3000, 4)
    sinks = np.array([np.log(1000), -np.inf, 800, -800, np.nan, np.inf], q.dtype)
    out, lse = ops.attention(q, k, np.ones_like(v), 9, softcap=1, k_len=[3000, 0], return_lse=True, sinks=sinks)
    np.testing.assert_allclose(out[0, :, 0, 0], [0.75, 1, 0, 1, np.nan, np.nan], rtol=1e-6)
    np.testing.assert_allclose(lse[0, :4, 0], [np.log(4000), np.log(3000), 800, np.log(3000)], rtol=1e-6)
    assert not out[1].any()
    assert_same_bits(lse[1, :4, 0], sinks[:4])


def test_the_checker_names_what_a_device_ignored():
    (q, k, v), sinks = map(np.nan_to_num, padded(9)), new(4) + 5
    for ignored, cause in [("sinks", "missing sinks"), ("k_len", "ignored lengths")]:
        options = {"sinks": sinks, "k_len": LENGTHS}
        got = ops.attention(q, k, v, **options | {ignored: None})
        assert cause in check.compare("attention", got, q, k, v, **options).cause
