"""Frozen weights never go stale, and their packed copies neither multiply nor outlive them."""

import copy
import ctypes
import gc
import sys
from pathlib import Path

import pytest
import torch
import transformers.integrations.moe  # noqa: F401 (It registers the product of experts in f32.)
from torch import nn

from tests.peers.backend.harness import assert_agree, bert, checked, text

pytestmark = pytest.mark.peers

FROZEN = {"freeze": True}
MIB = 1 << 20


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def frozen(model, **options):
    return torch.compile(model, backend="fuelcpu", options=FROZEN, **options)


def network():
    """No layer has a bias, whose change would give the matrix's away."""
    layers = nn.Conv2d(3, 16, 3, bias=False), nn.Flatten(), nn.Linear(64, 384, bias=False), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(384, 200, bias=False)).eval()


def step_fused(weight):
    weight.grad = torch.randn_like(weight)
    torch.optim.AdamW([weight], lr=0.01, fused=True).step()


def merge_low_rank(weight):
    """As peft does, into a third of a fused layer's rows."""
    part = weight.data[len(weight) // 3 : 2 * len(weight) // 3]
    part += (torch.randn(len(part), 2) @ torch.randn(2, part[0].numel())).view_as(part) / 20


DENSE_CHANGES = [
    step_fused,
    merge_low_rank,
    lambda weight: weight.data.lerp_(torch.randn_like(weight), 0.01),
    lambda weight: weight.data.neg_(),
    lambda weight: weight.data.copy_(weight.flip(0)),
    lambda weight: weight.data[:, -weight.shape[1] // 3 :].zero_(),
    lambda weight: weight.detach().numpy().__imul__(1.5),
]


@pytest.mark.parametrize("layout", ["rows", "columns", "gaps"])
def test_dense_changes_that_pytorch_does_not_count_are_seen(layout):
    model, x = network(), torch.randn(2, 3, 4, 4)
    if layout == "columns":
        model[4].weight.data = model[4].weight.t().contiguous().t()
        model[0].to(memory_format=torch.channels_last)
    elif layout == "gaps":
        model[4].weight.data = torch.randn(200, 800)[:, :768:2] / 20
    ours = frozen(model)
    ours(x)
    for change in DENSE_CHANGES[layout == "gaps" :]:
        for weight in model.parameters():
            change(weight)
            assert_agree(ours(x), model(x))


def test_a_model_made_in_inference_mode_has_no_versions():
    with torch.inference_mode():
        model, x = network(), torch.randn(2, 3, 4, 4)
        ours, add = frozen(model), torch.compile(lambda w: w.add_(9), backend="fuelcpu")
        for change in [lambda w: None, lambda w: w.mul_(2), *[lambda w: add(w[7, 5:6])] * 3]:
            change(model[4].weight)
            assert_agree(ours(x), model(x))


def test_scaling_a_weight_that_is_nearly_all_zeros_is_seen():
    layer, x = nn.Linear(300, 300, bias=False), torch.randn(2, 300)
    layer.weight.zero_()[211, 17] = 1
    (ours := frozen(layer))(x)
    layer.weight.data.mul_(3)
    assert_agree(ours(x), layer(x))


def test_one_row_of_a_tied_embedding_is_seen_by_its_version():
    model, inputs = bert().eval(), text()
    (ours := frozen(model))(**inputs)
    model.get_input_embeddings().weight[41] += 1
    assert_agree(ours(**inputs).logits, model(**inputs).logits)


def test_one_element_is_seen_beside_another_weights_dense_change():
    model, x = network(), torch.randn(2, 3, 4, 4)
    (ours := frozen(model))(x)
    model[4].weight.data[7, 5] += 9
    model[2].weight.data.mul_(2)
    assert_agree(ours(x), model(x))


def test_one_element_is_seen_in_a_new_parameter_on_the_same_memory():
    layer, x = nn.Linear(300, 200), torch.randn(2, 300)
    (ours := frozen(layer))(x)
    for _ in range(4):
        layer.weight.data[7, 5] += 9
        layer.weight = nn.Parameter(layer.weight.data)
        assert_agree(ours(x), layer(x))


@pytest.mark.parametrize("resets", [False, True])
def test_a_new_compile_sees_a_change_of_one_element(resets):
    model, x = network(), torch.randn(2, 3, 4, 4)
    for at in range(3):
        assert_agree(frozen(model)(x), model(x))
        model[4].weight.data[7, 5 + at] += 9
        if resets:
            torch.compiler.reset()


def test_every_graph_and_size_sees_a_change():
    model, batches = network(), [torch.randn(size, 3, 4, 4) for size in (1, 2, 3)]
    ours = frozen(model)
    for _ in range(2):
        assert_agree([*map(ours, batches)], [*map(model, batches)])
        model[2].weight.data.mul_(2)


def test_weights_that_move_or_share_a_storage():
    model, x = network(), torch.randn(2, 3, 4, 4)
    flat = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(flat, model.parameters())
    ours = frozen(model)
    for change in (lambda: None, lambda: flat.mul_(2), lambda: flat.share_memory_().mul_(-1)):
        change()
        assert_agree(ours(x), model(x))


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Earlier tests may have left large holes in the heap.
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def big_layer():
    """Its 36 MiB are more than malloc keeps after they are freed."""
    return nn.Linear(3072, 3072)


measures_memory = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@measures_memory
def test_checkpoints_that_take_turns_leak_nothing():
    model, x = big_layer(), torch.randn(2, 3072)
    checkpoints, ours, sizes = [big_layer().state_dict() for _ in range(2)], frozen(model), []
    kept = []  # A new parameter then never has an old one's id.
    for turn in range(10):
        model.load_state_dict(checkpoints[turn % 2], assign=True)
        kept.append(model.weight)
        assert_agree(ours(x), model(x))
        sizes += [resident_bytes()] if turn in (1, 9) else []
    assert sizes[1] - sizes[0] < 30 * MIB


@measures_memory
def test_graphs_and_sizes_share_one_copy_that_dies_with_the_model():
    model = big_layer()
    (ours := frozen(model))(torch.randn(1, 3072))
    before = resident_bytes()
    for batch in (2, 3, 4):
        ours(torch.randn(batch, 3072))
        model.weight.data.mul_(0.5)
    ours(torch.randn(1, 3072))
    assert resident_bytes() - before < 30 * MIB
    del model, ours
    assert before - resident_bytes() > 50 * MIB


@measures_memory
def test_a_reset_frees_the_copies():
    model = big_layer()
    frozen(model)(torch.randn(1, 3072))
    before = resident_bytes()
    torch.compiler.reset()
    assert before - resident_bytes() > 25 * MIB


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.experts = nn.Linear(600, 320), nn.Parameter(torch.randn(3, 320, 72) / 16)

    def forward(self, x, ends):
        return torch.ops.transformers.grouped_mm_fallback(self.layer(x), self.experts, ends)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_that_fit_16_bits_give_the_bits_of_f32(dtype):
    """In the twin, one last weight that meets only zeros does not fit."""
    model = Mixture().to(dtype).float()
    model.layer.weight[-1] = model.layer.bias[-1] = 0
    twin = copy.deepcopy(model)
    twin.layer.weight[-2, -1] = twin.experts[-1, -1, -1] = 1 / 3
    for rows in (1, 7, 300):
        x, ends = torch.randn(rows, 600), torch.tensor([rows // 3, rows // 2, rows], dtype=torch.int32)
        x[:, -1] = 0
        assert torch.equal(frozen(model)(x, ends), frozen(twin)(x, ends))
    checked(twin, torch.eye(600)[-2:] * 1000, torch.tensor([0, 0, 2], dtype=torch.int32), options=FROZEN)


@measures_memory
def test_weights_that_fit_16_bits_are_kept_so():
    sizes, models = [], [nn.Linear(8192, 3072) for _ in range(3)]
    for model, dtype in zip(models, (torch.float32, torch.bfloat16, torch.float16), strict=True):
        model.to(dtype).float()
        frozen(model)(torch.randn(1, 8192))
        before = resident_bytes()
        torch.compiler.reset()
        sizes.append(before - resident_bytes())
    assert max(sizes[1:]) < 0.7 * sizes[0]
