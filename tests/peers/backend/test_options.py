"""`freeze`, `precision` and `explain`."""

import copy
import gc

import pytest
import torch
from torch import nn

import fuelcpu
from fuelcpu._compiler import packing, weights
from fuelcpu._core.runtime import int16_pays, rounding_pays
from tests.peers.backend.harness import assert_agree, checked, kernels, llama, reported, text

pytestmark = pytest.mark.peers

SIXTEEN_BITS = "int16" if int16_pays() and not rounding_pays() else "bfloat16"
FROZEN = {"freeze": True}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def packs(monkeypatch):
    """The format of each weight that has been packed."""
    formats, pack = [], packing.packed

    def noted(*given):
        formats.append((weight := pack(*given)).format or weight.dtype.name)
        return weight

    monkeypatch.setattr(packing, "packed", noted)
    return formats


def network():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(64, 20)
    layers[1].running_var.uniform_(0.5, 2), layers[1].running_mean.normal_(), layers[1].weight.normal_()
    return nn.Sequential(*layers).eval()


def update_statistics(model):
    model[1].train()(torch.randn(4, 16, 2, 2) + 3)
    model.eval()


CHANGES = [
    lambda model: model[4].weight.mul_(2),
    lambda model: model.load_state_dict(network().state_dict()),
    lambda model: setattr(model[0], "weight", nn.Parameter(model[0].weight.data.mul_(-1))),
    lambda model: setattr(model[4].weight, "data", torch.randn(20, 64)),
    lambda model: model[4].bias.data.add_(1),
    update_statistics,
    lambda model: torch.utils.swap_tensors(model[4].weight, nn.Parameter(torch.randn(20, 64))),
    torch.compile(lambda model: model[4].weight.add_(1), backend="fuelcpu"),
]


@pytest.mark.parametrize("options", [None, FROZEN])
def test_changes_to_weights_are_seen(options):
    model, x = network(), torch.randn(2, 3, 4, 4)
    ours = torch.compile(model, backend="fuelcpu", options=options)
    for change in [lambda _: None, *CHANGES, lambda model: model[0].weight.data.mul_(3)]:
        change(model)
        assert_agree(ours(x), model(x))


def test_freezing_folds_batch_norm_and_merges_products():
    assert kernels(checked(network(), torch.randn(2, 3, 4, 4), options=FROZEN)) == ["conv2d", "linear"]
    model, tokens = llama().eval(), text()["input_ids"]
    counts = [kernels(checked(lambda x: model(x).logits, tokens, options=o)).count("linear") for o in (None, FROZEN)]
    assert counts == [15, 9]


def test_packed_copies_are_shared_by_shapes_and_die_with_their_model(packs):
    gc.collect()
    before, models = len(weights._store), [network(), network()]
    for batch in (1, 2, 3, 2):
        for at in (0, 1):
            checked(models[at], torch.randn(batch, 3, 4, 4), options=FROZEN)
    assert len(packs) == 4
    models.clear()
    gc.collect()
    assert len(weights._store) == before


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        checked(model := network(), x := torch.randn(2, 3, 4, 4), options=FROZEN)
        CHANGES[-1](model)
        checked(model, x, options=FROZEN)


def test_weights_that_train_are_not_frozen(packs):
    model = nn.Linear(256, 32)
    with torch.enable_grad(), pytest.warns(UserWarning, match="gradients"):
        checked(model, torch.randn(4, 256), options={"precision": "q4_0"})
    assert not packs


@pytest.mark.parametrize(
    ("precision", "formats", "error"),
    [
        ("int16", ["int16" if int16_pays() else "float32"] * 3, 3e-4),
        ("bf16", [SIXTEEN_BITS] * 3, 1e-2),
        ("int8", ["q8_0", "q8_0", SIXTEEN_BITS], 3e-2),
        ("Q4_K", ["q4_k", "q4_0", SIXTEEN_BITS], 0.2),
        ("nf4", ["nf4", "q4_0", SIXTEEN_BITS], 0.2),
    ],
)
def test_a_layer_that_does_not_suit_a_format_takes_a_wider_one(packs, precision, formats, error):
    model, x = nn.Sequential(nn.Linear(256, 96), nn.Linear(96, 50), nn.Linear(50, 64)), torch.randn(8, 256)
    before = copy.deepcopy(model.state_dict())
    got, wanted = torch.compile(model, backend="fuelcpu", options={"precision": precision})(x), model(x)
    assert 1e-5 * int16_pays() <= (got - wanted).norm() / wanted.norm() < error
    assert (packs, got.dtype) == (formats, torch.float32)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": True}, "freeze.*precision"),
        ({"precision": "int4"}, "bf16.*q4_k.*int8"),
        ({"freeze": "no"}, "freeze is"),
    ],
)
def test_a_bad_option_lists_the_good_ones(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(torch.nn.ReLU(), backend="fuelcpu", options=options)(torch.ones(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_survives_outliers(dtype, packs):
    model, x = nn.Linear(384, 700).to(dtype), torch.randn(32, 384, dtype=dtype)
    x[:, [3, 200]] *= 50
    model.weight[:, [3, 200]] /= 50
    got, wanted = torch.compile(model, backend="fuelcpu", options={"precision": "int8"})(x), model(x)
    plain = fuelcpu.to_torch(fuelcpu.ops.linear(x, fuelcpu.ops.quantize(model.weight, "int8"), model.bias))
    assert (got - wanted).norm() < 0.02 * wanted.norm() < (plain - wanted).norm() / 4
    assert packs == ["int8"]


def test_tiny_weights_do_not_suit_blocks(packs):
    layer, x = nn.Linear(128, 64, bias=False), torch.randn(4, 128)
    layer.weight *= 1e-6
    got = torch.compile(layer, backend="fuelcpu", options={"precision": "q4_0"})(x)
    assert (got - layer(x)).norm() < 0.01 * got.norm()
    assert packs == [SIXTEEN_BITS]


def test_int8_keeps_the_first_and_last_layers_of_a_deep_model_wide(packs):
    model = nn.Sequential(*[layer for _ in range(8) for layer in (nn.Linear(128, 128), nn.Tanh())][:-1])
    got = torch.compile(model, backend="fuelcpu", options={"precision": "int8"})(x := torch.randn(4, 128))
    assert (got - model(x)).norm() < 0.02 * got.norm()
    assert packs == [SIXTEEN_BITS, *["int8"] * 6, SIXTEEN_BITS]


class Bottleneck(nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.stem, self.shortcut = nn.Conv2d(3, 128, 3), nn.Conv2d(128, 136, 1, stride)
        self.path = nn.Sequential(
            nn.Conv2d(128, 128, 1), nn.ReLU(), nn.Conv2d(128, 24, 3, stride, 1), nn.ReLU(), nn.Conv2d(24, 136, 1)
        )

    def forward(self, x):
        x = self.stem(x).relu()
        return (self.path(x) + self.shortcut(x)).relu()


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pointwise_convolutions_become_layers_that_take_the_shortcut(stride, layout, packs):
    model, x = Bottleneck(stride), torch.randn(2, 3, 9, 12).to(memory_format=layout)
    checked(model, x, options=FROZEN)
    steps = kernels(checked(pooled := lambda x: model(x).mean((2, 3)), x, options=FROZEN))
    assert (steps.count("linear"), "add" in steps, "relu" in steps) == (3, False, False)
    packs.clear()
    got = torch.compile(pooled, backend="fuelcpu", options={"precision": "int8"})(x)
    assert (got - pooled(x)).norm() < 0.02 * got.norm()
    assert packs.count("int8") == 2


@pytest.mark.parametrize("ceil", [False, True])
def test_images_stay_channels_last_through_a_max_pool(ceil):
    unit = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.MaxPool2d(3, 2, ceil_mode=ceil), nn.Conv2d(32, 32, 1))
    report = checked(lambda x: unit(x).mean((2, 3)), torch.randn(2, 3, 12, 15), options=FROZEN)
    assert kernels(report) == ["conv2d", "max_pool2d", "linear", "mean"] or ceil


@pytest.mark.parametrize("precision", ["int16", "bf16", "int8"])
def test_what_else_a_precision_narrows(precision):
    """Convolutions and attention, where the CPU gains from it."""

    def error(function, x):
        got, wanted = torch.compile(function, backend="fuelcpu", options={"precision": precision})(x), function(x)
        return (got - wanted).norm() / wanted.norm()

    x, attention = torch.randn(1, 32, 50, 16), nn.functional.scaled_dot_product_attention
    in_bf16 = precision != "int16" and rounding_pays()
    least, most = (1e-3, 1e-2) if in_bf16 else (1e-5, 2e-4) if int16_pays() else (0, 1e-5)
    for function in [
        nn.Conv2d(32, 64, 3),
        nn.Sequential(nn.Flatten(2), nn.Conv1d(32, 64, 5)),
        lambda x: attention(x, x / 4, x),
    ]:
        assert least <= error(function, x) < most


def test_mode_is_ignored():
    checked(lambda x: x + 1, torch.ones(3), mode="max-autotune")


def test_explain_names_breaks_fusions_and_what_is_left(tmp_path):
    layer, calls = nn.Linear(8, 8), torch.zeros(())

    def function(x, *, scale):
        x = layer(x).relu()
        torch._dynamo.graph_break()
        calls.add_(1)
        return x.cumprod(0) * scale

    report = fuelcpu.torch.explain(function, torch.randn(4, 8), scale=2, options=FROZEN)
    report.save(tmp_path / "report.html")
    for shown in (str(report), (tmp_path / "report.html").read_text()):
        assert all(words in shown for words in ("graph_break", "linear + relu", "aten.cumprod", "no kernel for it"))
    assert (len(report.graphs), calls) == (2, 1)
    assert all(step["seconds"] > 0 for step in report.steps)
    assert "no graph" in str(fuelcpu.torch.explain(lambda: 3))
    assert not reported(lambda: function(torch.randn(4, 8), scale=2))[1].graphs
