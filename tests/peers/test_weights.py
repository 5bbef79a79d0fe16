"""Quantised weights against the tools that define their formats."""

import numpy as np
import pytest

from fuelcpu import FuelError, QuantizedWeight, ops
from tests.harness import Inputs, assert_same_bits
from tests.weights import BLOCKS, random_weight

pytestmark = pytest.mark.peers


# The gguf package cannot decode q8_1.
@pytest.mark.parametrize("format", sorted(set(BLOCKS) - {"q8_1"}))
def test_dequantize_equals_the_gguf_package(format, isa):
    import gguf

    w = random_weight(format, 64, 1024)
    assert_same_bits(ops.dequantize(w), gguf.dequantize(w.data, gguf.GGMLQuantizationType[format.upper()]))


@pytest.mark.parametrize("format", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4"])
def test_quantize_is_as_good_as_the_gguf_package(format):
    import gguf

    values, kind = Inputs("f32")(64, 1024), gguf.GGMLQuantizationType[format.upper()]
    ours, theirs = (
        gguf.dequantize(data, kind) for data in (ops.quantize(values, format).data, gguf.quantize(values, kind))
    )
    assert np.linalg.norm(ours - values) <= 1.02 * np.linalg.norm(theirs - values)


def test_tensors_of_a_gguf_file(tmp_path):
    import gguf

    w, writer = random_weight("q5_k", 3, 512), gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_tensor("blocks", w.data, raw_dtype=gguf.GGMLQuantizationType.Q5_K)
    writer.add_tensor("plain", np.ones((2, 2), np.float32))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    blocks, plain = gguf.GGUFReader(tmp_path / "model.gguf").tensors
    loaded = QuantizedWeight.from_gguf(blocks)
    assert np.shares_memory(loaded.data, blocks.data)
    assert_same_bits(ops.dequantize(loaded), ops.dequantize(w))
    with pytest.raises(FuelError, match="from_gguf: the format of plain is 'f32'"):
        QuantizedWeight.from_gguf(plain)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("shape", [(300, 256), (20, 96)])
def test_bitsandbytes_weights_give_its_values(shape, nested, kind, torch):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    values = torch.from_numpy(Inputs("f32")(*shape))
    packed, state = quantize_4bit(values, blocksize=64, quant_type=kind, compress_statistics=nested)
    theirs = dequantize_4bit(packed, state).reshape(shape).numpy()
    np.testing.assert_array_equal(ops.dequantize(QuantizedWeight.from_bitsandbytes(packed, state)), theirs)
    if kind == "nf4" and not nested and shape[1] % 64 == 0:
        assert np.mean(ops.dequantize(ops.quantize(values, "nf4")) == theirs) > 0.999


@pytest.mark.parametrize("zero_points", [None, "packed", "floats"])
@pytest.mark.parametrize(("bits", "k", "size"), [(4, 128, 32), (4, 70, 16), (4, 33, 32), (8, 96, 64), (2, 80, 32)])
def test_matmul_nbits_equals_onnx_runtime(bits, k, size, zero_points):
    import onnx
    import onnxruntime

    if zero_points == "floats" and bits != 4:
        pytest.skip("ONNX Runtime refuses it")
    rng, n, count = np.random.default_rng(0), 11, -(-k // size)
    given = {
        "b": rng.integers(0, 256, (n, count, size * bits // 8), np.uint8),
        "s": np.float32(rng.random((n, count), np.float32).astype("f2")),
    }
    if zero_points:
        packed = rng.integers(0, 256, (n, -(-count * bits // 8)), np.uint8)
        given["z"] = packed if zero_points == "packed" else np.float32(rng.integers(0, 32, (n, count)) / 2)
    node = onnx.helper.make_node(
        "MatMulNBits", ["x", *given], ["y"], domain="com.microsoft", K=k, N=n, bits=bits, block_size=size
    )
    ends = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy"]
    graph = onnx.helper.make_graph(
        [node], "", *ends, [onnx.numpy_helper.from_array(x, name) for name, x in given.items()]
    )
    sets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    graph.name = "layer"
    session = onnxruntime.InferenceSession(
        onnx.helper.make_model(graph, opset_imports=sets, ir_version=10).SerializeToString()
    )
    w = QuantizedWeight.from_matmul_nbits(given["b"], given["s"].ravel(), given.get("z"), (n, k), bits, size)
    np.testing.assert_array_equal(ops.dequantize(w), session.run(None, {"x": np.eye(k, dtype=np.float32)})[0].T)


def test_mxfp4_equals_transformers(torch):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = (
        torch.randint(256, (3, 10, 4, 16), dtype=torch.uint8),
        torch.randint(90, 140, (3, 10, 4), dtype=torch.uint8),
    )
    theirs = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT.numpy()
    np.testing.assert_array_equal(ops.dequantize(QuantizedWeight.from_mxfp4(blocks, scales)), theirs)
    np.testing.assert_array_equal(ops.dequantize(QuantizedWeight.from_mxfp4(blocks[1], scales[1])), theirs[1])
