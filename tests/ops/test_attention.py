import numpy as np
import pytest

from fuelcpu import ops, reference
from tests.harness import FLOATS, Inputs, assert_close, assert_same_bits

pytestmark = pytest.mark.emulated


def column(*values):
    return np.float32(values).reshape(1, 1, -1, 1)


@pytest.mark.parametrize(
    ("align", "expected"),
    [("bottom_right", [3]), ("bottom_right", [0, 2, 3]), ("top_left", [2]), ("top_left", [2, 3, 3])],
)
def test_causal_alignment(align, expected, isa):
    out = ops.attention(column(*[0] * len(expected)), column(0, 0), column(2, 4), causal=True, align=align)
    assert out.ravel().tolist() == expected


@pytest.mark.parametrize("queries", [1, 40])
def test_unused_cache_slots_never_leak(queries, isa):
    out = ops.attention(column(*[1] * queries), column(0, 0, np.nan, np.nan), column(2, 4, np.nan, np.nan), k_len=2)
    assert (out == 3).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("queries", [3, 50])
@pytest.mark.parametrize("spoiled", [1, 2], ids=["key", "value"])
def test_a_nan_reaches_only_the_rows_that_see_it(spoiled, queries, dtype, isa):
    new = Inputs(dtype)
    operands = [new(1, 2, queries, 12), new(1, 1, 130, 12), new(1, 1, 130, 12)]
    clean = ops.attention(*operands, causal=True)
    operands[spoiled][:, :, -2] = np.nan
    out = ops.attention(*operands, causal=True)
    assert_same_bits(out[:, :, :-2], clean[:, :, :-2])
    assert np.isnan(out[:, :, -2:].astype(np.float32)).all()


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(("key", "expected"), [(-1e30, 3), (1e30, 3), (-np.inf, 0), (np.inf, np.nan), (np.nan, np.nan)])
def test_extreme_scores(key, expected, queries, isa):
    out = ops.attention(column(*[1] * queries), column(*[key] * 1200), column(*[2, 4] * 600))
    np.testing.assert_allclose(out, expected, rtol=1e-6)


@pytest.mark.parametrize("queries", [1, 70])
def test_an_example_has_the_same_bits_in_any_batch(queries, isa):
    new = Inputs("f32")
    q, k, v = new(5, 4, queries, 16), new(5, 2, 700, 16), new(5, 2, 700, 16)
    whole = ops.attention(q, k, v, causal=True)
    assert_close(whole, reference.attention(q, k, v, causal=True), slack=32)
    assert_same_bits(ops.attention(q[3:4], k[3:4], v[3:4], causal=True), whole[3:4])
