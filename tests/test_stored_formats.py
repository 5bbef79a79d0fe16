"""What users stored with a release must open in every later one. Never change these literals; add new ones."""

import pickle

import pytest

from fuelcpu import CpuStorageBytes, FuelError, PackedWeight, QuantizedWeight, ops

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
