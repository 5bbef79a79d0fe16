"""`load_weights`: a checkpoint's tensors by name."""

from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from types import MappingProxyType
from typing import Any

from fuelcpu._core.errors import FuelTypeError, error_prefix
from fuelcpu._loading import folders, gguf_files, schemes
from fuelcpu._loading.files import Contents, is_gguf, read_safetensors


class Weights(Mapping[str, Any]):
    """A read-only mapping from a checkpoint's tensor names to arrays and `QuantizedWeight`s.

    A tensor that needs converting is converted again at each access.
    """

    def __init__(self, path: Path, contents: Contents) -> None:
        self._path, self._makers = path, contents.makers
        self.metadata: Mapping[str, Any] = MappingProxyType(contents.metadata)
        """The metadata of a GGUF or safetensors file, or the contents of a folder's config.json."""

    def __getitem__(self, name: str) -> Any:
        with error_prefix(f"load_weights: {self._path}: {name}"):
            return self._makers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)

    def __repr__(self) -> str:
        return f"<{len(self)} weights of {self._path}>"


def load_weights(path: str | PathLike[str]) -> Weights:
    """Opens a GGUF file, a safetensors file or a checkpoint's folder, as a read-only mapping of names to tensors.

    Tensors are memory-mapped where their layout allows. A quantised layer's tensors become one `QuantizedWeight`, named
    `LAYER.weight`. This function needs the extra `fuelcpu[checkpoints]`.
    """
    with error_prefix("load_weights"):
        if not isinstance(path, str | PathLike):
            raise FuelTypeError(f"path is a {type(path).__name__}, expected the name of a file or a folder")
        if (path := Path(path)).is_dir():
            return Weights(path, folders.read(path))
        if is_gguf(path):
            return Weights(path, gguf_files.read(path))
        tensors, metadata = read_safetensors(path)
        with error_prefix(str(path)):
            return Weights(path, Contents(schemes.joined(tensors, None), metadata))
