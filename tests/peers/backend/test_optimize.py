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
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from transformers.pytorch_utils import Conv1D

from fuelcpu import FuelError
from fuelcpu._compiler import packing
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
        lambda w: w.data.flatten().zero_(),
        lambda w: w.contiguous().zero_(),
        lambda w: w.__setitem__((0, 0), 1),
        lambda w: setattr(w, "data", torch.zeros(w.shape)),
        lambda w: torch.add(torch.ones(w.shape), 1, out=w),
        lambda w: torch._foreach_mul_([w], 2),
        lambda w: w.unsafe_chunk(2)[0].zero_(),
        lambda w: w.view(torch.int32).zero_(),
        nn.init.normal_,
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", [nn.Linear, Conv1D])
def test_any_other_write_raises(write, mode, kind):
    layer = optimize(kind(16, 16), trace=False)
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


class Using(nn.Linear):
    def __init__(self, function):
        super().__init__(16, 16)
        self.function = function

    def forward(self, x):
        return self.function(self.weight, x)


def test_a_weight_stays_the_left_operand():
    model, x = Using(lambda w, x: (w @ x, w - x, w < x, w.sum(0) * x)), torch.randn(16, 16)
    wanted = model(x)
    assert_agree(optimize(model)(x), wanted)
    assert not explain(model, x).not_captured


def add_in_place(w, x):
    w += x
    return x + 1


def write_after_a_break(w, x):
    values = w.data
    torch._dynamo.graph_break()
    return values.add_(x)


@pytest.mark.parametrize("write", [add_in_place, write_after_a_break])
def test_tracing_loses_no_write(write):
    with pytest.raises(Exception, match="load_state_dict"):
        optimize(Using(write))(torch.randn(16, 16))


def test_layers_between_graphs_are_not_traced():
    def pieces(w, x):
        for rows in w.chunk(2):
            torch._dynamo.graph_break()
            y = x @ rows.T
        return y

    model, x = Using(pieces), torch.randn(3, 16)
    wanted = model(x)
    assert_agree(optimize(model)(x), wanted)
    assert [graph.role for graph in explain(model, x).graphs] == ["layer"] * 2


def test_a_write_raises_while_another_thread_compiles(monkeypatch):
    layer = optimize(nn.Linear(16, 16), trace=False)
    monkeypatch.setattr(torch.compiler, "_is_compiling_flag", True)
    with pytest.raises(FuelError, match="load_state_dict"):
        layer.weight.data.zero_()


def test_what_libraries_do_to_parameters():
    layer = optimize(nn.Linear(16, 16), trace=False).share_memory()
    layer.weight.requires_grad = False
    assert not layer.weight.detach().numpy().flags.writeable


def test_the_state_of_a_part_is_plain_and_tied():
    state = optimize(nn.Sequential(gpt2()), trace=False)[0].state_dict()
    assert {*map(type, state.values())} == {torch.Tensor}
    assert state["lm_head.weight"] is state["transformer.wte.weight"]


def test_a_hook_that_is_added_later_runs():
    model, x = optimize(layers(16, 1)), torch.randn(2, 16)
    model(x)
    model[0].register_forward_hook(lambda module, given, y: y * 0)
    assert not model(x).any()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracers_and_tangents_see_the_layers():
    def recorded(model):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, y))).tangent
        return tangent, torch.jit.trace(model, x)(y), make_fx(model)(x)(y)

    plain, (x, y) = layers(16), torch.randn(2, 3, 16)
    assert_agree(recorded(optimize(copy.deepcopy(plain), trace=False)), recorded(plain))


def test_common_uses_do_not_unpack(monkeypatch):
    def uses(layer):
        return (
            F.linear(x.transpose(0, 1), layer.weight.detach()),
            x.transpose(0, 1) @ layer.weight.T,
            layer.weight[rows],
        )

    plain, x, rows = nn.Linear(16, 16), torch.randn(3, 5, 16), torch.tensor([3, 1])
    layer = optimize(copy.deepcopy(plain), trace=False)
    assert_agree((layer.weight[:, rows], layer.weight[-rows]), (plain.weight[:, rows], plain.weight[-rows]))
    monkeypatch.delattr(packing, "values_of")
    assert_agree(uses(layer), uses(plain))
    with torch.autocast("cpu"):
        assert_agree(layer(x), plain(x))


def test_one_recurrent_layer_feeds_another():
    class Stacked(nn.ModuleList):
        def forward(self, x):
            return self[1](*self[0](x))

    model, x = Stacked([nn.LSTM(8, 8), nn.LSTM(8, 8)]), torch.randn(5, 2, 8)
    wanted = model(x)
    assert_agree(optimize(model)(x), wanted)


def test_wrong_calls():
    for call, cause in [
        (lambda: optimize(torch.relu), "expected a torch.nn.Module"),
        (lambda: optimize(layers(), "q3"), "precision is 'q3'"),
        (lambda: optimize(optimize(layers()), "int8"), "packed weights already"),
        (lambda: optimize(layers(), trace=False, strict=True), "trace"),
    ]:
        with pytest.raises(FuelError, match=cause):
            call()
