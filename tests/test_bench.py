import json

import numpy as np
import pytest

import fuelcpu
from fuelcpu import bench, ops
from fuelcpu._core import native
from fuelcpu._core.routines import PACKET_HEAD, ROUTINES
from fuelcpu.bench import _command, _limits, _measure, _numpy_peer, _report
from fuelcpu.bench._cases import CASES
from fuelcpu.dispatch import default_table
from fuelcpu.dispatch._kernels import KERNELS
from fuelcpu.ops import _runner

LIMITS = _limits.Limits({"f32": 100, "f64": 50, "int8": 400}, [(1 << 16, 200), (1 << 28, 20)])


def smaller(case):
    return [
        size if name in ("k", "heads", "kv_heads", "channels") else min(size, 18) for name, size in case.sizes.items()
    ]


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr(_command, "measure_limits", lambda seconds: LIMITS)

    def run(*arguments, status=0):
        assert bench.main([*map(str, arguments), "--seconds", "0"]) == status
        return capsys.readouterr().out

    return run


def test_every_op_and_every_kernel_of_the_table_has_a_case():
    assert {case.op for case in CASES} >= set(ops.__all__)
    assert {op for case in CASES for op in case.dispatch_ops} >= {key[0] for key in default_table().keys()}  # noqa: SIM118
    assert len({case.title for case in CASES}) == len(CASES)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.title)
def test_a_case_runs_the_routines_that_it_names(case, monkeypatch):
    job = case.job("f32", [*case.sizes.values()] if case.op == "conv2d" else smaller(case))
    seen, invoke = set(), native.invoke

    def recording(packet, *operands):
        seen.add(PACKET_HEAD.unpack_from(packet)[0])
        return invoke(packet, *operands)

    for module in native, _runner:
        monkeypatch.setattr(module, "invoke", recording)
    monkeypatch.setitem(_runner.tracers, -1, None)  # While any thread traces, no call takes the short cut.
    _measure.our_call(case, job)[0]()
    routines = {kernel.routine.name for kernel in KERNELS if kernel.op in case.dispatch_ops}
    assert routines or seen & {getattr(native.lib, f"FC_ROUTINE_{x.name}") for x in ROUTINES if not x.in_table}
    assert {name for name in routines if getattr(native.lib, f"FC_ROUTINE_{name}") not in seen} == set()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.title)
def test_we_and_numpy_are_right_in_each_case(case):
    for dtype in case.dtypes:
        result = _measure.measure(case, dtype, smaller(case), 0, LIMITS, {"numpy": _numpy_peer})
        assert result.correct, result
        assert all(peer["error"] < 1e-4 for peer in result.peers.values()), result


def test_the_whole_command_with_real_limits(capsys, tmp_path):
    assert bench.main(["linear", "relu", "--seconds", "0", "--json", "--html", str(tmp_path / "a.html")]) == 0
    report, page = json.loads(capsys.readouterr().out), (tmp_path / "a.html").read_text("utf-8")
    assert report["format_version"] == 1
    assert [_report.title(x) for x in report["results"]] == ["relu", "relu in place", "linear decode", "linear prompt"]
    assert min(report["limits"]["arithmetic"].values()) > 0
    assert (page.count("<circle"), page.count(" numpy "), "<script" in page) == (2, 4, False)


@pytest.mark.emulated
def test_the_probes_do_the_work_that_they_count(every_level):
    words = np.arange(512, dtype=np.uint64)
    assert _limits.probe("f32", words.tobytes(), 2, 3).tolist() == [
        [3 * 2048, 3 * x.sum()] for x in words.reshape(2, -1)
    ]
    for dtype in "f32", "f64":
        ((work, result),) = _limits.probe(dtype, b"", 1, 2)
        assert result == work / 4 * np.mean((np.arange(12) / 2 + 2) / 2 + 2)
    # One round with a factor of 1 doubles each chain's number.
    ((work, result),) = _limits.probe("i8", b"", 1, 1)
    assert result == work / 96 * np.bitwise_xor.reduce(2 * np.arange(12))
    assert work > 0


def test_the_tighter_limit_counts():
    assert LIMITS.least_seconds(1e9, "f64", 1 << 16) == (0.02, "f64")
    assert LIMITS.least_seconds(0, "f32", 2 * 10**9) == (0.1, "memory")
    assert LIMITS.least_seconds(10, "f32", 200) == (1e-9, "cache")


def test_filters_shapes_and_settings(run):
    isa = fuelcpu.isa()
    report = json.loads(
        run("matmul", "--shape", "3x5x7", "--dtype", "f16,f64", "--isa", "generic", "--threads", 3, "--json")
    )
    assert [(x["dtype"], x["shapes"]) for x in report["results"]] == [(t, [[3, 5], [5, 7]]) for t in ("f16", "f64")]
    assert (report["isa"], report["threads"], fuelcpu.isa()) == ("generic", 3, isa)
    assert [line.split()[0] for line in run("--list", "flash_attn_b*").splitlines()] == ["case", "attention_backward"]


@pytest.mark.parametrize(
    ("seconds", "spread", "peak", "verdict"),
    [
        (1.3, 0, 100, "faster"),
        (0.7, 0, 100, "slower"),
        (1.03, 0, 100, "noise"),
        (1.3, 0.4, 100, "noise"),
        (1.3, 0, 70, "noise"),
    ],
)
def test_a_change_is_told_from_noise(seconds, spread, peak, verdict):
    def report(seconds, spread, peak):
        result = {"op": "add", "dtype": "f32", "shapes": [[2]], "seconds": seconds, "spread": spread}
        return {"cpu": "a", "isa": "b", "threads": 1, "limits": {"arithmetic": {"f32": peak}}, "results": [result]}

    new = report(1, 0, 100)
    assert _report.change(new["results"][0], report(seconds, spread, peak), new)["verdict"] == verdict


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_report_of_version_1_can_be_compared(run, tmp_path, encoding):
    stored = (
        '{"format_version": 1, "results": [{"op": "sub", "dtype": "f32", "shapes": [[2, 3], [2, 3]], "seconds": 1e9}]}'
    )
    (tmp_path / "old.json").write_text(stored, encoding)
    assert run("sub", "--shape", "2x3", "--compare", tmp_path / "old.json").endswith(" faster\n")


def test_a_wrong_result_fails_the_run(run, monkeypatch):
    monkeypatch.setattr(ops, "add", ops.mul)
    assert "WRONG" in run("add", "--dtype", "bf16", "--shape", "4x4", status=1)


@pytest.mark.parametrize(
    "arguments",
    [
        "nothing", "--threads 0", "--dtype i4", "--seconds nan", "add --shape 3", "add --shape 0x3", "--isa mmx",
        "--against jax", "qmatmul --dtype f64", "qmatmul --shape 1x5x1", "--compare README.md",
        "--compare missing.json", "--html missing/a.html", "add --shape 9999999999x9999999999",
    ],
)  # fmt: skip
def test_a_wrong_call_gets_one_line(arguments, run, capsys):
    with pytest.raises(SystemExit, match="2"):
        bench.main(arguments.split())
    assert capsys.readouterr().err.count("\n") == 1
