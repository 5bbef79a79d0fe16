"""`emulate_matmul`, and the profiles of GPUs."""

import itertools

import numpy as np
import pytest

import fuelcpu
from fuelcpu import FuelError, check, ops
from fuelcpu._core.dtypes import as_dtype
from tests.check import emulations
from tests.check.matrix_unit_reference import RULES, dot
from tests.harness import wide

UNITS = [(gpu, dtype) for gpu, rules in RULES.items() for dtype in rules]
DATA = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "uniform": lambda rng, shape: rng.random(shape),
    "heavy tails": lambda rng, shape: rng.standard_t(3, shape).clip(-99, 99),
    "sparse": lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape) < 0.2),
}


def typed(x, dtype):
    return np.asarray(x).astype(as_dtype(dtype))


def pair(dtype, m, k, n, kind="normal", seed=0):
    rng = np.random.default_rng(seed)
    return typed(DATA[kind](rng, (m, k)), dtype), typed(DATA[kind](rng, (k, n)), dtype)


def verdict(got, a, b, profile):
    return check.compare("matmul", got, a, b, profile=profile).verdict


@pytest.mark.parametrize(("gpu", "dtype"), UNITS)
@pytest.mark.emulated
def test_the_bits_are_those_of_the_rule(gpu, dtype, isa):
    rng, halves = np.random.default_rng(0), ["f16"] * (dtype[:2] in ("f1", "f8"))
    lowest = {"f16": -18, "f8e4m3": -9, "f8e5m2": -17}.get(dtype, -72)
    for accumulator, (k, low, high, options) in itertools.product(
        ["f32", *halves],
        [
            (37, -6, 3, {}),
            (19, lowest, lowest + 7, {}),
            (1, 0, 1, {}),
            (290, -2, 2, {"promote_every": 96, "split_k": 2}),
        ],
    ):
        a, b = (typed(rng.standard_normal(x) * 2.0 ** rng.integers(low, high, x), dtype) for x in [(34, k), (k, 35)])
        c = typed(rng.standard_normal((34, 35)) * 4.0**high, accumulator)
        got = check.emulate_matmul(a, b, c, gpu, accumulator, **options)
        assert got.dtype == as_dtype("f32" if options else accumulator)
        for row, column in [(0, 0), (33, 34), (5, 33)]:
            expected = dot(a[row], b[:, column], c[row, column], gpu, dtype, accumulator, **options)
            assert np.float32(got[row, column]).tobytes() == expected.tobytes()


def test_what_each_unit_loses():
    """A term just below the window is lost whole, however many there are."""

    def sum_of(gpu, dtype, power):
        a = typed([[1, *[2.0 ** (power // 2)] * 3]], dtype)
        return check.emulate_matmul(a, typed(a.T * [[1], *[[2.0 ** (power % 2)]] * 3], dtype), -1, gpu).item()

    for gpu, dtype, window in [("v100", "f16", 23), ("a100", "bf16", 24), ("h100", "f16", 25), ("h100", "f8e5m2", 13)]:
        assert (sum_of(gpu, dtype, -window), sum_of(gpu, dtype, -window - 1)) == (3 * 2.0**-window, 0)


@pytest.mark.sanitized
def test_batches_layouts_and_threads():
    a, b = pair("bf16", 6 * 40, 70, 3 * 33)
    a, b = a.reshape(2, 3, 40, 70), b.reshape(70, 3, 33).swapaxes(0, 1)
    got, before = check.emulate_matmul(a, b, np.arange(33.0)), fuelcpu.get_num_threads()
    try:
        fuelcpu.set_num_threads(5)
        for at in np.ndindex(2, 3):
            np.testing.assert_array_equal(got[at], check.emulate_matmul(a[at], b[at[1]], np.arange(33.0)))
        np.testing.assert_array_equal(got[:, 1], check.emulate_matmul(a[:, 1], b[1], np.arange(33.0)))
    finally:
        fuelcpu.set_num_threads(before)
    assert check.emulate_matmul(a[:, :, :0], b).shape == (2, 3, 0, 33)
    assert (check.emulate_matmul(a[..., :0], b[:, :0], 1.5) == 1.5).all()


@pytest.mark.emulated
def test_special_values(isa):
    a = typed([[np.inf, 1], [np.inf, -np.inf], [np.nan, 0], [3e38, 3e38], [-0.0, -0.0]], "bf16")
    got = check.emulate_matmul(a, typed([[1, 0], [1, 1]], "bf16"))
    np.testing.assert_array_equal(got[:, 0], [np.inf, np.nan, np.nan, np.inf, 0])
    assert np.isnan(got[0, 1])
    assert not np.signbit(got[4]).any()
    assert check.emulate_matmul(np.float16([[300]]), np.float16([[-300]]), accumulator="f16") == -np.inf
    only_low_bits = np.uint32([[0x7F800001]]).view(np.float32)
    assert np.isnan(check.emulate_matmul(only_low_bits, np.float32([[1]])))


@pytest.mark.parametrize(
    ("types", "options", "message"),
    [
        ("bf16 bf16", {"gpu": "v100"}, "a has dtype bf16, expected one that the v100 multiplies: f16"),
        ("f8e4m3 f8e4m3", {"gpu": "a100"}, "that the a100 multiplies"),
        ("f64 f64", {}, "a has dtype f64"),
        ("f16 bf16", {}, "Only the two fp8 types mix"),
        ("bf16 bf16", {"accumulator": "f16"}, "expected f16 or fp8"),
        ("f16 f16", {"gpu": "mi300"}, "gpu is 'mi300'"),
        ("f16 f16", {"split_k": 0}, "split_k is 0"),
        ("f16 f16", {"promote_every": 0}, "promote_every is 0"),
        ("f16 f16", {"c": np.ones(3)}, "do not broadcast"),
    ],
)
def test_a_wrong_call(types, options, message):
    with pytest.raises(FuelError, match=message):
        check.emulate_matmul(*(typed(np.ones((2, 2)), x) for x in types.split()), **options)


def planted(right, exact, rng):
    """Faults of 3 times the honest error."""
    errors = wide(right) - exact
    rms, row, one = np.sqrt(np.mean(errors**2)), exact.copy(), wide(right).copy()
    one.flat[rng.integers(one.size)] += 3 * rms * np.sqrt(one.size)
    row[3] += 3 * rms * np.sqrt(len(row)) * rng.standard_normal(row.shape[1:])
    scaled = exact * (1 + 3 * rms / np.sqrt(np.mean(exact**2)))
    faults = {"noise": exact + 3 * rms * rng.standard_normal(exact.shape), "one": one, "row": row, "scale": scaled}
    return {name: x.astype(right.dtype) for name, x in faults.items()}


@pytest.mark.parametrize(("gpu", "dtype"), [x for x in UNITS if x[1] != "f8e5m2" and x != ("b200", "f8e4m3")])
def test_right_products_pass_and_faults_of_three_times_their_error_fail(gpu, dtype):
    rng, wrong, is_fp8 = np.random.default_rng(1), [], dtype == "f8e4m3"
    for kind, k in zip(DATA, (2048, 1024, 200, 600), strict=True):
        a, b = pair(dtype, 40, k, 48, kind)
        right = check.emulate_matmul(a, b, gpu=gpu, promote_every=128 if is_fp8 else None)
        backwards = check.emulate_matmul(a[:, ::-1], b[::-1], gpu=gpu, promote_every=128, split_k=3)
        for got in (right, backwards, np.float32(a) @ np.float32(b), typed(right, "bf16")):
            assert check.assert_matches("matmul", got, a, b, profile=gpu)
        for result in (right, typed(right, "bf16")):
            faults = planted(result, wide(a) @ wide(b), rng)
            wrong += [(kind, result.dtype, name) for name, got in faults.items() if verdict(got, a, b, gpu) != "fail"]
    assert not wrong


@pytest.mark.parametrize("gpu", ["a100", "h100", "mi300"])
def test_convolutions(gpu):
    rng = np.random.default_rng(0)
    x, w, bias = (typed(rng.standard_normal(shape), "f16") for shape in [(2, 96, 9, 11), (24, 96, 2, 3), 24])
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 3), (2, 3))[:, :, ::2, ::2].transpose(
        0, 2, 3, 1, 4, 5
    )
    left, right = windows.reshape(2, 5, 6, -1), w.reshape(24, -1).T
    got = np.float32(left) @ right + bias if gpu == "mi300" else check.emulate_matmul(left, right, bias, gpu)
    got, options = np.moveaxis(got, -1, 1), {"stride": 2, "padding": 1, "profile": gpu}
    assert check.assert_matches("conv2d", got, x, w, bias, **options)
    noisy = got + np.float32(2e-6 * got.std() * rng.standard_normal(got.shape) * (1 + 2 * (gpu == "a100")))
    assert check.compare("conv2d", noisy, x, w, bias, **options).verdict == "fail"


def test_a_report_says_when_the_bits_are_the_units():
    def findings(got, profile="h100", bias=None):
        return " ".join(check.assert_matches("linear", got, a, b.T, bias, profile=profile).findings)

    (a, _), (_, b), bias = pair("f8e5m2", 20, 640, 30), pair("f8e4m3", 20, 640, 30), np.float32(np.arange(30))
    got = check.emulate_matmul(a, b, promote_every=128)
    assert findings(got).endswith("bits of the h100's matrix unit, promoted every 128 terms")
    assert findings(check.emulate_matmul(a, b, split_k=2)).endswith("unit, with k split 2 ways")
    assert findings(got + bias, bias=bias).endswith("with the bias added last")
    assert findings(check.emulate_matmul(a, b)).endswith("exactly the bits of the h100's matrix unit")
    assert "bits" not in findings(got, "ada") + findings(
        emulations.spoiled(got, (19, 29), np.nextafter(got[19, 29], 0))
    )


@pytest.mark.parametrize("profile", ["tensor_core", "h100", "ada"])
@pytest.mark.parametrize("result", ["f32", "bf16"])
def test_short_accumulators(profile, result):
    def product(kind, k, **options):
        a, b = pair("f8e4m3", 16, k, 32, kind)
        return typed(check.emulate_matmul(a, b, gpu=profile.replace("tensor_core", "h100"), **options), result), a, b

    got, a, b = product("normal", 1920, promote_every=128)
    assert [verdict(typed(wide(got) * x, result), a, b, profile) for x in (1, 0.99)] == ["pass", "fail"]
    assert verdict(*product("normal", 4096), profile) == "pass"
    assert verdict(*product("normal", 4096, promote_every=1024), profile) == "pass"
    assert verdict(*product("normal", 4096, split_k=7), profile) != "fail"
    assert verdict(*product("uniform", 4096, promote_every=128), profile) == "pass"
    report = check.compare("matmul", *product("uniform", 4096), profile=profile)
    assert (report.verdict, "promote" in report.advice) == ("inconclusive", True)


def test_cut_tf32_operands_and_flushed_f16():
    a, b = np.float32(np.random.default_rng(0).uniform(1, 1.2, (2, 1024, 32)))
    assert verdict(check.emulate_matmul(a.T, b), a.T, b, "tf32") == "pass"
    a, b = pair("f16", 32, 256, 32)
    a = a * np.float16(2e-4)
    flushed = np.float32(np.where(np.abs(a) < 2.0**-14, 0, a)) @ np.float32(b)
    assert [verdict(flushed, a, b, profile) for profile in ("mi250", "mi300", "tensor_core")] == [
        "pass",
        "fail",
        "fail",
    ]


def test_an_f32_result_is_not_excused_by_narrow_operands():
    a, b = pair("f8e4m3", 32, 64, 32)
    exact = np.float32(wide(a) @ wide(b) + wide(b[0]))
    verdicts = [check.compare("fused_linear", exact * x, a, b, b[0], profile="tensor_core").verdict for x in (1, 1.04)]
    assert verdicts == ["pass", "fail"]


def test_partial_sums_in_f16_fail_and_are_named():
    a, b = pair("f16", 32, 16384, 32)
    parts = [np.float32(a[:, at : at + 2048]) @ np.float32(b[at : at + 2048]) for at in range(0, 16384, 2048)]
    got = np.float32(np.float16(parts)).sum(0)
    assert verdict(got, a, b, "tensor_core") != "pass"
    report = check.compare("matmul", got, a, b, profile="h100")
    assert (report.verdict, report.cause) == (
        "fail",
        "a narrow accumulator: partial sums of 2048 terms are rounded to f16",
    )


def test_a_mean_loss_is_held_tightly():
    rng = np.random.default_rng(0)
    logits, targets = np.float32(rng.standard_normal((16, 1 << 18))), rng.integers(1 << 18, size=16)
    loss = ops.cross_entropy(logits, targets)
    verdicts = [
        check.compare("cross_entropy", loss + np.float32(x), logits, targets, profile="tensor_core").verdict
        for x in (0, 0.01)
    ]
    assert verdicts == ["pass", "fail"]


def test_8_bit_activations_need_leave_on_a_matrix_unit():
    x, w = pair("bf16", 16, 1024, 64)
    w = ops.quantize(np.float32(w.T), "mxfp4")
    decoded = typed(ops.dequantize(w), "bf16").T
    narrow = emulations.serial_matmul(x, decoded, 32, as_dtype("bf16"))
    assert check.assert_matches("linear", ops.matmul(x, decoded), x, w, profile="tensor_core")
    assert check.compare("linear", narrow, x, w, profile="tensor_core").verdict == "fail"
    assert check.assert_matches(
        "linear", ops.linear(x, w), x, w, profile=check.Profile(True, True, True, quantized_activations=True)
    )


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_no_cause_is_invented(dtype):
    for seed in range(8):
        rng, (a, b) = np.random.default_rng(seed), pair(dtype, 24, 1024, 24, seed=seed)
        right = ops.matmul(a, b)
        misplaced = emulations.spoiled(right, (5, 7), right[9, 2])
        noises = [
            wide(right) + size * rng.standard_normal(right.shape) for size in (0.02 if dtype == "f32" else 0.5, 2, 99)
        ]
        for got in (misplaced, *(typed(x, dtype) for x in noises)):
            report = check.compare("matmul", got, a, b, profile="tensor_core")
            assert (report.verdict, report.cause) == ("fail", None)
    assert check.function(ops.matmul, (a, b), got).cause is None


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_attention_keeps_its_scores_in_f32(dtype):
    rng = np.random.default_rng(0)
    for kind, scale, causal in itertools.product(DATA, (1, 3), (False, True)):
        q, k, v = (typed(DATA[kind](rng, (1, 2, 200, 64)) * x, dtype) for x in (scale, 1, 1))
        right, options = emulations.flash(q, k, v, causal, narrow=True), {"causal": causal, "profile": "h100"}
        assert check.assert_matches("attention", right, q, k, v, **options)
        exact = ops.attention(wide(q), wide(k), wide(v), causal=causal)
        for name, got in planted(right[0, 0], exact[0, 0], rng).items():
            report = check.compare("attention", got[None, None], q[:, :1], k[:, :1], v[:, :1], **options)
            assert report.verdict == "fail", (kind, scale, causal, name, report)
    q, k, v = typed(rng.standard_normal((3, 1, 2, 200, 64)) * 2, dtype)
    rounded = ops.matmul(ops.softmax(ops.div(ops.matmul(q, k.swapaxes(2, 3)), 8)), v)
    assert [check.compare("attention", rounded, q, k, v, profile=x).verdict for x in ("tensor_core", "h100")] == [
        "pass",
        "fail",
    ]


def test_a_saved_case_keeps_its_gpu(tmp_path):
    def kernel(a, b):
        return typed(check.emulate_matmul(a, b, gpu="a100"), "bf16")

    assert check.explore("matmul", kernel, "bf16", trials=12, profile="a100")
    check.explore("matmul", lambda a, b: -kernel(a, b), "bf16", profile="a100").save(tmp_path / "case.npz")
    report = check.replay(tmp_path / "case.npz", kernel)
    assert (report.verdict, report.profile) == ("pass", "a100")


@pytest.mark.parametrize("rank", [1, 3])
def test_a_wrong_convolution_of_another_rank_fails(rank):
    rng, op = np.random.default_rng(0), f"conv{rank}d"
    x, weight = (typed(rng.standard_normal((2, 3, *[side] * rank)), "f16") for side in (5, 2))
    got = getattr(ops, op)(x, weight)
    assert check.assert_matches(op, got, x, weight, profile="a100")
    got.flat[-1] += 1
    assert check.compare(op, got, x, weight, profile="a100").verdict == "fail"


@pytest.mark.parametrize("seed", range(4))
def test_a_product_whose_rows_are_mostly_zero(seed):
    a, b = pair("f16", 400, 200, 64, seed=seed)
    a[:-1] = 0
    got = check.emulate_matmul(a[:, ::-1], b[::-1])
    assert verdict(got, a, b, "h100") == "pass"
    assert verdict(got + 5 * (got - wide(a) @ wide(b)).astype(np.float32), a, b, "h100") == "fail"


@pytest.mark.parametrize(("gpu", "dtype", "bias_size"), [("ada", "f8e4m3", 1), ("h100", "f8e5m2", 0)])
def test_sums_that_are_nearly_all_exact(gpu, dtype, bias_size):
    for seed in range(30):
        a, b = pair(dtype, 40, 2, 40, "heavy tails" if bias_size else "normal", seed)
        bias = typed(np.random.default_rng(seed).standard_normal(40) * bias_size, dtype)
        got = check.emulate_matmul(a, b, gpu=gpu) + bias.astype(np.float32)
        assert check.assert_matches("linear", got, a, b.T, bias, profile=gpu)


def test_one_value_does_not_show_a_wrong_scale():
    a, b = pair("f32", 1, 9, 4)
    assert check.compare("matmul", (a @ b)[:, :1] + 1, a, b[:, :1]).cause is None
    assert "a wrong scale" in check.compare("matmul", a @ b * 2, a, b).cause


def test_exploring_e5m2():
    def kernel(a, b):
        return check.emulate_matmul(a, b, promote_every=128)

    assert check.explore("matmul", kernel, "f8e5m2", profile="h100", trials=4)
