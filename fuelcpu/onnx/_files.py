"""Reads a model's file and its tensors. Both are untrusted."""

import math
import os
import sys
from functools import cache
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import numpy as np

from fuelcpu._core.dtypes import Array, Dtype, as_dtype
from fuelcpu._core.errors import FuelTypeError
from fuelcpu.onnx._errors import InvalidGraph, InvalidProtobuf, NoSuchFile
from fuelcpu.onnx._types import NIBBLES, dtype_of

_TYPED_FIELDS = {1: "float_data", 7: "int64_data", 11: "double_data", 12: "uint64_data", 13: "uint64_data"}
"""The TensorProto field that holds each type's elements. Every other type has its bits in int32_data."""


@cache
def protobuf_classes() -> Any:
    """Returns the `onnx` package's module of protobuf classes.

    Only that module is loaded, since importing the whole package takes longer than loading most models.
    """
    if loaded := sys.modules.get("onnx.onnx_ml_pb2"):
        return loaded
    if not (package := find_spec("onnx")) or not package.origin:
        raise ModuleNotFoundError("fuelcpu.onnx needs the onnx package: pip install 'fuelcpu[onnx]'", name="onnx")
    spec: Any = spec_from_file_location("onnx.onnx_ml_pb2", Path(package.origin).with_name("onnx_ml_pb2.py"))
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def read_model(source: Any) -> tuple[Any, Path | None]:
    """Parses a path or bytes. Returns the ModelProto, and the path if there was one."""
    model = protobuf_classes().ModelProto()
    from google.protobuf.message import DecodeError

    if not isinstance(source, str | os.PathLike | bytes):
        raise FuelTypeError(f"the model is a {type(source).__name__}, expected a path or bytes")
    path = None if isinstance(source, bytes) else Path(source)
    if path and not path.is_file():
        raise NoSuchFile(f"{path} is no file")
    content = path.read_bytes() if path else source
    try:
        model.ParseFromString(content)
    except DecodeError as error:
        is_pointer = isinstance(content, bytes) and content.startswith(b"version https://git-lfs")
        why = "it is a Git LFS pointer" if is_pointer else f"it is damaged, cut short or nested too deeply ({error})"
        raise InvalidProtobuf(f"{path or 'the model'} is no ONNX model: {why}") from None
    if not model.HasField("graph"):
        raise InvalidProtobuf(f"{path or 'the model'} is no ONNX model: it has no graph")
    return model, path


def expect_text(*names: str | bytes) -> None:
    """Refuses strings that are not UTF-8, which protobuf returns as bytes."""
    if bytes in map(type, names):
        raise InvalidProtobuf(f"the model is damaged: {next(x for x in names if type(x) is bytes)!r} is not UTF-8")


def _data_file(location: str, model: Path | None) -> Path:
    """Resolves the location of external data, which must be inside the model's folder.

    A link may lead out of it only to the folder where the model really lies, as links in Hugging Face's cache do.
    """
    if model is None:
        raise InvalidGraph(f"its data is in {location!r}, so the model must be opened by its path")
    folder = Path(os.path.realpath(model.parent))
    named = Path(os.path.normpath(folder / location.replace("\0", "")))
    real = Path(os.path.realpath(named))
    is_beside = real.is_relative_to(folder) or real.parent == Path(os.path.realpath(model)).parent
    if not named.is_relative_to(folder) or not is_beside:
        raise InvalidGraph(f"its data is in {location!r}, which is outside the model's folder")
    if not real.is_file():
        raise NoSuchFile(f"the model has data in {named}, which is no file")
    return real


def _external_bytes(tensor: Any, count: int, model: Path | None) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    expect_text(*entries.values())
    path = _data_file(entries.get("location", ""), model)
    offset, length = entries.get("offset", "0"), entries.get("length", str(count))
    if not (offset.isdecimal() and length.isdecimal()) or int(length) not in (0, count):
        raise InvalidGraph(f"its data has offset {offset!r} and length {length!r}, expected {count} bytes")
    if int(offset) + count > (size := path.stat().st_size):
        raise InvalidGraph(f"its data ends at byte {int(offset) + count} of {path.name}, which has {size}")
    return np.fromfile(path, np.uint8, count, offset=int(offset))


def _typed_bytes(tensor: Any, dtype: Dtype) -> Array:
    field = _TYPED_FIELDS.get(tensor.data_type, "int32_data")
    values = np.array(getattr(tensor, field), field.removesuffix("_data"))
    return values.astype(dtype if values.dtype.kind == "f" else f"u{dtype.itemsize}").view(np.uint8)


def read_tensor(tensor: Any, model: Path | None) -> Array:
    """Converts a TensorProto to an array, after checking its size. 4-bit integers are widened to bytes."""
    nibbles, shape = NIBBLES.get(tensor.data_type), tuple(tensor.dims)
    dtype, size = as_dtype(nibbles) if nibbles else dtype_of(tensor.data_type), math.prod(shape)
    count = (size + 1) // 2 if nibbles else size * dtype.itemsize
    try:
        if len(shape) > 32 or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**56:
            raise InvalidGraph(f"its shape is {list(shape)}")
        if tensor.data_location == tensor.EXTERNAL:
            data = _external_bytes(tensor, count, model)
        elif tensor.HasField("raw_data"):
            data = np.frombuffer(tensor.raw_data, np.uint8)
        else:
            data = _typed_bytes(tensor, dtype)
        if data.size != count:
            raise InvalidGraph(f"it holds {data.size} bytes, expected {count} for the shape {list(shape)}")
    except InvalidGraph as error:
        raise InvalidGraph(f"the tensor {tensor.name!r}: {error}") from None
    if nibbles:
        data = np.stack([data << 4, data], 1).reshape(-1)[:size].view(dtype) >> 4
    return data.view(dtype).reshape(shape)
