"""Stands in for ONNX Runtime, for libraries that open their own sessions."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from fuelcpu._core.errors import FuelError
from fuelcpu.onnx import _errors, _types


class _TypeHelper:
    @staticmethod
    def ort_type_to_numpy_type(name: str) -> Any:
        return _types.dtype_named(name).type


def install() -> None:
    """Makes `import onnxruntime` give `fuelcpu.onnx`. Call this before importing any library that uses ONNX Runtime."""
    ours = sys.modules["fuelcpu.onnx"]
    if sys.modules.setdefault("onnxruntime", ours) is not ours:
        raise FuelError("install: onnxruntime has been imported already, expected this call to come first")
    errors = {name: x for name, x in vars(_errors).items() if isinstance(x, type)}
    errors |= {"NotImplemented": _errors.Unsupported, "RuntimeException": _errors.Fail}
    submodules: dict[str, dict[str, Any]] = {
        "capi": {},
        "capi.onnxruntime_pybind11_state": errors,
        "transformers": {},
        "transformers.io_binding_helper": {"TypeHelper": _TypeHelper},
    }
    for name, contents in submodules.items():
        module = sys.modules[f"onnxruntime.{name}"] = ModuleType(f"onnxruntime.{name}")
        vars(module).update(contents, __spec__=ModuleSpec(module.__name__, None), __path__=[])
        parent, _, last = module.__name__.rpartition(".")
        setattr(sys.modules[parent], last, module)
