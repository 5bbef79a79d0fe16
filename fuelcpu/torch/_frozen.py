"""Detects changes to frozen weights, from their tensors' storages and version counters and from new compiles."""

from collections.abc import Sequence
from itertools import filterfalse
from operator import attrgetter
from typing import Any

import torch
from torch._dynamo.eval_frame import cached_backends

from fuelcpu._compiler import weights
from fuelcpu._core.interop import as_array
from fuelcpu._core.native import addresses_and_ids
from fuelcpu._runtime import ProgramCache

_is_inference, _version = torch.Tensor.is_inference, attrgetter("_version")


def compiles_so_far() -> int:
    """Returns a count that rises with each `torch.compile` since the last reset.

    The backend cannot count these itself: Dynamo gives a new compile the graphs of an earlier one with equal options.
    """
    return len(cached_backends)


def _frozen_weight(tensor: torch.Tensor) -> weights.FrozenWeight:
    """Describes a tensor to the store of packed weights, which keeps a weak reference to the weight's owner.

    The owner is the storage, since PyTorch refuses to swap a tensor to which there is a weak reference.
    """
    storage = tensor.untyped_storage()
    values = tensor if any(tensor.stride()) else tensor.as_strided((), ())  # A handle repeats one element.
    return weights.FrozenWeight(as_array("a weight", values), storage, storage.data_ptr())


def note_writes(changed: Sequence[torch.Tensor]) -> None:
    """Tells PyTorch and the store of packed weights that one of our graphs has written to these tensors.

    The store is told directly, because a tensor that was made in inference mode has no version counter.
    """
    torch.autograd.graph.increment_version(changed)
    for tensor in changed if weights.is_watching() else ():
        if tensor.layout is torch.strided:
            weights.note_write(tensor.untyped_storage())


class CachesByWeights:
    """Keeps a `ProgramCache` for each set of weights that a graph is called with, until those weights change."""

    def __init__(self, places: frozenset[int]) -> None:
        self.places, self._ordered = places, sorted(places)
        """The indices of the frozen weights among the graph's inputs."""
        self._caches, self._has_met_inference_tensors = weights.ProgramsByWeights(), False

    def _versions(self, tensors: list[torch.Tensor]) -> list[int]:
        """Returns the tensors' version counters, leaving out inference tensors, which have none.

        Most models have no inference tensor and asking each takes time, so we ask only once we have met one.
        """
        if not self._has_met_inference_tensors:
            try:
                return [*map(_version, tensors)]
            except RuntimeError:
                if not any(map(_is_inference, tensors)):
                    raise
                self._has_met_inference_tensors = True
        return [*map(_version, filterfalse(_is_inference, tensors))]

    def __getitem__(self, inputs: list[Any]) -> ProgramCache[Any]:
        addresses, ids = addresses_and_ids(tensors := [*map(inputs.__getitem__, self._ordered)])
        stamp = compiles_so_far(), ids, self._versions(tensors)
        return self._caches.find(addresses, stamp) or self._caches.verify(
            addresses, stamp, [*map(_frozen_weight, tensors)]
        )
