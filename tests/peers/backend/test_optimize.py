"""`optimize`, against the same model in eager PyTorch."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from fuelcpu import FuelError
from fuelcpu.torch import explain, optimize
from tests.peers.backend.harness import assert_agree, bert, kernels, llama, resnet, text

pytestmark = pytest.mark.peers

PRODUCTS = {
    f"aten.{op}" for op in ("mm", "addmm", "bmm", "matmul", "linear", "convolution", "_grouped_mm", "embedding")
}
either_way = pytest.mark.parametrize("trace", [False, True])


def products_left(report):
    outside = {op for ops in report.not_captured.values() for op in ops}
    return {op for op in outside | {op for op, _ in report.left_to_pytorch} if op in PRODUCTS or "graph" in op}


def error(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=100, n_embd=64, n_layer=1, n_head=2))


def experts(implementation):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 8}
    config = transformers.MixtralConfig(vocab_size=100, experts_implementation=implementation, **sizes)
    return transformers.MixtralForCausalLM(config)


def layers(width=256, depth=2):
    return nn.Sequential(*(part for _ in range(depth) for part in (nn.Linear(width, width), nn.GELU())))


@either_way
@pytest.mark.parametrize(
    ("make", "inputs", "kernel"),
    [
        (llama, text, "linear"),
        (bert, text, "index_select"),
        (gpt2, text, "linear"),
        (lambda: experts("grouped_mm"), text, "grouped_linear"),
        (resnet, lambda: {"pixel_values": torch.randn(2, 3, 40, 40)}, "conv"),
    ],
)
def test_models(make, inputs, kernel, trace):
    model, given = make().eval(), inputs()
    wanted = model(**given).logits
    assert optimize(model, trace=trace) is model
    assert_agree(model(**given).logits, wanted)
    report = explain(model, **given)
    assert any(kernel in name for name in kernels(report))
    if trace:
        assert not products_left(report), report
        assert len(report.graphs) == 1


def test_experts_that_are_taken_one_by_one():
    model, given = experts("eager").eval(), text()
    wanted = model(**given).logits
    report = explain(optimize(model, trace=False), **given)
    assert not any("Experts" in part and {*ops} & PRODUCTS for (part, _), ops in report.not_captured.items())
    assert_agree(model(**given).logits, wanted)


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.signal, self.volume, self.bag = nn.Conv1d(8, 16, 9), nn.Conv3d(4, 16, 3), nn.EmbeddingBag(50, 24)
        self.attention = nn.MultiheadAttention(32, 4, batch_first=True)
        self.layer = nn.Linear(32, 32)

    def forward(self, signal, volume, indices, x, memory):
        odd = self.layer.weight[2:5].sum() * (x @ self.layer.weight.T) / self.layer.weight.shape[0]
        return self.signal(signal), self.volume(volume), self.bag(indices), self.attention(x, memory, memory)[0], odd


@either_way
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_other_layers_in_every_grad_mode(trace, mode):
    model, shapes = Several().eval(), [(2, 8, 30), (1, 4, 5, 6, 7), (2, 5, 32), (2, 7, 32)]
    given = [*map(torch.randn, shapes)]
    given.insert(2, torch.randint(50, (3, 4)))
    wanted = model(*given)
    with mode():
        optimize(model, trace=trace)
        assert_agree(model(*given), wanted)
        report = explain(model, *given)
    assert products_left(report) <= {"aten.bmm"}, report


@either_way
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(
    "settings", [{}, {"num_layers": 2, "bidirectional": True, "batch_first": True}, {"bias": False}]
)
def test_recurrent_layers(kind, settings, trace):
    plain = kind(20, 24, **settings).eval()
    model = optimize(copy.deepcopy(plain), trace=trace)
    for length in (5, 9):
        assert_agree(model(x := torch.randn(length, 3, 20)), plain(x))
    assert kind.__name__.lower() in kernels(explain(model, x))
    ragged = nn.utils.rnn.pack_sequence([torch.randn(size, 20) for size in (2, 6, 4)], enforce_sorted=False)
    assert_agree(model(ragged), plain(ragged))


@either_way
@pytest.mark.parametrize(("precision", "most"), [("int16", 1e-3), ("bf16", 2e-2), ("int8", 5e-2), ("q4_0", 0.2)])
def test_precisions_and_their_copies(precision, most, trace):
    plain, x = layers(), torch.randn(20, 256)
    model = optimize(copy.deepcopy(plain), precision, trace=trace)
    assert error(got := model(x), plain(x)) < most
    assert error(model.state_dict()["0.weight"], plain[0].weight) < most
    torch.save(model, file := io.BytesIO())
    for twin in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert torch.equal(twin(x), got)
        assert {graph.role for graph in explain(twin, x).graphs} == {"inference" if trace else "layer"}


@either_way
def test_the_plain_weights_go_and_each_packed_one_is_held_once(trace):
    model = layers()
    plain = weakref.ref(model[0].weight.untyped_storage())
    optimize(model, "q4_0", trace=trace)(torch.randn(3, 256))
    gc.collect()
    assert plain() is None
    assert [x.shape for x in gc.get_objects() if type(x).__name__ == "PackedWeight" and x.shape == (256, 256)] == [
        (256, 256)
    ] * 2
    packed = weakref.ref(model[0].weight.weight)
    del model
    gc.collect()
    assert packed() is None


@either_way
def test_state_comes_out_plain_and_is_packed_again(trace, tmp_path):
    model, other, given = gpt2().eval(), gpt2().eval(), text()
    state = copy.deepcopy(model.state_dict())
    optimize(model, trace=trace)(**given)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert all(type(x) is torch.Tensor and torch.equal(x, state[name]) for name, x in model.state_dict().items())
    twin = copy.deepcopy(model)
    model.load_state_dict(other.state_dict())
    assert_agree(model(**given).logits, other(**given).logits)
    assert torch.equal(twin.state_dict()["lm_head.weight"], state["lm_head.weight"])
    model.save_pretrained(tmp_path)
    assert_agree(type(model).from_pretrained(tmp_path)(**given).logits, other(**given).logits)
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict({"lm_head.weight": torch.zeros(3, 3)}, strict=False)


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.mul_(2),
        lambda w: w.data.add_(1),
        lambda w: w.detach()[3].zero_(),
        lambda w: w.view(-1).copy_(torch.ones(w.numel())),
        lambda w: w.__setitem__((0, 0), 1),
        lambda w: setattr(w, "data", torch.zeros(w.shape)),
        lambda w: torch.add(torch.ones(w.shape), 1, out=w),
        lambda w: torch._foreach_mul_([w], 2),
        nn.init.normal_,
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_any_other_write_raises(write, mode):
    layer = optimize(nn.Linear(16, 16), trace=False)
    with mode(), pytest.raises(FuelError, match="load_state_dict"):
        write(layer.weight)


def test_a_write_inside_a_graph_raises():
    class Decaying(nn.Linear):
        def forward(self, x):
            self.weight.data.mul_(0.5)
            return F.linear(x, self.weight)

    with pytest.raises(Exception, match="load_state_dict"):
        optimize(Decaying(16, 16))(torch.randn(2, 16))


@either_way
def test_gradients_pass_through(trace):
    plain, x = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Flatten(), layers(32)), torch.randn(5, 4, 4, 4, requires_grad=True)
    model = optimize(copy.deepcopy(plain), trace=trace)
    assert_agree(*(torch.autograd.grad(each(x).square().sum(), x) for each in (model, plain)))


@either_way
def test_narrow_models_moves_and_errors(trace):
    plain, x = nn.Sequential(nn.Embedding(9, 32), layers(32)).bfloat16(), torch.tensor([[1, 8]])
    model = optimize(copy.deepcopy(plain), trace=trace).to("cpu").eval()
    assert_agree(model(x), plain(x))
    with pytest.raises(IndexError):
        model(x + 1)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model[1](torch.ones(2, 5, dtype=torch.bfloat16))
    with pytest.raises(FuelError, match="packed"):
        model.float()


def test_wrong_calls():
    for call, cause in [
        (lambda: optimize(torch.relu), "expected a torch.nn.Module"),
        (lambda: optimize(layers(), "q3"), "precision is 'q3'"),
        (lambda: optimize(optimize(layers()), "int8"), "packed weights already"),
        (lambda: optimize(layers(), trace=False, strict=True), "trace"),
    ]:
        with pytest.raises(FuelError, match=cause):
            call()
