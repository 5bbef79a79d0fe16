"""Whatever a folder's settings say, `load_weights` gives the true values or a FuelError that names the cause."""

import copy
import json
import random

import numpy as np
import pytest

from fuelcpu import FuelError, QuantizedWeight, load_weights, ops
from tests import layers
from tests.harness import Inputs
from tests.peers.files import edit_json, save_folder
from tests.peers.test_loading import loaded

pytestmark = pytest.mark.peers

VALUES = Inputs("f32")(16, 256)
GPTQ, AWQ, COMPRESSED = ({"quant_method": name} for name in ("gptq", "awq", "compressed-tensors"))
GPTQ_LAYER, AWQ_LAYER, FP8_LAYER = layers.gptq(VALUES, 64), layers.awq(VALUES, 64), layers.fp8(VALUES, (8, 128))


def without(tensors, *names):
    return {name: x for name, x in tensors.items() if name not in names}


def gptq_layer(zeros, stored_words, bits):
    """One group, with scales of 1."""
    codes = np.random.default_rng(0).integers(0, 1 << bits, (16, 32))
    tensors = {"qweight": layers.words(codes, bits).T, "qzeros": stored_words, "scales": np.ones((1, 16), "f2")}
    return tensors, codes - np.reshape(zeros, (-1, 1))


def packed_layer():
    codes, scales = np.random.default_rng(0).integers(0, 16, (16, 256)), np.float32(np.arange(32).reshape(16, 2) + 1)
    tensors = {"weight_packed": layers.words(codes, 4), "weight_scale": scales, "weight_shape": np.int64([16, 256])}
    return tensors, (codes - 8) * scales.repeat(128, 1)


def group(**weights):
    return COMPRESSED | {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


def four_bit_layer(nested=True, **changes):
    import torch
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    packed, state = quantize_4bit(torch.from_numpy(VALUES), quant_type="nf4", compress_statistics=nested)
    tensors = {"weight": packed.numpy()} | {f"weight.{k}": x.numpy() for k, x in state.as_dict(packed=True).items()}
    notes = json.loads(tensors[name := "weight.quant_state.bitsandbytes__nf4"].tobytes()) | changes
    return tensors | {name: np.frombuffer(json.dumps(notes).encode(), np.uint8)}, dequantize_4bit(packed, state).numpy()


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("less", [0, 1])
@pytest.mark.parametrize("label", ["gptq", "gptq_v2"])
def test_a_symmetric_zero_point_is_the_middle_code_under_either_label(tmp_path, bits, less, label):
    middle = 1 << bits - 1
    tensors, meant = gptq_layer(middle, layers.words(np.full((1, 16), middle - less), bits), bits)
    settings = GPTQ | {"bits": bits, "sym": True, "checkpoint_format": label, "meta": {"quantizer": ["gptqmodel:5"]}}
    np.testing.assert_array_equal(loaded(tmp_path, tensors, settings), meant)


@pytest.mark.parametrize(("bits", "ones"), [(2, 0x55555555), (4, 0x11111111), (8, 0x01010101)])
@pytest.mark.parametrize("quantizer", ["gptqmodel:0.9.0", ["optimum:1.24.0", "gptqmodel:7.7.0"]])
def test_gptqmodel_borrows_across_a_word(tmp_path, bits, ones, quantizer):
    zeros = np.array([[0, 2, 0, 0, 1, 3, 1, 0] * 2])
    tensors, meant = gptq_layer(zeros, layers.words(zeros, bits) - np.int32(ones), bits)
    settings = GPTQ | {"bits": bits, "sym": False}
    np.testing.assert_array_equal(loaded(tmp_path, tensors, settings | {"meta": {"quantizer": quantizer}}), meant)
    edit_json(tmp_path / "quantize_config.json", meta={"quantizer": quantizer})
    np.testing.assert_array_equal(loaded(tmp_path, tensors, settings), meant)


def test_the_tools_own_file_is_not_ignored(tmp_path):
    edit_json(tmp_path / "quantize_config.json", checkpoint_format="gptq_v2")
    with pytest.raises(FuelError, match=r"'gptq_v2' in quantize_config\.json, 'gptq' in config\.json"):
        loaded(tmp_path, GPTQ_LAYER[0], GPTQ | {"checkpoint_format": "gptq"})
    edit_json(tmp_path / "quantize_config.json", rotation="hadamard")
    with pytest.raises(FuelError, match="rotation"):
        loaded(tmp_path, GPTQ_LAYER[0], GPTQ)


def test_layers_that_differ_from_the_rest(tmp_path):
    tensors, meant = layers.gptq(VALUES, 32, 8)
    dynamic = {"+:layer": {"bits": 8, "group_size": 32}, "-:other": {}}
    for given in (tensors, without(tensors, "g_idx")):
        settings = GPTQ | {"bits": 4, "group_size": 128, "dynamic": dynamic}
        np.testing.assert_array_equal(loaded(tmp_path, given, settings), meant)


def test_all_that_transformers_writes_is_known(tmp_path):
    import transformers

    for (tensors, meant), config in [
        (GPTQ_LAYER, transformers.GPTQConfig(4, dataset="c4", group_size=64, sym=False, model_seqlen=8)),
        (AWQ_LAYER, transformers.AwqConfig(group_size=64, modules_to_not_convert=["gate"])),
        (FP8_LAYER, transformers.FineGrainedFP8Config(weight_block_size=(8, 128))),
        (layers.fp8(VALUES, (1, 256)), transformers.FbgemmFp8Config()),
        (four_bit_layer(), transformers.BitsAndBytesConfig(load_in_4bit=True)),
        (packed_layer(), transformers.CompressedTensorsConfig({"W4A16": ["Linear"]}, "pack-quantized")),
    ]:
        np.testing.assert_array_equal(loaded(tmp_path, tensors, json.loads(config.to_json_string(False))), meant)


def test_a_preset_means_what_compressed_tensors_says():
    from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES

    from fuelcpu._loading.compressed_tensors import _scheme, _weights_of

    for name, preset in PRESET_SCHEMES.items():
        if "weights" in preset and preset["weights"].num_bits in (2, 4, 8):
            assert _scheme(_weights_of(name, [])) == _scheme(preset["weights"].model_dump(mode="json")), name


def test_a_group_that_is_only_a_presets_name(tmp_path):
    codes, scales = np.int8(VALUES * 20), np.full((16, 1), 0.5, "f4")
    settings = COMPRESSED | {"config_groups": {"W8A8": ["Linear"]}}
    np.testing.assert_array_equal(loaded(tmp_path, {"weight": codes, "weight_scale": scales}, settings), codes / 2)


@pytest.mark.parametrize("format", ["dense", "int-quantized"])
def test_frozen_weights_are_still_floats(tmp_path, format):
    tensors = {"a.weight": VALUES, "a.weight_scale": np.ones((16, 1), "f4"), "a.weight_zero_point": np.zeros(16, "i1")}
    settings = group(strategy="channel") | {"quantization_status": "frozen", "format": format}
    weights = load_weights(save_folder(tmp_path, tensors, quantization_config=settings))
    assert [*weights] == ["a.weight"]
    np.testing.assert_array_equal(weights["a.weight"], VALUES)


WORDS, SCALES = np.ones((8, 8), np.int32), np.ones((8, 1), "f2")
PACKED, FOUR_BITS = packed_layer()[0], {"num_bits": 4, "group_size": 128}
REFUSALS = [
    ("rotation is 'hadamard'", GPTQ_LAYER[0], GPTQ | {"rotation": "hadamard"}),
    ("rotation is 'random'", GPTQ_LAYER[0], GPTQ | {"dynamic": {"layer": {"rotation": "random"}}}),
    ("adapter", GPTQ_LAYER[0], GPTQ | {"adapter": {"name": "lora"}}),
    ("is_marlin_format", GPTQ_LAYER[0], GPTQ | {"is_marlin_format": True}),
    ("marlin", {"B": WORDS, "s": SCALES}, GPTQ | {"checkpoint_format": "marlin"}),
    ("bitblas", GPTQ_LAYER[0], GPTQ | {"checkpoint_format": "gptq", "format": "bitblas"}),
    ("names both", GPTQ_LAYER[0], GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}),
    ("pack_dtype", GPTQ_LAYER[0], GPTQ | {"pack_dtype": "int16"}),
    ("bits and group_size", GPTQ_LAYER[0], GPTQ | {"bits": 8}),
    ("bits and group_size", without(GPTQ_LAYER[0], "g_idx"), GPTQ | {"group_size": 128}),
    ("g_idx, and desc_act", without(GPTQ_LAYER[0], "g_idx"), GPTQ | {"desc_act": True}),
    ("g_idx uses 1 groups", GPTQ_LAYER[0] | {"g_idx": np.zeros(256, "i4")}, GPTQ),
    ("lacks layer.qzeros", without(GPTQ_LAYER[0], "qzeros"), GPTQ | {"sym": False}),
    ("every stored zero point is 0", GPTQ_LAYER[0] | {"qzeros": np.zeros((4, 2), "i4")}, GPTQ | {"sym": True}),
    ("lacks layer.qzeros", without(AWQ_LAYER[0], "qzeros"), AWQ | {"zero_point": True}),
    ("group_size does not fit", AWQ_LAYER[0], AWQ | {"group_size": 128}),
    ("llm-awq", AWQ_LAYER[0], AWQ | {"backend": "llm-awq"}),
    ("pre_quant_scale is part of", AWQ_LAYER[0] | {"pre_quant_scale": VALUES[0]}, AWQ),
    ("weight_scale_semantics", FP8_LAYER[0], {"quant_method": "fp8", "weight_scale_semantics": "inverse"}),
    ("fmt is 'e5m2'", FP8_LAYER[0], {"quant_method": "fp8", "fmt": "e5m2"}),
    ("weight_zero_point, and symmetric", PACKED, group(**FOUR_BITS, symmetric=False)),
    ("weight_g_idx", PACKED, group(**FOUR_BITS, actorder="group")),
    ("0 choices of type", PACKED, group(**FOUR_BITS, type="float")),
    ("codebook", PACKED, group(**FOUR_BITS, type="codebook")),
    ("marlin-24", PACKED, group(**FOUR_BITS) | {"format": "marlin-24"}),
    ("gives 1099511627776 rows", PACKED | {"weight_shape": np.int64([1 << 40, 256])}, group(**FOUR_BITS)),
    (
        "the config says compressed",
        {"weight": VALUES, "weight_scale": SCALES[0]},
        group() | {"format": "float-quantized", "quantization_status": "compressed"},
    ),
    ("codes with scales", {"weight": WORDS.view("u4"), "scales": SCALES, "biases": SCALES}, None),
    ("codes with scales", {"W_q": WORDS.view("u1"), "scale": SCALES}, None),
    ("codes with scales", {"weight": FP8_LAYER[0]["weight"], "scale_weight": SCALES[0]}, None),
    ("scales are missing", {"weight": WORDS}, None),
    ("no quantization_config", {"up_blocks": np.ones((1, 1, 1, 16), "u1")}, None),
]


@pytest.mark.parametrize(("message", "tensors", "settings"), REFUSALS, ids=[case[0] for case in REFUSALS])
def test_what_is_not_understood_is_refused(tmp_path, message, tensors, settings):
    with pytest.raises(FuelError, match=f"{tmp_path.name}: .*{message}"):
        loaded(tmp_path, tensors, settings)


def test_an_mlx_folder_is_named(tmp_path):
    with pytest.raises(FuelError, match="MLX"):
        load_weights(save_folder(tmp_path, {"a.weight": WORDS.view("u4")}, quantization={"group_size": 64, "bits": 4}))


def test_a_models_own_integers_are_not_codes(tmp_path):
    tensors = {"position_ids": np.arange(8)[None], "logit_scale": SCALES[0], "attn.bias": np.ones((1, 1, 4, 4), "u1")}
    assert load_weights(save_folder(tmp_path, tensors)).keys() == tensors.keys()


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("absmax has shape", {"blocksize": 1 << 40}),
        ("absmax has shape", {"blocksize": 128}),
        ("nested_absmax has shape", {"nested_blocksize": 1}),
        ("does not fit the shape", {"shape": [1 << 40, 256]}),
        ("quant_type is 'fp4'", {"quant_type": "fp4"}),
    ],
)
def test_bitsandbytes_sizes_are_held_to_its_tensors(tmp_path, message, changes):
    with pytest.raises(FuelError, match=message):
        loaded(tmp_path, four_bit_layer(**changes)[0], None)


def test_bitsandbytes_with_other_levels_or_one_long_block(tmp_path):
    tensors, meant = four_bit_layer(nested_blocksize=1 << 40)
    np.testing.assert_array_equal(loaded(tmp_path, tensors, None), meant)
    with pytest.raises(FuelError, match="quant_map holds other values"):
        loaded(tmp_path, tensors | {"weight.quant_map": np.linspace(-1, 1, 16, dtype="f4")}, None)


ODD = [None, True, False, 0, -1, 3, 1 << 40, 1 << 70, 0.5, float("nan"), "", "x", "4", [], [0],
       [[]], ["a", 1], [1, 1, 1], {}, {"a": 1}, {"weights": 1}]  # fmt: skip


def places(value):
    """Each container inside a JSON value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def sound_folders():
    meta = {"quantizer": ["auto:1"]}
    yield GPTQ_LAYER, GPTQ | {"bits": 4, "group_size": 64, "sym": False, "meta": meta, "dynamic": {"x": {"bits": 8}}}
    yield (without(GPTQ_LAYER[0], "g_idx"), GPTQ_LAYER[1]), GPTQ | {"group_size": 64, "checkpoint_format": "gptq"}
    yield AWQ_LAYER, AWQ | {"w_bit": 4, "q_group_size": 64, "version": "GEMM", "zero_point": True, "backend": "auto"}
    yield FP8_LAYER, {"quant_method": "fp8", "weight_block_size": [8, 128], "fmt": "e4m3"}
    yield four_bit_layer(), {"load_in_4bit": True}
    whole = {"format": "pack-quantized", "sparsity_config": {"format": "dense"}, "quantization_status": "compressed"}
    yield packed_layer(), group(**FOUR_BITS, strategy="group", type="int", symmetric=True, actorder=None) | whole
    blocks = {"weight": FP8_LAYER[0]["weight"], "weight_scale": FP8_LAYER[0]["weight_scale_inv"]}
    yield (blocks, FP8_LAYER[1]), group(type="float", strategy="block", block_structure=[8, 128])


def values_or_none(folder):
    """Any error but a FuelError that names the folder fails the test."""
    try:
        weights = dict(load_weights(folder))
    except FuelError as error:
        return None if str(folder) in str(error) else pytest.fail(f"the folder is not named: {error}")
    return ops.dequantize(w) if isinstance(w := weights.get("a.weight"), QuantizedWeight) else w


def test_any_odd_setting_gives_the_true_values_or_a_refusal(tmp_path):
    for (tensors, meant), settings in sound_folders():
        save_folder(tmp_path, {f"a.{name}": x for name, x in tensors.items()}, quantization_config=settings)
        np.testing.assert_array_equal(values_or_none(tmp_path), meant)
        for container, key in [*places(config := {"quantization_config": copy.deepcopy(settings)})]:
            sound = container[key]
            for container[key] in ODD:
                (tmp_path / "config.json").write_text(json.dumps(config))
                if (values := values_or_none(tmp_path)) is not None:
                    np.testing.assert_array_equal(values, meant, err_msg=str(config))
            container[key] = sound


def test_odd_tensors_and_states_raise_nothing_of_pythons_own(tmp_path):
    draw, refused = random.Random(0), 0
    changes = [
        *(lambda x, dtype=dtype: np.ones(x.shape, dtype) for dtype in ("u1", "i1", "i4", "i8", "f4", "bool")),
        *(np.ravel, np.transpose, lambda x: x[None], lambda x: x[:0], lambda x: x[:1], lambda x: x[..., :-1]),
        lambda x: x.ravel()[:1].reshape(()),
    ]
    cases = [
        (
            tensors | {name: draw.choice(changes)(tensors[name]) for name in draw.sample(sorted(tensors), count)},
            settings,
        )
        for (tensors, _), settings in sound_folders()
        for count in [1] * 60 + [2] * 20
    ]
    names = ("shape", "blocksize", "nested_blocksize", "nested_offset", "quant_type")
    cases += [(four_bit_layer(**{name: value})[0], None) for name in names for value in ODD]
    for at, (tensors, settings) in enumerate(cases):
        named = {f"a.{name}": x for name, x in tensors.items()}
        refused += values_or_none(save_folder(tmp_path / str(at), named, quantization_config=settings)) is None
    assert len(cases) / 2 < refused < len(cases)
