"""The checker on a corpus of right and wrong outputs, and on a real model. `pytest -s` prints the rates."""

from collections import Counter

import numpy as np
import pytest

import fuelcpu
from fuelcpu import check, ops, reference
from tests.check import emulations
from tests.harness import Inputs, wide

pytestmark = pytest.mark.peers


def through_onnx(node, *arrays, **attributes):
    import onnxruntime
    from onnx import helper

    kind, names = helper.np_dtype_to_tensor_dtype(arrays[0].dtype), [f"x{at}" for at in range(len(arrays))]
    values = [helper.make_tensor_value_info(name, kind, None) for name in (*names, "y")]
    graph = helper.make_graph([helper.make_node(node, names, ["y"], **attributes)], "", values[:-1], values[-1:])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, dict(zip(names, arrays, strict=True)))[0]


def from_libraries(torch, dtype):
    new, f = Inputs(dtype), torch.nn.functional

    def gradients(function):
        def run(*tensors):
            leaves = [x.requires_grad_() for x in tensors[:-1]]
            return torch.autograd.grad(function(*leaves), leaves, tensors[-1])

        return run

    sdpa, x, row = f.scaled_dot_product_attention, new(40, 1500, scale=3), new(1500)
    for op, args, keywords, in_torch, in_onnx in [
        ("matmul", (new(50, 3000), new(3000, 60)), {}, torch.matmul, ("MatMul", {})),
        ("matmul", (new.positive(9, 700), new.positive(700, 33)), {}, torch.matmul, ("MatMul", {})),
        ("linear", (new(7, 512), new(90, 512), new(90)), {}, f.linear, ("Gemm", {"transB": 1})),
        ("conv2d", (new(2, 32, 14, 14), new(24, 32, 3, 3)), {}, f.conv2d, ("Conv", {})),
        ("conv_transpose2d", (new(1, 8, 9, 9), new(8, 6, 3, 3)), {}, f.conv_transpose2d, ("ConvTranspose", {})),
        ("softmax", (x,), {}, lambda x: x.softmax(-1), ("Softmax", {})),
        ("log_softmax", (x,), {}, lambda x: x.log_softmax(-1), ("LogSoftmax", {})),
        ("layer_norm", (x, row, row), {}, lambda x, w, b: f.layer_norm(x, (1500,), w, b), ("LayerNormalization", {})),
        ("rms_norm", (x, row), {}, lambda x, w: f.rms_norm(x, (1500,), w, 1e-6), None),
        ("sum", (x,), {"axis": 0}, lambda x: x.sum(0), None),
        ("cumsum", (x,), {}, lambda x: x.cumsum(-1), None),
        ("gelu_erf", (x,), {}, f.gelu, ("Gelu", {})),
        *((op, (x,), {}, getattr(torch, op), (op.title(), {})) for op in ("tanh", "sigmoid", "erf", "sin")),
        ("silu", (x,), {}, f.silu, None),
        ("attention", tuple(new(3, 1, 3, 600, 64)), {"causal": True}, lambda *x: sdpa(*x, is_causal=True), None),
        ("attention_backward", tuple(new(4, 1, 2, 200, 32)), {}, gradients(sdpa), None),
        ("layer_norm_backward", (x, new(40, 1500)), {}, gradients(lambda x: f.layer_norm(x, (1500,))), None),
    ]:
        # On a CPU with no native half types, PyTorch really does add this one up in 16 bits.
        if op == "conv_transpose2d" and dtype != "f32":
            continue
        theirs = in_torch(*(fuelcpu.to_torch(x.copy()) for x in args))
        yield "PyTorch", op, theirs, args, keywords | ({} if dtype == "f32" else {"profile": "tensor_core"})
        yield "fuelcpu", op, getattr(ops, op)(*args, **keywords), args, keywords
        if in_onnx and dtype == "f32":
            yield "ONNX Runtime", op, through_onnx(in_onnx[0], *args, **in_onnx[1]), args, keywords


def assert_close_accepts(torch, op, got, args, keywords):
    expected = getattr(reference, op)(*args, **{name: x for name, x in keywords.items() if name != "profile"})
    for ours, theirs in zip(*(x if isinstance(x, tuple) else (x,) for x in (got, expected)), strict=True):
        ours = ours if torch.is_tensor(ours) else fuelcpu.to_torch(ours.copy())
        try:
            torch.testing.assert_close(ours, torch.from_numpy(wide(theirs)).to(ours.dtype), equal_nan=True)
        except AssertionError:
            return False
    return True


def test_the_corpus(torch):
    outcomes, surprises = Counter(), []
    for dtype in ("f32", "bf16", "f16"):
        correct = [*from_libraries(torch, dtype), *emulations.honest(dtype)]
        for truth, cases in {"pass": correct, "fail": emulations.faulty(dtype, seed=1)}.items():
            for label, op, got, args, keywords in cases:
                report = check.compare(op, got, *args, **keywords)
                outcomes.update(
                    [truth, (truth, report.verdict), (truth, assert_close_accepts(torch, op, got, args, keywords))]
                )
                surprises += [(label, report)] * (report.verdict != truth)
    print(dict(outcomes), *surprises, sep="\n")
    assert min(outcomes["pass"], outcomes["fail"]) >= 100
    assert outcomes["pass", "fail"] == outcomes["fail", "pass"] == 0
    assert len(surprises) <= 0.05 * (outcomes["pass"] + outcomes["fail"])


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_an_audit_passes_a_real_model_and_names_a_wrong_op(mode, torch):
    from checkpoints import find_model
    from generate import DEFAULT_MODEL
    from torch.utils._python_dispatch import TorchDispatchMode
    from transformers import AutoModel

    class SlightlyWrong(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result * (1 + 2e-5) if function is torch.ops.aten.silu.default else result

    dtype = torch.float32 if mode == "no_grad" else torch.bfloat16
    model, tokens = (
        AutoModel.from_pretrained(find_model(DEFAULT_MODEL), dtype=dtype, num_hidden_layers=4),
        torch.arange(100, 120)[None],
    )
    with getattr(torch, mode)(), check.audit_torch() as audit:
        model(tokens)
    print(audit)
    assert audit.first_failure is None
    assert audit.checked["aten.mm.default"] == 28
    assert any("attention" in name for name in audit.checked)
    with torch.no_grad(), SlightlyWrong(), check.audit_torch() as audit:
        model.float()(tokens)
    assert [report.op for report in audit.failures] == ["silu"] * 4
    assert "aten.silu" in str(audit.first_failure)


def test_an_audit_sees_the_inputs_of_an_op_in_place(torch):
    x = torch.from_numpy(np.float32([1, -2]))
    with check.audit_torch() as audit:
        x.mul_(x).add_(1)
    assert (audit.checked.total(), audit.failures) == (2, [])
