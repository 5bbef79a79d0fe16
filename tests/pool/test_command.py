import json
import textwrap

import numpy as np
import pytest

from fuelcpu import pool
from fuelcpu._core.dtypes import as_dtype
from tests.pool.test_engine import encoded


@pytest.mark.parametrize(
    "saved",
    [bytes, lambda raw: raw.hex().encode(), lambda raw: raw.hex(" ", 4).upper().replace(" ", "\r\n").encode("utf-16"),
     lambda raw: ("\ufeff# a comment\r" + ", ".join(f"0x{byte:02x}" for byte in raw)).encode(),
     lambda raw: ("# café\n" + ", ".join(map(hex, raw))).encode("cp1252"),
     lambda raw: ("# a\u2028 00\f 11\n" + raw.hex()).encode(),
     lambda raw: textwrap.fill(raw.hex(), 51).encode()],
)  # fmt: skip
def test_the_command_reads_binary_and_hex(saved, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    program = encoded(0x61) + encoded(0x62)
    (tmp_path / "program").write_bytes(saved(program))
    np.savez("in.npz", sbuf=np.arange(64, dtype=np.float32)[None])
    for words in (
        "disasm program -o text",
        "asm text -o again",
        "check again",
        "run program --memory in.npz -o out.npz",
        "run again --memory out.npz",
    ):
        assert pool.main(words.split()) == 0
    assert (tmp_path / "again").read_bytes() == program
    assert np.load("out.npz")["sbuf"].view(np.float32)[0, 512:514].tolist() == pytest.approx([31.5, 341.25])
    (tmp_path / "program").write_bytes(saved(program + encoded(0x63)))
    capsys.readouterr()
    assert pool.main(["check", "program", "--arch", "50", "--json"]) == 1
    assert [(e["index"], e["rule"]) for e in json.loads(capsys.readouterr().out)["errors"]] == [
        (2, "bn_grad_arch_gate")
    ]


@pytest.mark.parametrize(
    ("words", "text", "cause"),
    [
        ("check missing", "", "No such file"),
        ("check file", "61\n1 0", "line 2: 1 has an odd number of hex digits"),
        ("check file", "6" * 127, "127 hex digits"),
        ("check file", "0x1061, 0x1, 0x2", "0x1 has an odd number"),
        *(
            (f"{action} file", text, "it is empty")
            for action in ("asm", "disasm", "check", "run")
            for text in ("", "# a")
        ),
        ("asm file", "a\x10", "it is binary"),
        ("check file", "Stats src=0", "use asm first"),
        ("asm file", "\nStats channels=1", "line 2: Stats lacks src"),
        ("asm file", "Stats src=0[5]", "line 1: src is"),
        ("run file --memory file", "61", "not a readable .npz"),
    ],
)
def test_a_bad_file_gets_one_line(words, text, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        pool.main(words.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert words.split()[-1] in line


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8-sig", "utf-16", "utf-16-le", "shift_jis"])
def test_text_in_any_encoding_and_a_name_in_any_case(encoding, tmp_path):
    (tmp_path / "text").write_text(f"# 25 °C\r\n{pool.disassemble(encoded(0x61))}", encoding)
    assert pool.main(["asm", str(tmp_path / "text"), "-o", str(tmp_path / "OUT.HEX")]) == 0
    assert bytes.fromhex((tmp_path / "OUT.HEX").read_text()) == encoded(0x61)


@pytest.mark.parametrize("dtype", ["f8e5m2", "f8e4m3", "bf16", "f16", "f64", "i16"])
def test_an_image_of_each_dtype(dtype, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "program").write_bytes(encoded(0x61))
    values = np.arange(8.0).reshape(2, 4).astype(as_dtype(dtype))
    np.savez("in.npz", psum=values)
    assert pool.main(["run", "program", "--memory", "in.npz", "-o", "out.npz"]) == 0
    assert np.load("out.npz")["psum"][:2, : 4 * values.itemsize].tobytes() == values.tobytes()


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"SBUF": [[1]]}, "is 'SBUF', expected one of 'sbuf'"),
        ({"sbuf": [["1"]]}, "sbuf: it holds text"),
        ({"sbuf": np.ones((129, 1))}, "ends at partition 129"),
        ({"registers": [0.5]}, "expected an integer"),
    ],
)
def test_a_bad_image_gets_one_line(arrays, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "program").write_bytes(encoded(0x61))
    np.savez("in.npz", **arrays)
    with pytest.raises(SystemExit, match="2"):
        pool.main(["run", "program", "--memory", "in.npz"])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("fuelcpu-pool: in.npz: ")
    assert cause in line
