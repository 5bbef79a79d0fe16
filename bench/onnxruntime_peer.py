"""ONNX Runtime as a peer of `fuelcpu-bench`: a model of one node, whose weights are constants that it may pack."""

import os
from collections.abc import Callable
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when it is imported.

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from fuelcpu.bench._case import Case, Job

_OPTIONS = onnxruntime.SessionOptions()
_SAME_ARGUMENTS = {
    "add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "pow": "Pow", "neg": "Neg", "abs": "Abs", "exp": "Exp",
    "log": "Log", "sin": "Sin", "cos": "Cos", "tanh": "Tanh", "erf": "Erf", "sqrt": "Sqrt", "recip": "Reciprocal",
    "relu": "Relu", "sigmoid": "Sigmoid", "softplus": "Softplus", "gelu_erf": "Gelu", "floor": "Floor", "ceil": "Ceil",
    "eq": "Equal", "lt": "Less", "gt": "Greater", "where": "Where", "softmax": "Softmax", "log_softmax": "LogSoftmax",
    "matmul": "MatMul", "fused_linear": "Gemm", "index_select": "Gather", "gather": "GatherElements", "triu": "Trilu",
}  # fmt: skip
_REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "max": "ReduceMax", "min": "ReduceMin"}

Node = tuple[str, list[Any], list[Any], dict[str, Any]]
"""The operator, its inputs, the constants after them, and its attributes."""


def _node(op: str, operands: list[Any], options: dict[str, Any]) -> Node | None:
    x, rest = operands[:1], operands[1:]
    sliding = {"pads": [options.get("padding", 0)] * 4, "strides": [options.get("stride", 1)] * 2}
    if op in _SAME_ARGUMENTS:
        return _SAME_ARGUMENTS[op], operands, [], options
    if op in _REDUCTIONS:
        return _REDUCTIONS[op], x, [np.array([options["axis"]])], {}
    if op in ("conv2d", "conv_transpose2d"):
        return "Conv" if op == "conv2d" else "ConvTranspose", x, rest, sliding | {"group": options.get("groups", 1)}
    nodes: dict[str, Node] = {
        "gelu_tanh": ("Gelu", x, [], {"approximate": "tanh"}),
        "argmax": ("ArgMax", x, [], options),
        "argmin": ("ArgMin", x, [], options),
        "linear": ("Gemm", x, rest, {"transB": 1}),
        "max_pool2d": ("MaxPool", x, [], sliding | {"kernel_shape": [options.get("kernel")] * 2}),
    }
    return ("LayerNormalization", x, rest, {}) if op == "layer_norm" and rest else nodes.get(op)


def start(threads: int) -> str:
    _OPTIONS.intra_op_num_threads = threads
    return str(onnxruntime.__version__)


def prepare(case: Case, job: Job, dtype: str) -> Callable[[], Any] | None:
    if dtype != "f32" or case.lossy or case.arithmetic or not (node := _node(case.op, [*job.operands], job.options)):
        return None
    operator, inputs, constants, attributes = node
    feeds = {f"x{at}": x for at, x in enumerate(inputs)}
    fixed = [numpy_helper.from_array(x, f"w{at}") for at, x in enumerate(constants)]
    graph = helper.make_graph(
        [helper.make_node(operator, [*feeds, *(w.name for w in fixed)], ["y"], **attributes)],
        case.op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info("y")],
        fixed,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    session = onnxruntime.InferenceSession(model.SerializeToString(), _OPTIONS)
    return lambda: session.run(None, feeds)
