"""Runs .onnx files through ONNX Runtime's interface: `import fuelcpu.onnx as ort`. See docs/onnx.md."""

from importlib import import_module as _import_module
from typing import Any as _Any

from fuelcpu._core.pickled_names import publish as _publish
from fuelcpu.onnx._errors import Fail, InvalidArgument, InvalidGraph, InvalidProtobuf, NoSuchFile, Unsupported
from fuelcpu.onnx._install import install
from fuelcpu.onnx._interface import ModelMetadata, NodeArg
from fuelcpu.onnx._options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from fuelcpu.onnx._rules.random import set_seed
from fuelcpu.onnx._session import Explanation, InferenceSession, IOBinding

__version__ = "1.24.0"
"""The release of ONNX Runtime whose interface this follows, since libraries check it."""

__all__ = [
    "ExecutionMode", "Explanation", "Fail", "GraphOptimizationLevel", "IOBinding", "InferenceSession",
    "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "ModelMetadata", "NoSuchFile", "NodeArg", "RunOptions",
    "SessionOptions", "Unsupported", "disable_telemetry_events", "get_all_providers", "get_available_providers",
    "get_device", "install", "set_default_logger_severity", "set_seed",
]  # fmt: skip

_publish(__name__, __all__)


def __getattr__(name: str) -> _Any:
    """Imports `backend` on first use, since it imports all of the `onnx` package."""
    if name == "backend":
        return _import_module("fuelcpu.onnx.backend")
    raise AttributeError(f"module 'fuelcpu.onnx' has no attribute {name!r}")
