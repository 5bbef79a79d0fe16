"""Reads a GGUF file, or the several that one was split into."""

import math
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from fuelcpu import QuantizedWeight, ops
from fuelcpu._core import scalars
from fuelcpu._core.dtypes import NUMPY_NAMES, as_dtype
from fuelcpu._core.errors import FuelValueError, error_prefix
from fuelcpu._loading import gguf_header
from fuelcpu._loading.files import Contents, Makers
from fuelcpu._loading.gguf_header import Tensor
from fuelcpu.ops import _sources


def _other_parts(path: Path, metadata: dict[str, Any]) -> Iterable[Path]:
    with error_prefix(str(path)):
        if (count := scalars.size("split.count", metadata.get("split.count", 1))) <= 1:
            return []
        if place := scalars.size("split.no", metadata.get("split.no", 0)):
            raise FuelValueError(f"it is part {place + 1} of {count}, expected the first")
        if not (named := re.fullmatch(rf"(.*)-00001(-of-{count:05}\.gguf)", path.name, re.IGNORECASE)):
            raise FuelValueError(f"it is part 1 of {count}, expected a name that ends in -00001-of-{count:05}.gguf")
    return (path.with_name(f"{named[1]}-{at:05}{named[2]}") for at in range(2, count + 1))


def _weight(tensor: Tensor, scale: Tensor | None = None) -> Any:
    """Returns a tensor as an array or a `QuantizedWeight`. A quantised one without 2 or 3 axes is dequantised."""
    _, format, shape, data = tensor
    if format in NUMPY_NAMES:
        return data.view(as_dtype(format)).reshape(shape)
    matrix = shape if len(shape) in (2, 3) else (math.prod(shape[:-1]), shape[-1])
    if scale is None:
        weight = QuantizedWeight.from_ggml(data, format, matrix)
    else:
        weight = QuantizedWeight._of(*_sources.scaled_nvfp4(data, matrix, _weight(scale)))
    return weight if matrix == shape else ops.dequantize(weight).reshape(shape)


def read(path: Path) -> Contents:
    listed, metadata = gguf_header.read(path)
    for at, part in enumerate(_other_parts(path, metadata), 1):
        more, fields = gguf_header.read(part)
        if fields.get("split.no") != at:
            raise FuelValueError(f"{part}: it is not part {at + 1} of this model")
        listed += more
    tensors = {tensor.name: tensor for tensor in listed}
    if not len(tensors) == len(listed) == (expected := metadata.get("split.tensors.count", len(listed))):
        raise FuelValueError(f"{path}: its parts hold {len(tensors)} different tensors, expected {expected}")
    makers: Makers = {name: partial(_weight, tensor) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if tensor.format == "nvfp4" and (scale := f"{name.removesuffix('.weight')}.scale") in tensors:
            makers[name] = partial(_weight, tensor, tensors[scale])
            makers.pop(scale, None)
    return Contents(makers, metadata)
