import numpy as np
import pytest

from fuelcpu import FuelError, check, ops, reference
from tests.harness import Inputs, assert_same_bits

new = Inputs("f32")
NAN, INF = np.nan, np.inf


def test_top_k_ties_zeros_and_nan(isa):
    x = np.float32([1, NAN, -0.0, 7, 0.0, -INF, 7, NAN])
    values, indices = ops.top_k(x, 8)
    assert indices.tolist() == [3, 6, 0, 2, 4, 5, 1, 7]
    assert_same_bits(values, x[indices])
    assert ops.top_k(x, 3, nan="propagate")[1].tolist() == [1, 7, 3]


@pytest.mark.emulated
@pytest.mark.parametrize("row", [np.arange(5000), -np.arange(5000), np.zeros(5000), np.arange(5000) % 7])
def test_top_k_on_ordered_and_flat_rows(row, isa):
    for k in (1, 9, 300):
        np.testing.assert_array_equal(ops.top_k(np.float32(row), k)[1], np.argsort(-row, kind="stable")[:k])


def test_the_first_running_probability_above_the_number_wins(isa):
    logits, uniform = np.float32([-INF, 0, 0, -INF, 0, 0, -INF]), [0, 0.24, 0.25, 0.5, 1 - 2**-53]
    assert ops.sample(np.tile(logits, (5, 1)), uniform).tolist() == [1, 1, 2, 4, 5]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"top_k": 2}, {1, 3}),
        ({"top_p": 0.75}, {1, 2, 3}),
        ({"top_p": 0}, {1}),
        ({"min_p": 0.6}, {1, 3}),
        ({"top_k": 3, "top_p": 0.75}, {1, 3}),
        ({"temperature": 0.25, "top_p": 0.7}, {1}),
        ({"temperature": 0}, {1}),
    ],
)
def test_the_filters_act_in_order(options, kept, isa):
    logits = np.tile(np.log(np.float32([0.1, 0.4, 0.2, 0.3])), (100, 1))
    assert set(ops.sample(logits, np.arange(100) / 100, **options).tolist()) == kept


@pytest.mark.parametrize("spread", [0, 1e-3, 1, 30])
def test_a_whole_vocabulary(spread, isa):
    logits, uniform = new(3, 150_000, scale=spread), np.array([0.1, 0.5, 0.999])
    for options in ({"top_p": 0.9}, {"top_k": 1000, "top_p": 0.5, "min_p": 0.01}):
        check.assert_matches("sample", ops.sample(logits, uniform, **options), logits, uniform, **options)


@pytest.mark.parametrize(
    ("logits", "uniform", "options", "message"),
    [
        ([0, 1], 0.5, {"top_p": 1.5}, "top_p is 1.5"),
        ([0, 1], 0.5, {"min_p": -1}, "min_p is -1"),
        ([0, 1], 0.5, {"top_k": 0}, "top_k is 0"),
        ([0, 1], 0.5, {"temperature": NAN}, "temperature is -?nan"),
        ([0, 1], 1.0, {}, "uniform holds 1"),
        ([0, NAN], 0.5, {}, "logits holds NaN.* row 1"),
        ([-INF, -INF], 0.5, {}, "only -inf in row 1"),
    ],
)
def test_a_refused_draw_leaves_its_output(logits, uniform, options, message):
    out = np.full(2, 9, np.uint32)
    with pytest.raises(FuelError, match=message):
        ops.sample(np.float32([[0, 0], logits]), [0.5, uniform], **options, out=out)
    assert out.tolist() == [9, 9]


def test_the_bias_ranks_experts_and_does_not_weigh_them(isa):
    ids, weights = ops.route(np.zeros((1, 4), np.float32), 2, bias=np.float32([0, 0, 0, 1]), normalise=False, scale=2)
    assert (ids.tolist(), weights.tolist()) == ([[3, 0]], [[0.5, 0.5]])


def test_a_group_scores_its_best_two(isa):
    ids, _ = ops.route(np.float32([[9, -9, -9, 1, 2, -9]]), 2, "sigmoid", groups=2, keep=1)
    assert ids.tolist() == [[4, 3]]


@pytest.mark.parametrize("options", [{}, {"score": "sigmoid", "groups": 4, "keep": 2}])
def test_a_nan_logit_spoils_its_own_weights(options, isa):
    logits = new(3, 20)
    logits[1, 7] = NAN
    ids, weights = ops.route(logits, 3, **options)
    assert np.isnan(weights).tolist() == [[False] * 3, [True] * 3, [False] * 3]
    assert len(set(ids[1].tolist()) & set(range(20))) == 3
    np.testing.assert_array_equal(ids[::2], reference.route(logits, 3, **options)[0][::2])


@pytest.mark.parametrize("width", [5, 16384, 16387, 50_000])
@pytest.mark.parametrize("spread", [3, 2**63])
def test_top_k_of_integers_and_of_long_rows(width, spread, isa):
    x = np.random.default_rng(0).integers(-spread, spread - 1, (2, width), endpoint=True)
    x[1, -1], x[1, 0] = 2**63 - 1, -(2**63)
    for values in (x, x.astype(np.float32)):
        for k in (5, min(width, 1024), min(width, 1025)):
            np.testing.assert_equal(ops.top_k(values, k), reference.top_k(values, k))
