"""Arrays in files: .npy, .npz, safetensors and raw bytes, and saved cases. Nothing is ever unpickled."""

import io
import json
import math
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, is_dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.dtypes import Array, as_dtype, short_name
from fuelcpu._core.errors import FuelError, FuelValueError, blaming

_CASE_VERSION = 1
_SAFETENSORS_NAMES = {"f8_e4m3": "f8e4m3", "f8_e5m2": "f8e5m2"}


def _npy(data: bytes) -> Array:
    # NumPy writes this code for e5m2, and cannot read it back.
    if b"'<f1'" in data[:128]:
        return _npy(data.replace(b"'<f1'", b"'|u1'", 1)).view(as_dtype("f8e5m2"))
    array: Array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    return array


def _safetensors(data: bytes) -> dict[str, Array]:
    start = 8 + int.from_bytes(data[:8], "little")
    arrays = {}
    for name, entry in json.loads(data[8:start]).items():
        if name != "__metadata__":
            (begin, end), code = entry["data_offsets"], entry["dtype"].lower()
            if not 0 <= begin <= end <= len(data) - start:
                raise ValueError(f"{name} ends at byte {start + end} of {len(data)}")
            part = memoryview(data)[start + begin : start + end]
            arrays[name] = np.frombuffer(part, as_dtype(_SAFETENSORS_NAMES.get(code, code))).reshape(entry["shape"])
    return arrays


def read_arrays(path: Path) -> dict[str, Array] | bytes:
    """By name, with "" for the one array of a .npy. A file of no known format gives its bytes."""
    data = path.read_bytes()
    marks = {
        ".npy": data.startswith(b"\x93NUMPY"),
        ".npz": data.startswith(b"PK\x03\x04"),
        ".safetensors": data[4:10] == b'\0\0\0\0{"',
    }
    kind = next((ending for ending, seen in marks.items() if seen), path.suffix.lower())
    try:
        if kind == ".npz":
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                if any(name.endswith(".pkl") for name in archive.namelist()):
                    raise FuelValueError("it is a pickle, which could run code. Save it as safetensors or .npy")
                return {name.removesuffix(".npy"): _npy(archive.read(name)) for name in archive.namelist()}
        return {"": _npy(data)} if kind == ".npy" else _safetensors(data) if kind == ".safetensors" else data
    except FuelError:
        raise
    except (
        ValueError,
        EOFError,
        KeyError,
        TypeError,
        AttributeError,
        SyntaxError,
        TokenError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        cause = (
            "holds pickled objects, which could run code"
            if "pickle" in str(error)
            else f"is truncated or damaged: {error}"
        )
        raise FuelValueError(f"this {kind} file {cause}") from None


def from_raw(data: bytes, dtype: str | None, shape: Sequence[int] | None) -> Array:
    if dtype is None or shape is None:
        raise FuelValueError(
            "it is no .npy, .npz or safetensors. For raw bytes, write FILE:DTYPE:SHAPE, as in x.bin:bf16:4x8"
        )
    if len(data) != (expected := math.prod(shape) * as_dtype(dtype).itemsize):
        raise FuelValueError(f"it holds {len(data)} bytes, expected {expected} for {dtype}{list(shape)}")
    return np.frombuffer(data, as_dtype(dtype)).reshape(shape)


def save_case(path: Path, op: str, inputs: Sequence[Array], options: Mapping[str, Any]) -> None:
    """The arrays go as bytes, and `case` is JSON that says what they are."""
    arrays = {str(at): x for at, x in enumerate(inputs)} | {
        name: x for name, x in options.items() if isinstance(x, np.ndarray)
    }
    plain = {name: x for name, x in options.items() if name not in arrays}
    kinds = {name: [short_name(x.dtype), x.shape] for name, x in arrays.items()}
    text = json.dumps(
        {"format_version": _CASE_VERSION, "op": op, "options": plain, "arrays": kinds},
        default=lambda x: asdict(x) if is_dataclass(x) else x.item() if isinstance(x, np.generic) else np.dtype(x).name,  # type: ignore[arg-type]
    )
    stored: dict[str, Any] = {name: np.frombuffer(x.tobytes(), np.uint8) for name, x in arrays.items()}
    with path.open("wb") as file:
        np.savez_compressed(file, case=np.array(text), **stored)


def load_case(path: Path) -> tuple[str, list[Array], dict[str, Any]]:
    with blaming(str(path)):
        stored = read_arrays(path)
        if isinstance(stored, bytes) or "case" not in stored:
            raise FuelValueError("it holds no case, expected a .npz from Report.save")
        case = json.loads(stored["case"].item())
        scalars.one_of("format_version", case["format_version"], [_CASE_VERSION])
        arrays = {name: from_raw(stored[name].tobytes(), *kind) for name, kind in case["arrays"].items()}
    inputs = [arrays.pop(name) for name in list(arrays) if name.isdigit()]
    return case["op"], inputs, case["options"] | arrays
