"""Writes checkpoints for tests."""

import json

import numpy as np

import fuelcpu


def save_tensors(path, tensors):
    from safetensors.torch import save_file

    save_file(
        {
            name: fuelcpu.to_torch(np.array(x, order="C")) if isinstance(x, np.ndarray) else x
            for name, x in tensors.items()
        },
        path,
    )


def save_folder(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    save_tensors(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_gguf(path, tensors, architecture="llama", fields=None, **options):
    """A tensor may be a pair of bytes and their format."""
    import gguf

    writer = gguf.GGUFWriter(path, architecture, **options)
    for name, value in (fields or {"block_count": 3}).items():
        getattr(writer, f"add_{name}")(value)
    for name, x in tensors.items():
        data, format = x if isinstance(x, tuple) else (x, None)
        writer.add_tensor(name, data, raw_dtype=format and gguf.GGMLQuantizationType[format.upper()])
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | changes))
