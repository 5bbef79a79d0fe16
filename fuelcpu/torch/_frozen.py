"""Ties the store of derived weights to PyTorch's tensors: their storages, their version counters, and new compiles."""

from collections.abc import Sequence
from functools import partial
from itertools import filterfalse
from operator import attrgetter
from typing import Any

import torch
from torch._dynamo.eval_frame import cached_backends
from torch.fx import Node, map_arg

from fuelcpu._compiler import precision
from fuelcpu._compiler.weights import FrozenWeight, PlanCache, Span, WeightStore
from fuelcpu._core.interop import as_array
from fuelcpu._core.native import addresses_and_ids, span_of
from fuelcpu.torch import _fused

_is_inference, _version = torch.Tensor.is_inference, attrgetter("_version")

store = WeightStore()


def compiles_so_far() -> int:
    """It rises with each `torch.compile` since the last reset.

    Dynamo gives a new compile the graphs of an earlier one with equal options, so the backend is not always called.
    """
    return len(cached_backends)


def _frozen_weight(tensor: torch.Tensor) -> FrozenWeight:
    """The storage is the owner, since PyTorch refuses to swap a tensor to which there is a weak reference."""
    storage = tensor.untyped_storage()
    return FrozenWeight(as_array("a weight", tensor), storage, storage.data_ptr())


def _span(tensor: torch.Tensor) -> Span:
    return span_of(as_array("a written input", tensor))[1:]  # type: ignore[no-any-return]


def forget(changed: Sequence[torch.Tensor]) -> None:
    """For the writes of our own graphs. A tensor that was made in inference mode has no version to show them."""
    for tensor in changed if len(store) else ():
        if tensor.layout is torch.strided:
            store.note_write(tensor.untyped_storage(), partial(_span, tensor))


class ByWeights:
    """A dictionary for each set of weights that a graph is called with, which lasts while they stay the same."""

    def __init__(self) -> None:
        self._cache, self._has_met_inference_tensors = PlanCache(store), False

    def _versions(self, weights: list[torch.Tensor]) -> list[int]:
        """An inference tensor has none. Most models have no such tensor, and asking each takes time."""
        if not self._has_met_inference_tensors:
            try:
                return [*map(_version, weights)]
            except RuntimeError:
                if not any(map(_is_inference, weights)):
                    raise
                self._has_met_inference_tensors = True
        return [*map(_version, filterfalse(_is_inference, weights))]

    def __getitem__(self, weights: list[torch.Tensor]) -> dict[Any, Any]:
        addresses, ids = addresses_and_ids(weights)
        stamp = compiles_so_far(), ids, self._versions(weights)
        if (plans := self._cache.find(addresses, stamp)) is None:
            plans = self._cache.verify(addresses, stamp, [*map(_frozen_weight, weights)])
        return plans


class Recipe:
    """How a constant node is made. Graphs that spell it alike share the result."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.sources: list[Node] = []
        self._spelled: dict[Node, str] = {}
        self._lines: list[str] = []
        self._spell(node)

    def _spell(self, node: Node) -> str:
        if node not in self._spelled:
            if node.op == "placeholder":
                self.sources.append(node)
                self._lines.append("a weight")
            else:
                self._lines.append(f"{node.target}{map_arg((node.args, node.kwargs), self._spell)}")
            self._spelled[node] = f"line {len(self._lines)}"
        return self._spelled[node]

    def result(self, sources: Sequence[torch.Tensor]) -> Any:
        return store.derived((*self._lines,), [*map(_frozen_weight, sources)], partial(self._make, sources))

    def _make(self, sources: Sequence[torch.Tensor]) -> Any:
        values = {node: x.detach() for node, x in zip(self.sources, sources, strict=True)}
        for node in (node for node in self._spelled if node not in values):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if node is self._node and node.target is _fused.packed:
                return precision.packed(as_array("a weight", args[0]), *args[1:])
            values[node] = node.target(*args, **kwargs)
        return values[self._node]
