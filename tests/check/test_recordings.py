"""Replays results that were recorded on GPUs: `make test-recordings FOLDER=...`. docs/gpus.md describes the files."""

import numpy as np
import pytest

from fuelcpu import check, ops
from fuelcpu._core.dtypes import as_dtype

pytestmark = pytest.mark.recordings

GPUS = {"A2": "a100", "L40S": "ada", "H200": "h100"}
TYPES = {"tf32": "f32", "e4m3": "f8e4m3", "e5m2": "f8e5m2"}


def viewed(bits, name):
    return bits.view(as_dtype(TYPES.get(str(name), str(name))))


def assert_same_bits(ours, theirs):
    np.testing.assert_array_equal(np.float32(ours).view(np.uint32), np.float32(theirs).view(np.uint32))


def replay_dot_products(data, gpu, kind):
    a, b, c = viewed(data["a"], kind), viewed(data["b"], kind), data["c"]
    accumulators = [name for name in ("f32", "f16") if f"d_{name}" in data]
    if a.itemsize == 1 and gpu in ("h100", "b200"):  # The others went through `mma.sync`, and so the f16 unit.
        accumulators, c = ["f32"] * (gpu == "h100"), np.zeros_like(c)
    if not accumulators:
        pytest.skip("it did not go straight through the fp8 unit")
    for accumulator in accumulators:
        recorded, c = (x.astype(as_dtype(accumulator)) for x in (data[f"d_{accumulator}"], c))
        ours = check.emulate_matmul(a[:, None], b[..., None], c[:, None, None], gpu, accumulator)
        assert_same_bits(ours.ravel(), recorded)
        whole = check.emulate_matmul(a, b.T, c, gpu, accumulator)
        np.fill_diagonal(whole, recorded)
        report = check.assert_matches("linear", whole, a, b, c, profile=gpu)
        assert accumulator == "f16" or "exactly the bits" in report.findings[-1]
        assert check.assert_matches("linear", whole, a, b, c, profile="tf32")
        for at in range(0, len(a), 25):
            assert check.assert_matches("linear", recorded[at, None], a[at], b[at, None], c[at, None], profile=gpu)


def replay_product(data, gpu):
    x, w, y = (viewed(data[name], kind) for name, kind in zip("xwy", data["formats"], strict=True))
    sums = check.emulate_matmul(x, w.T, None, gpu, "f32", None if data["fast"] else 128, int(data["splits"]))
    scale = np.float32(data["scale"])
    with np.errstate(over="ignore"):
        assert_same_bits((sums * scale + np.float32(0)).astype(y.dtype), y)

    def scaled(x, w):
        return ops.mul(ops.linear(ops.cast(x, "f32"), ops.cast(w, "f32")), float(scale))

    for profile in (gpu, "tensor_core"):
        assert check.assert_matches("linear", y if scale == 1 else sums, x, w, profile=profile)
        assert check.assert_function(scaled, (x, w), y, profile)
        too_small = (np.float32(y) * np.float32(0.99)).astype(y.dtype)
        assert check.function(scaled, (x, w), too_small, profile).verdict == "fail"


def test_a_recording_is_reproduced_and_passes(recording):
    gpu, kind, *_ = recording.stem.split("-")
    with np.load(recording) as data:
        gpu = GPUS.get(gpu, gpu.lower())
        replay_product(data, gpu) if kind == "gemm" else replay_dot_products(data, gpu, kind)
