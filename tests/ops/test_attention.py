import itertools

import numpy as np
import pytest

import fuelcpu
from fuelcpu import CpuStorageBytes, FuelError, byte_kernels, ops, reference
from tests.harness import FLOATS, Inputs, assert_close, assert_same_bits, wide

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


@pytest.mark.parametrize("tiny", [None, 0, 1], ids=["neither", "query", "key"])
@pytest.mark.parametrize("d", [2, 7, 72])
def test_bf16_scores_keep_subnormals_and_their_bits(d, tiny, every_level):
    new = Inputs("bf16")
    operands = [new(1, 2, 70, d), new(1, 1, 200, d), new(1, 1, 200, d)]
    clean = ops.attention(*operands, causal=True)
    assert_close(clean, reference.attention(*operands, causal=True), slack=64)
    if tiny is None:
        return
    # A subnormal sends its whole tile down the other path.
    operands[tiny][0, -1, -1, 0] = 2.0**-130
    assert_same_bits(ops.attention(*operands, causal=True)[:, :, :-1], clean[:, :, :-1])
    operands[tiny], operands[1 - tiny] = (
        new(*operands[tiny].shape, scale=2e-39),
        new(*operands[1 - tiny].shape, scale=3e37),
    )
    assert_close(ops.attention(*operands, scale=1), reference.attention(*operands, scale=1), slack=64)


def test_a_bf16_score_that_fits_does_not_overflow_before_its_scale(every_level):
    q = ops.cast(np.full((1, 1, 64, 64), 4e18), "bf16")
    assert (ops.attention(q, q, np.ones_like(q)) == 1).all()


def option_sets(new, heads, queries, keys):
    """Every combination of options."""
    hidden = np.where(new.mask(heads, queries, keys), wide(new(queries, keys)), -np.inf)
    choices = {
        "causal": [False, True],
        "align": ["bottom_right", "top_left"],
        "window": [(None, None), (37, None), (0, 5)],
        "softcap": [None, 1.5],
        "alibi_slopes": [None, new(heads, scale=0.02)],
        "mask": [None, new.mask(2, 1, 1, keys), new.mask(queries, 1), ops.cast(hidden, new.dtype)],
    }
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("queries", "keys"), [(2, 130), (35, 110), (40, 13)])
def test_every_combination_of_options(queries, keys, dtype, isa, pytestconfig):
    new = Inputs(dtype)
    q, k, v, grad = new(2, 4, queries, 10), new(2, 2, keys, 10), new(2, 2, keys, 10), new(2, 4, queries, 10)
    stride = 1 if dtype == "f32" and not pytestconfig.getoption("few_lengths") else 13
    for at, options in enumerate(option_sets(new, 4, queries, keys)[::stride]):
        both = [
            module.attention(q, k, v, **options, k_len=keys - at % 3, return_lse=True)
            + module.attention_backward(q, k, v, grad, **options)
            for module in (ops, reference)
        ]
        for got, expected in zip(*both, strict=True):
            assert_close(got, expected, slack=64)


@pytest.mark.parametrize("queries", [2, 20, 70])
@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_masked_keys_never_leak(junk, additive, queries, isa):
    new = Inputs("f32")
    q, k, v, grad = new(1, 2, queries, 9), new(1, 1, 2100, 9), new(1, 1, 2100, 9), new(1, 2, queries, 9)
    visible = new.mask(2100) & (np.arange(2100) // 300 != 1)
    mask = np.where(visible, 0, -np.inf).astype(np.float32) if additive else visible
    clean = [ops.attention(q, k, v, mask=mask), *ops.attention_backward(q, k, v, grad, mask=mask)]
    assert_close(clean[0], reference.attention(q, k[:, :, visible], v[:, :, visible]), slack=32)
    k[:, :, ~visible] = v[:, :, ~visible] = junk
    spoiled = [ops.attention(q, k, v, mask=mask), *ops.attention_backward(q, k, v, grad, mask=mask)]
    for got, expected in zip(spoiled, clean, strict=True):
        assert_same_bits(got, expected)


@pytest.mark.parametrize("spoiled", [0, 3], ids=["query", "grad"])
def test_a_nan_row_reaches_only_the_gradients_of_keys_that_it_sees(spoiled, isa):
    operands = [Inputs("f32", seed)(1, 1, 40, 8) for seed in range(4)]
    operands[spoiled][:, :, 10] = np.nan
    got, expected = (module.attention_backward(*operands, causal=True) for module in (ops, reference))
    assert np.isnan(got[1][0, 0, :, 0]).tolist() == [True] * 11 + [False] * 29
    for pair in zip(got, expected, strict=True):
        assert_close(*pair, slack=64)


@pytest.mark.parametrize(("dtype", "cache"), [("f32", "f32"), ("bf16", "bf16"), ("f32", "f16")])
def test_gradients_have_the_same_bits_however_the_work_is_shared(dtype, cache, isa):
    new = Inputs(dtype)
    q, k, v = new(1, 2, 70, 8), new(1, 1, 2500, 8, dtype=cache), new(1, 1, 2500, 8, dtype=cache)
    results = []
    for threads in (1, 6):
        fuelcpu.set_num_threads(threads)
        results.append(ops.attention_backward(q, k, v, q, causal=True, softcap=3))
    for alone, shared, expected in zip(
        *results, reference.attention_backward(q, k, v, q, causal=True, softcap=3), strict=True
    ):
        assert_same_bits(shared, alone)
        assert_close(alone, expected, slack=64)


def test_byte_kernels_line_the_first_query_up_when_keys_are_few():
    q, k, v, out = map(CpuStorageBytes.from_slice, (column(0, 0, 0), column(0, 0), column(2, 4), column(9, 9, 9)))
    byte_kernels.flash_attn_f32(q, k, v, None, out, 1, 1, 1, 3, 2, 1, 2, 1.0, True, None, None, None)
    assert out.as_slice("f32").tolist() == [2, 3, 3]
    ones, out = CpuStorageBytes.from_slice(column(1, 1, 1)), CpuStorageBytes.alloc(8)
    byte_kernels.flash_attn_backward_f32(q, k, v, ones, None, out, "v", 1, 1, 1, 3, 2, 1, 1.0, True, None, None, None)
    assert out.as_slice("f32").tolist() == [2, 1]


def test_unused_paged_slots_never_leak_and_early_rows_see_nothing(isa):
    k, v = (np.float32(values).reshape(1, 4, 1, 1) for values in ([0, 0, np.nan, np.nan], [2, 4, np.nan, np.nan]))
    assert ops.paged_attention(column(1), k, v, [[0, -7]], [2]).item() == 3
    assert ops.paged_attention(column(1, 1, 1), k, v, [[0]], [2]).ravel().tolist() == [0, 2, 3]


@pytest.mark.parametrize("cache", ["f32", "f8e4m3"])
@pytest.mark.parametrize("block_size", [1, 16, 100])
def test_a_ragged_batch_gives_each_sequence_the_bits_of_dense_attention(block_size, cache, isa):
    new = Inputs("f32")
    lengths, counts = [1300, 40, 0, 2100, 9, 333], [1, 40, 0, 5, 0, 150]
    table = new.indices(50, 6, 2100 // block_size + 1)
    q, (k, v) = new(sum(counts), 4, 12), new(2, 50, block_size, 2, 12, dtype=cache)
    options = {"softcap": 4, "alibi_slopes": new(4, scale=0.01)}
    for window in (None, 700):
        out = ops.paged_attention(q, k, v, table, lengths, **options, window=window, query_lens=counts)
        expected = reference.paged_attention(q, k, v, table, lengths, **options, window=window, query_lens=counts)
        assert_close(out, expected, slack=64)
        for blocks, length, end, count in zip(table, lengths, np.cumsum(counts), counts, strict=True):
            dense = [
                x.swapaxes(0, 1)[None] for x in (q[end - count : end], *(c[blocks].reshape(-1, 2, 12) for c in (k, v)))
            ]
            alone = ops.attention(*dense, causal=True, window=(window, None), k_len=length, **options)
            assert_same_bits(out[end - count : end], alone[0].swapaxes(0, 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_table": [[0, 3]]}, r"block_table holds 3 at \[0, 1\], expected a block in \[0, 3\)"),
        ({"block_table": [[-1, 0]]}, "block_table holds -1"),
        ({"context_lens": [9]}, "context_lens holds 9 at position 0, expected 0 to 8"),
        ({"context_lens": [-1]}, "context_lens holds -1"),
        ({"context_lens": [1, 1]}, "context_lens has shape"),
        ({"q": np.ones((1, 3, 1, 4))}, "there are 2 KV heads, expected a divisor of the 3"),
        (dict.fromkeys(["k_cache", "v_cache"], np.ones((3, 4, 0, 4))), "there are 0 KV heads"),
        (dict.fromkeys(["k_cache", "v_cache"], np.ones((3, 0, 2, 4))), "block_size is 0"),
        ({"q": np.ones((5, 2, 4)), "query_lens": [4]}, "query_lens adds up to fewer, expected the 5"),
        ({"q": np.ones((5, 2, 4)), "query_lens": [6]}, "query_lens holds 6"),
        ({"softcap": 0}, "softcap is 0"),
        ({"window": -1}, "window is -1"),
        ({"alibi_slopes": np.ones(3)}, "alibi_slopes has shape"),
    ],
)
def test_bad_paged_calls_are_named(change, message):
    cache = np.ones((3, 4, 2, 4))
    valid = {
        "q": np.ones((1, 2, 1, 4)),
        "k_cache": cache,
        "v_cache": cache,
        "block_table": [[2, 0]],
        "context_lens": [5],
    }
    with pytest.raises(FuelError, match=f"paged_attention: {message}"):
        ops.paged_attention(**valid | change)


@pytest.mark.parametrize(
    "shape", [(0, 2, 3, 4, 5), (1, 0, 3, 4, 5), (1, 2, 0, 4, 5), (1, 2, 30, 0, 5), (1, 2, 30, 4, 0)]
)
def test_empty_sizes(shape, isa):
    batch, heads, queries, keys, d = shape
    q, k = np.ones((batch, heads, queries, d), np.float32), np.ones((batch, 1, keys, d), np.float32)
    both = [m.attention(q, k, k, return_lse=True) + m.attention_backward(q, k, k, q) for m in (ops, reference)]
    for pair in zip(*both, strict=True):
        assert_close(*pair, slack=64)
