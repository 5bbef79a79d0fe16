"""Whole models: inference, generation and training."""

import copy
import subprocess
import sys

import embed
import pytest
import torch
import transformers

from tests.harness import ROOT
from tests.peers.backend.harness import assert_agree, bert, kernels, left, llama, reported, resnet, text

pytestmark = pytest.mark.peers

SMALL = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
EXPERTS = SMALL | {"num_key_value_heads": 2, "head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2}
ARCHITECTURES = {
    "MixtralModel": EXPERTS,
    "GptOssModel": EXPERTS | {"sliding_window": 4},
    "GPT2Model": {"vocab_size": 100, "n_embd": 32, "n_layer": 1, "n_head": 4},
    "Gemma2Model": SMALL | {"head_dim": 8},
    "T5EncoderModel": {"vocab_size": 100, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4},
    "MambaModel": {"vocab_size": 100, "hidden_size": 32, "state_size": 4, "num_hidden_layers": 1},
}


@pytest.mark.parametrize("options", [None, {"freeze": True}])
@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_architectures_are_native(name, options):
    kind = getattr(transformers, name)
    model, inputs = kind(kind.config_class(**ARCHITECTURES[name])).eval(), text(6)
    got, report = reported(lambda: torch.compile(model, backend="fuelcpu", options=options)(**inputs))
    assert_agree(got, model(**inputs))
    assert (len(report.graphs), left(report)) == (1, set())


@pytest.mark.parametrize(("make", "dtype"), [(bert, torch.float32), (llama, torch.float32), (llama, torch.bfloat16)])
@torch.no_grad()
def test_lengths_may_change(make, dtype, isa):
    model = make().eval().to(dtype)
    ours = torch.compile(model, backend="fuelcpu", options={"freeze": True})
    for length in (8, 13, 200, 13):
        inputs = text(length)
        got, report = reported(lambda inputs=inputs: ours(**inputs).logits)
        assert_agree(got, model(**inputs).logits)
        assert not left(report)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache):
    model, inputs = llama().eval(), text(7, 1)
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "cache_implementation": cache, "return_dict_in_generate": True}
    wanted = model.generate(**inputs, **options, output_logits=True)
    model.compile(backend="fuelcpu", options={"freeze": True})
    for _ in range(2):
        got, report = reported(lambda: model.generate(**inputs, **options, output_logits=True))
        assert_agree((got.sequences, got.logits), (wanted.sequences, wanted.logits))
        assert (len(report.graphs), left(report)) == (8, set())
    assert ("write_rows" in kernels(report)) == (cache == "static")


def batches(make):
    if make is resnet:
        return [{"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.randint(5, (4,))} for _ in range(2)]
    return [inputs | {"labels": inputs["input_ids"]} for inputs in (text(), text())]


def losses(model, data):
    torch.manual_seed(1)
    optimiser, found = torch.optim.SGD(model.parameters(), 0.02, momentum=0.5), []
    for step in range(20):
        (loss := model(**data[step % 2]).loss).backward()
        optimiser.step()
        optimiser.zero_grad()
        found.append(loss.item())
    return found


@pytest.mark.parametrize("make", [bert, llama, resnet])
def test_training_follows_eager(make):
    model, data = make().train(), batches(make)
    twin = copy.deepcopy(model)
    twin.compile(backend="fuelcpu")
    wanted, (got, report) = losses(model, data), reported(lambda: losses(twin, data))
    assert got == pytest.approx(wanted, rel=1e-3)
    assert wanted[-2] < 0.95 * wanted[0]
    assert_agree(twin.state_dict(), model.state_dict())
    assert {graph.role for graph in report.graphs} == {"forward", "backward"}
    assert left(report) <= {"dropout_mask"}


def test_two_processes_train_together(tmp_path):
    command = [sys.executable, "-m", "tests.peers.backend.distributed", str(tmp_path / "meeting")]
    workers = [subprocess.Popen([*command, str(rank)], cwd=ROOT) for rank in range(2)]
    try:
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


def test_the_embedding_example(capsys):
    embed.main([])
    *similarities, timing, difference = capsys.readouterr().out.splitlines()
    first, related, *others = (float(line.split()[0]) for line in similarities)
    assert first == 1 > related > max(others) + 0.3
    assert "eager" in timing
    assert float(difference.split()[-1]) < 1e-5
