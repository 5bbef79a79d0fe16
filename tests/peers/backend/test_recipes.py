"""The recipes of docs/pytorch.md, as they stand there, on real checkpoints."""

import re
import sys
import types

import pytest
import torch

from fuelcpu.torch import explain
from tests.harness import ROOT
from tests.peers.backend.harness import assert_agree, reported
from tests.peers.backend.test_optimize import products_left

pytestmark = pytest.mark.peers


def recipe(title):
    """The names that its code leaves."""
    section = (ROOT / "docs/pytorch.md").read_text("utf-8").partition(f"\n### {title}\n")[2]
    module = sys.modules["recipe"] = types.ModuleType("recipe")  # Workers find its functions by name.
    exec(re.search(r"```py\n(.*?)```", section, re.DOTALL)[1], vars(module))
    return vars(module)


def test_sentence_transformers():
    made = recipe("sentence-transformers")
    plain = made["SentenceTransformer"]("sentence-transformers/all-MiniLM-L6-v2")
    assert abs(made["vectors"] - plain.encode(made["texts"])).max() < 1e-3
    report = explain(made["model"].encode, made["texts"])
    assert report.graphs
    assert not products_left(report), report


def test_generate_with_an_encoder():
    made = recipe("`generate` with an encoder")
    assert made["answer"] == "Das Haus ist wunderbar."
    report = explain(made["model"].generate, **made["tokens"], max_new_tokens=3)
    assert len(report.graphs) == 4
    assert not products_left(report), report


def test_trainer_with_peft(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = recipe("`Trainer` with peft")
    model, trainer = made["model"], made["trainer"]
    assert all(x.any() for name, x in model.named_parameters() if "lora_B" in name)
    batch = next(iter(trainer.get_train_dataloader()))
    _, report = reported(lambda: trainer.training_step(model, batch))
    assert {graph.role for graph in report.graphs} == {"forward", "backward"}
    assert not products_left(report), report


def test_serving_from_threads_and_forked_workers():
    made = recipe("Serving from threads and forked workers")
    assert_agree([*map(torch.tensor, made["from_processes"])], [*map(torch.tensor, made["from_threads"])])
    report = explain(made["model"], **made["tokenizer"](made["requests"][0], return_tensors="pt"))
    assert report.graphs
    assert not products_left(report), report
