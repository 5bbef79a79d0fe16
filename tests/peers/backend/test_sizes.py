"""One plan serves every size."""

import pytest
import torch

from fuelcpu.torch import _graph
from tests.peers.backend.harness import assert_agree, bert, checked, left, llama, reported, resnet, text

pytestmark = pytest.mark.peers


@pytest.fixture
def plans(monkeypatch):
    """Those that have been built."""
    built, plan = [], _graph.TorchPlan
    monkeypatch.setattr(_graph, "TorchPlan", lambda *given: built.append(plan(*given)) or built[-1])
    return built


@pytest.mark.parametrize("options", [None, {"freeze": True}])
@pytest.mark.parametrize("make", [bert, llama])
@torch.no_grad()
def test_batches_and_lengths(make, options, plans):
    model = make().eval()
    ours = torch.compile(model, backend="fuelcpu", options=options, dynamic=True)
    for length, batch in [(13, 2), (20, 3), (200, 5), (14, 4), (64, 2), (16, 2)]:
        inputs = text(length, batch)
        got, report = reported(lambda inputs=inputs: ours(**inputs).logits)
        assert_agree(got, model(**inputs).logits)
        assert not left(report)
    assert len(plans) == 1


@torch.no_grad()
def test_images(plans):
    model = resnet().eval()
    ours = torch.compile(model, backend="fuelcpu", options={"freeze": True}, dynamic=True)
    for height, width in [(64, 70), (96, 65), (67, 67), (126, 80), (71, 111)]:
        x = torch.randn(2, 3, height, width)
        assert_agree(ours(x).logits, model(x).logits)
    assert len(plans) <= 2


def test_the_default_cache_builds_no_plan_for_a_token(plans):
    model, counts = llama().eval(), []
    model.compile(backend="fuelcpu", options={"freeze": True})
    for length, tokens in [(7, 5), (9, 5), (15, 40)]:
        model.generate(**text(length, 1), max_new_tokens=tokens, min_new_tokens=tokens)
        counts.append(len(plans))
    assert counts[1] == counts[2] <= 4


def test_training(plans):
    model = llama()
    ours = torch.compile(model, backend="fuelcpu", dynamic=True)
    for length, batch in [(13, 2), (20, 3), (41, 4)]:
        inputs = (x := text(length, batch)) | {"labels": x["input_ids"]}
        assert_agree(*(torch.autograd.grad(f(**inputs).loss, [*model.parameters()]) for f in (ours, model)))
    assert len(plans) == 2


def test_a_write_does_not_disturb_what_its_result_still_reads():
    def symmetrise(x):
        return x.copy_(x.as_strided((64, 64), (1, 64)) + x)

    x = torch.randn(64, 64)
    assert_agree(torch.compile(symmetrise, backend="fuelcpu")(x.clone()), symmetrise(x.clone()))


def test_a_long_chain_of_views():
    def spin(x):
        x = x + 1
        for at in range(400):
            x = x.transpose(at % 3, (at + 1) % 3)
        return x * 2

    checked(spin, torch.randn(2, 3, 4))
