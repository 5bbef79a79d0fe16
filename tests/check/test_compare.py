import runpy

import numpy as np
import pytest

from fuelcpu import FuelError, check, ops, reference
from tests.check import emulations
from tests.harness import FLOATS, ROOT, Inputs, wide
from tests.ops.cases import CASES
from tests.ops.test_against_reference import call, options_of

new = Inputs("f32")
TYPES = ("f32", "bf16", "f16")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_our_own_results_pass_and_spoiled_ones_fail(case):
    for dtype, length in zip(case.dtypes[::2] + case.dtypes[1:2], (37, 9, int(case.shortest), 20), strict=False):
        operands, options = case.operands(Inputs(dtype), length), options_of(case, length)
        got = getattr(ops, case.op)(*operands, **options) if case.result is not None else call(case, operands, length)
        report = check.compare(case.op, got, *operands, **options)
        assert report.verdict == "pass", report
        result = got[case.result] if case.result is not None else got
        if length == 37 and np.isfinite(wide(result)).any():
            at = np.unravel_index(np.nan_to_num(np.abs(wide(result)), posinf=0).argmax(), result.shape)
            rough = "float" not in result.dtype.name or result.itemsize < 4 or not result[at]
            result[at] = (not result[at]) if rough else result[at] * 1.002
            if not rough or result[at] != reference.contiguize(call(case, operands, length))[at]:
                assert check.compare(case.op, got, *operands, **options).verdict == "fail"


@pytest.mark.parametrize("format", ["q4_0", "q6_k", "nf4", "f8e4m3"])
def test_quantised_weights(format):
    values, x = new(20, 512), new(5, 512)
    w = ops.quantize(values, format)
    calls = [
        ("qmatmul", x, w),
        ("linear", x, ops.pack(w), new(20)),
        ("dequantize", w),
        ("index_select", w, [3]),
        ("pack", values),
    ]
    for op, *args in [*calls, ("quantize", values, format), *[("nf4_matmul", x, w.data, w.absmax)] * (format == "nf4")]:
        assert check.assert_matches(op, getattr(ops, op)(*args), *args)
    assert check.compare("qmatmul", ops.qmatmul(x, w) * np.float32(1.1), x, w).verdict == "fail"
    assert check.compare("quantize", ops.quantize(values, "q2_k"), values, format).verdict == "fail"


@pytest.mark.parametrize("dtype", TYPES)
def test_honest_emulations_pass(dtype):
    for label, op, got, args, keywords in emulations.honest(dtype):
        assert check.compare(op, got, *args, **keywords).verdict == "pass", label


@pytest.mark.parametrize("dtype", TYPES)
def test_faults_fail_and_are_named(dtype):
    wrong = []
    for label, op, got, args, keywords in emulations.faulty(dtype):
        report, (cause, _, detail) = check.compare(op, got, *args, **keywords), label.partition(": ")
        named = label.startswith("-") or (cause in (report.cause or "") and detail.split(" ")[0] in str(report))
        wrong += [(label, report)] * (report.verdict != "fail" or not named)
    assert not wrong


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ((..., slice(-3, None), slice(None)), "only positions 61 to 63 of 64, the last 3"),
        ((0, 2), "only head 2 of 4"),
        ((..., slice(15, None, 16), slice(None)), "only position 15 of every 16, as at a tile's edge"),
    ],
)
def test_clusters(where, words):
    q = new(1, 4, 64, 8)
    got = ops.attention(q, q, q)
    got[where] *= 1.01
    assert check.compare("attention", got, q, q, q).clusters == [words]


def test_inputs_that_cannot_tell_are_inconclusive():
    x = np.tile(np.float32([1e8, -1e8, 1]), 100)
    q, k, v = Inputs("bf16")(3, 1, 1, 64, 16, scale=30)
    with_rounded_scores = ops.matmul(ops.softmax(ops.div(ops.matmul(q, k.swapaxes(2, 3)), 4)), v)
    for report in (
        check.compare("sum", np.float32(0), x),
        check.compare("attention", with_rounded_scores, q, k, v, profile="tensor_core"),
    ):
        assert report.verdict == "inconclusive"
        assert "advice" in str(report)
    with pytest.raises(AssertionError, match="sum: inconclusive"):
        check.assert_matches("sum", np.float32(0), x)


def test_special_values():
    def verdict(op, got, *args, **keywords):
        return check.compare(op, np.float16(got), *map(np.float16, args), **keywords).verdict

    assert verdict("mul", [np.inf, np.nan], [300, np.inf], [300, 0]) == "pass"
    assert verdict("mul", [65504, np.nan], [300, np.inf], [300, 0]) == "fail"
    assert verdict("mul", [np.inf], [200], [300]) == "fail"
    assert verdict("contiguize", [0.0], [-0.0]) == "fail"
    got, pair = np.float32([0, 0, 1]), np.float32([[1e-39, 1e-20, 1], [1e10, 1e-20, 1]])
    assert [check.compare("mul", got, *pair, profile=p).verdict for p in ("ieee", "tensor_core")] == ["fail", "pass"]
    assert not check.compare("cast", np.float16([1 + 2**-10]), np.float32([1 + 2**-11]), "f16")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("nothing", 0), "op is 'nothing'"),
        (("matmul", new(2, 2), new(2, 3), new(2, 2)), "expected equal inner sizes"),
        (("conv2d", new(2, 2), new(2, 3), new(2, 2)), "expected 4 axes"),
        (("exp", new(2)), "missing a required argument"),
        (("exp", np.uint16([1]), new(1)), "got has dtype u16"),
    ],
)
def test_a_wrong_call_is_an_error_and_no_verdict(arguments, message):
    with pytest.raises(FuelError, match=message):
        check.compare(*arguments)


def test_reports_save(tmp_path):
    x = new(100, 70)
    report = check.compare("exp", emulations.spoiled(ops.exp(x), (99, 0), np.nan), x)
    for name in ("a.json", "a.html"):
        report.save(tmp_path / name)
    assert str(check.Report.load(tmp_path / "a.json")) == str(report)
    assert "NaN," not in (tmp_path / "a.json").read_text()
    assert (tmp_path / "a.html").read_text("utf-8").count('fill="#cb181d"') == 1


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize(
    "op",
    [
        "softmax",
        "layer_norm",
        "matmul",
        "attention",
        "conv2d",
        "cross_entropy",
        "gelu_erf",
        "pow",
        "cumsum",
        "ssd_chunk_scan",
    ],
)
def test_explore_passes_our_kernels(op, dtype):
    report = check.explore(op, getattr(ops, op), dtype, trials=16)
    assert report.verdict == "pass", report


def test_explore_shrinks_saves_and_replays(tmp_path):
    def kernel(x):
        return emulations.softmax(x, slice(max(x.shape[-1] // 8 * 8, 8)))

    report = check.explore("softmax", kernel, dtype="bf16", seed=1)
    assert (report.verdict, report.inputs[0].shape) == ("fail", (1, 9))
    assert check.explore("softmax", kernel, dtype="bf16", multiple_of=8)
    assert check.explore("softmax", kernel, dtype="bf16", shapes=[(2, 3, 16), (5, 8)])
    report.save(tmp_path / "case.npz")
    assert [check.replay(tmp_path / "case.npz", k).verdict for k in (kernel, ops.softmax)] == ["fail", "pass"]


def test_explore_reports_a_crash_and_passes_keywords():
    assert "ZeroDivisionError" in str(check.explore("exp", lambda x: 1 // 0))
    assert check.explore("attention", ops.attention, causal=True, trials=4)
    assert not check.explore("attention", lambda q, k, v: ops.attention(q, k, v), causal=True)
    assert not check.explore("layer_norm", lambda x: emulations.norm(x, outside=True))


def test_the_example(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [""])
    runpy.run_path(ROOT / "examples/find_the_bug.py", run_name="__main__")
    assert "lacks its last 3 terms" in capsys.readouterr().out


@pytest.mark.parametrize("key_dim", [1, 5])
def test_a_delta_rule_whose_update_cancels_its_state_passes(key_dim):
    for new in (Inputs("f32", seed) for seed in range(40)):
        qkv, gates = (
            [new(3, 1, 2, key_dim), new(3, 1, 2, key_dim), new(3, 1, 4, 1)],
            [-new.positive(3, 1, 4), new(3, 1, 4)],
        )
        args = *qkv, *gates, None, True, new(3, 4, key_dim, 1)
        assert check.assert_matches("gated_delta_rule", ops.gated_delta_rule(*args), *args)


def test_batch_norm_with_an_infinite_mean():
    assert (ops.batch_norm(new(2, 1, 3), np.float32([np.inf]), np.float32([1])) == -np.inf).all()


def test_a_delta_rule_that_diverges_is_inconclusive():
    args = *new(3, 1, 300, 1, 64), np.zeros((1, 300, 1), np.float32), np.ones((1, 300, 1), np.float32)
    report = check.compare("gated_delta_rule", ops.gated_delta_rule(*args), *args)
    assert (report.verdict, "without bound" in report.advice) == ("inconclusive", True)


@pytest.mark.parametrize("seed", range(3))
def test_a_scale_of_half_an_ulp_is_not_taken_for_truncation(seed):
    x = ops.cast(np.random.default_rng(seed).standard_normal((16, 256)), "bf16")
    wide = x.astype(np.float32)
    got = ops.cast(wide / np.sqrt((wide * wide).sum(-1, keepdims=True) / 255 + 1e-6), "bf16")
    assert check.compare("rms_norm", got, x).cause.startswith("a wrong scale: it is 0.99")
