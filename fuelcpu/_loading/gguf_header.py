"""Reads a GGUF file's header, and checks each count, length and offset against the size of the file.

The `gguf` package's reader trusts those numbers, so only its table of tensor types is used here.
"""

import math
import struct
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.dtypes import NUMPY_NAMES, Array
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import Shape
from fuelcpu._core.weight_formats import GGML_FORMATS
from fuelcpu._loading.files import is_gguf, package, reading

# The types of a field's value, by their numbers in the file. Scalars have their codes in `struct`.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LEAST_ITEM_BYTES, _LEAST_FIELD_BYTES, _LEAST_TENSOR_BYTES = 8, 13, 24
_MOST_AXES = 8
# llama.cpp never stores q8_1, and differs from the package on the size of its block.
_FORMATS = [name for name in GGML_FORMATS if name != "q8_1"]


class Tensor(NamedTuple):
    name: str
    format: str
    """One of GGML's formats, or a dtype's name."""
    shape: Shape
    data: Array
    """The tensor's bytes, as a view of the file."""


class _Entry(NamedTuple):
    name: str
    shape: Shape
    type_number: int
    offset: int


class _Cursor:
    """Reads the header's values in order. Damage raises ValueError, which `reading` reports as a damaged file."""

    def __init__(self, data: Array) -> None:
        self.data, self.position = data.data, 0

    def take(self, size: int) -> memoryview:
        start, self.position = self.position, self.position + size
        if self.position > len(self.data):
            raise ValueError(f"its header runs to byte {self.position} of {len(self.data)}")
        return self.data[start : self.position]

    def scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str, least_bytes: int) -> int:
        if (count := int(self.scalar("Q"))) * least_bytes > len(self.data) - self.position:
            raise ValueError(f"it claims {count} {what}, and has only {len(self.data)} bytes")
        return count

    def string(self, errors: str = "strict") -> str:
        return str(self.take(self.scalar("Q")), "utf-8", errors)

    def value(self, kind: int) -> Any:
        """Reads one field's value. An array of numbers is returned as a view of the file."""
        if kind in _SCALARS:
            return self.scalar(_SCALARS[kind])
        if kind == _STRING:
            return self.string("replace")  # A vocabulary may hold part of a character.
        if kind != _ARRAY:
            raise ValueError(f"a field has the unknown type {kind}")
        if (item := self.scalar("I")) in _SCALARS:
            dtype = np.dtype(f"<{_SCALARS[item]}")
            return np.frombuffer(self.take(self.count("numbers in an array", dtype.itemsize) * dtype.itemsize), dtype)
        return [self.value(item) for _ in range(self.count("items in an array", _LEAST_ITEM_BYTES))]

    def entry(self) -> _Entry:
        name = self.string()
        if (rank := self.scalar("I")) > _MOST_AXES:
            raise ValueError(f"{name} claims {rank} axes")
        shape = tuple(reversed([self.scalar("Q") for _ in range(rank)]))
        return _Entry(name, shape, self.scalar("I"), self.scalar("Q"))


def _check_version(cursor: _Cursor) -> None:
    if bytes(cursor.take(4)) != b"GGUF":
        raise ValueError("it does not start with GGUF")
    if (version := cursor.scalar("I")) in (2 << 24, 3 << 24):
        raise FuelValueError("it is big-endian, expected little-endian: convert it with gguf-convert-endian")
    scalars.one_of("its GGUF version", version, (2, 3))


def _format_and_bytes(entry: _Entry) -> tuple[str, int]:
    types = {int(kind): (kind.name, *sizes) for kind, sizes in package("gguf").GGML_QUANT_SIZES.items()}
    unknown = f"type {entry.type_number}, which the installed gguf package does not know", 0, 0
    name, block_size, block_bytes = types.get(entry.type_number, unknown)
    if name.lower() not in (*_FORMATS, *NUMPY_NAMES):
        raise FuelValueError(f"{entry.name} is in {name}, expected floats or one of {', '.join(_FORMATS)}")
    count = math.prod(entry.shape)
    if math.prod(entry.shape[-1:]) % block_size or (not count and block_size > 1):
        raise ValueError(f"{entry.name} has shape {entry.shape}, expected rows of whole {name} blocks")
    if math.prod(filter(None, entry.shape)) >= 1 << 59:
        raise ValueError(f"{entry.name} claims the shape {entry.shape}")
    return name.lower(), count // block_size * block_bytes


def _tensors(entries: list[_Entry], data: Array, alignment: int) -> list[Tensor]:
    """Checks each entry's position and returns the tensors. The offsets count from the start of `data`."""
    tensors, spans = [], []
    for entry in entries:
        format, size = _format_and_bytes(entry)
        if entry.offset % alignment:
            raise ValueError(f"{entry.name} is at offset {entry.offset}, expected a multiple of {alignment}")
        if size and (end := entry.offset + size) > len(data):
            raise ValueError(f"{entry.name} ends at byte {end} of the data, which has {len(data)}")
        tensors.append(Tensor(entry.name, format, entry.shape, data[entry.offset :][:size]))
        spans += [(entry.offset, entry.offset + size, entry.name)] if size else []
    for (_, end, first), (start, _, second) in pairwise(sorted(spans)):
        if start < end:
            raise ValueError(f"{first} overlaps {second}")
    return tensors


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_plain, value)]
    return value.tolist() if isinstance(value, np.ndarray) else value


def read(path: Path) -> tuple[list[Tensor], dict[str, Any]]:
    """Returns the memory-mapped tensors, and the metadata fields."""
    is_gguf(path)
    with reading(path, "GGUF"):
        cursor = _Cursor(data := np.memmap(path, np.uint8, "r").view(np.ndarray))
        _check_version(cursor)
        tensor_count, fields = cursor.count("tensors", _LEAST_TENSOR_BYTES), {}
        for _ in range(cursor.count("fields", _LEAST_FIELD_BYTES)):
            if (name := cursor.string()) in fields:
                raise ValueError(f"it has two fields named {name!r}")
            fields[name] = cursor.value(cursor.scalar("I"))
        entries: dict[str, _Entry] = {}
        for _ in range(tensor_count):
            if (entry := cursor.entry()).name in entries:
                raise ValueError(f"it has two tensors named {entry.name!r}")
            entries[entry.name] = entry
        if (alignment := scalars.integer("general.alignment", fields.get("general.alignment", 32), 1)).bit_count() > 1:
            raise ValueError(f"general.alignment is {alignment}, expected a power of two")
        tensors = _tensors([*entries.values()], data[cursor.position + -cursor.position % alignment :], alignment)
        return tensors, {name: _plain(value) for name, value in fields.items()}
