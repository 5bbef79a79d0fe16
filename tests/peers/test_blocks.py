"""Tiny random decoder layers of Mixtral, gpt-oss and Qwen3-Next, written with our ops, against transformers'."""

import numpy as np
import pytest

from fuelcpu import ops
from tests.harness import replayed

pytestmark = pytest.mark.peers

SIZES = {
    "vocab_size": 50, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 8, "num_experts_per_tok": 2,
}  # fmt: skip
BATCH, TOKENS = 2, 70


def observed(torch, model):
    """The first layer's weights, its input and its output, and the rotary tables."""
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.4)
    seen = []
    model.layers[0].register_forward_hook(lambda _, args, kwargs, y: seen.append((args, kwargs, y)), with_kwargs=True)
    with torch.no_grad():
        model.eval()(torch.randint(50, (BATCH, TOKENS)), use_cache=False)
    ((args, kwargs, y),) = seen
    weights = {name: x.numpy() for name, x in model.layers[0].state_dict().items()}
    return weights, args[0].numpy(), y.numpy(), [x[0].numpy() for x in kwargs["position_embeddings"]]


def assert_matches(layer, x, expected):
    for function in layer, replayed(layer):
        np.testing.assert_allclose(function(x), expected, rtol=0, atol=2e-5 * np.abs(expected).max())


def dense(w, name, x):
    return ops.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))


def attend(w, x, tables, **options):
    x = ops.rms_norm(x, w["input_layernorm.weight"], 1e-5)
    q, k, v = (dense(w, f"self_attn.{part}_proj", x).reshape(BATCH, TOKENS, -1, 8).swapaxes(1, 2) for part in "qkv")
    mixed = ops.attention(ops.rope(q, *tables), ops.rope(k, *tables), v, causal=True, **options)
    return dense(w, "self_attn.o_proj", mixed.swapaxes(1, 2).reshape(x.shape))


def swiglu_experts(w, x, **routing):
    ids, shares = ops.route(dense(w, "mlp.gate", x), 2, **routing)
    both = ops.grouped_linear(x, w["mlp.experts.gate_up_proj"], ids)
    hidden = ops.silu_mul(both[..., :24], both[..., 24:])
    return ops.sum(ops.mul(ops.grouped_linear(hidden, w["mlp.experts.down_proj"], ids), shares[..., None]), -2)


def test_mixtral(torch):
    from transformers import MixtralConfig, MixtralModel

    torch.manual_seed(0)
    w, x, expected, tables = observed(torch, MixtralModel(MixtralConfig(**SIZES, num_local_experts=5)))

    def layer(x):
        x = ops.add(x, attend(w, x, tables))
        return ops.add(x, swiglu_experts(w, ops.rms_norm(x, w["post_attention_layernorm.weight"], 1e-5)))

    assert_matches(layer, x, expected)


def test_gpt_oss(torch):
    from transformers import GptOssConfig, GptOssModel

    torch.manual_seed(0)
    config = GptOssConfig(**SIZES, num_local_experts=5, sliding_window=9, swiglu_limit=1.5, attn_implementation="eager")
    w, x, expected, tables = observed(torch, GptOssModel(config))
    tables = [np.tile(table, 8 // table.shape[1]) for table in tables]
    up, down = (
        (ops.pack(w[f"mlp.experts.{name}"].mT), w[f"mlp.experts.{name}_bias"]) for name in ("gate_up_proj", "down_proj")
    )

    def layer(x):
        x = ops.add(x, attend(w, x, tables, window=(8, None), sinks=w["self_attn.sinks"]))
        normal = ops.rms_norm(x, w["post_attention_layernorm.weight"], 1e-5)
        ids, shares = ops.route(dense(w, "mlp.router", normal), 2)
        both = ops.grouped_linear(normal, up[0], ids, up[1])
        gate, linear = ops.clamp(both[..., ::2], max=1.5), ops.clamp(both[..., 1::2], -1.5, 1.5)
        hidden = gate * ops.sigmoid(gate * 1.702) * (linear + 1)
        return x + ops.sum(ops.grouped_linear(hidden, down[0], ids, down[1]) * shares[..., None], -2)

    assert_matches(layer, x, expected)


def test_qwen3_next(torch):
    from transformers import Qwen3NextConfig, Qwen3NextModel

    torch.manual_seed(0)
    config = Qwen3NextConfig(
        **SIZES | {"num_hidden_layers": 2}, layer_types=["linear_attention", "full_attention"], num_experts=6,
        moe_intermediate_size=24, shared_expert_intermediate_size=16, linear_num_key_heads=2,
        linear_num_value_heads=4, linear_key_head_dim=8, linear_value_head_dim=12,
    )  # fmt: skip
    w, x, expected, _ = observed(torch, Qwen3NextModel(config))

    def heads(x, count):
        return x.reshape(BATCH, TOKENS, count, -1)

    def linear_attention(x):
        mixed, gates = (heads(dense(w, f"linear_attn.in_proj_{name}", x), 2) for name in ("qkvz", "ba"))
        qkv = ops.concat([mixed[..., a:b].reshape(BATCH, TOKENS, -1) for a, b in [(0, 8), (8, 16), (16, 40)]], -1)
        qkv = ops.causal_conv1d(qkv.mT, w["linear_attn.conv1d.weight"][:, 0], activation="silu").mT
        beta, steps = (part.reshape(BATCH, TOKENS, 4) for part in (gates[..., :2], gates[..., 2:]))
        g = ops.softplus(steps + w["linear_attn.dt_bias"]) * -np.exp(w["linear_attn.A_log"])
        q, k, v = heads(qkv[..., :16], 2), heads(qkv[..., 16:32], 2), heads(qkv[..., 32:], 4)
        out, _ = ops.gated_delta_rule(q, k, v, g, ops.sigmoid(beta), l2norm=True)
        out = ops.silu_mul(heads(mixed[..., 40:], 4), ops.rms_norm(out, w["linear_attn.norm.weight"]))
        return dense(w, "linear_attn.out_proj", out.reshape(BATCH, TOKENS, -1))

    def layer(x):
        x = x + linear_attention(ops.rms_norm(x, 1 + w["input_layernorm.weight"]))
        normal = ops.rms_norm(x, 1 + w["post_attention_layernorm.weight"])
        hidden = ops.silu_mul(*(dense(w, f"mlp.shared_expert.{name}_proj", normal) for name in ("gate", "up")))
        shared = dense(w, "mlp.shared_expert.down_proj", hidden) * ops.sigmoid(
            dense(w, "mlp.shared_expert_gate", normal)
        )
        return x + shared + swiglu_experts(w, normal, normalise=config.norm_topk_prob)

    assert_matches(layer, x, expected)


def test_deepseek_routing(torch):
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Config, DeepseekV3TopkRouter

    torch.manual_seed(0)
    router = DeepseekV3TopkRouter(DeepseekV3Config(hidden_size=16)).requires_grad_(False)
    router.weight.normal_(0, 0.3)
    bias = router.e_score_correction_bias.normal_(0, 0.1)
    logits, shares, ids = router(torch.randn(40, 16))
    got_ids, got = ops.route(logits, 8, "sigmoid", bias, groups=8, keep=4, scale=2.5)
    np.testing.assert_array_equal(np.sort(got_ids), ids.sort().values)
    np.testing.assert_allclose(np.take_along_axis(got, got_ids.argsort(), 1), shares.gather(1, ids.argsort()), 1e-6)


def test_sampling_draws_from_what_transformers_keeps(torch):
    import transformers

    torch.manual_seed(0)
    logits, uniform = 3 * torch.randn(200, 999, dtype=torch.float64), torch.rand(200, dtype=torch.float64)
    filters = [
        transformers.TemperatureLogitsWarper(1.3), transformers.TopKLogitsWarper(60),
        transformers.TopPLogitsWarper(0.9), transformers.MinPLogitsWarper(0.04),
    ]  # fmt: skip
    running = transformers.LogitsProcessorList(filters)(None, logits).softmax(1).cumsum(1)
    expected = (running <= uniform[:, None]).sum(1)
    np.testing.assert_array_equal(ops.sample(logits, uniform, 1.3, 60, 0.9, 0.04), expected)
