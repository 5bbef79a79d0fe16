import numpy as np
import pytest

from fuelcpu import FuelError, ops, reference
from tests.harness import Inputs, assert_close, assert_same_bits, to_dtype, wide
from tests.ops.cases import scan

SCANS = {"selective_scan": lambda length: scan(length, 9, 4), "ssd_chunk_scan": lambda length: scan(length, 2, 4, 5)}
each_scan = pytest.mark.parametrize("op", SCANS)


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("delta", [100, 1000])
def test_softplus_does_not_overflow(delta, dtype, isa):
    one = np.ones((1, 1, 1), dtype)
    assert [x.item() for x in ops.selective_scan(one, one * delta, -one[0], one, one, True)] == [delta, delta]


@pytest.mark.emulated
@pytest.mark.parametrize("length", [4, 40])
def test_decay_keeps_its_digits_after_a_huge_step_whatever_the_chunk_size(length, isa):
    ones = np.ones((1, length, 1, 1), np.float32)
    x, dt = ones * 0, ones[..., 0].copy()
    x[0, 1], dt[0, 0] = 1, 1e8
    results = [ops.ssd_chunk_scan(x, dt, -ones[0, 0, 0], ones, ones, size)[0] for size in (None, 1, 2, 4)]
    np.testing.assert_allclose(results[0].ravel(), [0, *np.exp(-np.arange(length - 1))], rtol=1e-7)
    for result in results:
        assert_same_bits(result, results[0])


@each_scan
def test_100000_steps_with_decays_near_one(op, isa):
    new, ssd = Inputs("f32"), op == "ssd_chunk_scan"
    x, steps = new.positive(1, 100_000, 1, *[2] * ssd), new.positive(1, 100_000, 1) * np.float32(1e-5)
    b, c = new.positive(2, 1, 100_000, *[1] * ssd, 1)
    y, _ = getattr(ops, op)(x, steps, np.float32([[-1]] if not ssd else [-1]), b, c)
    # The closed form, which is safe here because the whole decay is only about e^-2.
    x, steps, b, c = (wide(z).reshape(100_000, -1) for z in (x, steps, b, c))
    decay = np.exp(-steps.cumsum(0))
    assert_close(y, ((steps * b * x / decay).cumsum(0) * decay * c).reshape(y.shape), ulps=0.6)


@each_scan
def test_2000_single_steps_in_bf16_agree_with_one_call(op):
    x, steps, a, b, c, option, state = SCANS[op](2000)(Inputs("bf16"), 0)
    a = to_dtype(wide(a) * 1e-3, "bf16")
    whole, last = getattr(ops, op)(x, steps, a, b, c, option, state)
    assert_close(whole, getattr(reference, op)(x, steps, a, b, c, option, state)[0], slack=1)
    stepped = []
    for now in (slice(t, t + 1) for t in range(2000)):
        y, state = getattr(ops, op)(x[:, now], steps[:, now], a, b[:, now], c[:, now], option, state)
        stepped.append(y)
    assert_close(state, wide(last), slack=100)
    np.testing.assert_allclose(wide(np.concatenate(stepped, 1)), wide(whole), rtol=2**-7, atol=1e-3)


@pytest.mark.emulated
@each_scan
@pytest.mark.parametrize("spoiled", [0, 1, 3, 4], ids=["x", "step", "b", "c"])
def test_a_nan_never_reaches_earlier_steps(spoiled, op, isa):
    operands = SCANS[op](45)(Inputs("f32"), 0)
    operands[spoiled][0, 27] = np.nan
    for got, expected in zip(getattr(ops, op)(*operands), getattr(reference, op)(*operands), strict=True):
        assert_close(got, expected, slack=4)


def test_a_zero_state_survives_steep_growth(isa):
    ones = np.ones((1, 32, 1, 1))
    assert not ops.ssd_chunk_scan(ones * 0, ones[..., 0], [100], ones, ones)[0].any()


def test_heads_share_their_group(isa):
    new = Inputs("f32")
    x, dt, a, (b, c) = new(3, 37, 6, 5), new.positive(3, 37, 6), -new.positive(6), new(2, 3, 37, 2, 4)
    y = ops.ssd_chunk_scan(x, dt, a, b, c)[0]
    assert_same_bits(ops.ssd_chunk_scan(x[2:], dt[2:], a, b[2:].repeat(3, 2), c[2:].repeat(3, 2))[0], y[2:])


@pytest.mark.emulated
def test_single_steps_of_the_convolution_have_the_bits_of_one_call(isa):
    new = Inputs("f32")
    x, w, bias = new(2, 70, 30), new(70, 4), new(70)
    steps = [ops.causal_conv1d(x[..., t : t + 1], w, bias, "silu", x[..., t - 3 : t]) for t in range(3, 30)]
    assert_same_bits(np.concatenate(steps, 2), ops.causal_conv1d(x, w, bias, "silu")[..., 3:])


@each_scan
@pytest.mark.parametrize("at", [0, 1, 2, 3, 4, 6])
def test_wrong_shapes_and_types_are_refused(at, op):
    operands = list(SCANS[op](8)(Inputs("f32"), 0))
    for wrong, message in [(operands[at][1:], "has shape"), (operands[at].astype(np.float16), "has dtype")]:
        with pytest.raises(FuelError, match=f"{op}: .* {message}"):
            getattr(ops, op)(*operands[:at], wrong, *operands[at + 1 :])


def test_chunks_and_groups_must_divide():
    x, dt, a, b, c, *_ = scan(8, 3, 4, 5)(Inputs("f32"), 0)
    for size in (0, 3, 16):
        with pytest.raises(FuelError, match=f"chunk_size is {size}"):
            ops.ssd_chunk_scan(x, dt, a, b, c, size)
    with pytest.raises(FuelError, match="there are 2 groups"):
        ops.ssd_chunk_scan(x, dt, a, b.repeat(2, 2), c.repeat(2, 2))


def test_the_delta_rule_goes_on_from_its_last_state(isa):
    new = Inputs("f32")
    q, k, v, g, beta = new(2, 40, 2, 16), new(2, 40, 2, 16), new(2, 40, 4, 20), -new.positive(2, 40, 4), new(2, 40, 4)
    g[:, 11], g[:, 30] = -np.inf, -200
    whole, state, outs = reference.gated_delta_rule(q, k, v, g, beta, l2norm=True), None, []
    for part in slice(33), slice(33, 34), slice(34, 34), slice(34, 40):
        out, state = ops.gated_delta_rule(*(x[:, part] for x in (q, k, v, g, beta)), None, True, state)
        outs.append(out)
    assert_close(np.concatenate(outs, 1), whole[0], slack=32)
    assert_close(state, whole[1], slack=32)
