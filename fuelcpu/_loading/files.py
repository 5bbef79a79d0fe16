"""Helpers that the checkpoint readers share."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelError, FuelValueError, error_prefix
from fuelcpu._core.safetensors_files import map_tensors

Makers = dict[str, Callable[[], Any]]

_WRONG_FILE_MESSAGES = {
    b"version https://git-lfs": "it is a Git LFS pointer, expected the file itself: run `git lfs pull`",
    b"PK\x03\x04": "it is a zip file, as PyTorch's .bin and .pt are, expected safetensors or GGUF",
    b"<!doctype html": "it is a web page, expected the file itself",
}


class Contents(NamedTuple):
    makers: Makers
    metadata: dict[str, Any]


def package(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise FuelError(f"it needs the package {name}: pip install 'fuelcpu[checkpoints]'") from None


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turns any error from reading a file into a `FuelError` with its path, which the parsers' own errors lack."""
    with error_prefix(str(path)):
        try:
            yield
        except (FuelError, ImportError):
            raise
        except OSError as error:
            raise FuelValueError(error.strerror or str(error)) from error
        except Exception as error:
            raise FuelValueError(f"it is cut short, damaged or not {kind}: {error}") from error


def is_gguf(path: Path) -> bool:
    """Whether the file is GGUF. Raises for a file that is plainly not a checkpoint, such as a Git LFS pointer."""
    with reading(path, "a checkpoint"), path.open("rb") as file:
        if not (start := file.read(32)):
            raise FuelValueError("it is empty")
        for mark, mistake in _WRONG_FILE_MESSAGES.items():
            if start.lower().startswith(mark.lower()):
                raise FuelValueError(mistake)
    return start.startswith(b"GGUF") or path.suffix.lower() == ".gguf"


def read_safetensors(path: Path) -> tuple[dict[str, Array], dict[str, Any]]:
    """Returns the tensors, as views of the file, and its metadata. E8M0 scales are returned as uint8."""
    is_gguf(path)
    with reading(path, "safetensors"):
        tensors, metadata = map_tensors(path)
        arrays = {}
        for name, tensor in tensors.items():
            with error_prefix(name):
                arrays[name] = tensor.data.reshape(tensor.shape) if tensor.code == "F8_E8M0" else tensor.array()
        return arrays, metadata


def read_settings(path: Path) -> dict[str, Any]:
    """Reads a JSON object from a file. Returns an empty dict if the file does not exist."""
    with reading(path, "JSON"):
        settings = json.loads(path.read_bytes()) if path.exists() or path.is_symlink() else {}
        if not isinstance(settings, dict):
            raise FuelValueError(f"it holds a {type(settings).__name__}, expected an object")
        return settings
