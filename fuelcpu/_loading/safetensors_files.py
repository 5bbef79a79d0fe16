"""Reads a safetensors file."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from fuelcpu._core.dtypes import NUMPY_NAMES, Array, as_dtype
from fuelcpu._core.errors import FuelValueError
from fuelcpu._loading.files import is_gguf, package, reading

_TYPES = {name.upper(): name for name in NUMPY_NAMES}
_TYPES |= {"F8_E4M3": "f8e4m3", "F8_E5M2": "f8e5m2", "F8_E8M0": "u8", "BOOL": "bool", "C64": "complex64"}


def read(path: Path) -> tuple[dict[str, Array], dict[str, Any]]:
    """The package would copy each tensor. It checks that they fill the end of the file, which tells where they lie."""
    is_gguf(path)
    with reading(path, "safetensors"), package("safetensors").safe_open(path, "np") as file:
        data, tensors = np.memmap(path, np.uint8, "r").view(np.ndarray), {}
        for name in reversed(file.offset_keys()):
            kind, shape = (entry := file.get_slice(name)).get_dtype(), entry.get_shape()
            if kind not in _TYPES:
                raise FuelValueError(f"{name} is of type {kind}, which is not supported")
            dtype = as_dtype(_TYPES[kind])
            data, own = np.split(data, [len(data) - math.prod(shape) * dtype.itemsize])
            tensors[name] = own.view(dtype).reshape(shape)
        return dict(reversed(tensors.items())), file.metadata() or {}
