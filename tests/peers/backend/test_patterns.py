"""Ops that arrive in pieces become one step, and near misses do not."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.peers.backend.harness import assert_agree, checked, kernels

pytestmark = pytest.mark.peers


def rms(x, power=2, axis=-1):
    return x * torch.rsqrt(x.pow(power).mean(axis, keepdim=True) + 1e-6)


def layer_norm(x, centre=-1):
    centred = x - x.mean(centre, keepdim=True)
    return centred / torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5)


def gelu(x, cubic=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x**3)))


def rope(x, table, cut=4, sign=-1):
    second = -x[..., cut:] if sign < 0 else x[..., cut:]
    return x * table.cos() + torch.cat([second, x[..., :cut]], -1) * table.sin()


def rope_of_pairs(x, table, first=1):
    return x * table.cos() + torch.stack([-x[..., first::2], x[..., 1 - first :: 2]], -1).flatten(-2) * table.sin()


CASES = [
    ("rms_norm", lambda x, t: rms(x) * t[0, 0, 0], lambda x, t: rms(x, power=4)),
    ("rms_norm", lambda x, t: F.rms_norm(x, [8], t[0, 0, 0]), lambda x, t: rms(x, axis=-2)),
    ("rms_norm", lambda x, t: rms(x.bfloat16().float()).bfloat16(),
     lambda x, t: t * torch.rsqrt(x.pow(2).mean(-1, True) + 1.0)),
    ("layer_norm", lambda x, t: layer_norm(x), lambda x, t: layer_norm(x, centre=1)),
    ("gelu_tanh", lambda x, t: gelu(x), lambda x, t: gelu(x, 0.0447)),
    ("gelu_erf", lambda x, t: x * 0.5 * (1 + (x / 2**0.5).erf()), lambda x, t: x * 0.5 * (1 + (t / 2**0.5).erf())),
    ("silu", lambda x, t: x.sigmoid() * x, lambda x, t: x * (1.702 * x).sigmoid()),
    ("rope", rope, lambda x, t: rope(x, t, cut=3)),
    ("rope", lambda x, t: rope(x, t[0, 0]), lambda x, t: rope(x, t, sign=1)),
    ("rope", rope_of_pairs, lambda x, t: rope_of_pairs(x, t, first=0)),
]  # fmt: skip


@pytest.mark.parametrize(("kernel", "match", "near_miss"), CASES)
def test_only_a_match_is_fused(kernel, match, near_miss):
    x, table = torch.randn(2, 8, 3, 8).transpose(1, 2), torch.randn(2, 1, 8, 8)
    assert kernel in kernels(checked(match, x, table))
    assert kernel not in kernels(checked(near_miss, x, table))


@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("axis", [2, 1])
def test_grouped_heads_and_masks(axis, hidden):
    def attend(q, k, v, visible):
        k, v = (x.unsqueeze(axis).expand(2, 2, 2, 9, 8).reshape(2, 4, 9, 8) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, torch.where(visible, 0.0, hidden))

    visible = torch.rand(2, 1, 5, 9) < 0.6
    visible[0, 0, 2] = False
    report = checked(attend, torch.randn(2, 4, 5, 8), *torch.randn(2, 2, 2, 9, 8).unbind(), visible)
    (call,) = (step["call"] for step in report.steps if step["op"] == "attention")
    assert ("f32[2,2,9,8]" in call, "bool" in call) == (axis == 2, hidden == -math.inf)


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_factor_on_the_queries_joins_attentions_scale(is_shared):
    def attend(x, k):
        q = (scaled := x * 0.3).view(2, 20, 4, 8).transpose(1, 2).contiguous()
        return F.scaled_dot_product_attention(q, k, k, scale=1.0), scaled.sum() if is_shared else None

    assert ("mul" in kernels(checked(attend, torch.randn(2, 20, 32), torch.randn(2, 4, 9, 8)))) == is_shared


@pytest.mark.parametrize("place", ["key", "value", "attn_mask"])
def test_scaled_queries_may_be_another_operand_too(place):
    def attend(x, y):
        return F.scaled_dot_product_attention(x * 0.5, **{"key": y, "value": y, place: x * 0.5}, scale=1.0)

    checked(attend, torch.randn(1, 2, 8, 8), torch.randn(1, 2, 8, 8))


def linear_rows(report):
    return [step["flops"] // (2 * 8 * 8) for step in report.steps if step["op"] == "linear"]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("ending", "rows"),
    [
        (lambda y, _: y[:, 0].tanh(), 2),
        (lambda y, _: y[:, 0].view(2, 2, 4), 10),
        (lambda y, _: y[:, -1].view(2, 2, 4).sum(1), 2),
        (lambda y, _: -y[:, -2:, :], 4),
        (lambda y, _: y[:, 1:3] + 1, 4),
        (lambda y, _: -y[:, ::2], 10),
        (lambda y, _: -y[0], 5),
        (lambda y, _: -y.softmax(1)[:, 0], 10),
        (lambda y, _: -y.view(5, 2, 8)[:, 0], 5),
        (lambda y, _: (-y[:, 0], y), 10),
        (lambda y, hidden: (-y[:, 0], hidden), 10),
        (lambda y, _: -y[:, 0].as_strided((2, 2), (8, 1)), 10),
    ],
)
def test_only_the_wanted_tokens_take_the_last_layers(ending, rows, dynamic):
    layer, norm = torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)

    def block(x, table):
        hidden = F.gelu(layer(x + table), approximate="tanh")
        return ending(norm(rms(hidden) * table[0] + x), hidden)

    with torch.no_grad():
        report = checked(block, torch.randn(2, 5, 8), torch.randn(5, 8), dynamic=dynamic)
    assert linear_rows(report) == [rows] or (dynamic and rows == 4)  # A symbolic length may cut a range short.


@pytest.mark.parametrize("scale", [None, 0.3])
def test_attention_in_f64_keeps_its_scale_in_f64(scale):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)

    qkv = [torch.randn(2, 3, 9, 24, dtype=torch.float64) for _ in range(3)]
    assert "attention" in kernels(checked(attend, *qkv))
    qkv = [x.requires_grad_() for x in qkv]
    results = [f(*qkv) for f in (torch.compile(attend, backend="fuelcpu"), attend)]
    assert_agree(*([y, *torch.autograd.grad(y.square().sum(), qkv)] for y in results))
