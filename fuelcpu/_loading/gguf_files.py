"""Reads a GGUF file, or the several that one was split into."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fuelcpu import QuantizedWeight, ops
from fuelcpu._core.dtypes import NUMPY_NAMES, as_dtype
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.weight_formats import GGML_FORMATS
from fuelcpu._loading.files import Contents, Makers, is_gguf, package, reading
from fuelcpu.ops import _sources


def _read_one(path: Path) -> tuple[list[Any], dict[str, Any]]:
    is_gguf(path)
    with reading(path, "GGUF"):
        reader = package("gguf").GGUFReader(path)
        if reader.endianess.name == "BIG":
            raise FuelValueError("it is big-endian, expected little-endian: convert it with gguf-convert-endian")
        for tensor in reader.tensors:
            if (kind := tensor.tensor_type.name).lower() not in (*GGML_FORMATS, *NUMPY_NAMES):
                raise FuelValueError(f"{tensor.name} is in {kind}, expected floats or one of {', '.join(GGML_FORMATS)}")
        fields = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
        return reader.tensors, fields


def _other_parts(path: Path, metadata: dict[str, Any]) -> list[Path]:
    if (count := metadata.get("split.count", 1)) <= 1:
        return []
    if place := metadata.get("split.no", 0):
        raise FuelValueError(f"{path}: it is part {place + 1} of {count}, expected the first")
    if not (named := re.fullmatch(rf"(.*)-00001(-of-{count:05}\.gguf)", path.name, re.IGNORECASE)):
        raise FuelValueError(f"{path}: it is part 1 of {count}, expected a name that ends in -00001-of-{count:05}.gguf")
    return [path.with_name(f"{named[1]}-{at:05}{named[2]}") for at in range(2, count + 1)]


def _weight(tensor: Any, scale: Any = None) -> Any:
    kind, shape = tensor.tensor_type.name.lower(), tuple(int(size) for size in reversed(tensor.shape))
    data = np.asarray(tensor.data)
    if kind in NUMPY_NAMES:
        return data.view(as_dtype(kind)).reshape(shape)
    if scale is not None:
        return QuantizedWeight._of(*_sources.scaled_nvfp4(data, shape, _weight(scale)))
    if len(shape) in (2, 3):
        return QuantizedWeight.from_gguf(tensor)
    return ops.dequantize(QuantizedWeight.from_ggml(data, kind, (tensor.n_elements // shape[-1], shape[-1]))).reshape(
        shape
    )


def read(path: Path) -> Contents:
    listed, metadata = _read_one(path)
    for at, part in enumerate(_other_parts(path, metadata), 1):
        more, fields = _read_one(part)
        if fields.get("split.no") != at:
            raise FuelValueError(f"{part}: it is not part {at + 1} of this model")
        listed += more
    tensors = {tensor.name: tensor for tensor in listed}
    if not len(tensors) == len(listed) == (expected := metadata.get("split.tensors.count", len(listed))):
        raise FuelValueError(f"{path}: its parts hold {len(tensors)} different tensors, expected {expected}")
    makers: Makers = {name: partial(_weight, tensor) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if tensor.tensor_type.name == "NVFP4" and (scale := f"{name.removesuffix('.weight')}.scale") in tensors:
            makers[name] = partial(_weight, tensor, tensors[scale])
            del makers[scale]
    return Contents(makers, metadata)
