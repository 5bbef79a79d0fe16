"""Reads a checkpoint's folder, as transformers does."""

from pathlib import Path
from typing import Any

from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelValueError, error_prefix
from fuelcpu._loading import gguf_files, schemes
from fuelcpu._loading.files import Contents, read_safetensors, read_settings

_TOOLS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


def _entry(folder: Path, config: dict[str, Any]) -> Path:
    """Finds the folder's main weights file, or its index of shards."""
    if isinstance(named := config.get("transformers_weights"), str):
        return folder / named
    for pattern in ("model.safetensors", "model.safetensors.index.json", "*.safetensors.index.json", "*.safetensors"):
        if found := sorted(path for path in folder.glob(pattern) if not path.name.startswith(".")):
            break
    else:
        found = sorted(
            path for path in folder.glob("[!.]*.gguf") if "-of-" not in path.name or "-00001-of-" in path.name
        )
    if not found:
        raise FuelValueError(f"{folder}: it holds no .safetensors or .gguf file, and PyTorch's .bin files are not read")
    if len(found) > 1 or ("-of-" in found[0].name and found[0].suffix == ".safetensors"):
        raise FuelValueError(
            f"{folder}: it holds {', '.join(path.name for path in found)}, expected one file or an index"
        )
    return found[0]


def _indexed(index: Path) -> dict[str, Array]:
    files = read_settings(index).get("weight_map")
    if not isinstance(files, dict) or not files or not all(isinstance(name, str) for name in files.values()):
        raise FuelValueError(f"{index}: it has no weight_map from tensors to files")
    shards = {name: read_safetensors(index.parent / name)[0] for name in dict.fromkeys(files.values())}
    for tensor, name in files.items():
        if tensor not in shards[name]:
            raise FuelValueError(f"{index.parent / name}: it lacks {tensor}, which the index puts there")
    unlisted = {tensor: x for shard in shards.values() for tensor, x in shard.items() if tensor not in files}
    return {tensor: shards[name][tensor] for tensor, name in files.items()} | unlisted


def _quantization(folder: Path, config: dict[str, Any]) -> Any:
    """Returns the quantisation settings of config.json, merged with those in the quantising tool's own file."""
    text = config.get("text_config")
    found = config.get("quantization_config") or config.get("compression_config")
    found = found or (isinstance(text, dict) and text.get("quantization_config")) or {}
    if config.get("quantization") and not (isinstance(found, dict) and "quant_method" in found):
        raise FuelValueError(f"{folder}: config.json has the setting quantization, as MLX writes it: not supported")
    for name, method in _TOOLS_FILES.items():
        if not isinstance(found, dict) or not (own := read_settings(folder / name)):
            continue
        if not found:
            found = {"quant_method": method} | own
        elif found.get("quant_method") == own.get("quant_method", method):
            for key in ("checkpoint_format", "format"):
                if found.get(key) and own.get(key) and found[key] != own[key]:
                    raise FuelValueError(f"{folder}: {key} is {own[key]!r} in {name}, {found[key]!r} in config.json")
            found = own | {key: value for key, value in found.items() if value is not None}
    return found


def read(folder: Path) -> Contents:
    config = read_settings(folder / "config.json")
    if (entry := _entry(folder, config)).suffix == ".gguf":
        return gguf_files.read(entry)
    tensors = _indexed(entry) if entry.suffix == ".json" else read_safetensors(entry)[0]
    settings = _quantization(folder, config)
    with error_prefix(str(folder)):
        return Contents(schemes.joined(tensors, settings), config)
