"""The readers that the commands share."""

import copy
import json
import os
import zipfile
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest

from fuelcpu import FuelError, check, graph, ops
from fuelcpu._core.array_files import open_arrays
from fuelcpu.bench import _report as bench_report
from tests.harness import posix
from tests.test_stored_formats import RELEASED

X = np.float32([[1, 2, 3], [4, 5, 6]])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def arrays_in(name):
    with open_arrays(Path(name)) as (_, loaders):
        return {key: load().tolist() for key, load in loaders.items()}


def outcome(read, name):
    """None for a refusal, which must name the file."""
    try:
        return read(name)
    except FuelError as error:
        message = str(error)
    assert name in message
    return None


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_no_damaged_byte_changes_what_a_npz_gives(save):
    save("a.npz", x=X, mask=X > 2)
    data, clean = Path("a.npz").read_bytes(), arrays_in("a.npz")
    for at in range(len(data)):
        for damaged in (data[:at], *(data[:at] + bytes([data[at] ^ bits]) + data[at + 1 :] for bits in (1, 64, 255))):
            Path("b.npz").write_bytes(damaged)
            assert outcome(arrays_in, "b.npz") in (None, clean), at


def test_a_npz_that_an_archiver_made():
    np.save("x.npy", X)
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("x.npy")
        archive.mkdir("__MACOSX")
        archive.writestr("__MACOSX/._x.npy", "attributes")
    assert arrays_in("a.zip") == {"x": X.tolist()}


@posix
def test_a_pipe():
    np.save("x.npy", X)
    reader, writer = os.pipe()
    with open(writer, "wb") as file:
        file.write(Path("x.npy").read_bytes())
    with open(reader):
        assert arrays_in(f"/dev/fd/{reader}") == {"": X.tolist()}


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("a.npy", lambda data: data * 2, "more follows the array"),
        ("a.npy", lambda data: b"", "truncated"),
        ("a.npy", lambda data: data.replace(b"3), }" + b" " * 16, b"3" + b"0" * 16 + b"), }"), "damaged"),
        ("a.safetensors", lambda data: b"\xff" * 16, "header too large"),
        ("a.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_a_bad_array_file(name, change, cause):
    np.save("x.npy", X)
    Path(name).write_bytes(change(Path("x.npy").read_bytes()))
    with pytest.raises(FuelError, match=f"{name}: .*{cause}"):
        arrays_in(name)


def test_safetensors_arrays_may_not_overlap():
    header = {name: {"dtype": "U8", "shape": [2], "data_offsets": [at, at + 2]} for at, name in enumerate("ab")}
    text = json.dumps(header).encode()
    Path("a.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(4))
    with pytest.raises(FuelError, match=r"a\.safetensors: .*invalid offset for tensor `b`"):
        arrays_in("a.safetensors")


def shown(kind):
    def show(name):
        (loaded := kind.load(name)).save("a.html")
        return str(loaded)

    return show


def compared(name):
    new = json.loads((RELEASED / "bench.json").read_bytes())
    return bench_report.change(new["results"][0], bench_report.load(Path(name)), new)


READERS = {"report": shown(check.Report), "profile": shown(graph.Profile), "bench": compared}


def mistakes(whole, place=()):
    """Copies with one value replaced, dropped or under another key, at any depth."""
    holder = reduce(getitem, place, whole)
    for key in list(holder) if isinstance(holder, dict) else range(len(holder))[:1]:
        for value in (None, "text", 0, -1, 1e300, float("nan"), [], {}, True, "dropped", "misspelt"):
            part = reduce(getitem, place, changed := copy.deepcopy(whole))
            if value == "misspelt" and isinstance(part, dict):
                part[f"{key}x"] = part.pop(key)
            elif value == "dropped":
                del part[key]
            else:
                part[key] = value
            yield json.dumps(changed)
        if isinstance(holder[key], dict | list):
            yield from mistakes(whole, (*place, key))


@pytest.mark.parametrize("kind", READERS)
def test_json_with_any_mistake_works_or_is_refused(kind):
    for text in mistakes(json.loads((RELEASED / f"{kind}.json").read_bytes())):
        Path("a.json").write_text(text)
        outcome(READERS[kind], "a.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", READERS)
def test_extra_keys_are_ignored(kind, encoding):
    Path("a.json").write_text((RELEASED / f"{kind}.json").read_text().replace("{", '{"note": "é",'), encoding)
    assert READERS[kind]("a.json") == READERS[kind](RELEASED / f"{kind}.json")


@pytest.mark.parametrize(
    ("kind", "old", "new", "cause"),
    [
        ("report", '"max_ratio"', '"max_raito"', "it has max_raito, expected max_ratio"),
        ("report", '"fail"', '"failed"', "verdict is 'failed'"),
        ("profile", '"flops": 20,', "", r"missing required field `flops` - at `\$.steps\[1\]`"),
        ("profile", '"avx2",', '"avx2"', "line 5 column 2"),
        ("bench", "194.4135851345105", "null", r"Expected `float`, got `null` - at `\$.limits.arithmetic.f32`"),
    ],
)
def test_a_mistake_in_json_is_named(kind, old, new, cause):
    Path("a.json").write_text((RELEASED / f"{kind}.json").read_text().replace(old, new))
    with pytest.raises(FuelError, match=f"a.json: .*{cause}"):
        READERS[kind]("a.json")


def test_a_case_with_any_mistake_runs_or_is_refused():
    with np.load(RELEASED / "case.npz") as stored:
        arrays = dict(stored)
    for text in mistakes(json.loads(arrays["case"].item())):
        np.savez("a.npz", **arrays | {"case": text})
        outcome(lambda name: check.replay(name, ops.sqr), "a.npz")
