"""`QuantizedWeight`: a weight in its file layout."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from fuelcpu import _scalars
from fuelcpu._dtype_names import GGML_FORMATS
from fuelcpu._dtypes import Array, as_dtype
from fuelcpu._errors import FuelTypeError, FuelValueError, blaming
from fuelcpu._geometry import Fields, Shape
from fuelcpu._interop import as_array
from fuelcpu._native import lib
from fuelcpu._storage import CpuStorageBytes
from fuelcpu.ops._spec import Spec, rounded

_PICKLE_VERSION = 1


class Coding(NamedTuple):
    """How a weight's bytes are to be read. A dense weight's format is None."""

    format: str | None
    shape: Shape
    block_size: int = 0  # NF4's
    scale: float = 0  # fp8's
    packed: bool = False

    def fields(self) -> Fields:
        """For the routines of GGML and NF4 weights."""
        format = self.format if self.format in GGML_FORMATS else 0
        return {
            "format": format,
            "block_size": self.block_size,
            "packed": self.packed,
            "n": self.shape[0],
            "k": self.shape[1],
        }

    def row_bytes(self) -> int:
        """The bytes of codes that a row takes. It checks that k fits the format."""
        k = self.shape[1]
        if self.format in GGML_FORMATS:
            code = getattr(lib, f"FC_{str(self.format).upper()}")
            size, width = int(lib.fc_block_size(code)), int(lib.fc_block_bytes(code, self.packed))
        elif self.format == "nf4":
            size = math.lcm(2, _scalars.integer("block_size", self.block_size, 1))
            width = size // 2
        else:
            size = width = 1
        if k % size or (k == 0 and self.format == "nf4"):
            raise FuelValueError(f"k is {k}, expected a {'positive ' * (k == 0)}multiple of {size} for {self.format}")
        return k // size * width


def matrix_shape(shape: Any) -> Shape:
    return _scalars.sizes("shape", _scalars.sequence("shape", shape, 2))


def checked_scale(scale: Any) -> float:
    value = float(rounded(_scalars.real("scale", scale), np.float32))
    if not 0 < value < math.inf:
        raise FuelValueError(f"scale is {scale}, expected a positive f32")
    return value


def _rows_of(name: str, values: Array, coding: Coding, width: int, unit: str) -> Array:
    if values.size != (expected := coding.shape[0] * width):
        raise FuelValueError(
            f"{name} holds {values.size} {unit}, expected {expected} for {coding.format} of shape {coding.shape}"
        )
    return np.ascontiguousarray(values).reshape(coding.shape[0], width)


def _bytes_of(data: Any) -> Array:
    """A view if the data is contiguous, so that a memory map stays one."""
    if isinstance(data, np.ndarray) and not data.flags.c_contiguous:
        data = np.ascontiguousarray(data)
    return CpuStorageBytes.borrow(data).as_slice("u8")


class QuantizedWeight:
    """An `[n, k]` weight in GGML blocks, NF4 or scaled fp8. `ops.quantize` and the class methods make one."""

    __module__ = "fuelcpu"
    __slots__ = ("_absmax", "_coding", "_data")
    _absmax: Array | None
    _coding: Coding
    _data: Array

    def __init__(self) -> None:
        raise FuelTypeError("QuantizedWeight: called directly, expected ops.quantize or one of the from_ methods")

    @classmethod
    def _of(cls, coding: Coding, data: Any, absmax: Any = None) -> Self:
        return cls.__new__(cls)._hold(coding, data, absmax)

    def _hold(self, coding: Coding, data: Any, absmax: Any) -> Self:
        self._coding, self._absmax = coding, None
        self._data = _rows_of("data", _bytes_of(data), coding, coding.row_bytes(), "bytes")
        if coding.format == "nf4":
            scales = as_array("absmax", absmax)
            Spec("absmax", scales.shape, scales.dtype).tag(["f32"])
            self._absmax = _rows_of("absmax", scales, coding, coding.shape[1] // coding.block_size, "scales")
        return self

    @classmethod
    def from_ggml(cls, data: Any, format: str, shape: Any) -> Self:
        """Raw GGML blocks, from an array or any buffer. Nothing is copied, so a memory map stays a memory map."""
        with blaming("from_ggml"):
            return cls._of(Coding(_scalars.weight_format("format", format), matrix_shape(shape)), data)

    @classmethod
    def from_gguf(cls, tensor: Any) -> Self:
        """A quantised matrix from the `gguf` package's reader, with no copy."""
        with blaming("from_gguf"):
            if not hasattr(tensor, "tensor_type"):
                raise FuelTypeError(f"tensor is a {type(tensor).__name__}, expected one of GGUFReader.tensors")
            format = _scalars.weight_format(f"the format of {tensor.name}", tensor.tensor_type.name)
            return cls._of(Coding(format, matrix_shape([int(size) for size in reversed(tensor.shape)])), tensor.data)

    @classmethod
    def from_nf4(cls, packed: Any, absmax: Any, shape: Any, block_size: int = 64, first_nibble: str = "low") -> Self:
        """Two codes to a byte, and an f32 scale for each block of a row. bitsandbytes' `first_nibble` is "high"."""
        with blaming("from_nf4"):
            codes = _bytes_of(packed)
            if _scalars.one_of("first_nibble", first_nibble, ("low", "high")) == "high":
                codes = codes << 4 | codes >> 4
            return cls._of(Coding("nf4", matrix_shape(shape), _scalars.size("block_size", block_size)), codes, absmax)

    @classmethod
    def from_bitsandbytes(cls, packed: Any, quant_state: Any) -> Self:
        """The results of bitsandbytes' `quantize_4bit` with `quant_type="nf4"`, double quantisation included."""
        with blaming("from_bitsandbytes"):
            _scalars.one_of("quant_state.quant_type", getattr(quant_state, "quant_type", None), ["nf4"])
            if getattr(quant_state, "packing_format_for_cpu", False):
                raise FuelValueError("bitsandbytes has repacked this weight for its own kernel, expected it as loaded")
            absmax = as_array("absmax", quant_state.absmax.cpu())
            if quant_state.nested:
                inner = quant_state.state2
                table, scales = (as_array("state2", tensor.cpu()) for tensor in (inner.code, inner.absmax))
                absmax = table[absmax] * scales.repeat(inner.blocksize)[: absmax.size] + np.float32(
                    float(quant_state.offset)
                )
            shape, block_size = matrix_shape(quant_state.shape), quant_state.blocksize
            # Its blocks run on across rows. Shorter ones that end with each row describe the same values.
            size = math.gcd(block_size, shape[1])
            absmax = absmax.astype(np.float32).repeat(block_size // size)[: math.prod(shape) // size]
            return cls.from_nf4(packed.cpu(), absmax, shape, size, "high")

    @property
    def format(self) -> str:
        """Such as "q4_k", "nf4" or "f8e4m3"."""
        return str(self._coding.format)

    @property
    def shape(self) -> Shape:
        """`(n, k)`."""
        return self._coding.shape

    @property
    def data(self) -> Array:
        """Read-only uint8, one row of blocks or codes for each row of the weight."""
        return self._data

    @property
    def absmax(self) -> Array | None:
        """NF4's scales, `[n, k / block_size]`, and None for other formats."""
        return self._absmax

    @property
    def block_size(self) -> int | None:
        """NF4's, and None for other formats."""
        return self._coding.block_size or None

    @property
    def scale(self) -> float | None:
        """What an fp8 code is multiplied by, and None for other formats."""
        return self._coding.scale or None

    @property
    def nbytes(self) -> int:
        """The memory held, scales included."""
        return self._data.nbytes + (0 if self._absmax is None else self._absmax.nbytes)

    def _parts(self) -> list[Array]:
        """The codes, and for NF4 the scales."""
        codes = self._data.view(as_dtype("f8e4m3")) if self.format == "f8e4m3" else self._data
        return [codes] if self._absmax is None else [codes, self._absmax]

    def __getstate__(self) -> tuple[Any, ...]:
        absmax = None if self._absmax is None else CpuStorageBytes.borrow(self._absmax)
        return _PICKLE_VERSION, *self._coding[:4], CpuStorageBytes.borrow(self._data), absmax

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        with blaming("QuantizedWeight"):
            _scalars.one_of("the pickle's format version", state[0], [_PICKLE_VERSION])
            *coding, data, absmax = state[1:]
            self._hold(Coding(*coding), data, None if absmax is None else absmax.as_slice("f32"))

    def __repr__(self) -> str:
        return f"<QuantizedWeight {self.format}{list(self.shape)}>"
