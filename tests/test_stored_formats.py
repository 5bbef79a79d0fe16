"""What users stored with a release must open in every later one. Never change these literals; add new ones."""

import json
import pickle
import pkgutil
import zlib
from pathlib import Path

import numpy as np
import pytest

from fuelcpu import CpuStorageBytes, FuelError, PackedWeight, QuantizedWeight, check, dispatch, graph, ops, pool
from fuelcpu.bench import _report as bench_report
from tests.harness import DTYPES

STORAGE = b"cfuelcpu\nCpuStorageBytes\n)R(K\x01C\x04\x80?\x00@tb"
STORAGE_V1 = b"\x80\x03" + STORAGE + b"."
PACKED_WEIGHT_V1 = b"\x80\x03cfuelcpu\nPackedWeight\n)\x81(K\x01Vbf16\nK\x02K\x01\x86" + STORAGE + b"tb."
QUANTIZED = b"cfuelcpu\nQuantizedWeight\n)\x81(K\x01Vf8e4m3\nK\x01K\x04\x86K\x00F2\n" + STORAGE + b"Ntb"
QUANTIZED_WEIGHT_V1 = b"\x80\x03" + QUANTIZED + b"."
PACKED_QUANTIZED_V1 = b"\x80\x03cfuelcpu\nPackedWeight\n)\x81(K\x01Vquantized\nK\x01K\x04\x86" + QUANTIZED + b"tb."


@pytest.mark.parametrize("stored", [QUANTIZED_WEIGHT_V1, PACKED_QUANTIZED_V1], ids=["plain", "packed"])
def test_quantized_weight_version_1(stored, isa):
    assert ops.dequantize(pickle.loads(stored)).tolist() == [[0, 3.75, 0, 4]]


def test_int8_weight_version_1(isa):
    scale = b"cfuelcpu\nCpuStorageBytes\n)R(K\x01C\x04\x00\x00\x00@tb"
    stored = b"\x80\x03cfuelcpu\nQuantizedWeight\n)\x81(K\x01Vint8\nK\x01K\x04\x86K\x00K\x00" + STORAGE + scale + b"tb."
    assert ops.dequantize(pickle.loads(stored)).tolist() == [[-256, 126, 0, 128]]


def test_quantized_weight_version_2(isa):
    extras = b"cfuelcpu\nCpuStorageBytes\n)R(K\x01C\x08\x00\x00\x00@\x00\x00\x80?tb"
    order = b"C\x10" + np.array([2, 0, 3, 1], "<i4").tobytes()
    head = b"\x80\x03cfuelcpu\nQuantizedWeight\n)\x81(K\x02Vaffine8\nK\x01K\x04\x86K\x04K\x00"
    assert ops.dequantize(pickle.loads(head + STORAGE + extras + order + b"tb.")).tolist() == [[124, 126, 254, -2]]


def test_compiled_function_version_1():
    stored = b"\x80\x03cfuelcpu.graph\nCompiled\n)\x81(K\x01cfuelcpu.ops\nneg\n\x88NNtb."
    with pytest.warns(UserWarning, match="pure=True"):
        assert pickle.loads(stored)(np.ones(1)).tolist() == [-1]


@pytest.mark.filterwarnings("error")
def test_compiled_function_version_2():
    stored = b"\x80\x03cfuelcpu.graph\nCompiled\n)\x81(K\x02cfuelcpu.ops\nneg\n\x88NN\x88tb."
    assert pickle.loads(stored)(np.ones(1)).tolist() == [-1]


def test_storage_version_1():
    assert pickle.loads(STORAGE_V1).bytes() == b"\x80?\x00@"


def test_packed_weight_version_1(isa):
    assert pickle.loads(PACKED_WEIGHT_V1).unpack().tolist() == [[1], [2]]


@pytest.mark.parametrize("kind", [CpuStorageBytes, PackedWeight, QuantizedWeight, graph.Compiled])
def test_a_later_version_is_refused(kind):
    with pytest.raises(FuelError, match="format version is 99"):
        kind.__new__(kind).__setstate__((99, b""))


def test_packed_filters_version_1(isa):
    stored = b"\x80\x03cfuelcpu\nPackedWeight\n)\x81(K\x01Vbf16\n(K\x02K\x01K\x01K\x01t" + STORAGE + b"tb."
    assert pickle.loads(stored).unpack().tolist() == [[[[1]]], [[[2]]]]


def test_profile_version_1(tmp_path):
    (tmp_path / "a.json").write_text("""{
        "format_version": 1, "name": "f", "isa": "avx2", "threads": 2, "arena_bytes": 64, "peak_live_bytes": 64,
        "steps": [{"op": "relu", "call": "relu(x)", "fused": [], "seconds": 0.5, "flops": 4, "bytes": 32}],
        "buffers": [{"name": "t0", "offset": 0, "bytes": 64, "first_step": 0, "last_step": 0}]}""")
    assert str(graph.Profile.load(tmp_path / "a.json")).startswith("f: 500.00 ms in 1 steps")


def test_check_report_version_1(tmp_path):
    (tmp_path / "a.json").write_text("""{
        "format_version": 1, "op": "exp", "verdict": "fail", "profile": "ieee", "shape": [1], "dtype": "f32",
        "output": 0, "findings": ["x"], "cause": null, "clusters": [], "advice": null, "max_ratio": "inf",
        "rms_ratio": 2.0, "worst": [{"index": [0], "got": "nan", "expected": 1.0, "allowance": 0.1, "ratio": "inf"}],
        "error_map": [["inf"]], "source": null}""")
    report = check.Report.load(tmp_path / "a.json")
    assert (report.max_ratio, str(report).split()[-4:]) == (np.inf, ["nan", "1", "0.1", "inf"])


def test_saved_case_version_1(tmp_path):
    case = """{"format_version": 1, "op": "powi", "arrays": {"0": ["bf16", [2]]}, "options": {"n": 2, "profile": {
        "flush_subnormals": false, "truncating_accumulators": false, "narrow_intermediates": false, "tf32": false}}}"""
    np.savez(tmp_path / "a.npz", case=np.array(case), **{"0": np.uint8([0x80, 0x3F, 0, 0x40])})
    assert [check.replay(tmp_path / "a.npz", kernel).verdict for kernel in (ops.sqr, ops.abs)] == ["pass", "fail"]


# The files in stored/ were written by the release that names their folder.
RELEASED = Path(__file__).with_name("stored") / "0.1.0"


def released(name):
    return pickle.loads((RELEASED / f"{name}.pickle").read_bytes())


def test_released_weights_and_storage(isa):
    assert released("storage")[0].bytes() == b"abc"
    for format, (plain, packed, checksum) in released("quantized").items():
        assert (plain.format, packed.format) == (format, format)
        assert [zlib.crc32(ops.dequantize(w)) for w in (plain, packed)] == [checksum] * 2
    for dtype, weights in released("packed").items():
        assert [(w.shape, w.dtype) for w in weights] == [(shape, DTYPES[dtype]) for shape in [(3, 4), (3, 1, 2, 2)]]
        assert [w.unpack().ravel().tolist() for w in weights] == [list(range(12))] * 2


def test_released_pickles_of_public_names_and_their_objects():
    for place, value in released("names").items():
        assert value is pkgutil.resolve_name(place)
    objects = released("objects")
    assert objects["layout"] == dispatch.Layout((2, 3), (1, 2), 4)
    assert objects["profile"] == graph.Profile.load(RELEASED / "profile.json")
    assert objects["report"].to_json() == check.Report.load(RELEASED / "report.json").to_json()


def test_released_files_of_the_commands(tmp_path, capsys):
    assert [check.replay(RELEASED / "case.npz", kernel).verdict for kernel in (ops.sqr, ops.abs)] == ["pass", "fail"]
    assert bench_report.load(RELEASED / "bench.json")["results"][0]["shapes"] == [[2, 3], [2, 3]]
    emitter = pool.Emitter(arch=30)
    emitter.aggregate(pool.Tensor(0x200, "fp32", [6]), pool.Tensor(0x300, "fp32", [2]), channels=1)
    (program := tmp_path / "a.bin").write_bytes(emitter.program)
    arguments = ["run", program, "--memory", RELEASED / "pool_image.npz", "-o", tmp_path / "a.npz", "--json"]
    assert pool.main([*map(str, arguments)]) == 0
    assert np.load(tmp_path / "a.npz")["sbuf"][0, 0x300:0x308].view(np.float32).tolist() == [3, 2]
    assert json.loads(capsys.readouterr().out) == json.loads((RELEASED / "pool.json").read_bytes())
