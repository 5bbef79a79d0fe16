"""A PyTorch function as our ops, one for one, for `check.function`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.func import functional_call, functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from fuelcpu._core.errors import FuelValueError
from fuelcpu.graph._ir import Node, Value
from fuelcpu.torch._aten import Unsupported
from fuelcpu.torch._building import Builder
from fuelcpu.torch._options import parse
from fuelcpu.torch._survey import Survey
from fuelcpu.torch._training import decompositions


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().resolve_neg()


def _calling(module: torch.nn.Module) -> Callable[..., Any]:
    state = dict(module.named_parameters()) | dict(module.named_buffers())
    return lambda *args: functional_call(module, tree_map_only(torch.Tensor, _on_host, state), args)


def read(
    fn: Callable[..., Any], args: Sequence[Any], results_of: Callable[[Any], list[Any]]
) -> tuple[list[Node], dict[Value, torch.Tensor], list[Value]]:
    """The nodes, the arguments' values and the results. Nothing is run, so nothing is written."""
    leaves, structure = tree_flatten(tree_map_only(torch.Tensor, _on_host, tuple(args)))
    places = [at for at, x in enumerate(leaves) if torch.is_tensor(x)]
    call = _calling(fn) if isinstance(fn, torch.nn.Module) else fn

    def flat(*tensors: torch.Tensor) -> list[Any]:
        given = dict(zip(places, tensors, strict=True))
        return results_of(call(*tree_unflatten([given.get(at, x) for at, x in enumerate(leaves)], structure)))

    # The first trace takes in any gradients that the function asks for, and the second takes out the writes.
    tensors, faking = [leaves[at] for at in places], {"tracing_mode": "fake", "_allow_non_fake_inputs": True}
    module = make_fx(flat, **faking)(*tensors)
    with torch.no_grad():
        module = make_fx(functionalize(module), decompositions(), **faking)(*tensors)
    module.graph.eliminate_dead_code()
    try:
        builder = Builder(Survey(module, (), parse(None), rewrites=False), tensors)
        inputs, results = builder.read()
    except Unsupported as error:
        raise FuelValueError(f"fn cannot be judged, because {error}") from None
    arguments = {x._value: tensor for x, tensor in zip(inputs, tensors, strict=True) if x is not None}
    return builder.recorder.nodes, arguments, [x._value for x in results]
