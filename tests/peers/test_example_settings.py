"""The examples honour a checkpoint's settings as transformers does, or refuse them in one line."""

import json

import numpy as np
import pytest
import siglip

import fuelcpu
from tests.peers.files import edit_json, save_gguf
from tests.peers.test_checkpoints import answer, assert_same_logits, rewrite, tiny
from tests.peers.test_quantised_folders import ODD
from tests.weights import random_weight

pytestmark = pytest.mark.peers


@pytest.fixture
def generate():
    import generate

    return generate


@pytest.mark.parametrize(
    "rename", [lambda name: name.replace("model.embed_tokens", "lm_head"), lambda name: name.removeprefix("model.")]
)
def test_other_names_of_a_tied_checkpoint(generate, tmp_path, rename, torch):
    theirs = tiny(tmp_path, tie_word_embeddings=True)
    rewrite(tmp_path, lambda tensors: {rename(name): x for name, x in tensors.items()})
    assert_same_logits(generate, tmp_path, theirs, torch)


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        ("is_causal=False", {"is_causal": False}),
        ("per_layer_config", {"per_layer_config": {"1": {"rms_norm_eps": 1}}}),
        ("kinds of layer", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}),
        ("has 64 rows", {"head_dim": 8}),
    ],
)
def test_a_setting_that_changes_the_logits_is_refused(generate, tmp_path, capsys, message, settings):
    tiny(tmp_path)
    edit_json(tmp_path / "config.json", **settings)
    with pytest.raises(SystemExit, match="2"):
        answer(generate, tmp_path, capsys)
    assert message in capsys.readouterr().err


def test_odd_settings_raise_nothing_of_pythons_own(generate, tmp_path, monkeypatch):
    tiny(tmp_path, num_hidden_layers=1)
    monkeypatch.setattr(generate.Llama, "tokens", lambda *_: iter([0]))
    files = {
        "config.json": [*json.loads((tmp_path / "config.json").read_text()), "rope_scaling", "rope_theta"],
        "generation_config.json": ["eos_token_id", "temperature", "repetition_penalty"],
        "tokenizer_config.json": ["added_tokens_decoder", "chat_template", "eos_token"],
    }
    statuses = set()
    for name, keys in files.items():
        edit_json(file := tmp_path / name)
        sound = json.loads(file.read_text())
        for key in keys:
            for value in ODD:
                file.write_text(json.dumps(sound | {key: value}))
                try:
                    statuses.add(generate.main(["abc", "--model", str(tmp_path)]))
                except SystemExit as exit:
                    statuses.add(exit.code)
        file.write_text(json.dumps(sound))
    assert statuses == {None, 2}


@pytest.mark.parametrize("field", [{"causal_attention": False}, {"attention_scale": 0.5}, {"clamp_kqv": 8.0}])
def test_a_gguf_setting_that_changes_the_logits_is_refused(generate, tmp_path, field):
    with pytest.raises(ValueError, match=r"the setting .* is not supported"):
        generate.load(str(save_gguf(tmp_path / "m.gguf", {}, fields=field)))


def test_llama_cpps_scales_beside_nvfp4(generate, tmp_path, torch):
    import gguf

    theirs, names = tiny(tmp_path, "Qwen3", intermediate_size=64), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    tensors = {names.get_name(name, try_suffixes=[".weight"]): x for name, x in fuelcpu.load_weights(tmp_path).items()}
    blocks = random_weight("nvfp4", 64, 64).data
    values = gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4)
    scale = np.float32([1 / np.abs(values).max()])
    theirs.model.layers[0].mlp.up_proj.weight.copy_(torch.from_numpy(values * scale))
    tensors |= {
        "blk.0.ffn_up.weight": (blocks, "nvfp4"),
        "blk.0.ffn_up.scale": scale,
        "blk.0.ffn_up.input_scale": scale,
    }
    fields = {"block_count": 2, "embedding_length": 64, "head_count": 4, "head_count_kv": 2, "key_length": 16}
    path = save_gguf(tmp_path / "m.gguf", tensors, "qwen3", fields | {"layer_norm_rms_eps": 1e-6})
    assert_same_logits(generate, path, theirs, torch)


def tiny_siglip(folder, **settings):
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2} | settings
    text = {"vocab_size": 8, "max_position_embeddings": 6, "bos_token_id": None, "eos_token_id": None}
    config = transformers.SiglipConfig(text_config=sizes | text, vision_config=sizes | {"image_size": 32})
    (model := transformers.SiglipModel(config).eval()).save_pretrained(folder)
    words = tokenizers.models.WordLevel({"<pad>": 0, "</s>": 1, "a": 2, "cat": 3, "dog": 4}, "a")
    (tokenizer := tokenizers.Tokenizer(words)).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return model


@pytest.mark.parametrize(
    ("settings", "preprocessing", "padding"),
    [
        ({"hidden_act": "gelu"}, {"resample": 2}, {"pad_token": "<pad>"}),
        ({"layer_norm_eps": 0.1}, {"image_mean": [0.1, 0.2, 0.3], "image_std": [1, 2, 3]}, {"pad_token": "</s>"}),
        ({"hidden_act": "relu"}, {"do_normalize": False}, {"pad_token": "<pad>", "padding_side": "left"}),
    ],
)
def test_siglip_follows_its_files(tmp_path, settings, preprocessing, padding, torch):
    import transformers
    from PIL import Image

    model, texts = tiny_siglip(tmp_path, **settings), ["a cat", "a dog a"]
    edit_json(tmp_path / "preprocessor_config.json", size={"height": 32, "width": 32}, **preprocessing)
    edit_json(tmp_path / "tokenizer_config.json", **padding)
    (image := Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 40, 3), "u1"))).save(tmp_path / "a.png")
    pixels = transformers.SiglipImageProcessorPil.from_pretrained(tmp_path)(image, return_tensors="pt").pixel_values
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    tokens = tokenizer(texts, padding="max_length", max_length=6, return_tensors="pt").input_ids
    with torch.no_grad():
        expected = model(tokens, pixels).logits_per_image.sigmoid()
    ours = siglip.Siglip(str(tmp_path))
    np.testing.assert_allclose(ours.probabilities(ours.pixels(tmp_path / "a.png"), ours.tokens(texts)), expected, 2e-6)


@pytest.mark.parametrize(
    ("message", "settings", "preprocessing"),
    [
        ("hidden_act is 'silu'", {"hidden_act": "silu"}, {"size": 32}),
        ("do_center_crop", {}, {"size": 32, "do_center_crop": True}),
        ("does not resize to 32", {}, {"size": {"shortest_edge": 32}}),
    ],
)
def test_siglip_refuses_what_it_cannot_follow(tmp_path, message, settings, preprocessing):
    tiny_siglip(tmp_path, **settings)
    edit_json(tmp_path / "preprocessor_config.json", **preprocessing)
    with pytest.raises(ValueError, match=message):
        siglip.Siglip(str(tmp_path))
