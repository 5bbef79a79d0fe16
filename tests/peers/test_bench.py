import importlib

import pytest

from fuelcpu.bench._command import CASES, PEERS
from fuelcpu.bench._measure import measure
from tests.test_bench import LIMITS, smaller

pytestmark = pytest.mark.peers


def test_torch_is_timed_on_the_same_jobs():
    peers = {"torch": importlib.import_module(PEERS["torch"])}
    for dtype, largest in {"f32": 1e-4, "bf16": 0.05}.items():
        results = [measure(case, dtype, smaller(case), 0, LIMITS, peers) for case in CASES if dtype in case.dtypes]
        errors = {(x.op, x.variant): x.peers["torch"]["error"] for x in results if x.peers}
        assert len(errors) > 90
        assert {case: error for case, error in errors.items() if error > largest} == {}
