"""What users stored with a release must open in every later one. Never change these literals; add new ones."""

import pickle

import numpy as np
import pytest

from fuelcpu import CpuStorageBytes, FuelError, PackedWeight, QuantizedWeight, check, graph, ops

STORAGE = b"cfuelcpu\nCpuStorageBytes\n)R(K\x01C\x04\x80?\x00@tb"
STORAGE_V1 = b"\x80\x03" + STORAGE + b"."
PACKED_WEIGHT_V1 = b"\x80\x03cfuelcpu\nPackedWeight\n)\x81(K\x01Vbf16\nK\x02K\x01\x86" + STORAGE + b"tb."
QUANTIZED = b"cfuelcpu\nQuantizedWeight\n)\x81(K\x01Vf8e4m3\nK\x01K\x04\x86K\x00F2\n" + STORAGE + b"Ntb"
QUANTIZED_WEIGHT_V1 = b"\x80\x03" + QUANTIZED + b"."
PACKED_QUANTIZED_V1 = b"\x80\x03cfuelcpu\nPackedWeight\n)\x81(K\x01Vquantized\nK\x01K\x04\x86" + QUANTIZED + b"tb."


@pytest.mark.parametrize("stored", [QUANTIZED_WEIGHT_V1, PACKED_QUANTIZED_V1], ids=["plain", "packed"])
def test_quantized_weight_version_1(stored, isa):
    assert ops.dequantize(pickle.loads(stored)).tolist() == [[0, 3.75, 0, 4]]


def test_storage_version_1():
    assert pickle.loads(STORAGE_V1).bytes() == b"\x80?\x00@"


def test_packed_weight_version_1(isa):
    assert pickle.loads(PACKED_WEIGHT_V1).unpack().tolist() == [[1], [2]]


@pytest.mark.parametrize("kind", [CpuStorageBytes, PackedWeight, QuantizedWeight])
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
