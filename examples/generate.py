"""Streams a Llama-shaped model's answer to a prompt, with all of its arithmetic in fuelcpu.ops.

    python examples/generate.py "What is the capital of France?"

It needs the `examples` extra, and downloads the model (270 MB) the first time.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # Lets safetensors give bf16 arrays.
import numpy as np
from huggingface_hub import snapshot_download
from jinja2.sandbox import ImmutableSandboxedEnvironment
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import fuelcpu
from fuelcpu import ops

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Array = NDArray[Any]


def find_model(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja", "model*.safetensors"]))


def read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def rope_tables(config: dict[str, Any], head_dim: int, length: int) -> tuple[Array, Array]:
    rope = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    speeds = rope.get("rope_theta", 1e4) ** (-np.arange(0, head_dim, 2) / head_dim)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "linear":
        speeds /= rope["factor"]
    elif kind == "llama3":
        turns = speeds * rope["original_max_position_embeddings"] / (2 * np.pi)
        speeds *= np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    elif kind != "default":
        raise ValueError(f"RoPE scaling {kind!r} is not supported, only 'linear' and 'llama3'")
    angles = np.outer(np.arange(length), np.tile(speeds, 2))
    return ops.cast(np.cos(angles), "f32"), ops.cast(np.sin(angles), "f32")


class Dense:
    """One or more of the checkpoint's linear layers as a single packed weight, still in its stored type."""

    def __init__(self, weights: dict[str, Array], *names: str) -> None:
        self.weight = ops.pack(np.concatenate([weights.pop(f"{name}.weight") for name in names]))
        biases = [weights[f"{name}.bias"] for name in names if f"{name}.bias" in weights]
        self.bias = np.concatenate(biases) if biases else None

    def __call__(self, x: Array) -> Array:
        return ops.linear(x, self.weight, self.bias)


class Layer:
    def __init__(self, weights: dict[str, Array], name: str, cache_shape: tuple[int, ...], eps: float) -> None:
        self.attention_norm = weights[f"{name}.input_layernorm.weight"]
        self.qkv = Dense(weights, *(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        self.output = Dense(weights, f"{name}.self_attn.o_proj")
        self.mlp_norm = weights[f"{name}.post_attention_layernorm.weight"]
        self.gate, self.up, self.down = (Dense(weights, f"{name}.mlp.{part}_proj") for part in ("gate", "up", "down"))
        self.keys, self.values = np.empty(cache_shape, np.float32), np.empty(cache_shape, np.float32)
        self.eps = eps

    def __call__(self, x: Array, cos: Array, sin: Array, position: int) -> None:
        """Updates x, the hidden states of the tokens from `position` on."""
        tokens, (_, kv_heads, _, head_dim) = len(x), self.keys.shape
        qkv = self.qkv(ops.rms_norm(x, self.attention_norm, self.eps))
        qkv = qkv.reshape(1, tokens, -1, head_dim).transpose(0, 2, 1, 3)  # [1, heads, tokens, head_dim]
        qk = ops.rope(qkv[:, :-kv_heads], cos, sin)
        ops.write_slice(self.keys, qk[:, -kv_heads:], (0, 0, position, 0))
        ops.write_slice(self.values, qkv[:, -kv_heads:], (0, 0, position, 0))
        mixed = ops.attention(qk[:, :-kv_heads], self.keys, self.values, causal=True, k_len=position + tokens)
        ops.add(x, self.output(ops.contiguize(mixed.transpose(0, 2, 1, 3)).reshape(tokens, -1)), out=x)

        normed = ops.rms_norm(x, self.mlp_norm, self.eps)
        ops.add(x, self.down(ops.silu_mul(self.gate(normed), self.up(normed))), out=x)


class Llama:
    """A model with a KV cache for `context` tokens."""

    def __init__(self, folder: Path, context: int) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        if config.get("model_type") not in ("llama", "mistral", "qwen2") or config["hidden_act"] != "silu":
            raise ValueError(f"{folder} holds a {config.get('model_type')} model, expected a Llama-shaped one")
        if config.get("use_sliding_window", True) and context > (config.get("sliding_window") or context):
            raise ValueError(f"{context} tokens exceed the model's sliding window of {config['sliding_window']}")
        weights = {name: w for file in folder.glob("model*.safetensors") for name, w in load_file(file).items()}
        if not weights:
            raise ValueError(f"{folder} holds no model*.safetensors")
        heads = config["num_attention_heads"]
        head_dim = config.get("head_dim") or config["hidden_size"] // heads
        cache_shape = (1, config.get("num_key_value_heads") or heads, context, head_dim)
        self.eps = config["rms_norm_eps"]
        self.cos, self.sin = rope_tables(config, head_dim, context)
        self.layers = [
            Layer(weights, f"model.layers.{at}", cache_shape, self.eps) for at in range(config["num_hidden_layers"])
        ]
        self.norm = weights["model.norm.weight"]
        self.embedding = Dense(weights, "model.embed_tokens")
        self.head = Dense(weights, "lm_head") if "lm_head.weight" in weights else self.embedding
        self.stop_tokens = np.ravel((config | read_json(folder / "generation_config.json")).get("eos_token_id"))

    def logits(self, tokens: Sequence[int], position: int, last: int = 1) -> Array:
        """Feeds the tokens that start at `position`, and returns the logits after the `last` of them."""
        x = ops.index_select(self.embedding.weight, tokens)
        span = slice(position, position + len(tokens))
        for layer in self.layers:
            layer(x, self.cos[span], self.sin[span], position)
        return self.head(ops.rms_norm(x[-last:], self.norm, self.eps))

    def greedy(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        tokens, position = prompt, 0
        for _ in range(count):
            token = int(ops.argmax(self.logits(tokens, position)[0]))
            yield token
            tokens, position = [token], position + len(tokens)


def encode_prompt(folder: Path, tokenizer: Tokenizer, question: str) -> list[int]:
    """Wraps the question in the model's chat template, if it has one."""
    settings, file = read_json(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
    template = file.read_text(encoding="utf-8") if file.exists() else settings.get("chat_template")
    if not template:
        return list(tokenizer.encode(question).ids)
    special = {
        name: v["content"] if isinstance(v, dict) else v for name, v in settings.items() if name.endswith("_token")
    }
    chat = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(template)
    text = chat.render(messages=[{"role": "user", "content": question}], add_generation_prompt=True, **special)
    return list(tokenizer.encode(text, add_special_tokens=False).ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompt")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=fuelcpu.get_num_threads())
    args = parser.parse_args()
    try:
        fuelcpu.set_num_threads(args.threads)
        folder = find_model(args.model)
        tokenizer = Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
        prompt = encode_prompt(folder, tokenizer, args.prompt)
        if not prompt or args.max_tokens < 1:
            raise ValueError("the prompt must not be empty, and --max-tokens must be at least 1")
        model = Llama(folder, len(prompt) + args.max_tokens)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")

    stream, times = DecodeStream(skip_special_tokens=True), [time.perf_counter()]
    for token in model.greedy(prompt, args.max_tokens):
        times.append(time.perf_counter())
        if token in model.stop_tokens:
            break
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()
    rates = f"prompt {len(prompt) / (times[1] - times[0]):.0f} tokens/s"
    if len(times) > 2:
        rates += f", answer {(len(times) - 2) / (times[-1] - times[1]):.0f} tokens/s"
    print(f"[{rates}; {fuelcpu.isa()}, {args.threads} threads]", file=sys.stderr)


if __name__ == "__main__":
    main()
