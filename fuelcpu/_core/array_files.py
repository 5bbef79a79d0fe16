"""Reads .npy, .npz and safetensors files, one array at a time. Nothing is ever unpickled."""

import io
import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from fuelcpu._core.dtypes import Array, as_dtype
from fuelcpu._core.errors import FuelError, FuelValueError, error_prefix
from fuelcpu._core.safetensors_files import StoredTensor, map_tensors

Loaders = dict[str, Callable[[], Array]]


class ArrayFile(NamedTuple):
    kind: str | None
    """The usual suffix of the file's format, such as ".npz", or None if the format is unknown."""
    arrays: Loaders
    """A loader for each array, by name. A .npy's one array, or an unknown format's bytes, has the name ""."""


@contextmanager
def _parsing(kind: str) -> Iterator[None]:
    try:
        yield
    except (FuelError, ImportError):
        raise
    except Exception as error:  # On damaged data, zipfile and NumPy raise errors of a dozen unrelated types.
        cause = f"is truncated or damaged: {str(error) or type(error).__name__}"
        if isinstance(error, MemoryError):
            cause = f"is damaged, or too large for memory: {error}"
        elif "allow_pickle" in str(error):
            cause = "holds pickled objects, which could run code"
        raise FuelValueError(f"this {kind} file {cause}") from None


def _npy(file: IO[bytes]) -> Array:
    head = file.read(128)
    if b"'descr': '<f1'" in head:  # NumPy writes this code for e5m2, and cannot read it back.
        return _npy(io.BytesIO(head.replace(b"'<f1'", b"'|u1'", 1) + file.read())).view(as_dtype("f8e5m2"))
    file.seek(0)
    array: Array = np.lib.format.read_array(file, allow_pickle=False)
    if file.read(1):  # Reading to the end also makes zipfile test the checksum.
        raise ValueError("more follows the array. Save several with numpy.savez")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _npz(file: IO[bytes]) -> Loaders:
    def load(member: str) -> Array:
        with archive.open(member) as opened:
            return _npy(opened)

    archive = zipfile.ZipFile(file)
    # Archivers add entries for folders, and macOS for each file's attributes.
    members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if any(name.endswith(".pkl") for name in members):
        raise FuelValueError("it is a pickle, which could run code. Save it as safetensors or .npy")
    # zipfile stops without a word at an entry whose lengths are damaged, and would hide the arrays after it.
    if any(b"PK\x01\x02" in entry.comment + entry.extra for entry in archive.infolist()):
        raise ValueError("its directory has lost an entry")
    for name in members:
        archive.open(name).close()  # This compares the directory's name with the member's own.
    return {name.removesuffix(".npy"): partial(load, name) for name in members}


def _safetensors(file: IO[bytes]) -> Loaders:
    """Returns loaders that copy each tensor, so that the caller may overwrite the file."""
    return {name: partial(_copy_of, tensor) for name, tensor in map_tensors(Path(file.name))[0].items()}


def _copy_of(tensor: StoredTensor) -> Array:
    return tensor.array().copy()


_FORMATS: dict[str, Callable[[IO[bytes]], Loaders]] = {
    ".npy": lambda file: {"": partial(_npy, file)},
    ".npz": _npz,
    ".safetensors": _safetensors,
}


def _load_or_explain(kind: str, name: str, load: Callable[[], Array]) -> Array:
    with error_prefix(name) if name else nullcontext(), _parsing(kind):
        return load()


@contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    """Opens the file, or a temporary copy of it if it is a pipe."""
    with path.open("rb") as file:
        if file.seekable():
            yield file
            return
        with tempfile.NamedTemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


@contextmanager
def open_arrays(path: Path) -> Iterator[ArrayFile]:
    """Opens a file of arrays, whose format is detected from its contents, or else from its suffix.

    A `FuelError` raised inside the `with` block gets the file's name as a prefix.
    """
    with error_prefix(str(path)), _seekable(path) as file:
        head = file.read(64)
        file.seek(0)
        if head.startswith(b"version https://git-lfs"):
            raise FuelValueError("it is a Git LFS pointer. Fetch the file with git lfs pull")
        marks = {
            ".npy": head.startswith(b"\x93NUMPY"),
            ".npz": head.startswith(b"PK\x03\x04"),
            ".safetensors": head[4:10] == b'\0\0\0\0{"',
        }
        if (kind := next((ending for ending, seen in marks.items() if seen), path.suffix.lower())) not in _FORMATS:
            yield ArrayFile(None, {"": lambda: np.frombuffer(file.read(), np.uint8)})
            return
        with _parsing(kind):
            loaders = _FORMATS[kind](file)
        yield ArrayFile(kind, {name: partial(_load_or_explain, kind, name, load) for name, load in loaders.items()})


def from_raw(data: Array, dtype: str, shape: Sequence[int]) -> Array:
    if data.nbytes != (expected := math.prod(shape) * as_dtype(dtype).itemsize):
        raise FuelValueError(f"it holds {data.nbytes} bytes, expected {expected} for {dtype}{list(shape)}")
    try:
        return np.frombuffer(data.ravel(), as_dtype(dtype)).reshape(shape)
    except ValueError as error:
        raise FuelValueError(f"no array is {dtype}{list(shape)}: {error}") from None
