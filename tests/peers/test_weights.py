"""Quantised weights against the gguf package and bitsandbytes."""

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


@pytest.mark.parametrize("format", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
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


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("shape", [(300, 256), (20, 96)])
def test_bitsandbytes_weights_give_its_values(shape, nested, torch):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    values = torch.from_numpy(Inputs("f32")(*shape))
    packed, state = quantize_4bit(values, blocksize=64, quant_type="nf4", compress_statistics=nested)
    theirs = dequantize_4bit(packed, state).reshape(shape).numpy()
    np.testing.assert_allclose(ops.dequantize(QuantizedWeight.from_bitsandbytes(packed, state)), theirs, rtol=1e-6)
    if not nested and shape[1] % 64 == 0:
        assert np.mean(ops.dequantize(ops.quantize(values, "nf4")) == theirs) > 0.999
