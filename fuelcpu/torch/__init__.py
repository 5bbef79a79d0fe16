"""Runs PyTorch models on fuelcpu's kernels. See docs/pytorch.md.

`optimize(model)` packs a model's weights and compiles it for inference. `model.compile(backend="fuelcpu")` needs no
import, leaves the weights as they are, and can train. `explain` reports which ops ran where.
"""

from fuelcpu.torch._backend import backend

# Pickles of optimised models and stored graphs look up some of these names in this module.
from fuelcpu.torch._entry_points import CompiledForward  # noqa: F401
from fuelcpu.torch._explain import Explanation, GraphReport, explain
from fuelcpu.torch._optimize import optimize, pack_loaded, unpack_state  # noqa: F401
from fuelcpu.torch._packed_tensor import PackedTensor, restore_weight  # noqa: F401
from fuelcpu.torch._storing import StoredGraph  # noqa: F401

__all__ = ["Explanation", "GraphReport", "backend", "explain", "optimize"]

backend.__module__ = explain.__module__ = optimize.__module__ = __name__
