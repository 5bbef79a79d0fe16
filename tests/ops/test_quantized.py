import pickle

import numpy as np
import pytest

import fuelcpu
from fuelcpu import CpuStorageBytes, FuelError, QuantizedWeight, byte_kernels, ops, reference
from fuelcpu._core.weight_formats import QUANTIZABLE
from tests.harness import Inputs, assert_close, assert_same_bits, guarded, poisoned, replayed, wide
from tests.weights import BLOCKS, SCALED, random_weight, scaled_weight

FORMATS = [*BLOCKS, *SCALED, "int16", "int8", "nf4", "f8e4m3"]
each_format, each_block_format = pytest.mark.parametrize("format", FORMATS), pytest.mark.parametrize("format", BLOCKS)
each_made_format = pytest.mark.parametrize("format", QUANTIZABLE)


def relative_error(got, expected):
    return np.linalg.norm(wide(got) - expected) / np.linalg.norm(expected)


def exactly_coded(rng, m, k, size=32):
    """Activations that 8 bits hold exactly, so that a product has only the rounding of f32."""
    x = rng.integers(-127, 128, (m, k // size, size))
    x[..., 5 % size] = rng.choice([-127, 127], (m, k // size))
    return (x * 2.0 ** rng.integers(-9, -5, (m, k // size, 1))).reshape(m, k).astype(np.float32)


def fenced(w):
    return QuantizedWeight._of(w._coding, guarded(w.data), *map(guarded, w._parts[1:]))


@pytest.mark.emulated
@each_format
def test_any_bytes_decode_as_defined_and_survive_packing(format, isa):
    w = fenced(random_weight(format, 37, 512))
    expected, packed = reference.dequantize(w).astype(np.float32), ops.pack(w)
    assert_same_bits(ops.dequantize(w, out=guarded(poisoned(expected), writable=True)), expected)
    for twin in (packed, pickle.loads(pickle.dumps(w, 5)), pickle.loads(pickle.dumps(packed))):
        assert (twin.format, twin.shape) == (format, (37, 512))
        assert_same_bits(ops.dequantize(twin), expected)
    for source in (w, packed):
        assert_same_bits(ops.index_select(source, [[36, 0], [9, 36]]), expected[[[36, 0], [9, 36]]])
        with pytest.raises(IndexError, match="index_select: indices holds 37"):
            ops.index_select(source, [37])


@pytest.mark.emulated
@each_format
def test_products_of_every_shape(format, every_level):
    rng, size = np.random.default_rng(0), BLOCKS.get(format, [64])[0]
    for m, n, blocks in [(1, 1, 1), (1, 75, 3), (2, 16, 5), (3, 33, 1), (5, 9, 4352 // size), (9, 17, 3), (67, 150, 2)]:
        k = blocks * size
        w, x = fenced(random_weight(format, n, k)), exactly_coded(rng, m, k, k if format == "int8" else 32)
        for weight in (w, ops.pack(w)):
            got = ops.qmatmul(guarded(x), weight, out=guarded(poisoned(np.empty((m, n), np.float32)), writable=True))
            assert_close(got, reference.qmatmul(x, w), slack=1 << 14 if format == "int16" else 128)


@each_made_format
@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
def test_a_layer_is_within_a_percent_and_keeps_a_rows_bits(format, dtype, every_level):
    new = Inputs(dtype)
    x, w, bias = new(530, 512), ops.quantize(new(70, 512, scale=0.05), format), new(70)
    packed = ops.pack(w)
    whole = ops.linear(x, packed, bias, "silu")
    assert whole.dtype == x.dtype
    assert relative_error(whole, reference.linear(x, w, bias, "silu")) < (
        0.01 if format in (*BLOCKS, "int8", "int16") or dtype != "f32" else 1e-6
    )
    for threads, rows in [(1, 1), (2, 2), (3, 3), (6, 7), (3, 70), (1, 530), (5, 530)]:
        fuelcpu.set_num_threads(threads)
        assert_same_bits(ops.linear(x[-rows:], packed, bias, "silu"), whole[-rows:])


@pytest.mark.emulated
@each_block_format
@pytest.mark.parametrize("byte", [0x00, 0xFF, 0x80, 0x7F])
@pytest.mark.parametrize("scale", [65504, -(2.0**-24)])
def test_extreme_codes_and_scales(format, byte, scale, every_level):
    size, width, scales = BLOCKS[format]
    blocks = np.full((3, width), byte, np.uint8)
    for at in scales:
        blocks[:, at : at + 2] = np.float16([scale]).view(np.uint8)
    if format == "mxfp4":
        blocks[:, 0] = 200 if scale > 0 else 1
    w = QuantizedWeight.from_ggml(blocks, format, (3, size))
    x = np.float32([[127] * size, [-127] * size, [127, 127, -127, -127] * (size // 4)])
    reach = np.abs(reference.dequantize(w)).max() + 16 * abs(scale)
    np.testing.assert_allclose(
        ops.qmatmul(x, ops.pack(w)), reference.qmatmul(x, w), rtol=0, atol=2e-6 * reach * 127 * size
    )


@pytest.mark.emulated
@pytest.mark.parametrize("format", [*BLOCKS, "int8"])
def test_zero_tiny_huge_and_non_finite_activations(format, every_level):
    w, x = random_weight(format, 5, 256), np.ones((7, 256), np.float32)
    x[0], x[1], x[2], x[3], x[4, 200], x[5, 0], x[6, :32] = 0, 1e-44, 1e-30, 1e30, np.nan, np.inf, 0
    got, expected = ops.qmatmul(x, w), reference.qmatmul(x, w)
    assert (got[:2] == 0).all()
    assert np.isnan(got[4:6]).all()
    assert all(relative_error(got[row], expected[row]) < 1e-4 for row in (2, 3, 6))


@pytest.mark.parametrize("format", ["q4_1", "q5_1", "q4_k", "q5_k"])
def test_a_large_block_sum_does_not_overflow(format, every_level):
    size, width, (d, minimum) = BLOCKS[format]
    block = np.zeros(width, np.uint8)
    block[d : d + 2], block[minimum : minimum + 2] = np.float16([[1], [1 if size == 32 else -1]]).view(np.uint8)
    block[8] = size == 256  # the first group's min
    x = np.float32([4064] * 32 + [0] * (size - 32))
    assert ops.qmatmul(x, QuantizedWeight.from_ggml(block, format, (1, size))) == [130048]


def exact_int8_product(x, w):
    """The documented arithmetic, in NumPy."""
    steps = np.abs(x).max(1, keepdims=True, initial=0) / np.float32(127)
    codes = np.rint(x * (np.float32(1) / np.where(steps, steps, 1)))
    return (
        (codes.astype(np.float64) @ w.data.view(np.int8).T).astype(np.float32)
        * np.minimum(steps, 1)
        * w.scales
        * np.maximum(steps, 1)
    )


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 0, 3), (1, 1, 1), (2, 7, 70), (1, 1027, 200), (2, 2050, 130), (5, 65, 64), (18, 33, 17),
     (19, 1025, 66), (250, 30, 131)],
)  # fmt: skip
def test_int8_sums_are_exact(m, k, n, every_level):
    rng = np.random.default_rng(k)
    w, bias = fenced(random_weight("int8", n, k)), rng.standard_normal(n, np.float32)
    for x in (rng.standard_normal((m, k), np.float32), rng.uniform(0.5, 1, (m, k)).astype(np.float32)):
        expected = exact_int8_product(x, w) + bias
        for threads, weight in [(1, w), (1, ops.pack(w)), (3, ops.pack(w))]:
            fuelcpu.set_num_threads(threads)
            out = guarded(poisoned(expected), writable=True)
            assert_same_bits(ops.linear(guarded(x), weight, guarded(bias), out=out), expected)
    assert_same_bits(ops.pack(w).unpack().data, w.data)


@pytest.mark.emulated
@pytest.mark.parametrize("k", [4, 131072, 300001])
def test_int8_never_saturates(k, every_level):
    w = QuantizedWeight.from_int8(np.int8([[127], [-128], [0]]).repeat(k, 1), np.float32([1, 1, 1]))
    x = np.float32([[127], [-127]]).repeat(k, 1)
    for weight in (w, ops.pack(w)):
        np.testing.assert_allclose(ops.linear(x, weight), np.outer([127, -127], [127, -128, 0]) * k, rtol=2e-7)


@pytest.mark.parametrize(("x", "w"), [(1e-5, 1e35), (1e35, 1e-5)])
def test_int8_scales_do_not_overflow_on_the_way(x, w):
    x, w = np.full((2, 1, 4096), [[[x]], [[w]]], np.float32)
    np.testing.assert_allclose(ops.linear(x, ops.quantize(w, "int8")), 4.096e33, rtol=1e-6)


def test_int8_has_one_scale_for_each_row():
    w = ops.quantize([[254, -3.2, 1], [0, 0, 0], [-127, 0.6, 5]], "int8")
    assert (w.scales.tolist(), w.absmax, w.block_size, w.nbytes) == ([2, 0, 1], None, None, 21)
    assert not np.signbit(w.scales).any()
    assert w.data.view(np.int8).tolist() == [[127, -2, 0], [0, 0, 0], [-127, 1, 5]]


@pytest.mark.emulated
@pytest.mark.parametrize(("block_size", "expected"), [(2048, 3072), (64, 66560)])
def test_nf4_at_large_block_sizes(block_size, expected, isa):
    absmax = np.arange(1, 4096 // block_size + 1, dtype=np.float32)[None]
    assert ops.nf4_matmul(np.float32([1, 0] * 2048), np.full((1, 2048), 0x7F, np.uint8), absmax, block_size) == [
        expected
    ]


@pytest.mark.emulated
@pytest.mark.parametrize(("k", "block_size"), [(2, 1), (300, 1), (18, 9), (602, 7), (1542, 257), (1100, 1100)])
def test_nf4_at_any_block_size(k, block_size, isa):
    new = Inputs("f32")
    values = new(70, k)
    w = fenced(ops.quantize(values, "nf4", block_size))
    assert_same_bits(w.absmax, np.abs(values).reshape(70, -1, block_size).max(2))
    assert (np.abs(ops.dequantize(w) - values) <= 0.152 * w.absmax.repeat(block_size, 1)).all()
    for x in (new(k), new(3, k), new(2, 4, k)):
        expected = reference.nf4_matmul(x, w.data, w.absmax, block_size)
        assert_close(ops.nf4_matmul(x, w.data, w.absmax, block_size), expected, slack=32)
        assert_close(ops.linear(x, ops.pack(w)), expected, slack=32)


@pytest.mark.emulated
@pytest.mark.parametrize("format", SCALED)
@pytest.mark.parametrize(("k", "block_size"), [(2, 1), (300, 1), (18, 7), (602, 128), (1542, 258), (5000, 5000)])
def test_scaled_formats_at_any_block_size(format, k, block_size, isa):
    w, new = fenced(scaled_weight(format, 70, k, block_size)), Inputs("f32")
    assert_same_bits(ops.dequantize(w), reference.dequantize(w).astype(np.float32))
    for x in (new(k), new(3, k), new(2, 4, k)):
        fuelcpu.set_num_threads(3)
        got = ops.linear(guarded(x), ops.pack(w))
        assert relative_error(got, reference.linear(x, w)) < 2e-6
        fuelcpu.set_num_threads(1)
        assert_same_bits(ops.linear(x, w, out=guarded(poisoned(got), writable=True)), got)


def test_every_power_of_two_scales_mxfp4(isa):
    blocks = np.full((256, 17), 0x11, np.uint8)
    blocks[:, 0] = np.arange(256)
    w, halves = QuantizedWeight.from_ggml(blocks, "mxfp4", (256, 32)), 2.0 ** (np.arange(256) - 128)
    assert_same_bits(ops.dequantize(w)[:, 0], halves.astype(np.float32))


def shuffled_gptq(n=24, k=96):
    rng = np.random.default_rng(0)
    words, zeros = (rng.integers(0, 2**32, shape, np.uint32) for shape in [(k // 8, n), (3, n // 8)])
    return QuantizedWeight.from_gptq(words, zeros, rng.random((3, n), np.float32), rng.permutation(k) // 32)


@pytest.mark.parametrize("format", [*FORMATS[11:-3], "out of order"])
def test_a_format_works_in_compile_experts_and_the_checker(format):
    w = shuffled_gptq(24, 96) if format == "out of order" else random_weight(format, 24, 256)
    x, rows, values = Inputs("f32")(5, w.shape[1]), np.array([23, 0, 5, 5, 1]), ops.dequantize(w)
    assert_same_bits(ops.dequantize(pickle.loads(pickle.dumps(ops.pack(w)))), values)
    assert_same_bits(values, reference.dequantize(w).astype(np.float32))
    compiled = replayed(lambda x, rows: (ops.linear(x, w), ops.index_select(w, rows)))
    for _ in range(3):
        product, picked = compiled(x, rows)
        assert relative_error(product, x @ wide(values).T) < 0.01
        assert_same_bits(picked, values[rows])
    assert fuelcpu.check.compare("linear", product, x, w).verdict == "pass"
    assert fuelcpu.check.compare("linear", product[::-1], x, w).verdict == "fail"
    if w.columns is None:
        experts = QuantizedWeight.stack([w, w, w])
        for weight in (experts, ops.pack(experts)):
            assert relative_error(ops.grouped_linear(x, weight, rows[:, None] % 3)[:, 0], product) < 1e-5
    else:
        with pytest.raises(FuelError, match="columns in order"):
            QuantizedWeight.stack([w, w])


@each_format
def test_memory_at_an_odd_address_is_used_in_place(format, tmp_path):
    w, x = random_weight(format, 9, 256), Inputs("f32")(2, 256)
    (tmp_path / "weight").write_bytes(b"\0" + w.data.tobytes())
    mapped = np.memmap(tmp_path / "weight", np.uint8, "r", offset=1)
    twin = (
        QuantizedWeight.from_ggml(mapped, format.upper(), w.shape)
        if format in BLOCKS
        else QuantizedWeight._of(w._coding, mapped, *w._parts[1:])
    )
    assert np.shares_memory(twin.data, mapped)
    assert_same_bits(ops.linear(x, twin), ops.linear(x, w))


@each_format
def test_packing_grows_a_weight_by_under_15_percent(format, isa):
    w = random_weight(format, 576, 512)
    assert ops.pack(w).nbytes <= (66 / 54 if format == "tq1_0" else 1.15) * w.nbytes  # Its digits take two bits each.


# The RMS error on unit Gaussian weights. bench/quantizers.py compares it with ggml's own.
ERRORS = {"q4_0": 0.088, "q4_1": 0.08, "q5_0": 0.044, "q5_1": 0.039, "q8_0": 0.0055, "q8_1": 0.0055, "q2_k": 0.3,
          "q3_k": 0.153, "q4_k": 0.073, "q5_k": 0.037, "q6_k": 0.018, "nf4": 0.094, "f8e4m3": 0.028,
          "int16": 1e-4, "int8": 0.008, "iq4_nl": 0.078, "iq4_xs": 0.078, "mxfp4": 0.118}  # fmt: skip


@pytest.mark.emulated
@each_made_format
def test_quantize(format, isa):
    values = Inputs("f32")(64, 512)
    fuelcpu.set_num_threads(3)
    w = ops.quantize(guarded(values), format)
    assert relative_error(ops.dequantize(w), values) < ERRORS[format]
    fuelcpu.set_num_threads(1)
    assert_same_bits(ops.quantize(values.T.copy().T, format).data, w.data)
    flat = np.float32([[0], [1.5], [-3], [1e-42]]).repeat(256, 1)
    np.testing.assert_allclose(ops.dequantize(ops.quantize(flat, format)), flat, rtol=0.02, atol=1e-30)
    assert ops.dequantize(ops.pack(ops.quantize(np.zeros((0, 256)), format))).shape == (0, 256)
    for bad in (np.nan, np.inf):
        values[63, 511] = bad
        with pytest.raises(FuelError, match=r"quantize: w holds .* expected finite"):
            ops.quantize(values, format)


def test_the_fp8_scale():
    assert [ops.quantize([[top, -1e-3]], "f8e4m3").scale for top in (448, 449, -7, 0.5)] == [1, 2, 2**-6, 2**-9]
    assert ops.dequantize(ops.quantize([[3, 1e9]], "F8E4M3", scale=1.5)).tolist() == [[3, 672]]


def test_the_high_nibble_first_and_the_other_spellings():
    assert ops.dequantize(QuantizedWeight.from_nf4(b"\xf0", np.float32([2]), (1, 2), 2, "high")).tolist() == [[2, -2]]
    assert [QuantizedWeight.from_ggml(b"", name, (0, 256)).format for name in ("Q4_K_M", "q6k")] == ["q4_k", "q6_k"]


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("from_ggml: data holds 17 bytes, expected 18", lambda: QuantizedWeight.from_ggml(bytes(17), "q4_0", (1, 32))),
        ("from_ggml: k is 32, expected a multiple of 256", lambda: QuantizedWeight.from_ggml(b"", "q4_k", (1, 32))),
        ("from_ggml: format is 'iq2_xs', expected one of", lambda: QuantizedWeight.from_ggml(b"", "IQ2_XS", (1, 32))),
        (
            "from_nf4: absmax holds 2 scales, expected 1",
            lambda: QuantizedWeight.from_nf4(bytes(32), np.float32([1, 1]), (1, 64)),
        ),
        ("from_int8: codes has dtype u8", lambda: QuantizedWeight.from_int8(np.uint8([[1]]), np.float32([1]))),
        ("from_int8: scales holds 2 scales", lambda: QuantizedWeight.from_int8(np.int8([[1]]), np.float32([1, 1]))),
        ("from_nf4: block_size is 0", lambda: QuantizedWeight.from_nf4(bytes(32), np.float32([1]), (1, 64), 0)),
        ("quantize: k is 40, expected a multiple of 32", lambda: ops.quantize(np.ones((1, 40)), "q8_0")),
        ("quantize: w holds NaN or a value too large", lambda: ops.quantize(np.full((1, 32), 1e7), "q4_0")),
        ("quantize: scale is 0", lambda: ops.quantize([[1]], "f8e4m3", scale=0)),
        ("qmatmul: w is a ndarray", lambda: ops.qmatmul(np.ones(2), np.ones((2, 2)))),
        ("qmatmul: x has dtype f64", lambda: ops.qmatmul(np.ones(32), random_weight("q4_0", 1, 32))),
        ("linear: x has shape .* 32", lambda: ops.linear(np.ones(64, np.float32), random_weight("q4_0", 1, 32))),
        ("qmatmul_q4_0_f32: k is 16", lambda: byte_kernels.qmatmul_q4_0_f32(*[CpuStorageBytes()] * 3, 0, 0, 0, 16)),
    ],
)
def test_bad_weights_name_the_cause(message, call):
    with pytest.raises(FuelError, match=message):
        call()
