import json
import pickle
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest

from fuelcpu import check, ops
from tests.harness import Inputs


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = Inputs("bf16")(1, 2, 5, 8)
    np.save("void.npy", x)
    np.save("bits.npy", np.asfortranarray(x.view(np.int16)))
    np.save("fp8.npy", ops.cast(x, "f8e4m3"))
    np.save("pickled.npy", np.array([{}]))
    np.savez("named.npz", q=x, k=x, v=x)
    Path("raw.bin").write_bytes(x.tobytes())
    Path("x.pkl").write_bytes(pickle.dumps(x))
    header = json.dumps({"a.b": {"dtype": "BF16", "shape": x.shape, "data_offsets": [0, x.nbytes]}}).encode()
    Path("x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + x.tobytes())
    for name in ("void.npy", "named.npz", "x.safetensors"):
        Path(f"cut-{name}").write_bytes(Path(name).read_bytes()[:-9])
    np.save("got.npy", ops.attention(x, x, x, causal=True, window=(2, None)))


@pytest.mark.parametrize(
    "inputs",
    [
        "named.npz",
        "void.npy bits.npy:bf16 raw.bin:bf16:1x2x5x8",
        "x.safetensors:a.b v=named.npz:v k=bits.npy --dtype bf16",
    ],
)
def test_each_way_to_give_arrays(inputs, capsys):
    words = f"attention {inputs} --got got.npy --set window=2,None --json".split()
    assert check.main([*words, "--set", "causal=True", "--save", "report.html"]) == 0
    assert json.loads(capsys.readouterr().out)["verdict"] == "pass"
    assert check.main(words) == 1


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        *((name, "truncated or damaged") for name in ("cut-void.npy", "cut-named.npz", "cut-x.safetensors")),
        *((name, "ambiguous") for name in ("bits.npy", "fp8.npy", "named.npz")),
        ("pickled.npy", "pickled objects"),
        ("x.pkl", "For raw bytes"),
        ("raw.bin:f32:80", "holds 160 bytes, expected 320"),
        ("named.npz:w", "expected one of 'q'"),
        ("missing.npy", "No such file"),
        ("void.npy:bf61", "'bf61' follows"),
        ("void.npy --set colour=1", "--set colour"),
    ],
)
def test_a_bad_file_gets_one_line(argument, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        check.main(f"exp {argument} --got got.npy".split())
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def refusal(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        check.main(words.split())
    (line,) = capsys.readouterr().err.splitlines()
    return line


def passed_as(words, capsys):
    assert check.main([*words.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["dtype"]


def test_an_array_that_the_op_does_not_take_is_named(capsys):
    x, mask = Inputs("f32")(1, 2, 9, 8), np.tri(9, dtype=bool)
    np.savez("in.npz", q=x, k=x, v=x, attn_mask=mask, y=ops.attention(x, x, x, mask=mask))
    np.save("mask.npy", mask)
    each = "in.npz:q in.npz:k in.npz:v"
    for inputs, cause in {
        "in.npz": "in.npz: it holds attn_mask, which",
        f"{each} attn_mask=mask.npy": "is 'attn_mask', expected one of 'q'",
        f"{each} mask.npy": "mask.npy is in the place of scale",
        f"{each} k=in.npz:v": "k is given as both in.npz:k and in.npz:v",
    }.items():
        assert cause in refusal(f"attention {inputs} --got in.npz:y", capsys)
    assert "mask.npy is input 2" in refusal("exp in.npz:q mask.npy --got in.npz:y", capsys)
    assert passed_as(f"attention {each} mask=in.npz:attn_mask --got in.npz:y", capsys) == "f32"


@pytest.mark.parametrize(("result", "saved_mask"), [("out", bool), ("y", np.float32), ("y", np.int16)])
def test_one_file_may_hold_the_settings_and_the_result(result, saved_mask, capsys):
    x, options = Inputs("bf16")(1, 2, 5, 8), {"scale": 0.3, "causal": True, "align": "top_left", "window": (2, 0)}
    mask = np.ones((5, 5), bool) if saved_mask is bool else Inputs("bf16")(5, 5)
    options[result] = ops.attention(x, x, x, mask=mask, **options)
    mask = mask.view(np.int16) if saved_mask is np.int16 else mask.astype(saved_mask)
    np.savez("in.npz", **dict.fromkeys("qkv", x.astype(np.float32)), mask=mask, **options)
    for words in ("in.npz --dtype bf16", "in.npz:bf16"):
        assert passed_as(f"attention {words} --got in.npz:{result}", capsys) == "bf16"


@pytest.mark.parametrize("saved", ["<f4", ">f4", "<f8"])
@pytest.mark.parametrize("dtype", ["bf16", "f16", "f8e4m3"])
def test_narrow_floats_that_were_widened_to_be_saved(dtype, saved, capsys):
    x = Inputs(dtype)(4, 33)
    x[0, 0] = np.nan
    for name, array in {"x": x, "y": ops.tanh(x)}.items():
        np.save(name, array.astype(np.float32).astype(saved))
    np.save("bits.npy", x.view(f"u{x.itemsize}"))
    for words in (
        f"x.npy:{dtype} --got y.npy:{dtype}",
        *(f"{x}.npy --got y.npy --dtype {dtype}" for x in ("x", "bits")),
    ):
        assert passed_as(f"tanh {words}", capsys) == dtype
    np.save("x.npy", np.array([1, 0.3], saved))
    for words in (f"x.npy:{dtype}", f"x.npy --dtype {dtype}"):
        assert re.search(f"x.npy: .* 0.3, which {dtype} cannot hold", refusal(f"tanh {words} --got y.npy", capsys))


def test_what_is_really_f32_stays_so_beside_narrow_data(capsys):
    x, w, targets = Inputs("f32")(3, 8), Inputs("bf16")(5, 8), np.arange(5)
    np.savez("a.npz", x=x, w=w.view(np.int16), y=ops.linear(x, w))
    assert passed_as("linear a.npz --got a.npz:y --dtype bf16", capsys) == "f32"
    np.savez("a.npz", logits=w.astype(np.float32), targets=targets, y=ops.cross_entropy(w, targets))
    assert passed_as("cross_entropy a.npz --got a.npz:y --dtype bf16", capsys) == "f32"


def test_only_the_named_array_is_read(capsys):
    x, names = np.float32([1, 2]), ["x", "dense/kernel:0", "f16", "0"]
    np.savez("a.npz", **dict.fromkeys(names, x), z=np.complex64([1j]), pickled=np.array([{}]), text=np.array("a"))
    with zipfile.ZipFile("a.npz", "a") as archive:
        archive.writestr("notes.txt", "no array")
    codes = {"x": ("F32", 2), "z": ("C64", 1), "scales": ("F8_E8M0", 8), "codes": ("F4", 16)}
    spans = {name: [8 * at, 8 * at + 8] for at, name in enumerate(codes)}
    header = json.dumps({x: {"dtype": code, "shape": [n], "data_offsets": spans[x]} for x, (code, n) in codes.items()})
    Path("a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header.encode() + x.tobytes() * 4)
    for argument in ("a.safetensors:x", *(f"a.npz:{name}" for name in names)):
        assert passed_as(f"abs {argument} --got {argument}", capsys) == "f32"
    for argument, cause in {
        "a.safetensors:scales": "a.safetensors: scales: it holds F8_E8M0",
        "a.safetensors:codes": "it holds F4",
        "a.npz:text": "a.npz:text: it holds <U1",
        "a.npz:z": "x is a.npz:z",
    }.items():
        assert cause in refusal(f"abs {argument} --got a.npz:x", capsys)
