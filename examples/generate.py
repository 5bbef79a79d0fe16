"""Streams a Llama-shaped model's answer to a prompt, with all of its arithmetic in fuelcpu.ops.

    python examples/generate.py "What is the capital of France?"

It needs the `examples` extra, and downloads the model (270 MB) the first time.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from checkpoints import Checkpoint, load
from numpy.typing import NDArray
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import fuelcpu
from fuelcpu import ops

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Array = NDArray[Any]
Attend = Callable[[Array, Array, Array], Array]
"""From the new tokens' q, k and v to their mixed values, all `[tokens, heads, head_dim]`."""


def rope_tables(config: dict[str, Any], head_dim: int, length: int) -> tuple[Array, Array]:
    rope = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    speeds = rope.get("rope_theta", 1e4) ** (-np.arange(0, head_dim, 2) / head_dim) / rope.get("rope_divisors", 1)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "linear":
        speeds /= rope["factor"]
    elif kind == "llama3":
        turns = speeds * rope["original_max_position_embeddings"] / (2 * np.pi)
        speeds *= np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    elif kind != "default":
        raise ValueError(f"RoPE scaling {kind!r} is not supported, only 'linear' and 'llama3'")
    speeds = speeds.repeat(2) if config.get("rope_interleaved") else np.tile(speeds, 2)
    angles = ops.mul(np.arange(length, dtype=float)[:, None], speeds)
    return ops.cast(ops.cos(angles), "f32"), ops.cast(ops.sin(angles), "f32")


class Dense:
    """A linear layer. Its weight is packed once, and stays in its stored type unless `format` says otherwise."""

    def __init__(self, weights: dict[str, Any], name: str, format: str | None) -> None:
        weight, self.bias = weights.pop(f"{name}.weight"), weights.get(f"{name}.bias")
        if format and isinstance(weight, np.ndarray):
            # The K formats need rows that are a multiple of 256.
            misfit = "k" in format.lower() and weight.shape[1] % 256
            weight = ops.quantize(weight, "q8_0" if misfit else format)
        self.weight = ops.pack(weight)

    def __call__(self, x: Array) -> Array:
        return ops.linear(x, self.weight, self.bias)


class Layer:
    def __init__(self, checkpoint: Checkpoint, name: str, format: str | None) -> None:
        config, weights, _ = checkpoint
        self.eps, self.interleaved = config["rms_norm_eps"], config.get("rope_interleaved", False)
        self.attention_norm = weights[f"{name}.input_layernorm.weight"]
        self.q, self.k, self.v, self.output = (Dense(weights, f"{name}.self_attn.{x}_proj", format) for x in "qkvo")
        self.mlp_norm = weights[f"{name}.post_attention_layernorm.weight"]
        self.gate, self.up, self.down = (Dense(weights, f"{name}.mlp.{x}_proj", format) for x in ("gate", "up", "down"))

    def __call__(self, x: Array, cos: Array, sin: Array, positions: Array, attend: Attend) -> Array:
        normed = ops.rms_norm(x, self.attention_norm, self.eps)
        q, k, v = (layer(normed).reshape(len(x), -1, cos.shape[1]) for layer in (self.q, self.k, self.v))
        q, k = (ops.rope(heads, cos, sin, self.interleaved, positions.reshape(-1, 1)) for heads in (q, k))
        x = ops.add(x, self.output(attend(q, k, v).reshape(len(x), -1)))
        normed = ops.rms_norm(x, self.mlp_norm, self.eps)
        return ops.add(x, self.down(ops.silu_mul(self.gate(normed), self.up(normed))))


class Llama:
    """A model with a KV cache for `context` tokens. It takes the matrices out of the checkpoint as it packs them."""

    def __init__(self, checkpoint: Checkpoint, context: int, format: str | None = None) -> None:
        config, weights, _ = checkpoint
        if config.get("use_sliding_window", True) and context > (config.get("sliding_window") or context):
            raise ValueError(f"{context} tokens exceed the model's sliding window of {config['sliding_window']}")
        heads, depth = config["num_attention_heads"], config["num_hidden_layers"]
        self.kv_heads = config.get("num_key_value_heads") or heads
        self.head_dim = config.get("head_dim") or config["hidden_size"] // heads
        self.cos, self.sin = rope_tables(config, self.head_dim, context)
        self.layers = [Layer(checkpoint, f"model.layers.{at}", format) for at in range(depth)]
        self.caches = np.empty((depth, 2, 1, self.kv_heads, context, self.head_dim), np.float32)
        self.norm, self.eps = weights["model.norm.weight"], config["rms_norm_eps"]
        self.embedding = Dense(weights, "model.embed_tokens", format)
        self.head = Dense(weights, "lm_head", format) if "lm_head.weight" in weights else self.embedding
        self.forward = cache(lambda last: fuelcpu.compile(partial(self._forward, last=last)))

    def hidden(self, tokens: Any, positions: Array, attends: Sequence[Attend]) -> Array:
        """The tokens' last hidden states. Each layer has its own way to attend."""
        x = ops.index_select(self.embedding.weight, tokens)
        for layer, attend in zip(self.layers, attends, strict=True):
            x = layer(x, self.cos, self.sin, positions, attend)
        return ops.rms_norm(x, self.norm, self.eps)

    def _forward(self, tokens: Array, positions: Array, last: int) -> Array:
        def attend(kv: Array, *qkv: Array) -> Array:
            q, k, v = (heads.swapaxes(0, 1)[None] for heads in qkv)
            ops.write_slice(kv[0], k, (0, 0, positions[0], 0))
            ops.write_slice(kv[1], v, (0, 0, positions[0], 0))
            mixed: Array = ops.attention(q, kv[0], kv[1], causal=True, k_len=positions[-1] + 1)[0]
            return mixed.swapaxes(0, 1)

        return self.head(self.hidden(tokens, positions, [partial(attend, kv) for kv in self.caches])[-last:])

    def logits(self, tokens: Sequence[int], position: int, last: int = 1) -> Array:
        """Feeds the tokens that start at `position`, and returns the logits after the `last` of them.

        The positions are read when the plan runs, so all decoding steps share one plan.
        """
        result: Array = self.forward(last)(np.array(tokens), np.arange(position, position + len(tokens)))
        return result

    def greedy(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        tokens, position = prompt, 0
        for _ in range(count):
            token = int(ops.argmax(self.logits(tokens, position)[0]))
            yield token
            tokens, position = [token], position + len(tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompt")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on Hugging Face, a folder or a .gguf file")
    parser.add_argument("--quantize", metavar="FORMAT", help="such as q8_0, q4_0, q4_k, int8, nf4 or f8e4m3")
    parser.add_argument("--tokenizer", type=Path, help="a tokenizer.json to use in place of the model's own")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=fuelcpu.get_num_threads())
    args = parser.parse_args()
    try:
        fuelcpu.set_num_threads(args.threads)
        checkpoint = load(args.model)
        if args.tokenizer:
            checkpoint = checkpoint._replace(tokenizer=Tokenizer.from_buffer(args.tokenizer.read_bytes()))
        prompt = checkpoint.encode(args.prompt)
        if not prompt or args.max_tokens < 1:
            raise ValueError("the prompt must not be empty, and --max-tokens must be at least 1")
        model = Llama(checkpoint, len(prompt) + args.max_tokens, args.quantize)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")

    assert checkpoint.tokenizer
    stream, times = DecodeStream(skip_special_tokens=True), [time.perf_counter()]
    for token in model.greedy(prompt, args.max_tokens):
        times.append(time.perf_counter())
        if token in np.ravel(checkpoint.config.get("eos_token_id", [])):
            break
        print(stream.step(checkpoint.tokenizer, token) or "", end="", flush=True)
    print()
    rates = f"prompt {len(prompt) / (times[1] - times[0]):.0f} tokens/s"
    if len(times) > 2:
        rates += f", answer {(len(times) - 2) / (times[-1] - times[1]):.0f} tokens/s"
    print(f"[{rates}; {fuelcpu.isa()}, {args.threads} threads]", file=sys.stderr)


if __name__ == "__main__":
    main()
