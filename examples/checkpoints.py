"""Reads a model's settings, weights and tokenizer for generate.py, from Hugging Face's files or from a .gguf file."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from chat import Settings, gguf_tokenizer, read_tokenizer, render
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import fuelcpu

# What transformers takes for a setting that config.json lacks.
DEFAULTS: dict[str, Settings] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
    "qwen3_moe": {"num_key_value_heads": 4, "sliding_window": 4096, "num_experts_per_tok": 8, "norm_topk_prob": False},
}
GGUF_TYPES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe"}
GGUF_NAMES = {
    "token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head", "blk": "model.layers",
    "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "mlp.gate", "attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down")},
}  # fmt: skip
GGUF_SETTINGS = {
    "block_count": "num_hidden_layers", "embedding_length": "hidden_size", "attention.key_length": "head_dim",
    "attention.head_count": "num_attention_heads", "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps", "expert_used_count": "num_experts_per_tok",
    "rope.freq_base": "rope_theta", "rope.dimension_count": "rotary_dim", "tokenizer.chat_template": "chat_template",
    "rope.scaling.attn_factor": "attention_factor", "add_bos_token": "add_bos_token", "add_eos_token": "add_eos_token",
    "attention.causal": "is_causal", "attention.sliding_window": "sliding_window",
}  # fmt: skip
# An architecture's other fields that are read below, or that the tensors' shapes repeat. Any further one is refused.
GGUF_OTHERS = {
    "vocab_size", "context_length", "feed_forward_length", "attention.value_length", "expert_count", "pooling_type",
    "expert_feed_forward_length", "expert_shared_feed_forward_length", "tensor_data_layout", "rope.scale_linear",
    "rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length", "rope.scaling.finetuned",
}  # fmt: skip
GGUF_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
# llama.cpp stops at these, whatever the file says.
END_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"}

# Settings in config.json that would change the logits, and the value at which each does not.
NOT_SUPPORTED = {"is_causal": True, "per_layer_config": {}, "attention_chunk_size": None, "rope_interleaved": False}
# Sizes and factors must be above 0.
SIZES = ("hidden_size", "head_dim", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "sliding_window",
         "num_experts", "num_local_experts", "num_experts_per_tok")  # fmt: skip
FACTORS = ("rope_theta", "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
MAY_BE_NULL = ("num_key_value_heads", "head_dim", "sliding_window")
"""For these, null replaces the default. Any other null counts as absent."""
TYPES: dict[str, Any] = {
    **dict.fromkeys((*SIZES, "top_k", "bos_token_id", "eot_token_id", "eom_token_id"), int),
    **dict.fromkeys(("tokens", "merges", "token_type"), list),
    **dict.fromkeys((*FACTORS, "rms_norm_eps", "temperature", "top_p", "min_p", "repetition_penalty"), int | float),
    **dict.fromkeys(("tie_word_embeddings", "norm_topk_prob", "use_sliding_window", "do_sample"), bool),
    **dict.fromkeys(("rope_scaling", "rope_parameters", "added_tokens_decoder"), dict),
    "model_type": str, "pre": str, "eos_token_id": int | list, "chat_template": str | list | dict,
}  # fmt: skip


class Checkpoint(NamedTuple):
    """Settings and weights go by Hugging Face's names. `config["generation"]` has those that choose tokens."""

    config: Settings
    weights: Mapping[str, Any]
    tokenizer: Tokenizer | None

    def encode(self, question: str) -> list[int]:
        """Wraps the question in the model's chat template, if it has one."""
        if self.tokenizer is None:
            raise ValueError(
                "the model has no tokenizer.json, or a vocabulary that is not byte-level BPE; pass --tokenizer"
            )
        config, chats = self.config, bool(self.config.get("chat_template"))
        text = render(config, question) if chats else question
        ids = list(self.tokenizer.encode(text, add_special_tokens=not chats and "add_bos_token" not in config).ids)
        if config.get("add_bos_token") and ids[:1] != [config["bos_token_id"]]:
            ids.insert(0, config["bos_token_id"])
        return [*ids, *config["end_ids"][:1]] if config.get("add_eos_token") and not chats else ids


class Renamed(Mapping[str, Any]):
    def __init__(self, weights: Mapping[str, Any], rename: Callable[[str], str]) -> None:
        self.weights, self.names = weights, {rename(name): name for name in weights}

    def __getitem__(self, name: str) -> Any:
        return self.weights[self.names[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def name_from_gguf(name: str) -> str:
    return ".".join(GGUF_NAMES.get(part, part) for part in name.split("."))


def name_with_prefix(name: str) -> str:
    """A model that was saved without its head has no "model." before its names."""
    return f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name


def checked(file: Path, settings: Mapping[str, Any]) -> Settings:
    """The settings, if those that we read have sensible values."""
    for name, value in settings.items():
        if name not in TYPES or value is None:
            continue
        has_type = isinstance(value, TYPES[name]) and isinstance(value, bool) == (TYPES[name] is bool)
        if not has_type or (name in (*SIZES, *FACTORS) and not 0 < value < 2**63):
            raise ValueError(f"{file}: the setting {name} cannot be {value!r}")
        is_rope = name in ("rope_scaling", "rope_parameters")
        if is_rope and any(isinstance(x, dict) for x in checked(file, value).values()):
            raise ValueError(f"{file}: {name} differs between kinds of layer, which is not supported")
    return {name: value for name, value in settings.items() if value is not None or name in MAY_BE_NULL}


def refuse_unsupported(file: Path, settings: Settings, harmless_values: Settings) -> None:
    for name, harmless in harmless_values.items():
        if settings.get(name) not in (None, harmless):
            raise ValueError(f"{file}: the setting {name}={settings[name]} is not supported")


def unknown(path: Path, kind: Any, known: Any) -> ValueError:
    backend = 'For any other, load it with transformers and call model.compile(backend="fuelcpu")'
    return ValueError(f"{path} holds a {kind} model, and this example runs {', '.join(known)}. {backend}")


def find_model(name: str) -> Path:
    if Path(name).exists() or name.endswith(".gguf"):
        return Path(name)
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja", "model*.safetensors"]))


def read_json(file: Path) -> Settings:
    try:
        settings = dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file} is not a JSON object: {error}") from None
    return checked(file, settings)


def read_tokenizer_settings(folder: Path) -> Settings:
    settings = read_json(folder / "tokenizer_config.json")
    return settings if "added_tokens_decoder" in settings else settings | read_json(folder / "special_tokens_map.json")


def special_tokens(settings: Settings) -> dict[str, str]:
    texts = {name: x.get("content") if isinstance(x, dict) else x for name, x in settings.items()}
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def read_folder(folder: Path, weights: Any) -> Checkpoint:
    stored = checked(folder / "config.json", weights.metadata)
    if (kind := stored.get("model_type")) not in DEFAULTS:
        raise unknown(folder, kind, DEFAULTS) if kind else ValueError(f"{folder} has no config.json with a model_type")
    if (folder / "adapter_config.json").exists():
        raise ValueError(f"{folder} holds an adapter, which is not supported: merge it into the weights")
    refuse_unsupported(folder / "config.json", stored, NOT_SUPPORTED)
    config = {"rms_norm_eps": 1e-6, **DEFAULTS[kind], **stored}
    if not config.get("use_sliding_window", kind == "mistral") or kind == "llama":
        config["sliding_window"] = None
    config["generation"] = read_json(folder / "generation_config.json") or stored
    words = read_tokenizer_settings(folder)
    config["special_tokens"] = special = special_tokens(words)
    file = folder / "chat_template.jinja"
    config["chat_template"] = file.read_text(encoding="utf-8-sig") if file.exists() else words.get("chat_template")
    tokenizer = read_tokenizer(file, words) if (file := folder / "tokenizer.json").exists() else None
    ends = config["generation"].get("eos_token_id", config.get("eos_token_id"))
    named = tokenizer.token_to_id(special["eos_token"]) if tokenizer and "eos_token" in special else None
    config["end_ids"] = [end for end in (*(ends if isinstance(ends, list) else [ends]), named) if end is not None]
    config = {name: x for name, x in config.items() if not name.startswith("add_")}
    return Checkpoint(config, Renamed(weights, name_with_prefix), tokenizer)


def read_gguf(file: Path, stored: Any) -> Checkpoint:
    kind = str(stored.metadata["general.architecture"])
    fields = {name.removeprefix(f"{kind}.").removeprefix("tokenizer.ggml."): x for name, x in stored.metadata.items()}
    checked(file, fields)
    if kind not in GGUF_TYPES or (kind == "llama" and fields.get("expert_count")):
        raise unknown(file, "mixtral" if kind == "llama" else kind, GGUF_TYPES)
    for name, value in stored.metadata.items():
        if name.startswith(f"{kind}.") and value and name.partition(".")[2] not in (*GGUF_SETTINGS, *GGUF_OTHERS):
            raise ValueError(f"{file}: the setting {name}={value} is not supported")
    weights, tokens = Renamed(stored, name_from_gguf), fields.get("tokens", [])
    config = {"add_bos_token": fields.get("model") == "llama" or fields.get("pre") == "llama-bpe"}
    config |= {ours: fields[theirs] for theirs, ours in GGUF_SETTINGS.items() if theirs in fields}
    config["sliding_window"] = config.get("sliding_window") or None
    refuse_unsupported(file, config, NOT_SUPPORTED)
    factor = fields.get("rope.scaling.factor") or fields.get("rope.scale_linear") or 1
    ids = {end: fields[f"{end}_token_id"] for end in ("bos", "eos", "eot", "eom") if f"{end}_token_id" in fields}
    sampling = {name.split(".")[-1]: x for name, x in fields.items() if name.startswith("general.sampling.")}
    settings = {
        "model_type": GGUF_TYPES[kind],
        "rope_scaling": {
            "rope_type": str(fields.get("rope.scaling.type", "linear")).replace("none", "default"),
            "factor": factor,
        },
        "rope_interleaved": kind == "llama",  # Its converter reorders the rows of q and k for this.
        "tie_word_embeddings": True,
        "norm_topk_prob": True,
        "stores_its_biases": True,
        "bos_token_id": ids.get("bos", 1),
        "special_tokens": {f"{end}_token": tokens[at] for end, at in ids.items() if at < len(tokens)},
        "end_ids": [at for end, at in ids.items() if end != "bos"]
        + [at for at, x in enumerate(tokens) if x in END_TOKENS],
        "generation": {"do_sample": "temp" in sampling, "top_k": 40}
        | {GGUF_SAMPLING.get(k, k): x for k, x in sampling.items()},
    }
    return Checkpoint(checked(file, config | settings), weights, gguf_tokenizer(fields))


def load(name: str) -> Checkpoint:
    """`name` is a model on Hugging Face, a folder, or a file of weights."""
    path = find_model(name)
    weights = fuelcpu.load_weights(path := path.parent if path.suffix == ".safetensors" else path)
    return (read_gguf if "general.architecture" in weights.metadata else read_folder)(path, weights)
