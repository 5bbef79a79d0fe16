"""The checker on tests/peers/corpus.py, and on functions written in PyTorch. `pytest -s` prints the rates."""

import itertools
from collections import Counter

import numpy as np
import pytest

from fuelcpu import FuelError, check, ops


def tally(cases, libraries, seed):
    from fuelcpu.check._functions.reading import read
    from fuelcpu.check._functions.trial import judge_function
    from tests.peers import corpus

    counts, surprises = Counter(), []
    for name, kind, dtype in cases:
        subject = corpus.SUBJECTS[name]
        tensors, side = corpus.operands(subject, kind, dtype, seed), "ops" if subject.op else "functions"
        profile = check.Profile(*[dtype != "f32"] * 3)
        function = subject.op or read(lambda *x, subject=subject: subject.function(corpus.TORCH, *x), tensors)
        for label, is_right, results in corpus.outputs(subject, tensors, dtype, libraries):
            if subject.op:
                report = check.compare(subject.op, tuple(results), *tensors, **subject.options, profile=profile)
            else:
                report = judge_function(function, results, profile, explains=False)
            counts[side, "right" if is_right else "wrong", report.verdict] += 1
            counts[
                side, "right" if is_right else "wrong", corpus.accepted_by_assert_close(subject, tensors, results)
            ] += 1
            if report.verdict != ("pass" if is_right else "fail"):
                surprises.append(
                    f"{name}, {kind}, {dtype}, {label}: {report.verdict} {report.output} {report.findings}"
                )
    print(*sorted(counts.items(), key=str), *surprises, sep="\n")
    for side in {key[0] for key in counts}:
        assert counts[side, "right", "fail"] == counts[side, "wrong", "pass"] == 0
        decided = counts[side, "right", "pass"] + counts[side, "wrong", "fail"]
        assert counts[side, "right", "inconclusive"] + counts[side, "wrong", "inconclusive"] < 0.03 * decided


@pytest.mark.peers
def test_each_subject_once():
    from tests.peers import corpus

    cases = zip(corpus.SUBJECTS, itertools.cycle(corpus.DATA), itertools.cycle(corpus.ALL.split()), strict=False)
    tally(cases, ["PyTorch with oneDNN", "PyTorch in f32", "ONNX Runtime"], 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
def test_the_whole_corpus(dtype, request):
    from tests.peers import corpus

    cases = itertools.product(corpus.SUBJECTS, corpus.DATA, [dtype])
    tally(cases, corpus.LIBRARIES, request.config.getoption("fuzz_seed"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", ["f32", "q4_0", "q8_0", "q4_k", "q6_k", "iq4_nl"])
def test_ggmls_products(format):
    import ggml_peer

    from tests.peers import corpus

    rng = np.random.default_rng(0)
    for draw, k in itertools.product(corpus.DATA.values(), (256, 8192)):
        x, w = np.float32(draw(rng, (9, k))), rng.standard_normal((64, k), np.float32)
        w = w if format == "f32" else ops.quantize(w, format)
        data = w if format == "f32" else w.data
        call = next(filter(None, (ggml_peer._product(x, data, format, kind) for kind in ggml_peer._buffer_types())))
        got = call().copy()
        assert check.assert_matches("linear", got, x, w)
        assert check.compare("linear", got * np.float32(1.2), x, w).verdict == "fail"


@pytest.mark.peers
def test_a_module_and_its_fault(torch):
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, activation="gelu", batch_first=True).eval()
    x = torch.randn(2, 10, 32)
    with torch.no_grad():
        assert check.assert_function(layer, (x,), layer(x))
    layer.activation, right = torch.nn.functional.silu, layer.activation
    got, layer.activation = layer(x), right
    assert check.function(layer, (x,), got).cause.startswith("gelu_erf")


@pytest.mark.peers
def test_pytorchs_writes_gradients_and_tables(torch):
    def step(x, cache, w):
        angles = torch.arange(len(x))[:, None] * 1e4 ** -(torch.arange(8) / 8)
        cache[2:5] = (x * angles.cos())[:3].tanh_()
        w = w.detach().requires_grad_()
        return {"y": (y := torch.nn.functional.silu(x @ w)), "dw": torch.autograd.grad(y.sum(), w)[0]}

    x, cache, w = torch.randn(300, 8), torch.zeros(6, 8), torch.randn(8, 4)
    results = step(x, written := cache.clone(), w)
    assert check.assert_function(step, (x, cache, w), (results, written))
    assert check.function(step, (x, cache, w), (results, cache)).output == 2
    assert not cache.any()
    with pytest.raises(FuelError, match=r"aten\.cumprod has no place among our ops"):
        check.function(lambda x: x.cumprod(0), (x,), x)


@pytest.mark.peers
def test_explore_gives_tensors_to_a_pytorch_function(torch):
    def norm(x, w, eps=1e-6):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * w

    assert check.explore(norm, norm, "bf16", shapes="mn n", trials=3)
    assert not check.explore(norm, lambda x, w: norm(x, w, 1e-4), shapes=[(2, 8), (8,)])


@pytest.mark.peers
def test_ties_norms_and_epilogues_in_pytorch(torch):
    from torch import nn

    def routed(x):
        weights, experts = x.round().topk(2)
        return (x.gather(1, experts) * weights).sum(1), experts

    def norm_gradient(x):
        return torch.autograd.grad(nn.functional.layer_norm(x, (8,)).sin().sum(), x)

    torch.manual_seed(0)
    x, unit = torch.randn(64, 8), nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    for fn, given in [
        (routed, x),
        (norm_gradient, x.clone().requires_grad_()),
        (lambda x: (x.tanh() * 100).to(torch.float8_e4m3fn), x),
        (torch.expm1, torch.tensor([12.0, 1.0]).half()),
        (unit, x.view(4, 2, 8, 8)),
        (lambda x: unit.eval()(x), x.view(4, 2, 8, 8)),
    ]:
        assert check.assert_function(fn, (given,), fn(given))
    assert check.function(lambda x: routed(x)[0], (x,), routed(x)[0]).verdict != "fail"
    assert check.function(routed, (x,), (routed(x)[0], x.topk(2, largest=False)[1])).verdict == "fail"
