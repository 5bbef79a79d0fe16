"""What `precision` narrows, and what it leaves."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.peers.backend.harness import assert_agree, checked, kernels, reported

pytestmark = pytest.mark.peers


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


class Model(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args):
        return self.function(self, *args)


def narrowed(model, precision):
    return torch.compile(model, backend="fuelcpu", options={"precision": precision})


def error(got, wanted, axis=None):
    return (got.double() - wanted).norm(dim=axis) / wanted.double().norm(dim=axis)


@pytest.mark.parametrize("kind", [nn.Buffer, nn.Parameter])
@pytest.mark.parametrize("inputs", [1, 64])
def test_frequencies_stay_exact(kind, inputs):
    model = Model(lambda self, x: (x @ self.speeds * 2).cos(), speeds=kind(torch.rand(inputs, 16)))
    x = torch.arange(2048.0)[:, None] * torch.eye(inputs)[0]
    assert (narrowed(model, "bf16")(x) - model(x)).abs().max() < 1e-3


@pytest.mark.parametrize("precision", ["bf16", "q4_0"])
def test_a_buffer_stays_exact_beside_a_layer_that_is_narrowed(precision):
    def function(self, x, image):
        return x @ self.basis, F.conv2d(image, self.blur), self.layer(x)

    buffers = {"basis": nn.Buffer(torch.randn(256, 128)), "blur": nn.Buffer(torch.randn(32, 32, 3, 3))}
    model, args = Model(function, layer=nn.Linear(256, 128), **buffers), (torch.randn(9, 256), torch.randn(1, 32, 9, 9))
    got, wanted = narrowed(model, precision)(*args), model(*args)
    assert_agree(got[:2], wanted[:2])
    assert 1e-5 < error(got[2], wanted[2]) < 0.1


def test_a_layer_of_a_few_coordinates_stays_exact():
    checked(nn.Linear(3, 64), torch.randn(5, 3) + 1000, options={"precision": "bf16"})


CHOICES = [
    lambda scores: scores.softmax(-1).topk(2).indices.sort().values,
    lambda scores: (scores.sigmoid() + 1).argmax(-1, keepdim=True),
    lambda scores: scores.max(-1, keepdim=True).indices,
    lambda scores: scores.argsort(-1)[:, :1],
]


@pytest.mark.parametrize("choose", CHOICES)
def test_a_router_keeps_its_choices_beside_a_layer_that_is_quantised(choose):
    def function(self, x):
        return choose(self.router(x)), self.shared(x)

    model, x = Model(function, router=nn.Linear(256, 64), shared=nn.Linear(256, 128)), torch.randn(1000, 256)
    got, wanted = narrowed(model, "q4_0")(x), model(x)
    assert (got[0] != wanted[0]).any(1).float().mean() < 0.03
    assert 0.02 < error(got[1], wanted[1]) < 0.1


def test_layers_before_a_router_are_still_quantised():
    def function(self, x):
        return (hidden := self.layer(x)), self.router(hidden).topk(2).indices

    model, x = Model(function, layer=nn.Linear(256, 256), router=nn.Linear(256, 8)), torch.randn(9, 256)
    assert 0.02 < error(narrowed(model, "q4_0")(x)[0], model(x)[0]) < 0.1


def siblings(outputs):
    layers = {name: nn.Linear(256, outputs, bias=False) for name in ("first", "second")}
    return Model(lambda self, x: (self.first(x).relu(), self.second(x)), **layers)


@pytest.mark.parametrize("precision", ["q8_0", "q4_k", "f8e4m3"])
def test_tiny_weights_that_share_an_input_with_an_ordinary_layer(precision):
    model, x = siblings(64), torch.randn(9, 256)
    model.second.weight.mul_(1e-6)
    assert error(narrowed(model, precision)(x)[1], model(x)[1]) < 0.005


def test_small_layers_get_the_same_format_together_as_alone():
    model, x = siblings(64), torch.randn(9, 256)
    assert torch.equal(narrowed(model, "int8")(x)[1], narrowed(model.second, "int8")(x))
    assert kernels(checked(model, x, options={"freeze": True})).count("linear") == 1


@pytest.mark.parametrize(
    "precision", ["q4_0", "q5_1", "q8_0", "q4_k", "q6_k", "iq4_xs", "mxfp4", "nf4", "f8e4m3", "int8"]
)
def test_no_row_or_block_is_lost_to_a_scale_that_underflows(precision):
    ordinary, x = nn.Linear(512, 128, bias=False), torch.randn(256, 512)
    layer = copy.deepcopy(ordinary)
    ours = narrowed(layer, precision)
    usual = error(ours(x), layer(x), 0).max()
    assert usual > 0.004
    for factor in (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 1e-6, 1e-20):
        layer.weight[77] = ordinary.weight[77] * factor
        assert error(ours(x), layer(x), 0).max() < 1.5 * usual, factor
    if precision not in ("f8e4m3", "int8"):  # These have no blocks.
        layer.weight[77, :256], x[:, :256] = 1, 0
        assert error(ours(x), layer(x), 0).max() < 1.5 * usual


def test_a_row_of_zeros_does_not_widen_a_layer():
    layer, x = nn.Linear(256, 64), torch.randn(9, 256)
    layer.weight[5] = 0
    assert 0.02 < error(narrowed(layer, "q4_0")(x), layer(x)) < 0.1


def test_one_warning_says_why_a_new_thread_gets_no_precision():
    layer = nn.Linear(256, 64).eval()
    ours, batches = narrowed(layer, "q4_0"), [torch.randn(rows, 256) for rows in (1, 2, 3)]
    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(1) as pool:
        warnings.simplefilter("always")
        assert error(ours(batches[1]), layer(batches[1])) > 0.02
        assert not [x for x in caught if "precision" in str(x.message)]
        assert_agree([*pool.map(ours, batches)], [*map(layer, batches)])
    (warning,) = (x for x in caught if "precision" in str(x.message))
    assert "no_grad" in str(warning.message)


@pytest.mark.parametrize(("precision", "most"), [("int16", 1e-3), ("int8", 4e-2)])
@pytest.mark.parametrize("rows", [1, 5, 150])
@pytest.mark.parametrize("is_one_layer", [False, True])
def test_a_gate_is_applied_by_its_layer(precision, most, rows, is_one_layer):
    def function(self, x):
        value, gate = self.both(x).chunk(2, -1) if is_one_layer else (self.up(x), self.gate(x))
        return F.silu(gate) * value

    model = Model(function, both=nn.Linear(128, 416), up=nn.Linear(128, 208), gate=nn.Linear(128, 208, bias=False))
    x = torch.randn(2, rows, 128)
    got, report = reported(lambda: narrowed(model, precision)(x))
    assert kernels(report) == ["gated_linear"]
    assert 1e-6 < error(got, model(x)) < most


def test_a_gated_layer_whose_weights_are_not_finite_stays_exact():
    model = Model(lambda self, x: F.silu(self.gate(x)) * self.up(x), up=nn.Linear(128, 128), gate=nn.Linear(128, 128))
    model.up.weight[3, 3], x = torch.inf, torch.randn(7, 128)
    assert_agree(narrowed(model, "int16")(x), model(x))


def test_a_gate_that_is_read_twice_is_kept():
    def function(self, x):
        return F.silu(gate := self.gate(x)) * self.up(x), gate * 2

    model, x = Model(function, up=nn.Linear(128, 128), gate=nn.Linear(128, 128)), torch.randn(7, 128)
    assert all(error(*pair) < 1e-3 for pair in zip(narrowed(model, "int16")(x), model(x), strict=True))


def test_a_deep_models_first_convolution_stays_exact():
    def function(self, x):
        return (first := self.stem(x)), self.rest(first)

    model = Model(function, stem=nn.Conv2d(32, 32, 3), rest=nn.Sequential(*(nn.Conv2d(32, 32, 3) for _ in range(7))))
    got, wanted = narrowed(model, "int16")(x := torch.randn(1, 32, 20, 20)), model(x)
    assert error(got[0], wanted[0]) < 2e-6 < error(got[1], wanted[1]) < 1e-3
