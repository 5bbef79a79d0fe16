"""`load_weights` believes nothing in a GGUF header that the file's size does not bear out."""

import struct

import numpy as np
import pytest

from fuelcpu import FuelError, QuantizedWeight, load_weights, ops
from tests.peers.files import save_gguf
from tests.weights import random_weight

pytestmark = pytest.mark.peers

HUGE = 1 << 40


def string(text):
    return struct.pack("<Q", len(text)) + text


def field(name, kind, code, *values):
    return string(name) + struct.pack(f"<I{code}", kind, *values)


def tensor(name, sizes, kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def file(fields=(), tensors=(), counts=None, version=3):
    header = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(fields))))
    header += b"".join([*fields, *tensors])
    return header + bytes(-len(header) % 32) + np.arange(64, dtype="<f4").tobytes()


BAD_FILES = {
    f"claims {HUGE} numbers": file([field(b"a", 9, "IQ", 6, HUGE)])[:49],
    f"claims {HUGE} items": file([field(b"a", 9, "IQ", 8, HUGE)]),
    f"claims {HUGE} tensors": file(counts=(HUGE, 0)),
    f"claims {HUGE} fields": file(counts=(0, HUGE)),
    "header runs to byte": file([field(b"a", 8, "Q", HUGE)]),
    "recursion": file([field(b"a", 9, "IQ" * 5000, *(9, 1) * 5000)]),
    "two fields named": file([field(b"a", 4, "I", 1)] * 2),
    "two tensors named": file(tensors=[tensor(b"a", [8]), tensor(b"a", [8], offset=32)]),
    "claims 9 axes": file(tensors=[tensor(b"a", [1] * 9)]),
    "claims the shape": file(tensors=[tensor(b"a", [1 << 32, 1 << 32])]),
    "a ends at byte": file(tensors=[tensor(b"a", [8], offset=(1 << 64) - 32)]),
    "a overlaps b": file(tensors=[tensor(b"b", [8], offset=32), tensor(b"a", [9])]),
    "offset 4, expected a multiple of 32": file(tensors=[tensor(b"a", [8], offset=4)]),
    "whole Q4_0 blocks": file(tensors=[tensor(b"a", [16, 2], kind=2)]),
    "a power of two": file([field(b"general.alignment", 4, "I", 24)]),
    "split.count is 'x'": file([field(b"split.count", 8, "Qc", 1, b"x")]),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_header_names_its_fault(tmp_path, message):
    (path := tmp_path / "m.gguf").write_bytes(BAD_FILES[message])
    with pytest.raises(FuelError, match=rf"m\.gguf: .*{message}"):
        load_weights(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [(file(tensors=[tensor(b"a", [32], kind=99)]), "a is in type 99"), (file(version=4), "version is 4")],
    ids=["type", "version"],
)
def test_a_newer_file_is_not_called_damaged(tmp_path, content, message):
    (path := tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(FuelError, match=message) as caught:
        load_weights(path)
    assert "damaged" not in str(caught.value)


def test_gaps_any_order_and_broken_characters_are_sound(tmp_path):
    tensors = [tensor(b"late", [2], offset=128), tensor(b"none", [0, 3]), tensor(b"scalar", [], offset=32)]
    (path := tmp_path / "m.gguf").write_bytes(file([field(b"token", 8, "Q2s", 2, b"a\xc3")], tensors))
    weights = load_weights(path)
    assert {name: x.tolist() for name, x in weights.items()} == {"late": [32, 33], "none": [[], [], []], "scalar": 8}
    assert weights.metadata == {"token": "a\ufffd"}


def test_fields_and_tensors_equal_those_of_the_gguf_package(tmp_path):
    import gguf

    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    writer.add_custom_alignment(128)
    for kind in gguf.GGUFValueType:
        value = {"STRING": "é", "ARRAY": ["a", ""], "BOOL": True}.get(kind.name, 100 if "UINT" in kind.name else -3)
        writer.add_key_value(kind.name, value, kind)
        if kind.name != "ARRAY":
            writer.add_key_value(f"{kind.name}s", [value] * 3, gguf.GGUFValueType.ARRAY, kind)
    for dtype in ("f2", "f4", "f8", "i1", "i2", "i4", "i8"):
        writer.add_tensor(dtype, np.arange(30).astype(dtype).reshape(2, 3, 5))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    ours, theirs = load_weights(path), gguf.GGUFReader(path)
    assert ours.metadata == {name: x.contents() for name, x in theirs.fields.items() if not name.startswith("GGUF.")}
    for x in theirs.tensors:
        np.testing.assert_array_equal(ours[x.name], x.data, strict=True)


def test_from_gguf_refuses_a_big_endian_file(tmp_path):
    import gguf

    tensors = {"w": (random_weight("q8_0", 2, 32).data.copy(), "q8_0")}
    reader = gguf.GGUFReader(save_gguf(tmp_path / "big.gguf", tensors, endianess=gguf.GGUFEndian.BIG))
    with pytest.raises(FuelError, match="w is from a big-endian file"):
        QuantizedWeight.from_gguf(reader.tensors[0])


def test_any_changed_byte_of_a_header_loads_or_is_refused(tmp_path):
    tensors = {"w.weight": (random_weight("nvfp4", 2, 64).data, "nvfp4"), "w.scale": np.float32([2])}
    whole, random, refused = save_gguf(tmp_path / "m.gguf", tensors).read_bytes(), np.random.default_rng(0), 0
    for trial in range(600):
        content = bytearray(whole)
        content[trial % 200] = random.choice([0, 1, 2, 9, 64, 255])
        (path := tmp_path / f"{trial}.gguf").write_bytes(content)
        try:
            [ops.dequantize(w) for w in load_weights(path).values() if isinstance(w, QuantizedWeight)]
        except FuelError as error:
            refused += path.name in str(error) or pytest.fail(f"the file is not named: {error}")
    assert 100 < refused < 600
