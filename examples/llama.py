"""Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE, with all of their arithmetic in fuelcpu.ops."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from checkpoints import Checkpoint
from numpy.typing import NDArray
from tqdm import tqdm

import fuelcpu
from fuelcpu import QuantizedWeight, ops

Array = NDArray[Any]
Attend = Callable[[Array, Array, Array], Array]
"""From the new tokens' q, k and v to their mixed values, all `[tokens, heads, head_dim]`."""

# We compute RoPE's table, and do not narrow the activations or the KV cache, for which the other tensors are.
NOT_NEEDED = (
    "inv_freq", "input_scale", "output_scale", "output_zero_point", "output_global_scale", "q_scale", "k_scale",
    "v_scale", "q_zero_point", "k_zero_point", "v_zero_point",
)  # fmt: skip


def joined(weights: Sequence[Any]) -> Any:
    """All their rows, or None unless they are alike, and are arrays or GGML's blocks."""
    first = weights[0]
    if all(isinstance(w, np.ndarray) and w.dtype == first.dtype for w in weights):
        return np.concatenate(weights)
    if all(isinstance(w, QuantizedWeight) and w.format == first.format and w.format[0] == "q" for w in weights):
        data = np.concatenate([w.data for w in weights])
        return QuantizedWeight.from_ggml(data, first.format, (len(data), first.shape[1]))
    return None


class Store:
    """Hands out a checkpoint's weights, and notes those that nothing asks for."""

    def __init__(self, checkpoint: Checkpoint, format: str | None) -> None:
        self.config, self.weights, self.format = checkpoint.config, checkpoint.weights, format
        self.unused = {name for name in self.weights if not name.endswith(NOT_NEEDED)}

    def __getitem__(self, name: str) -> Any:
        if name not in self.unused:
            raise ValueError(f"the checkpoint lacks {name}")
        self.unused.remove(name)
        if isinstance(weight := self.weights[name], np.ndarray) and weight.itemsize == 1:
            raise ValueError(f"{name} is {weight.dtype}, and no quantization_config gives its scales")
        return weight

    def get(self, name: str) -> Any:
        return self[name] if name in self.unused else None

    def narrowed(self, weight: Any) -> Any:
        """It stays in its stored type unless `format` says otherwise. Rows that the format does not fit take q8_0."""
        if not self.format or isinstance(weight, QuantizedWeight):
            return weight
        misfit = ("k" in self.format.lower() or "xs" in self.format.lower()) and weight.shape[-1] % 256
        return ops.quantize(weight, "q8_0" if misfit else self.format)

    def layer(self, name: str, biased: bool) -> tuple[Any, Any]:
        weight, bias = self.narrowed(self[f"{name}.weight"]), self.get(f"{name}.bias")
        # Quantising tools store a bias of zeros for a layer that has none.
        if not self.config.get("stores_its_biases") and (bias is None if biased else bias is not None and bias.any()):
            raise ValueError(f"the checkpoint and its config disagree on whether there is a {name}.bias")
        return weight, bias

    def dense(self, name: str, biased: bool = False) -> Callable[[Array], Array]:
        weight, bias = self.layer(name, biased)
        return partial(ops.linear, w=ops.pack(weight), bias=bias)

    def side_by_side(self, names: Sequence[str], biased: bool) -> Callable[[Array], list[Array]]:
        """Layers that read one input. As one product, if their weights can be joined, they wake the threads once."""
        weights, biases = zip(*(self.layer(name, biased) for name in names), strict=True)
        if (whole := joined(weights)) is None or any(bias is not None for bias in biases):
            layers = [*zip(map(ops.pack, weights), biases, strict=True)]
            return lambda x: [ops.linear(x, weight, bias) for weight, bias in layers]
        packed, edges = ops.pack(whole), [*pairwise(accumulate((w.shape[0] for w in weights), initial=0))]

        def apply(x: Array) -> list[Array]:
            y = ops.linear(x, packed)
            return [y[:, start:end] for start, end in edges]

        return apply

    def experts(self, name: str, part: str) -> Any:
        if (stacked := self.get(f"{name}.{part}.weight")) is not None:
            return ops.pack(self.narrowed(stacked))
        count = self.config.get("num_experts") or self.config["num_local_experts"]
        each = [self[f"{name}.{at}.{part}.weight"] for at in range(count)]
        for at in range(count):
            if (bias := self.get(f"{name}.{at}.{part}.bias")) is not None and bias.any():
                raise ValueError(f"{name}.{at}.{part} has a bias, which is not supported")
        is_quantized = isinstance(each[0], QuantizedWeight)
        return ops.pack(QuantizedWeight.stack(each) if is_quantized else self.narrowed(np.stack(each)))


def rope_tables(config: dict[str, Any], divisors: Any, head_dim: int, length: int) -> tuple[Array, Array]:
    rope = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    if config.get("attention_factor", 1) != 1:
        raise ValueError("RoPE with an attention_factor is not supported")
    if (rope.get("partial_rotary_factor") or 1, rope.get("rotary_dim", head_dim)) != (1, head_dim):
        raise ValueError("RoPE on part of a head is not supported")
    speeds = (rope.get("rope_theta") or 1e4) ** (-np.arange(0, head_dim, 2) / head_dim) / (
        1 if divisors is None else divisors
    )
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


def check_heads(store: Store, counts: dict[str, int], head_dim: int) -> None:
    for part, count in counts.items():
        name = f"model.layers.0.self_attn.{part}.weight"
        if name in store.unused and (rows := store.weights[name].shape[0]) != count * head_dim:
            raise ValueError(f"{name} has {rows} rows, and the config gives {count} heads of {head_dim}")


def feed_forward(store: Store, name: str) -> Callable[[Array], Array]:
    config, parts = store.config, ("gate_proj", "up_proj", "down_proj")
    if f"{name}.gate.weight" not in store.unused:
        gate_and_up = store.side_by_side([f"{name}.{part}" for part in parts[:2]], config.get("mlp_bias", False))
        down = store.dense(f"{name}.down_proj", config.get("mlp_bias", False))
        return lambda x: down(ops.silu_mul(*gate_and_up(x)))
    router, (gates, ups, downs) = (
        ops.pack(store[f"{name}.gate.weight"]),
        [store.experts(f"{name}.experts", x) for x in parts],
    )
    count, normalise = config["num_experts_per_tok"], config["norm_topk_prob"]

    def mixture(x: Array) -> Array:
        ids, shares = ops.route(ops.linear(x, router), count, normalise=normalise)
        hidden = ops.silu_mul(ops.grouped_linear(x, gates, ids), ops.grouped_linear(x, ups, ids))
        return ops.sum(ops.mul(ops.grouped_linear(hidden, downs, ids), shares[..., None]), 1)

    return mixture


class Layer:
    def __init__(self, store: Store, name: str) -> None:
        config, kind = store.config, store.config["model_type"]
        self.eps, self.interleaved = config["rms_norm_eps"], config.get("rope_interleaved", False)
        self.attention_norm = store[f"{name}.input_layernorm.weight"]
        biased = kind not in ("mistral", "qwen2") and config.get("attention_bias", False)
        self.qkv = store.side_by_side([f"{name}.self_attn.{x}_proj" for x in "qkv"], biased or kind == "qwen2")
        self.output = store.dense(f"{name}.self_attn.o_proj", biased)
        self.head_norms = [store[f"{name}.self_attn.{x}_norm.weight"] for x in "qk" if kind.startswith("qwen3")]
        self.mlp_norm, self.mlp = store[f"{name}.post_attention_layernorm.weight"], feed_forward(store, f"{name}.mlp")

    def __call__(self, x: Array, cos: Array, sin: Array, positions: Array, attend: Attend) -> Array:
        normed = ops.rms_norm(x, self.attention_norm, self.eps)
        q, k, v = (y.reshape(x.shape[0], -1, cos.shape[1]) for y in self.qkv(normed))
        if self.head_norms:
            q, k = ops.rms_norm(q, self.head_norms[0], self.eps), ops.rms_norm(k, self.head_norms[1], self.eps)
        q, k = (ops.rope(heads, cos, sin, self.interleaved, positions.reshape(-1, 1)) for heads in (q, k))
        x = ops.add(x, self.output(attend(q, k, v).reshape(x.shape[0], -1)))
        return ops.add(x, self.mlp(ops.rms_norm(x, self.mlp_norm, self.eps)))


class Llama:
    """A model with a KV cache for `context` tokens. Its weights are packed once."""

    def __init__(self, checkpoint: Checkpoint, context: int, format: str | None = None) -> None:
        config, store = checkpoint.config, Store(checkpoint, format)
        if context > (config.get("sliding_window") or context):
            raise ValueError(f"{context} tokens exceed the model's sliding window of {config['sliding_window']}")
        if config.get("hidden_act", "silu") not in ("silu", "swish"):
            raise ValueError(f"the activation {config['hidden_act']!r} is not supported, only 'silu'")
        heads, depth = config["num_attention_heads"], config["num_hidden_layers"]
        self.kv_heads = config.get("num_key_value_heads") or heads
        self.head_dim = config.get("head_dim") or config["hidden_size"] // heads
        check_heads(store, {"q_proj": heads, "k_proj": self.kv_heads}, self.head_dim)
        self.cos, self.sin = rope_tables(config, store.get("rope_freqs.weight"), self.head_dim, context)
        # Tied weights are stored once, under either name.
        names = [name for name in ("model.embed_tokens.weight", "lm_head.weight") if name in store.unused]
        is_tied = config.get("tie_word_embeddings") and len(names) == 1
        self.embedding = ops.pack(store.narrowed(store[names[0] if is_tied else "model.embed_tokens.weight"]))
        self.head = partial(ops.linear, w=self.embedding) if is_tied else store.dense("lm_head")
        self.layers = [
            Layer(store, f"model.layers.{at}") for at in tqdm(range(depth), "loading", leave=False, disable=None)
        ]
        self.caches = np.empty((depth, 2, 1, self.kv_heads, context, self.head_dim), np.float32)
        self.norm, self.eps = store["model.norm.weight"], config["rms_norm_eps"]
        if store.unused:
            raise ValueError(f"the checkpoint holds {min(store.unused)}, for which its architecture has no use")
        self.forward = cache(lambda last: fuelcpu.compile(partial(self._forward, last=last), pure=True))

    def hidden(self, tokens: Any, positions: Array, attends: Sequence[Attend]) -> Array:
        """The tokens' last hidden states. Each layer has its own way to attend."""
        x = ops.index_select(self.embedding, tokens)
        for layer, attend in zip(self.layers, attends, strict=True):
            x = layer(x, self.cos, self.sin, positions, attend)
        return ops.rms_norm(x, self.norm, self.eps)

    def _forward(self, tokens: Array, positions: Array, caches: Array, last: int) -> Array:
        def attend(kv: Array, *qkv: Array) -> Array:
            q, k, v = (heads.swapaxes(0, 1)[None] for heads in qkv)
            ops.write_slice(kv[0], k, (0, 0, positions[0], 0))
            ops.write_slice(kv[1], v, (0, 0, positions[0], 0))
            mixed: Array = ops.attention(q, kv[0], kv[1], causal=True, k_len=positions[-1] + 1)[0]
            return mixed.swapaxes(0, 1)

        return self.head(self.hidden(tokens, positions, [partial(attend, kv) for kv in caches])[-last:])

    def logits(self, tokens: Sequence[int], position: int, last: int = 1) -> Array:
        """Feeds the tokens that start at `position`, and returns the logits after the `last` of them.

        The positions are read when the plan runs, so all decoding steps share one plan, as do all prompts.
        """
        result: Array = self.forward(last)(np.array(tokens), np.arange(position, position + len(tokens)), self.caches)
        return result

    def tokens(self, prompt: Sequence[int], count: int, choose: Callable[[Array], Any]) -> Iterator[int]:
        tokens, position = prompt, 0
        for _ in range(count):
            token = int(choose(self.logits(tokens, position)[0]))
            yield token
            tokens, position = [token], position + len(tokens)

    def greedy(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        return self.tokens(prompt, count, ops.argmax)
