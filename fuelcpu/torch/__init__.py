"""The PyTorch backend: `model.compile(backend="fuelcpu")`. PyTorch finds it by name, with no import."""

from fuelcpu.torch._backend import backend
from fuelcpu.torch._explain import Explanation, GraphReport, explain

__all__ = ["Explanation", "GraphReport", "backend", "explain"]

backend.__module__ = explain.__module__ = __name__
