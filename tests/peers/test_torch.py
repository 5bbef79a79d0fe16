import gc
from functools import partial

import numpy as np
import pytest

import fuelcpu
from fuelcpu import FuelError, ops, reference
from tests.harness import DTYPES, Inputs, assert_close, assert_same_bits, run_python
from tests.ops.test_attention import option_sets

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("dtype", DTYPES)
def test_tensors_go_in_and_out_without_a_copy(dtype, torch):
    array = np.array([1.5, -2], DTYPES[dtype])
    tensor = fuelcpu.to_torch(array)
    assert (tensor.data_ptr(), tensor.float().tolist()) == (array.ctypes.data, [1.5, -2])
    assert ops.cast(tensor, "f32").tolist() == [1.5, -2]
    assert ops.cast([3, 4], dtype, out=tensor) is tensor
    assert array.tolist() == [3, 4]


def test_bf16_tensors_are_read_as_their_bits(torch):
    assert ops.contiguize(torch.tensor([1.5, -2], dtype=torch.bfloat16)).view(np.uint16).tolist() == [0x3FC0, 0xC000]


def test_views_parameters_and_temporaries(torch):
    x = torch.arange(24.0).reshape(4, 6).bfloat16()
    assert_same_bits(ops.silu(x.T[1:]), ops.silu(x.T[1:].contiguous()))
    assert ops.add(torch.nn.Parameter(torch.ones(2)), 1).tolist() == [2, 2]
    assert ops.add(torch.tensor([1 + 2j]).conj().imag, 0).tolist() == [-2]
    assert ops.index_select(x, torch.tensor([3]))[0, 0] == 18
    storage = fuelcpu.CpuStorageBytes.borrow(torch.full((1 << 20,), 2.0))
    gc.collect()
    assert (storage.as_slice("f32") == 2).all()


def test_unsupported_tensors_are_refused(torch):
    for tensor in (
        torch.zeros(2, dtype=torch.float8_e4m3fnuz),
        torch.zeros(2, device="meta"),
        torch.zeros(2).to_sparse(),
    ):
        with pytest.raises(FuelError, match="silu: x"):
            ops.silu(tensor)


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_attention_gradients_agree_with_autograd(dtype, torch):
    new = Inputs(dtype)
    arrays = new(2, 4, 30, 10), new(2, 2, 110, 10), new(2, 2, 110, 10), new(2, 4, 30, 10)
    for options in option_sets(new, 4, 30, 110)[::5]:
        q, k, v, grad = (torch.from_numpy(x).double().requires_grad_() for x in arrays)
        ahead = torch.arange(110) - torch.arange(30)[:, None] - (0 if options["align"] == "top_left" else 80)
        scores = q @ k.repeat_interleave(2, 1).mT * 10**-0.5
        if options["softcap"]:
            scores = options["softcap"] * torch.tanh(scores / options["softcap"])
        if options["alibi_slopes"] is not None:
            scores = scores + torch.from_numpy(options["alibi_slopes"]).double()[:, None, None] * ahead
        left, right = (999 if side is None else side for side in options["window"])
        scores = scores.masked_fill((ahead < -left) | (ahead > (0 if options["causal"] else right)), -np.inf)
        if options["mask"] is not None:
            mask = torch.from_numpy(options["mask"])
            scores = scores + (mask.double().log() if mask.dtype == torch.bool else mask)
        blind = scores.isneginf().all(-1, keepdim=True)
        out = (scores.masked_fill(blind, 0).softmax(-1) * ~blind) @ v.repeat_interleave(2, 1)
        ours = ops.attention(*arrays[:3], **options), *ops.attention_backward(*arrays, **options)
        for got, expected in zip(ours, (out, *torch.autograd.grad(out, (q, k, v), grad)), strict=True):
            assert_close(got, expected.detach().numpy(), slack=64)


def same_in_torch(torch):
    """Each entry is an op, its operands' shapes, its options, and PyTorch's way to compute it."""
    f = torch.nn.functional
    sdpa, targets = f.scaled_dot_product_attention, torch.tensor([7, -100, 98])
    sliding = {"stride": (2, 1), "padding": 1, "dilation": (1, 2), "groups": 2}

    def gradient(function):
        return lambda x, grad=None: torch.autograd.grad(function(x.requires_grad_()), x, grad)[0]

    return [
        ("silu", [(99,)], {}, f.silu),
        ("gelu_erf", [(99,)], {}, f.gelu),
        ("gelu_tanh", [(99,)], {}, lambda x: f.gelu(x, approximate="tanh")),
        ("rem", [(99,), (99,)], {}, torch.remainder),
        ("layer_norm", [(5, 99), (99,), (99,)], {}, lambda x, w, b: f.layer_norm(x, (99,), w, b)),
        ("layer_norm_backward", [(5, 99)] * 2, {}, gradient(lambda x: f.layer_norm(x, (99,)))),
        ("rms_norm_backward", [(5, 99)] * 2, {}, gradient(lambda x: f.rms_norm(x, (99,), eps=1e-6))),
        ("max_to_backward", [(5, 99), (5, 1)], {}, gradient(lambda x: x.amax(1, keepdim=True))),
        ("powi_backward", [(99,)] * 2, {"n": 3}, gradient(lambda x: x**3)),
        ("softmax_backward", [(5, 99)] * 2, {}, lambda y, g: torch._softmax_backward_data(g, y, -1, y.dtype)),
        ("log_softmax_backward", [(5, 99)] * 2, {}, lambda y, g: torch._log_softmax_backward_data(g, y, -1, y.dtype)),
        ("cross_entropy", [(3, 99)], {"targets": targets}, lambda x: f.cross_entropy(x, targets)),
        ("cross_entropy_backward", [(3, 99)], {"targets": targets}, gradient(lambda x: f.cross_entropy(x, targets))),
        *(("pad_backward", [(2, 9, 12)], {"padding": [(0, 0), (1, 3), (4, 2)], "mode": mode},
           lambda g, mode=mode: gradient(lambda x: f.pad(x, (4, 2, 1, 3), mode))(g[:, :5, :6].clone(), g))
          for mode in ("constant", "reflect", "replicate")),
        ("conv2d", [(2, 4, 9, 8), (6, 2, 3, 2), (6,)], sliding, partial(f.conv2d, **sliding)),
        ("conv_transpose2d", [(2, 4, 9, 8), (4, 3, 4, 2), (6,)], {**sliding, "output_padding": 1},
         partial(f.conv_transpose2d, **sliding, output_padding=1)),
        ("conv2d_backward_input", [(2, 6, 4, 8), (6, 2, 4, 2)], {**sliding, "input_shape": (2, 4, 9, 8)},
         lambda g, w: torch.nn.grad.conv2d_input((2, 4, 9, 8), w, g, **sliding)),
        ("conv2d_backward_weight", [(2, 4, 9, 8), (2, 6, 4, 8)], {**sliding, "weight_shape": (6, 2, 4, 2)},
         lambda x, g: torch.nn.grad.conv2d_weight(x, (6, 2, 4, 2), g, **sliding)),
        ("max_pool2d_backward", [(2, 3, 9, 8), (2, 3, 5, 4)], {"kernel": 3, "stride": 2, "padding": 1},
         gradient(lambda x: f.max_pool2d(x, 3, 2, 1))),
        ("softmax", [(5, 99)], {}, lambda x: x.softmax(-1)),
        ("rms_norm", [(5, 99), (99,)], {}, lambda x, w: f.rms_norm(x, (99,), w, 1e-6)),
        ("linear", [(5, 99), (7, 99), (7,)], {}, f.linear),
        ("attention", [(2, 6, 40, 16), (2, 2, 50, 16), (2, 2, 50, 16)], {"causal": True, "align": "top_left"},
         lambda *qkv: sdpa(*qkv, is_causal=True, enable_gqa=True)),
    ]  # fmt: skip


def test_the_ops_and_the_reference_agree_with_pytorch(torch):
    for op, shapes, options, theirs in same_in_torch(torch):
        operands = [Inputs("f32", seed)(*shape) for seed, shape in enumerate(shapes)]
        expected = theirs(*(torch.from_numpy(x).double() for x in operands)).detach().numpy()
        np.testing.assert_allclose(getattr(reference, op)(*operands, **options), expected, atol=1e-11, err_msg=op)
        assert_close(getattr(ops, op)(*operands, **options), expected, slack=32)


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
@pytest.mark.parametrize("newer", [False, True])
def test_the_pool_engine_agrees_with_autograd(newer, dtype, torch):
    new = Inputs(dtype)
    x, dy, gamma, beta = new(3, 140, 21, 21), new(3, 140, 21, 21), new(140), new(140)
    y, mean, variance = fuelcpu.pool.batch_norm(x, gamma, beta)
    ours = y, *fuelcpu.pool.batch_norm_backward(x, dy, gamma, mean, variance, newer_opcodes=newer)
    *leaves, grad = (fuelcpu.to_torch(z).double().requires_grad_() for z in (x, gamma, beta, dy))
    theirs = torch.nn.functional.batch_norm(leaves[0], None, None, *leaves[1:], training=True)
    for got, expected in zip(ours, (theirs, *torch.autograd.grad(theirs, leaves, grad)), strict=True):
        assert_close(got, expected.detach().numpy(), slack=64)


@pytest.mark.parametrize("imports", ["torch, fuelcpu", "fuelcpu, torch"])
def test_the_two_pools_work_side_by_side_in_either_import_order(imports):
    program = f"""
        import {imports}, sys, threadpoolctl
        torch.set_num_threads(2), fuelcpu.set_num_threads(3)
        x = torch.ones(256, 256)
        for _ in range(20):
            assert (torch.from_numpy(fuelcpu.ops.matmul(x @ x, x)) == 65536).all()
        with threadpoolctl.threadpool_limits(1, "fuelcpu"):
            print(torch.get_num_threads(), fuelcpu.get_num_threads(), sys.float_info.min / 2 > 0)
    """
    assert run_python(program) == "2 1 True"
