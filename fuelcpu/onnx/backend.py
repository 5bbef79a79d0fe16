"""The interface of `onnx.backend.base`, which ONNX's own test runner takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx.backend.base import Backend, BackendRep, namedtupledict

from fuelcpu.onnx import InferenceSession, Unsupported

__all__ = ["prepare", "run_model", "supports_device"]


class _Prepared(BackendRep):  # type: ignore[misc]
    def __init__(self, session: InferenceSession) -> None:
        self._session = session

    def run(self, inputs: Any, **_: Any) -> Any:
        """Runs the model. `inputs` is one array, a list of them in the graph's order, or a dict."""
        if not isinstance(inputs, Mapping):
            names = [x.name for x in self._session.get_inputs()]
            inputs = dict(zip(names, [inputs] if isinstance(inputs, np.ndarray) else inputs, strict=False))
        outputs = namedtupledict("Outputs", [x.name for x in self._session.get_outputs()])
        return outputs(*self._session.run(None, inputs))


class _Backend(Backend):  # type: ignore[misc]
    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether the device is "CPU", the only one that is supported."""
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", precision: str | None = None, **_: Any) -> _Prepared:
        """Loads a ModelProto, a path or bytes, and returns an object with `run(inputs)`."""
        if not cls.supports_device(device):
            raise Unsupported(f"device is {device!r}, expected 'CPU'")
        source = model.SerializeToString() if hasattr(model, "SerializeToString") else model
        return _Prepared(InferenceSession(source, precision=precision))


prepare, run_model, supports_device = _Backend.prepare, _Backend.run_model, _Backend.supports_device
