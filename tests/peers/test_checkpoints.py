"""examples/generate.py gives the answer that transformers reads from the same files, or one line that says why not."""

import json
import shutil
from datetime import datetime

import numpy as np
import pytest

import fuelcpu
from tests import layers
from tests.peers.files import edit_json, save_folder, save_tensors

pytestmark = pytest.mark.peers

SIZES = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16,
         "num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": None}  # fmt: skip
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
PROMPT = [*range(5, 25)]


@pytest.fixture
def generate():
    import generate

    return generate


def tiny(folder, kind="Llama", **settings):
    """A saved model with a tokenizer of bytes."""
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, f"{kind}ForCausalLM")(getattr(transformers, f"{kind}Config")(**SIZES | settings))
    for parameter in model.requires_grad_(False).parameters():
        parameter.normal_(0, 0.3)
    model.save_pretrained(folder)
    letters = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *(f"w{at}" for at in range(44))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({x: at for at, x in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    return model.eval()


def assert_same_logits(generate, path, theirs, torch):
    ours = generate.Llama(generate.load(str(path)), 32)
    logits = np.concatenate([ours.logits(PROMPT[:-1], 0, last=19), ours.logits(PROMPT[-1:], 19)])
    np.testing.assert_allclose(logits, theirs(torch.tensor([PROMPT])).logits[0], atol=2e-4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Mistral", {}),
        ("Qwen2", {"tie_word_embeddings": True}),
        ("Qwen3", {"head_dim": 24, "attention_bias": True}),
        ("Qwen3Moe", EXPERTS),
        ("Qwen3Moe", EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    ],
)
def test_architectures(generate, tmp_path, kind, settings, torch):
    assert_same_logits(generate, tmp_path, tiny(tmp_path, kind, **settings), torch)


def test_qwen3_moe_from_gguf(generate, tmp_path, torch):
    import gguf

    theirs = tiny(tmp_path, "Qwen3Moe", **EXPERTS, norm_topk_prob=True)
    writer, names = (
        gguf.GGUFWriter(tmp_path / "m.gguf", "qwen3moe"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, 2),
    )
    fields = {"block_count": 2, "embedding_length": 64, "head_count": 4, "head_count_kv": 2, "key_length": 16}
    for name, value in (fields | {"layer_norm_rms_eps": 1e-6, "expert_used_count": 2}).items():
        getattr(writer, f"add_{name}")(value)
    weights = fuelcpu.load_weights(tmp_path)
    for name, x in weights.items():
        if ".experts.0." in name:
            name, x = (
                name.replace("experts.0", "experts"),
                np.stack([weights[name.replace("experts.0", f"experts.{at}")] for at in range(4)]),
            )
        if stored := names.get_name(name, try_suffixes=[".weight"]):
            writer.add_tensor(stored, x)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    assert_same_logits(generate, tmp_path / "m.gguf", theirs, torch)


SCHEMES = {
    "gptq": (lambda x: layers.gptq(x, 32, shuffled=True), {"bits": 4}),
    "awq": (lambda x: layers.awq(x, 32), {}),
    "fp8": (lambda x: layers.fp8(x, (128, 128)), {"weight_block_size": [128, 128]}),
}


@pytest.mark.parametrize("method", SCHEMES)
def test_smollm2_answers_from_a_quantised_folder(generate, tmp_path, method, capsys):
    from checkpoints import find_model

    source, (encode, settings), tensors = find_model(generate.DEFAULT_MODEL), SCHEMES[method], {}
    for name, x in (weights := fuelcpu.load_weights(source)).items():
        parts = encode(x.astype(np.float32))[0] if "_proj" in name else {"weight": x}
        tensors |= {name.removesuffix("weight") + part: y for part, y in parts.items()}
    save_folder(tmp_path, tensors, **weights.metadata, quantization_config={"quant_method": method, **settings})
    for file in source.glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    generate.main(["What is the capital of France?", "--model", str(tmp_path), "--max-tokens", "12"])
    assert "Paris" in capsys.readouterr().out


def answer(generate, folder, capsys, *options):
    generate.main(["abc", "--model", str(folder), "--max-tokens", "12", *options])
    return capsys.readouterr().out.split()


def test_sampling_and_the_models_own_settings(generate, tmp_path, capsys, torch):
    theirs, greedy = tiny(tmp_path), answer(generate, tmp_path, capsys)
    first, again, other = (answer(generate, tmp_path, capsys, "--temperature", "2", "--seed", seed) for seed in "112")
    assert greedy != first == again != other
    assert (
        answer(generate, tmp_path, capsys, "--top-k", "1")
        == answer(generate, tmp_path, capsys, "--top-p", "1e-6")
        == greedy
    )
    edit_json(tmp_path / "generation_config.json", do_sample=True, temperature=2.0)
    assert answer(generate, tmp_path, capsys, "--seed", "1") == first
    edit_json(tmp_path / "generation_config.json", repetition_penalty=0.5)
    checkpoint = generate.load(str(tmp_path))
    ids = theirs.generate(torch.tensor([checkpoint.encode("abc")]), max_new_tokens=12, repetition_penalty=0.5)[0, 3:]
    assert (
        answer(generate, tmp_path, capsys, "--temperature", "0")
        == checkpoint.tokenizer.decode(ids.tolist()).split()
        != greedy
    )


def test_an_end_token_that_only_the_tokenizer_names(generate, tmp_path, capsys):
    tiny(tmp_path)
    whole = answer(generate, tmp_path, capsys)
    edit_json(tmp_path / "tokenizer_config.json", eos_token={"content": whole[4]})
    assert answer(generate, tmp_path, capsys) == whole[: whole.index(whole[4])]


def test_templates_and_saved_truncation(generate, tmp_path):
    from transformers import AutoTokenizer

    tiny(tmp_path)
    padding = {"strategy": {"Fixed": 200}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    edit_json(
        tmp_path / "tokenizer.json",
        truncation={"max_length": 3, "strategy": "LongestFirst", "stride": 0},
        padding=padding,
    )
    template = (
        "{{ bos_token }}{{ strftime_now('%Y') }}{% for m in messages %}{% generation %}{{ m | tojson }}"
        "{% endgeneration %}{% break %}{% endfor %}{% if tools is not none %}tools{% endif %}"
    )
    named = [{"name": "tools", "template": "no"}, {"name": "default", "template": template}]
    edit_json(
        tmp_path / "tokenizer_config.json",
        bos_token="^",
        chat_template=named,
        tokenizer_class="PreTrainedTokenizerFast",
    )
    wanted = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        [{"role": "user", "content": "é <b>"}], return_dict=False
    )
    assert (checkpoint := generate.load(str(tmp_path))).encode("é <b>") == wanted
    assert str(datetime.now().year) in checkpoint.tokenizer.decode(wanted).replace(" ", "")
    (tmp_path / "chat_template.jinja").write_text(template, "utf-8-sig")
    assert generate.load(str(tmp_path)).encode("é <b>") == wanted


def test_a_gguf_vocabulary_keeps_its_bos_and_its_users_tokens(tmp_path):
    from chat import gguf_tokenizer
    from checkpoints import Checkpoint

    fields = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": ["<s>", "a", "b", "<ab>"],
        "merges": [],
        "token_type": [3, 1, 1, 4],
    }
    checkpoint = Checkpoint({"add_bos_token": True, "bos_token_id": 0, "end_ids": []}, {}, gguf_tokenizer(fields))
    assert checkpoint.encode("a<ab>b") == checkpoint.encode("<s>a<ab>b") == [0, 1, 3, 2]


def rewrite(folder, change):
    tensors = change({name: x.copy() for name, x in fuelcpu.load_weights(folder).items()})
    save_tensors(folder / "model.safetensors", tensors)


def setting(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def without(name):
    def change(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({key: x for key, x in config.items() if key != name}))

    return change


@pytest.mark.parametrize(
    ("message", "change"),
    [
        (
            'qwen3_moe. For any other, load it with transformers and call model.compile(backend="fuelcpu")',
            setting(model_type="gemma"),
        ),
        (
            "lacks lm_head.weight",
            lambda folder: rewrite(folder, lambda x: {k: v for k, v in x.items() if "lm_head" not in k}),
        ),
        ("holds model.layers.1.", setting(num_hidden_layers=1)),
        ("q_proj.bias", setting(attention_bias=True)),
        ("'gelu'", setting(hidden_act="gelu")),
        ("'yarn'", setting(rope_scaling={"type": "yarn", "factor": 4})),
        ("part of a head", setting(partial_rotary_factor=0.5)),
        ("sliding window of 4", setting(model_type="mistral", sliding_window=4)),
        ("lacks the setting 'num_attention_heads'", without("num_attention_heads")),
        ("num_beams=4", lambda folder: edit_json(folder / "generation_config.json", num_beams=4)),
        (
            "template failed: no",
            lambda folder: (folder / "chat_template.jinja").write_text("{{ raise_exception('no') }}"),
        ),
        (
            "model.safetensors: it is cut short",
            lambda folder: (folder / "model.safetensors").write_bytes(b"\x80" + bytes(20)),
        ),
        (
            "tokenizer.json is not a tokenizer",
            lambda folder: (folder / "tokenizer.json").write_text("version https://git-lfs"),
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_in_one_line(generate, tmp_path, capsys, message, change):
    tiny(tmp_path)
    change(tmp_path)
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        answer(generate, tmp_path, capsys)
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err
