import json

import numpy as np
import pytest

from fuelcpu import bench, ops
from fuelcpu.bench._cases import CASES, Inputs


def test_every_op_has_a_case_and_is_right_in_it(capsys):
    assert bench.main(["--json", "--seconds", "0"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["format_version"] == 1
    assert {result["op"] for result in report["results"]} == set(ops.__all__)


@pytest.mark.parametrize("case", [case for case in CASES if case.numpy], ids=lambda case: case.op)
def test_numpy_is_timed_on_the_same_job(case):
    theirs = case.numpy(*case.operands(Inputs("f64")))
    ours = getattr(ops, case.op)(*case.operands(Inputs("f64")), **case.options)
    np.testing.assert_allclose(np.ravel(theirs), ours.ravel(), rtol=1e-7, atol=1e-9)


def test_a_wrong_result_fails_the_run(monkeypatch, capsys):
    monkeypatch.setattr(ops, "add", ops.mul)
    assert bench.main(["add", "--dtype", "bf16", "--seconds", "0"]) == 1
    assert "GB/s" in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [["nothing"], ["--threads", "0"], ["--dtype", "i4"], ["--seconds", "nan"]])
def test_a_wrong_call_gets_one_line(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        bench.main(arguments)
    assert capsys.readouterr().err.count("\n") == 1
