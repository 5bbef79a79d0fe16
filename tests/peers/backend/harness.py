"""Compares a function through the backend with eager PyTorch."""

import torch
import transformers
from torch.utils._pytree import tree_leaves

from fuelcpu.torch import Explanation
from fuelcpu.torch._explain import run_and_report

# Relative to the result's largest magnitude, since sums cancel.
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_agree(got, wanted):
    got, wanted = ([x.detach() for x in tree_leaves(tree) if torch.is_tensor(x)] for tree in (got, wanted))
    assert len(got) == len(wanted)
    for ours, theirs in zip(got, wanted, strict=True):
        tolerance = TOLERANCES.get(theirs.dtype.to_real(), 0)
        scale = float(theirs[theirs.isfinite()].abs().max()) if tolerance and theirs.isfinite().any() else 0
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * max(scale, 1), equal_nan=True)


def strides(tree):
    """Those that matter."""
    tensors = (x for x in tree_leaves(tree) if torch.is_tensor(x) and x.numel())
    return [[step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1] for x in tensors]


def reported(call):
    result, graphs = run_and_report(call)
    return result, Explanation("", 0, graphs)


def left(report):
    return {op for op, _ in report.left_to_pytorch}


def kernels(report):
    return [step["op"] for step in report.steps]


def checked(function, *args, leaves=(), **options):
    """The report of a call that has eager's results and strides, and `leaves` just those ops to PyTorch."""
    compiled = torch.compile(function, backend="fuelcpu", **options)
    wanted, (got, report) = function(*args), reported(lambda: compiled(*args))
    assert_agree(got, wanted)
    assert strides(got) == strides(wanted)
    assert report.graphs
    assert left(report) == set(leaves), report.left_to_pytorch
    return report


_LAYERS = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, num_key_value_heads=2, **_LAYERS))


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=100, **_LAYERS))


def resnet():
    sizes = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1], "num_labels": 5}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))


def text(length=12, batch=2):
    mask = torch.arange(length) < length - 3 * torch.arange(batch)[:, None]
    return {"input_ids": torch.randint(3, 90, (batch, length)), "attention_mask": mask.long()}
