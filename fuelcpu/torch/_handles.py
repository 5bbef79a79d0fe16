"""Passes packed weights into PyTorch's graphs, which take only tensors.

A weight's handle is a tensor of the weight's shape in which every element is the same number, so it takes 8 bytes. A
graph calls the op `values` on the handle. The backend reads the number, and so knows which weight is meant.
"""

import itertools
import weakref

import torch
from torch import Tensor

from fuelcpu._compiler import packing
from fuelcpu._core.interop import to_torch
from fuelcpu.torch._fused import define

_weights: dict[int, packing.StoredWeight] = {}
_numbers = itertools.count(1)


def new_handle(weight: packing.StoredWeight, shape: tuple[int, ...]) -> Tensor:
    """Returns a handle that keeps the weight alive. It is a parameter, so that Dynamo treats its sizes as static."""
    _weights[number := next(_numbers)] = weight
    with torch.inference_mode(False):
        handle = torch.nn.Parameter(torch.full((), number, device="cpu").expand(shape), requires_grad=False)
    weakref.finalize(handle.untyped_storage(), _weights.pop, number).atexit = False
    return handle


def weight_of(handle: Tensor) -> packing.StoredWeight:
    return _weights[int(handle.as_strided((), ()))]


@define("(Tensor handle, ScalarType dtype) -> Tensor")
def values(handle: Tensor, dtype: torch.dtype) -> Tensor:
    """Unpacks the weight that a handle stands for."""
    return to_torch(packing.values_of(weight_of(handle), dtype)).view(handle.shape)  # type: ignore[no-any-return]


def _shape(handle: Tensor, dtype: torch.dtype) -> Tensor:
    return handle.new_empty(handle.shape, dtype=dtype)


torch.library.register_fake(values, _shape)
