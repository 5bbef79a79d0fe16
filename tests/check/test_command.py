import json
import pickle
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
        ("void.npy --set colour=1", "--set colour"),
    ],
)
def test_a_bad_file_gets_one_line(argument, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        check.main(f"exp {argument} --got got.npy".split())
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
