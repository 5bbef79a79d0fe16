"""Traces a PyTorch function into a graph of our ops, with no rewrites, for `check.function`."""

from collections.abc import Callable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch.func import functional_call, functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from fuelcpu._compiler import Graph as OurGraph
from fuelcpu._compiler import Value
from fuelcpu._core.errors import FuelValueError
from fuelcpu.torch._aten import Unsupported, rule_for
from fuelcpu.torch._narrow_types import DECOMPOSITIONS, FP8, hold_in_f32
from fuelcpu.torch._nodes import aten
from fuelcpu.torch._survey import Survey
from fuelcpu.torch._training import decompositions
from fuelcpu.torch._translation import Translation


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().resolve_neg().requires_grad_(tensor.requires_grad)


@cache
def _decompositions() -> dict[Any, Any]:
    """Returns decompositions for ops that have no rule. Unlike the backend, the checker cannot leave one to PyTorch."""
    more = dict(core_aten_decompositions()) | get_decompositions([aten.native_layer_norm_backward])
    return {op: pieces for op, pieces in more.items() if not rule_for(op)} | decompositions() | DECOMPOSITIONS


def read(
    fn: Callable[..., Any], args: Sequence[Any], results_of: Callable[[Any], list[Any]]
) -> tuple[OurGraph, dict[Value, torch.Tensor], list[Value], dict[str, Any]]:
    """Traces a function without running its kernels. A module's parameters and buffers count as more arguments.

    Returns the graph, the tensor for each of its arguments, its results, and further facts that the checker needs.
    """
    state = dict(fn.named_parameters()) | dict(fn.named_buffers()) if isinstance(fn, torch.nn.Module) else {}
    leaves, structure = tree_flatten(tree_map_only(torch.Tensor, _on_host, (tuple(args), state)))
    places = [at for at, x in enumerate(leaves) if torch.is_tensor(x)]

    def flat(*tensors: torch.Tensor) -> list[Any]:
        given = dict(zip(places, tensors, strict=True))
        args, state = tree_unflatten([given.get(at, x) for at, x in enumerate(leaves)], structure)
        return results_of(functional_call(fn, state, args) if state else fn(*args))

    # The first trace records any gradients that the function asks for, and the second removes in-place writes.
    tensors, faking = [leaves[at] for at in places], {"tracing_mode": "fake", "_allow_non_fake_inputs": True}
    with enable_python_dispatcher():
        module = make_fx(flat, _decompositions(), **faking)(*tensors)
        has_fp8 = hold_in_f32(module)
        tensors = [x.detach().float() if x.dtype in FP8 else x.detach() for x in tensors]
        module = make_fx(functionalize(module), _decompositions(), **faking)(*tensors)
    rankings = module.graph.find_nodes(op="call_function", target=aten.topk.default)
    in_any_order = any(node.args[4:] == (False,) for node in rankings)
    try:
        translation = Translation(Survey(module, (), freeze=False), tensors)
        inputs, results = translation.read()
    except Unsupported as error:
        raise FuelValueError(f"fn cannot be judged, because {error}") from None
    arguments = {x: tensor for x, tensor in zip(inputs, tensors, strict=True) if x is not None}
    closed_over = ((node.target, x) for node, x in translation.values.items() if node.op == "get_attr")
    arguments |= {x: attrgetter(name)(module).detach() for name, x in closed_over}
    return translation.graph, arguments, results, {"has_fp8": has_fp8, "ranks_in_any_order": in_any_order}
