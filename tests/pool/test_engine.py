import dataclasses
from collections import Counter

import numpy as np
import pytest

from fuelcpu import pool
from fuelcpu.pool import BundleError, Descriptor, Dtype
from tests.harness import DTYPES, Inputs, assert_close, assert_same_bits, wide
from tests.pool.samples import VALID, walk

ONE = np.float32(1)


def encoded(opcode, **change):
    return dataclasses.replace(VALID[opcode], **change).encode()


def filled_engine():
    engine, values = pool.Engine(), np.abs(Inputs("f32")(128, 1024))
    engine.write("sbuf", 0, 0, values)
    return engine, values


def stats_of(x):
    columns = []
    for half in (x[:, ::2], x[:, 1::2]):
        m = q = np.zeros(len(x), np.float32)
        for k, value in enumerate(half.T, 1):
            r = ONE / np.float32(k)
            m, before = (ONE - r) * m + r * value, m
            q = q + (value - m) * (value - before)
        columns += [np.full_like(m, half.shape[1]), m, q]
    return np.stack(columns, 1)


def test_the_documented_example():
    engine = pool.Engine()
    engine.write("sbuf", 0, 0, np.int8([[1, 2, 3, 4, 5]]))
    engine.run(encoded(0x61, src=walk(0, 5, 4), in_dtype=Dtype.int8, even_count=3, odd_count=2) + encoded(0x62))
    assert engine.read("sbuf", 0, 0x900, (1, 6), "f32").tolist() == [[3, 3, 8, 2, 3, 2]]
    assert engine.read("sbuf", 0, 0x800, (1, 2), "f32").tolist() == [[3, 2]]


@pytest.mark.emulated
@pytest.mark.parametrize("lanes", [1, 33, 128])
def test_each_formula_bit_for_bit(lanes, isa):
    engine, values = filled_engine()
    values = values[:lanes]

    def result(offset, count):
        return engine.read("sbuf", 0, offset, (lanes, count), "f32")

    src = Descriptor(4 * 300, (-2, 0, 1, 40), (7, 3, 5, 3))
    x = values[:, 300 + np.einsum("i...,i->...", np.indices(src.nums[::-1]), src.steps[::-1]).ravel()]
    engine.run(encoded(0x61, src=src, channels=lanes, even_count=158, odd_count=157, dst=walk(0x2000, 6, 2)))
    assert_same_bits(result(0x2000, 6), stats_of(x))

    engine.write("sbuf", 0, 0, values[:, :1] * 0)
    engine.run(encoded(0x62, src=walk(0, 201, 4), channels=lanes, dst=walk(0x2000, 2, 2)))
    n = m = v = np.zeros(lanes, np.float32)
    for c, u, q in values[:, 3:201].T.reshape(-1, 3, lanes):
        r, d = ONE / (c + n), m - u
        v, m, n = (v * n + q) * r + c * n * d * d * r * r, (m * n + c * u) * r, n + c
    assert_same_bits(result(0x2000, 2), np.stack([m, v], 1))

    pair, x, dy = (
        {"x": walk(4, 200, 3), "dy": walk(0x400, 200, 3), "channels": lanes},
        values[:, 1:201],
        values[:, 256:456],
    )
    mean, s, scale = values[:, 512:515].T[..., None]
    engine.registers[7] = 0x804
    engine.run(encoded(0x94, **pair, inv_std=7, inv_std_selector=2, dst=walk(0x2000, 3, 1)))
    t = (x - mean) * dy * s
    assert_same_bits(result(0x2000, 3), np.stack([dy, t * s, t], 1).cumsum(2)[..., -1])

    # The destination overlaps x, and runs backwards.
    engine.run(encoded(0x8E, channels=lanes) + encoded(0x65, **pair, dst=walk(800, 200, 3, step=-1)))
    a, b = values[:, 576:578].T[..., None]
    assert_same_bits(result(4, 200)[:, ::-1], (dy * np.float32(64) - ((x - mean) * b + a)) * scale)


@pytest.mark.emulated
def test_transposed_statistics(isa):
    engine, values = filled_engine()
    engine.run(encoded(0x82, src=walk(0, 160, 4), channels=64, even_count=80, odd_count=80))
    transposed = values[:64, :160].reshape(2, 32, 5, 32).transpose(0, 3, 2, 1).reshape(64, 160)
    assert_same_bits(engine.read("sbuf", 0, 0x900, (64, 6), "f32"), stats_of(transposed))


@pytest.mark.parametrize(
    ("last", "rule"),
    [
        (encoded(0x61, channels=0), "check_active_channels"),
        (bytes(64), "known_opcode"),
        (encoded(0x61)[:63], "known_opcode"),
        (encoded(0x61, in_dtype=Dtype.fp8_e4m3), "unsupported"),
        (encoded(0x62, src=Descriptor(0, (0, 0, 0, 0), (65535, 65535, 1, 1))), "unsupported"),
    ],
)
def test_a_program_that_fails_validation_changes_nothing(last, rule):
    engine, values = filled_engine()
    with pytest.raises(BundleError, match=f"bundle 1: {rule}"):
        engine.run(encoded(0x61) + last)
    assert_same_bits(engine.read("sbuf", 0, 0, values.shape, "f32"), values)


def test_rules_at_run_time():
    engine = pool.Engine()
    with pytest.raises(BundleError, match="bundle 1: params_loaded"):
        engine.run(encoded(0x64, channels=31) + encoded(0x65))
    for word, rule in [
        (2, "tensor_start_addr_valid"),
        (-4, "tensor_start_addr_valid"),
        ((224 << 10) - 4, "walk_in_bounds"),
    ]:
        engine.registers[3] = word
        with pytest.raises(BundleError, match=rule):
            engine.run(encoded(0x61, src=walk(pool.through_register(3), 64, 4)))


def test_any_64_bytes_give_a_result_or_a_bundle_error():
    (engine, _), rng, outcomes = filled_engine(), np.random.default_rng(0), Counter()
    for _ in range(4000):
        raw = np.frombuffer(VALID[rng.choice(list(VALID))].encode(), np.uint8).copy()
        places = rng.integers(0, 64, rng.choice([1, 2, 3, 64]))
        raw[places] = rng.integers(0, rng.choice([4, 16, 256]), len(places))
        try:
            engine.run(raw.tobytes())
            outcomes["ran"] += 1
        except BundleError as error:
            outcomes[error.rule, error.index, bool(error.field)] += 1
    assert outcomes.pop("ran") > 500
    assert len(outcomes) > 30
    assert {key[1:] for key in outcomes} == {(0, True)}


def batch_norm_in_float64(x, dy, gamma, beta):
    x, dy, axes = wide(x), wide(dy), (0, 2, 3)
    gamma, beta, inverse = (
        wide(gamma)[:, None, None],
        wide(beta)[:, None, None],
        (x.var(axes, keepdims=True) + 1e-5) ** -0.5,
    )
    normed = (x - x.mean(axes, keepdims=True)) * inverse
    dx = gamma * inverse * (dy - dy.mean(axes, keepdims=True) - normed * (dy * normed).mean(axes, keepdims=True))
    return normed * gamma + beta, x.mean(axes), x.var(axes), dx, (dy * normed).sum(axes), dy.sum(axes)


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
@pytest.mark.parametrize(
    ("shape", "arch", "opcodes"),
    [((5, 130, 1, 1), 20, {0x63, 0x64}), ((9, 3, 41, 41), 50, {0x94, 0x8E}), ((2, 2, 611, 601), 30, {0x63, 0x64})],
)
def test_batch_norm(shape, arch, opcodes, dtype):
    new, program = Inputs(dtype), bytearray()
    x, dy, gamma, beta = new(*shape), new(*shape), new(shape[1]), new(shape[1])
    forward = pool.batch_norm(x, gamma, beta, arch=arch, program=program)
    backward = pool.batch_norm_backward(x, dy, gamma, *forward[1:], arch=arch, program=program)
    assert (forward[0].dtype, backward[0].dtype) == (DTYPES[dtype],) * 2
    for got, expected in zip(forward + backward, batch_norm_in_float64(x, dy, gamma, beta), strict=True):
        assert_close(got, expected, slack=200)
    assert set(program[::64]) == {0x61, 0x62, 0x65} | opcodes


def test_statistics_survive_a_large_mean():
    x = Inputs("f32")(8, 16, 56, 56) + np.float32(1e4)
    _, mean, variance = pool.batch_norm(x, np.ones(16), np.zeros(16))
    print(np.abs(mean - wide(x).mean((0, 2, 3))).max(), np.abs(variance - wide(x).var((0, 2, 3))).max())
    np.testing.assert_allclose(mean, wide(x).mean((0, 2, 3)), rtol=3e-6)
    np.testing.assert_allclose(variance, wide(x).var((0, 2, 3)), rtol=3e-3)
