"""References as the authors of GPU kernels write them, and the audit's choice of a profile."""

from types import SimpleNamespace

import numpy as np
import pytest

import fuelcpu
from fuelcpu import FuelError, check

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("profile", ["tensor_core", "h100"])
@pytest.mark.parametrize("fast", [False, True])
def test_scaled_mm(torch, profile, fast):
    torch.manual_seed(0)
    a, b = torch.randn(32, 2048).to(torch.float8_e5m2), torch.randn(48, 2048).to(torch.float8_e4m3fn)
    rows, columns = torch.rand(32, 1) + 1, torch.rand(1, 48) + 1
    sums = torch.from_numpy(check.emulate_matmul(a, b.T, promote_every=None if fast else 128))

    def by_pytorch(a, b, rows, columns):
        return torch._scaled_mm(a, b.T, rows, columns, out_dtype=torch.float32, use_fast_accum=fast)

    for reference in (by_pytorch, lambda a, b, rows, columns: a.float() @ b.float().T * rows * columns):
        got, args = sums * (rows * columns), (a, b, rows, columns)
        assert check.assert_function(reference, args, got, profile)
        assert check.function(reference, args, got * 0.99, profile).verdict == "fail"


def test_one_long_chain_in_a_function_is_inconclusive(torch):
    a, b = torch.rand(2, 16, 4096).to(torch.float8_e4m3fn)
    report = check.function(lambda a, b: a.float() @ b.float().T, (a, b), check.emulate_matmul(a, b.T), "h100")
    assert (report.verdict, "promote" in report.advice) == ("inconclusive", True)


def test_other_ordinary_references(torch):
    torch.manual_seed(0)
    x, w, bias = torch.randn(16, 64).bfloat16(), torch.randn(64, 24).bfloat16(), torch.randn(24)
    codes, wide = torch.randint(256, (32, 24), dtype=torch.uint8), x.float() @ w.float()

    def unpacked(x, codes):
        return x @ (torch.cat([codes & 15, codes >> 4]).to(x.dtype) - 8)

    def quantised(x, w):
        return (x * 16).to(torch.float8_e4m3fn).float() @ w.to(torch.float8_e5m2).float()

    for reference, args, got in [
        (unpacked, (x, codes), unpacked(x, codes)),
        (quantised, (x, w), quantised(x, w)),
        (lambda x, w: torch.mm(x, w, out_dtype=torch.float32), (x, w), wide),
        (lambda x, w, bias: torch.addmm(bias, x, w, out_dtype=torch.float32), (x, w, bias), wide + bias),
    ]:
        assert check.assert_function(reference, args, got, "tensor_core")
        assert check.function(reference, args, got * 1.1, "tensor_core").verdict == "fail"
    assert check.assert_matches("linear", (wide + bias).bfloat16(), x, w.T, bias, profile="tensor_core")
    assert check.assert_matches("relu", (y := x.to(torch.float8_e5m2)).float().relu().to(y.dtype), y)
    with pytest.raises(FuelError, match="views the bits of fp8"):
        check.function(lambda codes: codes.view(torch.float8_e5m2).float(), (codes,), codes.float())


def test_a_router_that_does_not_sort(torch):
    def routed(x, ordered=False):
        weights, experts = x.softmax(-1).topk(6, sorted=ordered)
        return weights / weights.sum(-1, keepdim=True), experts

    torch.manual_seed(0)
    x = torch.randn(32, 64)
    weights, experts = routed(x)
    assert check.assert_function(routed, (x,), (weights, experts))
    assert check.assert_function(routed, (x,), (weights.flip(1), experts.flip(1)))
    assert check.function(routed, (x,), (weights, experts.flip(1))).verdict == "fail"
    assert check.function(lambda x: routed(x, True), (x,), (weights.flip(1), experts.flip(1))).verdict == "fail"
    with check.audit_torch() as audit:
        routed(x)
    assert (audit.checked["aten.topk.default"], audit.failures) == (1, [])


@pytest.mark.parametrize(
    ("hip", "properties", "gpu"),
    [
        (None, {"major": 9, "minor": 0}, "h100"),
        (None, {"major": 8, "minor": 9}, "ada"),
        (None, {"major": 7, "minor": 5}, "other"),
        ("6.4", {"gcnArchName": "gfx90a:sramecc+:xnack-"}, "mi250"),
    ],
)
def test_a_device_names_its_profile(torch, monkeypatch, hip, properties, gpu):
    from fuelcpu.torch._audited import gpu_of

    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(**properties))
    assert (gpu_of(torch.device("cuda")), gpu_of(torch.device("cpu"))) == (gpu, None)


def test_an_audit_takes_the_profile_of_its_device(torch, monkeypatch):
    from torch.utils._python_dispatch import TorchDispatchMode

    class H100(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is not torch.ops.aten.mm.default:
                return op(*args, **kwargs or {})
            return fuelcpu.to_torch(check.emulate_matmul(*args)).to(args[0].dtype)

    def failures():
        with H100(), check.audit_torch() as audit:
            a @ b, a.half() @ b.half()
        assert audit.checked["aten.mm.default"] == 2
        return [report.cause for report in audit.failures]

    a, b = torch.from_numpy(np.random.default_rng(0).standard_normal((2, 64, 64), np.float32))
    monkeypatch.setattr("fuelcpu.torch._audited.gpu_of", lambda device: "h100")
    assert failures() == ["TF32 operands"]
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    assert failures() == []


def test_an_audit_of_a_training_step(torch):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.1, batch_first=True)
    model = torch.nn.Sequential(torch.nn.Conv1d(6, 6, 3, padding=1), torch.nn.BatchNorm1d(6), layer)
    optimizer = torch.optim.Adam(model.parameters())
    with check.audit_torch() as audit:
        torch.nn.functional.cross_entropy(model(torch.randn(4, 6, 16)).mean(1), torch.arange(4)).backward()
        optimizer.step()
    print(audit)
    assert audit.first_failure is None
    assert audit.checked.total() > 5 * audit.unchecked.total() > 0


def test_a_cast_to_e5m2_overflows(torch):
    def narrowed(x):
        return x.to(torch.float8_e5m2).float()

    x = torch.tensor([0, 1.3, 57344, 61000, 62000, -1e6, torch.inf])
    assert check.assert_function(narrowed, (x,), narrowed(x))
    assert check.function(narrowed, (x,), narrowed(x).clamp(-57344, 57344)).verdict != "pass"


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_an_unsorted_ranking_along_any_axis_and_without_its_indices(torch, axis, largest):
    def ranked(x):
        return x.topk(4, axis, largest, sorted=False)

    torch.manual_seed(0)
    x = torch.randn(7, 8, 9)
    values, indices = (part.roll(1, axis) for part in ranked(x))
    assert check.assert_function(ranked, (x,), (values, indices))
    assert check.assert_function(lambda x: ranked(x)[0], (x,), values)
    assert check.function(lambda x: ranked(x)[0], (x,), values * 1.001).verdict == "fail"


def test_an_audit_allows_pytorchs_narrow_steps(torch):
    torch.manual_seed(0)
    x = torch.randn(16, 40).bfloat16()
    with check.audit_torch() as audit:
        x**3, x**-2, x.logsumexp(1), x.half().logsumexp((0, 1), True), x.float().logsumexp(0)
    assert (audit.failures, audit.unchecked.total()) == ([], 0)


def test_an_audit_runs_the_kernels_that_the_program_would(torch):
    def results():
        torch.manual_seed(0)
        x = torch.randn(4, 3, 5, 5, requires_grad=True)
        y = torch.nn.functional.silu(torch.nn.BatchNorm2d(3)(x))
        return y, *torch.autograd.grad(y, x, x)

    with check.audit_torch() as audit:
        audited = results()
    assert all(map(torch.equal, audited, results()))
    assert audit.checked["aten.silu_backward.default"] == 1
