"""What keeps a model out of eager PyTorch, or says that it is there: `strict`, `explain`, profiles and the cache."""

import os
import re
import subprocess
import sys
import time

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.utils import counters

from fuelcpu import FuelError
from fuelcpu.torch import explain, optimize
from tests.peers.backend.harness import assert_agree, checked, kernels, reported

pytestmark = pytest.mark.peers


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=60, **sizes)).eval()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(8, 16, batch_first=True), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.gru(x)[0])


def test_strict_names_what_would_be_left():
    def strictly(function):
        return torch.compile(function, backend="fuelcpu", options={"strict": True})(torch.ones(3))

    assert strictly(lambda x: x * 2).tolist() == [2, 2, 2]
    with pytest.raises(FuelError, match=r"aten\.cumprod, because we have no kernel"):
        strictly(lambda x: x.cumprod(0))
    with pytest.raises(IndexError):
        strictly(lambda x: x[x.long() * 5])


def test_explain_spends_nobodys_limit():
    def function(x, count):
        return x * len(count)

    with torch._dynamo.config.patch(accumulated_recompile_limit=9):
        for count in range(12):
            assert explain(function, torch.ones(3), "x" * count).graphs
        checked(function, torch.ones(3), "yy")


@torch.no_grad()
def test_explain_says_why_a_recurrent_layer_is_not_captured_and_how_it_can_be():
    model, x = Tagger().eval(), torch.randn(2, 5, 8)
    report = explain(model, x)
    assert any(part == "gru (GRU)" and "recurrent" in why for part, why in report.not_captured)
    assert "gru (GRU)" in str(report)
    with torch._dynamo.config.patch(allow_rnn=True):
        torch.compiler.reset()
        assert "gru" in kernels(checked(model, x, options={"freeze": True}))


def test_explain_finds_an_encoder_that_generate_leaves_out():
    model, given = t5(), {"input_ids": torch.randint(60, (1, 7)), "max_new_tokens": 2, "min_new_tokens": 2}
    whole = explain(model.generate, **given)
    assert len(whole.graphs) == 3
    assert {part for part, _ in whole.not_captured} == {"the caller"}
    assert "forward" not in vars(model)
    model.compile(backend="fuelcpu")
    model.generate(**given)
    traced = counters["stats"]["unique_graphs"]
    left = explain(model.generate, **given).not_captured
    assert any(part.startswith("encoder.block.0") and "nothing compiled" in why for part, why in left)
    assert counters["stats"]["unique_graphs"] == traced


@pytest.mark.parametrize("trace", [False, True])
def test_the_profiler_shows_our_steps(trace):
    model, x = (
        optimize(nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 4)), trace=trace),
        torch.randn(3, 16),
    )
    wanted = model(x)
    with torch.profiler.profile() as profile:
        assert torch.equal(model(x), wanted)
    ours = [event.name for event in profile.events() if event.name.startswith("fuelcpu::")]
    assert ours == ["fuelcpu::linear", *["fuelcpu::layer_norm"] * trace, "fuelcpu::linear"]


@pytest.mark.parametrize("trains", [False, True])
def test_a_graph_comes_back_from_the_cache_with_its_own_options(trains):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64)).requires_grad_(trains)

    def run(rows, **options):
        torch.compiler.reset()
        x, before = torch.randn(rows, 64, requires_grad=trains), counters["aot_autograd"]["autograd_cache_hit"]
        got, wanted = torch.compile(model, backend="fuelcpu", dynamic=True, options=options)(x), model(x)
        if trains:
            assert_agree(*(torch.autograd.grad(y.square().sum(), x) for y in (got, wanted)))
        return counters["aot_autograd"]["autograd_cache_hit"] - before, ((got - wanted).norm() / wanted.norm()).item()

    with torch.compiler.config.patch(cache_key_tag=str(time.time_ns())):
        results = [run(5), run(9), *([] if trains else [run(5, precision="q4_0"), run(7, precision="q4_0"), run(3)])]
    assert [(hits, error > 1e-5) for hits, error in results] == [
        (0, False),
        (1, False),
        (0, True),
        (1, True),
        (1, False),
    ][: len(results)]


def scaled_product(x, w):
    return (x @ w).relu() * 2


def test_aot_compile_saves_a_function_that_needs_no_compiler(tmp_path):
    given = torch.randn(3, 8), torch.randn(8, 5)
    compiled = torch.compile(scaled_product, backend="fuelcpu", fullgraph=True).aot_compile((given, {}))
    compiled.save_compiled_function(tmp_path / "function")
    with (tmp_path / "function").open("rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    got, report = reported(lambda: loaded(*given))
    assert_agree(got, scaled_product(*given))
    assert kernels(report)
    script = "import torch; print(torch.compile(torch.sin, backend='fuelcpu')(torch.zeros(1)).item())"
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PATH": "", "CXX": "none"}, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("0.0\n", "")


@pytest.mark.parametrize(
    "update",
    [
        lambda cache, new, at: cache[:, :, 5:6].copy_(new),
        lambda cache, new, at: cache[1].index_copy_(1, at, new[0]),
        lambda cache, new, at: cache.scatter_(2, at.expand(2, 4, 1, 8), new),
        lambda cache, new, at: (cache[0, :, 5:6].copy_(new[0]), cache[1, :, 7:8].copy_(new[1]))[0],
        lambda cache, new, at: cache[torch.arange(2), :, at],
        lambda cache, new, at: cache.__setitem__((torch.arange(2), slice(None), at), new[:, :, 0]) or new,
    ],
)
def test_a_cache_is_not_copied(update):
    cache, new, at = torch.randn(2, 4, 2000, 8), torch.randn(2, 4, 1, 8), torch.tensor([9])
    wanted = cache.clone()
    compiled = torch.compile(lambda *given: update(*given) + 1, backend="fuelcpu")
    got, report = reported(lambda: compiled(cache, new, at))
    assert_agree((got, cache), (update(wanted, new, at) + 1, wanted))
    assert not [
        step
        for step in report.steps
        if re.search(r"(source|x):f32\[[\d,]*2000", step["call"]) and "index" not in step["op"]
    ]
    assert not report.left_to_pytorch


def test_a_cache_that_is_read_while_it_changes_keeps_its_old_values():
    def update(cache, at):
        cache[0] = cache[1].index_copy(0, at, cache[0, :1])
        old = cache[1] * 1
        cache[1, 2:4] = cache[0, 1:3]
        return old + cache[1]

    cache, at = torch.randn(2, 6, 3), torch.tensor([2])
    wanted = cache.clone()
    assert_agree((torch.compile(update, backend="fuelcpu")(cache, at), cache), (update(wanted, at), wanted))


def test_long_chains_compile():
    def function(x):
        for _ in range(200):
            x = x.t().unsqueeze(0)[0]
        return x * 2

    checked(function, torch.randn(3, 4))


def test_bags_train_on_our_kernels():
    bag, indices, offsets = nn.EmbeddingBag(20, 9, mode="max"), torch.randint(20, (11,)), torch.tensor([0, 3, 3, 8])
    compiled = torch.compile(bag, backend="fuelcpu")
    got, report = reported(lambda: torch.autograd.grad(compiled(indices, offsets).square().sum(), bag.weight))
    assert_agree(got, torch.autograd.grad(bag(indices, offsets).square().sum(), bag.weight))
    assert not report.left_to_pytorch


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_resize_is_one_step(mode, layout):
    def function(x):
        doubled = nn.functional.interpolate(x, scale_factor=2, mode=mode)
        return doubled, nn.functional.interpolate(
            x, (x.shape[2] + 4, 5), mode=mode, align_corners=mode != "nearest" or None
        )

    for side in (6, 9):
        report = checked(function, torch.randn(2, 3, side, 7).to(memory_format=layout))
        assert kernels(report).count("resize") == 2


def test_a_resize_to_the_size_of_another_image():
    def function(x, other):
        return nn.functional.interpolate(x, other.shape[2:], mode="bilinear") + other

    assert "resize" in kernels(checked(function, torch.randn(2, 3, 4, 5), torch.randn(2, 3, 7, 9), dynamic=True))
