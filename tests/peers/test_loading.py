"""`fuelcpu.load_weights`."""

import json
import tracemalloc

import numpy as np
import pytest

from fuelcpu import FuelError, load_weights, ops
from tests import layers
from tests.harness import Inputs, assert_same_bits
from tests.peers.files import save_folder, save_gguf, save_tensors
from tests.weights import random_weight

pytestmark = pytest.mark.peers

VALUES = Inputs("f32")(48, 192)


def test_a_safetensors_file_of_every_type_is_mapped(tmp_path):
    tensors = {name: ops.cast(VALUES, name) for name in ("bf16", "f64", "f8e4m3", "i8", "f16", "bool", "i64")}
    tensors |= {"scalar": np.array(3, np.float32), "empty": np.zeros((0, 4), np.float32)}
    save_tensors(tmp_path / "é model.safetensors", tensors)
    weights = load_weights(str(tmp_path / "é model.safetensors"))
    assert (weights.keys(), weights.get("absent"), dict(weights.metadata)) == (tensors.keys(), None, {})
    for name, x in tensors.items():
        assert_same_bits(weights[name], x)
        assert not weights[name].flags.writeable
    assert np.shares_memory(weights["bf16"], weights["bf16"])


def test_a_split_gguf_file(tmp_path):
    made = {format: random_weight(format, 6, 256) for format in ("iq4_xs", "nvfp4", "tq1_0")}
    tensors = {f"{format}.weight": (w.data, format) for format, w in made.items()}
    tensors |= {
        "nvfp4.scale": np.float32([0.25]),
        "experts": (made["tq1_0"].data.reshape(2, 3, -1), "tq1_0"),
        "plain": VALUES,
    }
    save_gguf(tmp_path / "model.gguf", tensors, split_max_tensors=2)
    first, second, third = sorted(tmp_path.iterdir())
    weights = load_weights(first)
    assert weights.keys() == load_weights(tmp_path).keys() == tensors.keys() - {"nvfp4.scale"}
    assert (weights.metadata["llama.block_count"], weights["experts"].shape) == (3, (2, 3, 256))
    assert_same_bits(weights["plain"], VALUES)
    for format, w in made.items():
        np.testing.assert_array_equal(
            ops.dequantize(weights[f"{format}.weight"]), ops.dequantize(w) / (4 if format == "nvfp4" else 1)
        )
    with pytest.raises(FuelError, match="part 2 of 3, expected the first"):
        load_weights(second)
    third.unlink()
    with pytest.raises(FuelError, match=r"00003-of-00003\.gguf: No such file"):
        load_weights(first)


def test_a_folder_follows_its_index(tmp_path):
    files = {"a": "one.safetensors", "b": "two.safetensors"}
    save_tensors(tmp_path / "one.safetensors", {"a": VALUES})
    save_tensors(tmp_path / "two.safetensors", {"a": -VALUES, "b": VALUES[0]})
    save_tensors(tmp_path / "model-stale.safetensors", {"c": VALUES})
    with pytest.raises(FuelError, match="expected one file or an index"):
        load_weights(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}), "utf-8-sig")
    assert load_weights(tmp_path).keys() == {"a", "b"}
    assert_same_bits(load_weights(tmp_path)["a"], VALUES)
    save_tensors(tmp_path / "two.safetensors", {"c": VALUES})
    with pytest.raises(FuelError, match=r"two\.safetensors: it lacks b"):
        load_weights(tmp_path)


def loaded(folder, tensors, settings):
    named = {f"layer.{name}": x for name, x in tensors.items()} | {"layer.bias": VALUES[0]}
    weights = load_weights(save_folder(folder, named, quantization_config=settings))
    assert weights.keys() == {"layer.weight", "layer.bias"}
    return ops.dequantize(weights["layer.weight"])


def without_groups(tensors, meant):
    return {name: x for name, x in tensors.items() if name != "g_idx"}, meant


@pytest.mark.parametrize(
    ("layer", "settings"),
    [
        (layers.gptq(VALUES, 64, shuffled=True), {"quant_method": "gptq", "bits": 4, "desc_act": True}),
        (layers.gptq(VALUES, 64, 8, 2), {"quant_method": "gptq", "bits": 8, "checkpoint_format": "gptq_v2"}),
        (without_groups(*layers.gptq(VALUES, 128)), {"quant_method": "gptq", "bits": 4, "group_size": 128}),
        (layers.awq(VALUES, 64), {"quant_method": "awq", "bits": 4, "version": "GEMM"}),
        (layers.fp8(VALUES, (32, 128)), {"quant_method": "fp8", "weight_block_size": [32, 128]}),
    ],
)
def test_a_quantised_layer_is_one_entry(tmp_path, layer, settings):
    np.testing.assert_array_equal(loaded(tmp_path, layer[0], settings), layer[1])
    with pytest.raises(FuelError, match="no quantization_config describes"):
        loaded(tmp_path, layer[0], None)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_bitsandbytes(tmp_path, kind, torch):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    packed, state = quantize_4bit(torch.from_numpy(VALUES), quant_type=kind, compress_statistics=kind == "nf4")
    tensors = {"weight": packed} | {f"weight.{name}": x for name, x in state.as_dict(packed=True).items()}
    np.testing.assert_array_equal(loaded(tmp_path, tensors, {"load_in_4bit": True}), dequantize_4bit(packed, state))


@pytest.mark.parametrize(
    ("format", "scheme"),
    [
        ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 64}),
        ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}),
        ("pack-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("int-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        ("float-quantized", {"type": "float", "strategy": "tensor"}),
        ("float-quantized", {"type": "float", "strategy": "channel"}),
        ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [32, 128]}),
        ("nvfp4-pack-quantized", {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}),
    ],
)
def test_compressed_tensors(tmp_path, format, scheme, torch):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    torch.manual_seed(0)
    given = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**scheme))
    shape = {"tensor": (1,), "channel": (48, 1), "block": (2, 2)}.get(scheme["strategy"]) or (
        48,
        192 // scheme["group_size"],
    )
    layer = {"weight": torch.from_numpy(VALUES), "weight_scale": torch.randint(4, 16, shape) / 32}
    if not scheme.get("symmetric", True):
        layer["weight_zero_point"] = torch.randint(-8, 8, shape, dtype=torch.int8)
    if "nvfp4" in format:
        layer["weight_global_scale"], given.weights.scale_dtype = torch.tensor([0.5]), torch.float8_e4m3fn
    compressor = BaseCompressor.get_value_from_registry(format)
    tensors = {name: x.contiguous() for name, x in compressor.compress(layer, given).items()}
    settings = {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"": {"weights": {"num_bits": 8} | scheme}},
    }
    np.testing.assert_array_equal(
        loaded(tmp_path, tensors, settings), compressor.decompress(tensors, given)["weight"].float()
    )


def test_gpt_oss_experts(tmp_path):
    tensors = {"up_blocks": np.full((2, 3, 1, 16), 0x92, np.uint8), "up_scales": np.full((2, 3, 1), 128, np.uint8)}
    weights = load_weights(save_folder(tmp_path, tensors, quantization_config={"quant_method": "mxfp4"}))
    assert (ops.dequantize(weights["up.weight"]) == np.tile([2, -1], (2, 3, 16))).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "hqq"}, "quant_method is 'hqq', expected one of"),
        ({"quant_method": "gptq", "bits": 3}, "bits is 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transforms"),
    ],
)
def test_a_scheme_that_we_lack_is_named(tmp_path, settings, message):
    with pytest.raises(FuelError, match=f"{tmp_path.name}: .*{message}"):
        loaded(tmp_path, layers.gptq(VALUES, 64)[0], settings)


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors"])
def test_a_bad_file_is_named(tmp_path, name):
    tensors = {"plain": VALUES[0], "blocks": (random_weight("q4_0", 16, 32).data, "q4_0") if "gguf" in name else VALUES}
    (save_gguf if "gguf" in name else save_tensors)(path := tmp_path / name, tensors)
    whole = path.read_bytes()
    cases = dict.fromkeys((whole[:size] for size in [*range(1, 260, 7), len(whole) - 1]), "cut short")
    cases |= {
        b"": "empty",
        b"version https://git-lfs.github.com/spec/v1\n": "Git LFS",
        b"\xff" * 12 + whole[12:]: "damaged",
    }
    for content, message in cases.items():
        path.write_bytes(content)
        with pytest.raises(FuelError, match=f"{name}: .*{message}"):
            load_weights(path)
    with pytest.raises(FuelError, match="absent: No such file"):
        load_weights(tmp_path / "absent")


def test_a_gguf_file_that_we_cannot_read_says_why(tmp_path):
    import gguf

    with pytest.raises(FuelError, match="big-endian"):
        load_weights(save_gguf(tmp_path / "big.gguf", {"x": VALUES.copy()}, endianess=gguf.GGUFEndian.BIG))
    with pytest.raises(FuelError, match="x is in IQ2_XXS"):
        load_weights(save_gguf(tmp_path / "small.gguf", {"x": (np.zeros((2, 66), np.uint8), "iq2_xxs")}))


def test_loading_and_packing_takes_little_more_than_the_packed_size(tmp_path):
    layer = layers.awq(Inputs("f32")(512, 1024), 128)[0]
    tensors = {f"{at}.{name}": x for at in range(60) for name, x in layer.items()}
    folder = save_folder(tmp_path, tensors, quantization_config={"quant_method": "awq"})
    tracemalloc.start()
    packed = [*map(ops.pack, load_weights(folder).values())]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1 <= peak / sum(w.nbytes for w in packed) < 1.2
