"""Reads a Llama-shaped model for generate.py, from Hugging Face's files or from a .gguf file."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from huggingface_hub import snapshot_download
from jinja2.sandbox import ImmutableSandboxedEnvironment
from safetensors.numpy import load_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from fuelcpu import QuantizedWeight

GGUF_NAMES = {
    "token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head", "blk": "model.layers",
    "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}  # fmt: skip
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Checkpoint(NamedTuple):
    """Settings and weights go by Hugging Face's names."""

    config: dict[str, Any]
    weights: dict[str, Any]
    tokenizer: Tokenizer | None

    def encode(self, question: str) -> list[int]:
        """Wraps the question in the model's chat template, if it has one."""
        if self.tokenizer is None:
            raise ValueError(
                "the model has no tokenizer.json, or a vocabulary that is not byte-level BPE; pass --tokenizer"
            )
        if not self.config.get("chat_template"):
            return list(self.tokenizer.encode(question).ids)
        special = {
            name: v["content"] if isinstance(v, dict) else v
            for name, v in self.config.items()
            if name.endswith("_token")
        }
        chat = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(
            self.config["chat_template"]
        )
        text = chat.render(messages=[{"role": "user", "content": question}], add_generation_prompt=True, **special)
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)


def find_model(name: str) -> Path:
    if Path(name).exists() or name.endswith(".gguf"):
        return Path(name)
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja", "model*.safetensors"]))


def read_folder(folder: Path) -> Checkpoint:
    config = json.loads((folder / "config.json").read_bytes())
    for file in (folder / "generation_config.json", folder / "tokenizer_config.json"):
        config |= json.loads(file.read_bytes()) if file.exists() else {}
    if (file := folder / "chat_template.jinja").exists():
        config["chat_template"] = file.read_text(encoding="utf-8")
    if config.get("model_type") not in ("llama", "mistral", "qwen2") or config["hidden_act"] != "silu":
        raise ValueError(f"{folder} holds a {config.get('model_type')} model, expected a Llama-shaped one")
    weights = {name: w for file in folder.glob("model*.safetensors") for name, w in load_file(file).items()}
    if not weights:
        raise ValueError(f"{folder} holds no model*.safetensors")
    file = folder / "tokenizer.json"
    return Checkpoint(config, weights, Tokenizer.from_buffer(file.read_bytes()) if file.exists() else None)


def gguf_tokenizer(fields: dict[str, Any]) -> Tokenizer | None:
    words = {
        "gpt-2": [pre_tokenizers.ByteLevel(add_prefix_space=False)],
        "smollm": [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)],
        "llama-bpe": [
            pre_tokenizers.Split(Regex(LLAMA3_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ],
    }
    if fields.get("model") != "gpt2" or fields.get("pre") not in words:
        return None
    vocabulary, merges = (
        {token: at for at, token in enumerate(fields["tokens"])},
        [tuple(pair.split(" ")) for pair in fields["merges"]],
    )
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=fields["pre"] == "llama-bpe"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(words[fields["pre"]]), decoders.ByteLevel()
    control = [token for token, kind in zip(fields["tokens"], fields["token_type"], strict=True) if kind == 3]
    tokenizer.add_special_tokens([AddedToken(token, special=True) for token in control])
    return tokenizer


def read_gguf(file: Path) -> Checkpoint:
    import gguf

    reader = gguf.GGUFReader(file)
    fields = {
        name.removeprefix("llama.").removeprefix("tokenizer.ggml."): f.contents() for name, f in reader.fields.items()
    }
    if fields["general.architecture"] != "llama" or fields.get("expert_count"):
        raise ValueError(f"{file} holds a {fields['general.architecture']} model, expected a dense llama one")
    weights: dict[str, Any] = {}
    for tensor in reader.tensors:
        name, kind = ".".join(GGUF_NAMES.get(part, part) for part in tensor.name.split(".")), tensor.tensor_type.name
        plain = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}.get(kind)
        weights[name] = np.asarray(tensor.data).view(plain) if plain else QuantizedWeight.from_gguf(tensor)
    config = {
        "num_hidden_layers": fields["block_count"],
        "hidden_size": fields["embedding_length"],
        "num_attention_heads": fields["attention.head_count"],
        "num_key_value_heads": fields.get("attention.head_count_kv"),
        "head_dim": fields.get("attention.key_length"),
        "rms_norm_eps": fields["attention.layer_norm_rms_epsilon"],
        "rope_theta": fields.get("rope.freq_base", 1e4),
        "rope_type": fields.get("rope.scaling.type", "none").replace("none", "default"),
        "factor": fields.get("rope.scaling.factor"),
        "rope_divisors": weights.get("rope_freqs.weight", 1),
        "rope_interleaved": True,  # GGUF reorders the rows of q and k for this
        "eos_token_id": [fields[name] for name in ("eos_token_id", "eot_token_id") if name in fields],
        "chat_template": fields.get("tokenizer.chat_template"),
        **{
            f"{end}_token": fields["tokens"][fields[f"{end}_token_id"]]
            for end in ("bos", "eos")
            if f"{end}_token_id" in fields
        },
    }
    return Checkpoint(config, weights, gguf_tokenizer(fields))


def load(name: str) -> Checkpoint:
    """`name` is a model on Hugging Face, a folder or a .gguf file."""
    path = find_model(name)
    return read_folder(path) if path.is_dir() else read_gguf(path)
