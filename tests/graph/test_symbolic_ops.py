"""Every op, at sizes that change: a plan that passes its guards must give the eager bits."""

import numpy as np
import pytest

from fuelcpu import ops
from fuelcpu.ops._samples import Draw
from tests.harness import assert_same_bits, replayed
from tests.test_registry import SAMPLES, small_sizes


def fresh(operands):
    return [x.copy() if isinstance(x, np.ndarray) else x for x in operands]


def results(made):
    return [made] if isinstance(made, np.ndarray) else made


@pytest.mark.parametrize(("op", "sample"), [x for x in SAMPLES if not x.values[0].makes_weight])
def test_a_sweep_of_each_size_is_right_and_takes_few_traces(op, sample):
    function, usual = getattr(ops, op.name), small_sizes(sample)
    for at, name in enumerate(sample.sizes):
        if name in ("k", "heads", "kv_heads"):  # These must be multiples of something.
            continue
        traces, signatures = [], set()
        compiled = replayed(lambda *args, traces=traces, **kw: traces.append(1) or function(*args, **kw), fuse=False)
        for factor in (6, 10, 14, 22, 38, 12):
            sizes = [*usual[:at], usual[at] + 2 * factor, *usual[at + 1 :]]
            try:
                operands, options = sample.arguments(Draw("f32", factor), sizes)
                expected = function(*fresh(operands), **options)
            except ValueError:
                continue
            for ours, theirs in zip(results(compiled(*fresh(operands), **options)), results(expected), strict=True):
                if sample.weight:  # A plan packs it, and one row of a plain weight is summed in another order.
                    np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())
                else:
                    assert_same_bits(ours, theirs)
            fixed = [x for x in (*operands, *options.values()) if not isinstance(x, np.ndarray)]
            signatures.add(repr([len(x) if isinstance(x, list) else x for x in fixed]))
        sets_scale = name == "head_dim" or (op.name, name) == ("gated_delta_rule", "n")
        assert len(traces) <= 3 or len(signatures) > 1 or sample.weight or sets_scale, name


def test_lengths_batches_and_a_growing_cache_share_plans():
    rng, traces = np.random.default_rng(0), []
    w = ops.pack(rng.standard_normal((48, 16), np.float32))

    def step(x, keys):
        traces.append(1)
        batch, length, _ = x.shape
        q, k, v = (part.transpose(0, 2, 1, 3) for part in np.split(ops.linear(x, w).reshape(batch, length, 6, 8), 3, 2))
        keys = ops.concat([keys, k], 2)
        return ops.attention(q, keys, keys, causal=True) + v * length, keys

    compiled = replayed(step, fuse=False)
    sweep = [(2, 5, 9), (3, 7, 11), *rng.integers(2, 70, (40, 3)).tolist()]
    for batch, length, past in sweep:
        inputs = rng.standard_normal((batch, length, 16), np.float32), np.ones((batch, 2, past, 8), np.float32)
        for ours, theirs in zip(compiled(*inputs), step(*inputs), strict=True):
            assert_same_bits(ours, theirs)
    assert len(traces) - len(sweep) == 2


def test_a_branch_on_a_size_is_guarded():
    compiled = replayed(lambda x: x[:4] + 1 if x.shape[0] > 6 else -x[x.shape[0] // 2 :])
    for size in (9, 10, 3, 6, 7, 5, 1, 0, 30):
        x = np.arange(size, dtype=np.float32)
        assert_same_bits(compiled(x), x[:4] + 1 if size > 6 else -x[size // 2 :])


def test_pinned_sizes_are_right_and_are_pointed_out():
    compiled = replayed(lambda x: x / len(x))
    with pytest.warns(UserWarning, match="traced again for each size"):
        assert [compiled(np.ones(size))[0] for size in range(2, 12)] == [1 / size for size in range(2, 12)]
