"""Maps the tensors of a safetensors file into memory.

The safetensors package parses and checks the header. It would copy each tensor, and cannot give NumPy bf16 or fp8, so
the arrays are made here. The package has checked that the tensors fill the end of the file, which gives their places.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fuelcpu._core.dtypes import NUMPY_NAMES, Array, as_dtype
from fuelcpu._core.errors import FuelValueError

_DTYPES = {name.upper(): name for name in NUMPY_NAMES}
_DTYPES |= {"F8_E4M3": "f8e4m3", "F8_E5M2": "f8e5m2", "BOOL": "bool", "C64": "complex64"}


class StoredTensor(NamedTuple):
    code: str
    """The file's name for its dtype, such as "F8_E4M3"."""
    shape: list[int]
    data: Array
    """The tensor's bytes, as a read-only view of the file."""

    def array(self) -> Array:
        if self.code not in _DTYPES:
            raise FuelValueError(f"it holds {self.code}, which is not supported")
        return self.data.view(as_dtype(_DTYPES[self.code])).reshape(self.shape)


def _bits_of(code: str) -> int:
    """Returns the width of a dtype, which is the first number in its code, as in "BF16" and "F8_E4M3"."""
    return 8 if code == "BOOL" else int(code.partition("_")[0].lstrip("BCFIU"))


def map_tensors(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Returns the tensors in file order, and the metadata. A damaged file raises the safetensors package's error."""
    import safetensors

    with safetensors.safe_open(path, "np") as file:
        data, tensors = np.memmap(path, np.uint8, "r").view(np.ndarray), {}
        for name in reversed(file.offset_keys()):
            code, shape = (entry := file.get_slice(name)).get_dtype(), entry.get_shape()
            data, own = np.split(data, [len(data) - math.prod(shape) * _bits_of(code) // 8])
            tensors[name] = StoredTensor(code, shape, own)
        return dict(reversed(tensors.items())), file.metadata() or {}
