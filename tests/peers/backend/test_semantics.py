"""The backend means what eager PyTorch means."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import fuelcpu
from tests.harness import run_python
from tests.peers.backend.harness import assert_agree, checked, kernels, left, reported

pytestmark = pytest.mark.peers

SPECIAL = torch.tensor([0.0, -0.0, 1, -1, 0.1, 1e-8, -1e-8, 30, -30, 100, -100, 3e38, math.inf, -math.inf, math.nan])


def compiled(function, **options):
    return torch.compile(function, backend="fuelcpu", **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_special_values(dtype):
    unary = "abs ceil cos erf exp expm1 floor log log1p neg reciprocal relu round rsqrt sigmoid sign sqrt tanh trunc"
    binary = "add div eq ge lt maximum minimum mul ne sub"

    def function(x):
        a, b = x[:, None], x[None]
        results = [getattr(torch, name)(x) for name in unary.split()]
        results += [getattr(torch, name)(a, b) for name in binary.split()]
        results += [x.clamp(-1, 1), x.clamp(min=0), x**0.5, x**-0.5, x**2, x == 0.1, F.softplus(x), F.leaky_relu(x)]
        return [*results, x.max(), x.argmax(), x.argmin(), *x[1:].sort(), F.max_pool2d((a + b)[None], 3, 2, 1)]

    # PyTorch's erf of a tiny bf16 is 0.
    x, floor = SPECIAL.to(dtype), 1e-7 if dtype == torch.bfloat16 else 1e-30
    got, report = reported(lambda: compiled(function)(x))
    for ours, theirs in zip(got, function(x), strict=True):
        torch.testing.assert_close(ours, theirs, equal_nan=True, atol=floor, rtol=4 * torch.finfo(dtype).eps)
    assert not left(report)


def test_promotion():
    def function(flags, small, whole, half, scalar):
        mixed = flags + small, small * 2.5, whole / 3, half * scalar, half + whole, whole > 2.5, flags.sum()
        return *mixed, torch.where(flags, small, 1.5), small.cumsum(0), whole // -3, whole % -3, small * 100

    whole = torch.arange(-4, 4)
    checked(function, whole > 0, whole.to(torch.int8), whole, (whole / 64).half(), torch.tensor(1e5))


def test_sorting_tells_large_integers_apart():
    checked(lambda x: (x.sort(), x.topk(3, largest=False)), torch.tensor([2**62 + 1, 2**62, -(2**63), 5, -(2**63) + 1]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: x[at],
        lambda x, at: x[at - at, at],
        lambda x, at: F.embedding(at, x),
        lambda x, at: x.gather(0, at[:, None]),
        lambda x, at: x.index_copy(0, at, x[:2]),
        lambda x, at: x.scatter(1, at[None], 1.0),
        lambda x, at: F.cross_entropy(x[:2], at),
        lambda x, at: x[0, :2].long() // (at - 4),
    ],
)
def test_a_bad_index_raises_what_eager_raises(function):
    x, ours = torch.randn(4, 4), compiled(function)
    for at in map(torch.tensor, ([1, 2], [0, 4], [0, -1], [0, -5], [3, 0])):
        try:
            wanted = function(x, at)
        except (IndexError, RuntimeError) as error:
            with pytest.raises(type(error)):
                ours(x, at)
        else:
            assert_agree(ours(x, at), wanted)


def test_results_alias_as_in_eager_and_outlive_the_next_call():
    def function(x):
        y = x + 1
        return y, y.t()[1:], x[0], x.clone(), y.clone(), torch.zeros(3), torch.zeros(3), x.expand(2, 4, 4) * 2

    def sharing(tensors):
        addresses = [x.untyped_storage().data_ptr() for x in tensors]
        return [addresses.index(address) for address in addresses]

    x, ours = torch.randn(4, 4), compiled(function)
    got = ours(x)
    for result in ours(x.clone()):
        result.fill_(7)
    assert_agree(got, function(x))
    assert sharing([x, *got]) == sharing([x, *function(x)])
    assert ours(x)[0].resize_(100).shape == (100,)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_results_have_eager_strides(layout):
    layers = (
        torch.nn.Conv2d(8, 16, 3),
        torch.nn.BatchNorm2d(16),
        torch.nn.ReLU(),
        torch.nn.MaxPool2d(3, 2, ceil_mode=True),
    )
    with torch.no_grad():
        checked(torch.nn.Sequential(*layers).eval(), torch.randn(2, 8, 12, 12).contiguous(memory_format=layout))


def swap(a, b, at):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)
    return old


def write_after_reading(a, b, at):
    before = a.clone()
    a.index_copy_(0, at, b[:2])
    return before + a


def write_around_pytorch(a, b, at):
    before = a.cumprod(0)
    a[at] = a[at] + 1
    b.t()[1:].mul_(a.cumprod(1)[1:])
    return before, b[0]


@pytest.mark.parametrize(
    "function", [swap, write_after_reading, write_around_pytorch, lambda a, b, _: a.copy_(a.t() + b)]
)
def test_writes_to_inputs(function):
    ours = compiled(function)
    given = torch.randn(4, 4), torch.randn(4, 4), torch.tensor([3, 1])
    copies = [x.clone() for x in given]
    for _ in range(2):
        version = given[0]._version
        assert_agree((ours(*given), given), (function(*copies), copies))
        assert given[0]._version > version


def test_a_cache_is_written_in_place():
    def step(cache, at, new):
        cache.index_copy_(2, at, new)
        return cache.sum()

    cache, at, new = torch.zeros(1, 2, 50, 8), torch.tensor([7]), torch.randn(1, 2, 1, 8)
    total, report = reported(lambda: compiled(step)(cache, at, new))
    assert_agree((total, cache[:, :, 7:8]), (new.sum(), new))
    assert kernels(report) == ["write_rows", "sum"]


def test_pytorch_runs_what_we_cannot_between_our_plans():
    @torch.library.custom_op("tests::reversed_strides", mutates_args=())
    def odd(x: torch.Tensor) -> torch.Tensor:
        return x.t().contiguous().t()

    odd.register_fake(torch.empty_like)

    def function(x):
        y = x.sin()
        return torch.fft.fft(y * 2).abs() + y, (odd(y) + y).cumprod(0)

    report = checked(
        function, torch.randn(5, 6), leaves=["aten._fft_r2c", "aten.abs", "tests.reversed_strides", "aten.cumprod"]
    )
    assert ("aten.abs", "it is on complex64") in report.left_to_pytorch


def test_other_devices_empty_tensors_and_sizes_from_data():
    assert compiled(lambda x: (x + 1).sum(0))(torch.empty(3, 4, device="meta")).shape == (4,)
    checked(
        lambda x: (x.exp().sum(0) + 1, x * 2),
        torch.empty(0, 3),
        leaves=["aten.exp", "aten.sum.dim_IntList", "aten.mul.Tensor"],
    )
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        function = lambda x: x[x.tanh() > 0].exp().sum() * x + x.max().item()  # noqa: E731
        ours = compiled(function, fullgraph=True)
        for _ in range(3):
            assert_agree(ours(x := torch.randn(9)), function(x))


def test_sizes_and_numbers_may_change():
    def function(x, scale, count):
        steps = torch.arange(x.shape[1] * 2)[::2] / x.shape[0]
        return (x * scale + steps)[:, count:].softmax(-1).t(), x.shape[1] // 2, x.new_ones(count)

    ours = compiled(function)
    for at, length in enumerate([5, 9, 700, 9, 3000, 20000]):
        given = torch.randn(2 + at % 2, length), 0.5 + at, 2 + at % 3
        (got, report), wanted = reported(lambda given=given: ours(*given)), function(*given)
        assert_agree(got, wanted)
        assert (got[1], left(report)) == (wanted[1], set())


def test_random_ops_follow_the_seed():
    def function(x):
        return F.dropout(x.t() * 2, 0.3) + torch.rand_like(x.t()), torch.randn(4), torch.randn(4), F.dropout(x, 0.5)

    x, ours = torch.randn(30, 20), compiled(function)
    torch.manual_seed(3)
    got = ours(x), ours(x)
    torch.manual_seed(3)
    assert_agree(got, (function(x), function(x)))


def test_autocast():
    model = torch.nn.Sequential(
        torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.LayerNorm(32), torch.nn.Linear(32, 4)
    )
    with torch.autocast("cpu"):
        checked(model, torch.randn(5, 16))
        with torch.no_grad():
            checked(model, torch.randn(5, 16), options={"freeze": True})


def test_threads_follow_pytorch_and_change_no_bit(monkeypatch):
    ours, x, seen, results = compiled(lambda x: (x @ x).softmax(0).sum(1)), torch.randn(300, 300), [], []
    replay = fuelcpu._core.native.replay
    monkeypatch.setattr("fuelcpu._core.native.replay", lambda *a: seen.append(fuelcpu.get_num_threads()) or replay(*a))
    fuelcpu.set_num_threads(5)
    for count in (1, 2, 3):
        torch.set_num_threads(count)
        results.append(ours(x))
    assert (seen, fuelcpu.get_num_threads()) == ([1, 2, 3], 5)
    assert all(torch.equal(y, results[0]) for y in results)


def test_threads_may_share_a_function():
    def function(x):
        return ((x @ x.t()).tanh().cumprod(0) @ x).relu()

    ours, inputs = compiled(function, dynamic=True), [torch.randn(20 + at % 7, 50) for at in range(60)]
    ours(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_agree([*pool.map(ours, inputs)], [*map(function, inputs)])


def read_then_write(a, b):
    before = b.clone()
    a.mul_(b.sigmoid())
    return before


def test_an_input_that_is_written_may_share_memory_with_another():
    ours = compiled(read_then_write)
    for views in (lambda x: (x[:4, :4], x[:4, :4] + 1), lambda x: (x[:4, :4], x[:4, :4]), lambda x: x[:4].chunk(2, 1)):
        x = torch.randn(5, 8)
        twin = x.clone()
        assert_agree((ours(*views(x)), x), (read_then_write(*views(twin)), twin))


def test_an_op_with_effects_leaves_the_rest_to_us():
    x = torch.randn(4, 4) + 4 * torch.eye(4)
    got, report = reported(lambda: compiled(lambda x: torch.linalg.inv(x).tanh())(x))
    assert_agree(got, x.inverse().tanh())
    assert "tanh" in kernels(report)


def test_patches_of_video_and_steps_of_an_optimiser():
    with torch.no_grad():
        checked(torch.nn.Conv3d(3, 8, (2, 4, 4), (2, 4, 4)), torch.randn(2, 3, 5, 9, 12))
    weights = [torch.ones(3, 5, requires_grad=True) for _ in range(2)]
    ours, theirs = (torch.optim.AdamW([w], 0.1) for w in weights)
    for step in [compiled(ours.step)] * 3:
        weights[0].grad = weights[1].grad = torch.randn(3, 5)
        _, report = reported(step)
        theirs.step()
    assert_agree(*weights)
    assert report.graphs
    assert not left(report)


def test_a_forked_child_does_not_wait_for_its_parents_threads():
    assert "same" in run_python("""
        import os, signal, torch
        torch.set_num_threads(2)
        ours, x = torch.compile(lambda x: x @ x, backend="fuelcpu"), torch.randn(300, 300)
        wanted = ours(x).numpy()
        if os.fork() == 0:
            signal.alarm(60)
            print("same" * (ours(x).numpy().tobytes() == wanted.tobytes()), flush=True)
            os._exit(0)
        os.wait()
    """)
