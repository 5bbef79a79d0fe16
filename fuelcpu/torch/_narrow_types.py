"""Rewrites fp8 and mixed-type products in a graph that `check.function` reads, since the backend has neither.

An fp8 tensor is held in f32. A cast to fp8 becomes f32 arithmetic that rounds in the same way.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fuelcpu._core.errors import FuelValueError
from fuelcpu.torch._nodes import aten, example

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def _scaled_product(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any = None, scale_result: Any = None,
    out_dtype: Any = None, use_fast_accum: bool = False,
) -> Tensor:  # fmt: skip
    by_rows = scale_a.shape == (a.shape[0], 1) and scale_b.shape == (1, b.shape[1])
    if scale_result is not None or not (by_rows or scale_a.numel() == scale_b.numel() == 1):
        raise FuelValueError("fn calls torch._scaled_mm with other scales, expected one for each operand, or each row")
    product = a.float() @ b.float() * (scale_a * scale_b)
    return (product if bias is None else product + bias.float()).to(out_dtype or a.dtype)


def _wide_product(a: Tensor, b: Tensor, out_dtype: torch.dtype) -> Tensor:
    return a.to(out_dtype) @ b.to(out_dtype)


def _wide_sum_and_product(x: Tensor, a: Tensor, b: Tensor, out_dtype: torch.dtype, **factors: Any) -> Tensor:
    return (torch.addmm if a.ndim == 2 else torch.baddbmm)(*(each.to(out_dtype) for each in (x, a, b)), **factors)


def _log_sum_exp(x: Tensor, dim: list[int], keepdim: bool = False) -> Any:
    """Spells out `logsumexp` in f16 and bf16, where PyTorch rounds after each step."""
    if x.dtype not in (torch.float16, torch.bfloat16) or not x.numel():
        return NotImplemented
    top = x.amax(dim, keepdim=True)
    top = top.masked_fill(top.abs() == math.inf, 0)
    logs = (x - top).exp().sum(dim, keepdim).log()
    return logs + top.reshape(logs.shape)


DECOMPOSITIONS = {
    aten.logsumexp.default: _log_sum_exp,
    aten._scaled_mm.default: _scaled_product,
    **dict.fromkeys([aten.mm.dtype, aten.bmm.dtype], _wide_product),
    **dict.fromkeys([aten.addmm.dtype, aten.baddbmm.dtype], _wide_sum_and_product),
}


def _rounded_to_fp8(x: Tensor, most: float, least: float, eps: float, saturates: bool) -> Tensor:
    x = x.float().clamp(-most, most) if saturates else x.float()
    spacing = x.abs().clamp(least, most).log2().floor().exp2() * eps
    x = (x / spacing).round() * spacing
    # The next value past the largest is a seventh more. Simulated errors cannot cross a threshold between the two.
    return x if saturates else torch.where(x.abs() > most * (1 + eps / 4), x * math.inf, x)


def _is_fp8(node: Any) -> bool:
    return getattr(example(node), "dtype", None) in FP8


def hold_in_f32(module: GraphModule) -> bool:
    """Rewrites a graph in place to hold fp8 tensors in f32, and returns whether it had any.

    The caller must widen the fp8 inputs.
    """
    graph = module.graph
    for node in (narrow := [node for node in graph.nodes if _is_fp8(node)]):
        if any(x.target is aten.view.dtype for x in (node, *node.users)):
            raise FuelValueError("fn views the bits of fp8, expected a cast. View an argument before the call")
        if node.op == "get_attr":
            setattr(module, node.target, getattr(module, node.target).float())
        if node.kwargs.get("dtype") in FP8:
            node.update_kwarg("dtype", torch.float32)
        source_at = {aten._to_copy.default: 0, aten.copy_.default: 1}.get(node.target)
        # A cast that only makes a result needs no rounding here: the checker takes a result's last rounding out.
        if source_at is not None and any(user.op != "output" for user in node.users):
            info, source = torch.finfo(example(node).dtype), node.args[source_at]
            saturates = example(node).dtype == torch.float8_e4m3fn
            with graph.inserting_before(node):
                rounded: Node = graph.call_function(_rounded_to_fp8, (source, info.max, info.tiny, info.eps, saturates))
            node.update_arg(source_at, rounded)
    module.recompile()
    return bool(narrow)
