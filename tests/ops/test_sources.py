"""Other tools' quantised layers."""

import numpy as np
import pytest

from fuelcpu import FuelError, QuantizedWeight, ops
from tests import layers
from tests.harness import Inputs

VALUES = Inputs("f32")(48, 160)


def assert_means(w, meant):
    np.testing.assert_array_equal(ops.dequantize(w), meant)
    for x in (Inputs("f32")(meant.shape[1]), Inputs("f32")(2, 5, meant.shape[1])):
        for weight in (w, ops.pack(w)):
            np.testing.assert_allclose(ops.linear(x, weight), x @ meant.T.astype(float), atol=1e-4)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(("size", "bits", "version"), [(32, 4, 1), (64, 4, 2), (160, 8, 1), (128, 8, 2), (16, 2, 1)])
def test_gptq(size, bits, version, shuffled):
    tensors, meant = layers.gptq(VALUES, size, bits, version, shuffled)
    assert_means(QuantizedWeight.from_gptq(**tensors, bits=bits, version=version), meant)
    if not shuffled and size != 128:
        assert_means(QuantizedWeight.from_gptq(**tensors | {"g_idx": None}, bits=bits, version=version), meant)


@pytest.mark.parametrize(
    ("field", "version", "zero"), [(0x77777777, 1, 8), (0x77777777, 2, 7), (0xFFFFFFFF, 1, 0), (None, 1, 8)]
)
def test_gptq_zero_points(field, version, zero):
    zeros = field and np.uint32([[field]])
    w = QuantizedWeight.from_gptq(np.full((1, 8), 0x76543210, np.int32), zeros, np.ones((1, 8), "f2"), version=version)
    assert (ops.dequantize(w) == np.arange(8) - zero).all()


def test_awq():
    tensors, meant = layers.awq(VALUES, 32)
    assert_means(QuantizedWeight.from_awq(**tensors), meant)
    one_row = QuantizedWeight.from_awq(np.int32([[0x76543210]] * 2), np.int32([[0]]), np.ones((1, 8), "f2"))
    assert ops.dequantize(one_row)[:, 0].tolist() == [0, 4, 1, 5, 2, 6, 3, 7]


@pytest.mark.parametrize(
    ("block", "named"), [((32, 128), True), ((128, 128), True), ((1, 160), False), ((48, 160), False)]
)
def test_fp8(block, named):
    tensors, meant = layers.fp8(VALUES, block)
    w = QuantizedWeight.from_fp8(*tensors.values(), block if named else None)
    assert np.shares_memory(w.data, tensors["weight"])
    assert_means(w, meant)


def test_an_fp8_scale_may_be_a_number_or_a_power_of_two():
    codes = ops.cast(np.float32([[1, -2], [3, 0.5]]), "f8e4m3")
    assert ops.dequantize(QuantizedWeight.from_fp8(codes, 0.5)).tolist() == [[0.5, -1], [1.5, 0.25]]
    assert ops.dequantize(QuantizedWeight.from_fp8(codes, np.uint8([128, 125]))).tolist() == [[2, -4], [0.75, 0.125]]


GPTQ, FP8 = layers.gptq(VALUES, 32)[0], layers.fp8(VALUES, (32, 128))[0]


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("from_gptq: g_idx holds 1 to 5", lambda: QuantizedWeight.from_gptq(**GPTQ | {"g_idx": GPTQ["g_idx"] + 1})),
        ("from_gptq: bits is 3", lambda: QuantizedWeight.from_gptq(**GPTQ, bits=3)),
        ("from_gptq: qzeros has shape", lambda: QuantizedWeight.from_gptq(**GPTQ, bits=8)),
        ("from_awq: scales has shape", lambda: QuantizedWeight.from_awq(*[*GPTQ.values()][:3])),
        ("from_fp8: scale has shape .* or else a block", lambda: QuantizedWeight.from_fp8(*FP8.values())),
        ("from_fp8: scale has shape", lambda: QuantizedWeight.from_fp8(*FP8.values(), (128, 128))),
        ("from_fp8: weight has dtype f32", lambda: QuantizedWeight.from_fp8(VALUES, 1.0)),
        ("from_mxfp4: blocks has shape", lambda: QuantizedWeight.from_mxfp4(*np.zeros((2, 4, 16), np.uint8))),
        (
            "from_matmul_nbits: b has shape",
            lambda: QuantizedWeight.from_matmul_nbits(np.uint8([1]), [1.0], None, (1, 32)),
        ),
        ("quantize: format is 'tq1_0'", lambda: ops.quantize(np.ones((1, 256)), "tq1_0")),
        (
            "linear: x has shape",
            lambda: ops.linear(
                np.ones(200, "f4"), QuantizedWeight.from_gptq(**layers.gptq(VALUES, 32, shuffled=True)[0])
            ),
        ),
    ],
)
def test_bad_tensors_name_the_cause(message, call):
    with pytest.raises(FuelError, match=message):
        call()
