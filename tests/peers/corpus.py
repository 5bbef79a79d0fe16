"""Right and wrong outputs for the checker, from libraries that its rules were not derived from.

A subject is written once, for PyTorch's names, which JAX gets too. ONNX Runtime and OpenVINO run its export. A fault is
the same function with a mistake in it.
"""

import io
import warnings
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import fuelcpu
from fuelcpu import ops
from tests.harness import to_dtype, wide

TORCH = SimpleNamespace(
    linear=F.linear, silu=F.silu, relu=F.relu, rsqrt=torch.rsqrt, cat=torch.cat, conv2d=F.conv2d,
    softmax=lambda x: x.softmax(-1), log_softmax=lambda x: x.log_softmax(-1), mean=lambda x: x.mean(-1, keepdim=True),
    gelu=lambda x, tanh=False: F.gelu(x, approximate="tanh" if tanh else "none"),
    layer_norm=lambda x, w=None, b=None, eps=1e-5: F.layer_norm(x, x.shape[-1:], w, b, eps),
    attention=lambda q, k, v, causal, scale=None: F.scaled_dot_product_attention(q, k, v, None, 0, causal, scale=scale),
    wide=lambda x: x.float(), like=lambda x, other: x.to(other.dtype),
)  # fmt: skip


def jax_names():
    import jax
    import jax.numpy as jnp

    def layer_norm(x, w=1, b=0, eps=1e-5):
        return (jax.nn.standardize(x.astype("float32"), epsilon=eps, algorithm="stable") * w + b).astype(x.dtype)

    def attention(q, k, v, causal, scale=None):
        scores = jnp.matmul(q, k.mT, preferred_element_type="float32") * (scale or q.shape[-1] ** -0.5)
        return jax.nn.softmax(scores, where=jnp.tri(*scores.shape[-2:], dtype=bool) | (not causal)).astype(q.dtype) @ v

    def in_f32(function):
        return lambda x, *rest: function(x.astype("float32"), *rest).astype(x.dtype)

    return SimpleNamespace(
        linear=lambda x, w, b=0: x @ w.T + b, silu=in_f32(jax.nn.silu), relu=jax.nn.relu, rsqrt=jax.lax.rsqrt,
        cat=jnp.concatenate, softmax=in_f32(jax.nn.softmax), log_softmax=in_f32(jax.nn.log_softmax),
        conv2d=lambda x, w, padding=0: jax.lax.conv(x, w, (1, 1), [(padding, padding)] * 2),
        mean=lambda x: x.mean(-1, keepdims=True), gelu=in_f32(lambda x: jax.nn.gelu(x, False)), layer_norm=layer_norm,
        attention=attention, wide=lambda x: x.astype("float32"), like=lambda x, other: x.astype(other.dtype),
    )  # fmt: skip


def rms(L, x, w, fault=""):
    z = L.wide(x)
    squares = L.mean((z[..., :-8] if fault == "short mean" else z) ** 2)
    return L.like(z * L.rsqrt(squares + (1e-2 if fault == "eps" else 1e-6)), x) * w


def product(L, x, w, *bias, fault=""):
    if fault == "narrow operands":
        x, w = (each.to(torch.bfloat16 if each.itemsize > 2 else torch.float8_e4m3fn).to(x.dtype) for each in (x, w))
    return L.linear(x[..., :-3], w[:, :-3], *bias) if fault == "tail" else L.linear(x, w, *bias[: fault != "no bias"])


def attend(L, q, k, v, fault="", causal=True):
    scale = 1.1 * q.shape[-1] ** -0.5 if fault == "scale" else None
    k, v = (k[:, :, :-16], v[:, :, :-16]) if fault == "last keys" else (k, v)
    return L.attention(q, k, v[:, [1, 1]] if fault == "one head" else v, causal != (fault == "mask"), scale)


def scores_by_hand(L, q, k, v, fault=""):
    scores = q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 * (1.1 if fault == "scale" else 1))
    p = L.like(L.softmax(L.wide(scores)), q)
    return p[..., :-4] @ v[:, :, :-4] if fault == "last keys" else p @ v


def norm_with_residual(L, x, residual, w, fault=""):
    return rms(L, x if fault == "no residual" else x + residual, w, fault), x + residual


def gated(L, x, gate, up, down, fault=""):
    a, b = (L.linear(x, w) for w in ((up, gate) if fault == "swapped" else (gate, up)))
    return product(L, (L.gelu if fault == "gelu" else L.silu)(a) * b, down, fault=fault)


def feed_forward(L, x, up, bias, down, w, b, fault=""):
    hidden = product(L, x, up, bias, fault=fault)
    hidden = L.relu(hidden) if fault == "relu" else L.gelu(hidden, True) if fault == "other GELU" else L.gelu(hidden)
    return L.layer_norm(x + L.linear(hidden, down), w, b)


def rotated(L, x, cos, sin, fault=""):
    half = x.shape[-1] // 2
    return x * cos + L.cat([x[..., half:] * (1 if fault == "sign" else -1), x[..., :half]], -1) * sin


def block(L, x, w, qkv, out, gate, up, down, fault=""):
    heads = L.linear(rms(L, x, w, fault), qkv).reshape(1, x.shape[0], 6, -1).swapaxes(1, 2)
    mixed = attend(L, heads[:, :2], heads[:, 2:4], heads[:, 4:], fault)
    x = x + L.linear(mixed[0].swapaxes(0, 1).reshape(x.shape), out)
    return x + gated(L, rms(L, x, w), gate, up, down, fault)


def convolve(L, x, w, fault=""):
    x, w = (x[:, :-1], w[:, :-1]) if fault == "last channel" else (x, w.swapaxes(2, 3) if fault == "turned" else w)
    return L.conv2d(x, w, padding=1)


def residual_unit(L, x, first, second, fault=""):
    return L.relu(convolve(L, L.relu(convolve(L, x, first)), second, fault) + x)


def softmax(L, x, fault=""):
    y = L.softmax(x)
    return y / y[..., :-64].sum(-1, keepdim=True) if fault == "short sum" else y


def gradients(L, q, k, v, grad, fault=""):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    return torch.autograd.grad(attend(L, *leaves, fault), leaves, grad)


class Subject(NamedTuple):
    function: Any
    shapes: list[Any]
    """One that is a list is a weight's, and the others get the data's distribution."""
    faults: str = ""
    op: str = ""
    """Ours, if it is one op."""
    options: dict[str, Any] = {}  # noqa: RUF012


QKV, IMAGE, FILTERS, MLP = [(1, 2, 160, 64)] * 3, (1, 32, 14, 14), [32, 32, 3, 3], [[352, 128], [352, 128], [128, 352]]
SUBJECTS = {
    "linear": Subject(product, [(24, 512), [96, 512], [96]], "tail,no bias,narrow operands", "linear"),
    "long linear": Subject(product, [(3, 14336), [40, 14336]], "tail,narrow operands", "linear"),
    "softmax": Subject(softmax, [(24, 700)], "short sum", "softmax"),
    "long softmax": Subject(softmax, [(2, 50000)], "short sum", "softmax"),
    "log_softmax": Subject(lambda L, x, fault="": L.log_softmax(x), [(6, 9000)], "", "log_softmax"),
    "layer_norm": Subject(
        lambda L, *x, fault="": L.layer_norm(*x, 1e-2 if fault else 1e-5),
        [(12, 4096), [4096], [4096]],
        "eps",
        "layer_norm",
    ),
    "sum": Subject(
        lambda L, x, fault="": (x[:, :-7] if fault else x).sum(-1), [(16, 20000)], "tail", "sum", {"axis": 1}
    ),
    "gelu": Subject(lambda L, x, fault="": L.gelu(x, True) if fault else L.gelu(x), [(32, 256)], "tanh", "gelu_erf"),
    "conv2d": Subject(convolve, [IMAGE, FILTERS], "last channel,turned", "conv2d", {"padding": 1}),
    "attention": Subject(attend, QKV, "scale,mask,one head", "attention", {"causal": True}),
    "long attention": Subject(
        lambda *x, fault="": attend(*x, fault, False),
        [(1, 2, 4, 64), *[(1, 2, 8192, 64)] * 2],
        "scale,last keys",
        "attention",
    ),
    "gradients": Subject(gradients, [*QKV, QKV[0]], "scale,mask", "attention_backward", {"causal": True}),
    "norm with a residual": Subject(norm_with_residual, [(16, 1024), (16, 1024), [1024]], "no residual,eps,short mean"),
    "norm of one long row": Subject(rms, [(1, 16384), [16384]], "eps"),
    "gated MLP": Subject(gated, [(32, 128), *MLP], "swapped,gelu,tail,narrow operands"),
    "feed forward": Subject(
        feed_forward, [(32, 128), [512, 128], [512], [128, 512], [128], [128]], "no bias,relu,other GELU,tail"
    ),
    "scores by hand": Subject(scores_by_hand, QKV, "scale,last keys"),
    "rope": Subject(rotated, [(4, 32, 64), [32, 64], [32, 64]], "sign"),
    "residual unit": Subject(residual_unit, [IMAGE, FILTERS, FILTERS], "last channel,turned"),
    "block": Subject(
        block, [(48, 128), [128], [384, 128], [128, 128], *MLP], "scale,mask,one head,gelu,tail,short mean"
    ),
}

DATA = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "heavy tails": lambda rng, shape: rng.standard_t(3, shape),
    "outliers": lambda rng, shape: rng.standard_normal(shape) * np.where(np.arange(shape[-1]) % 61 == 5, 12, 1),
    "sparse": lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape) < 0.04),
    "offset": lambda rng, shape: 0.2 * rng.standard_normal(shape) + 1,
}


def operands(subject, kind, dtype, seed):
    rng = np.random.default_rng(seed)

    def weight(shape):
        return rng.standard_normal(shape) * np.prod(shape[1:]) ** -0.5

    drawn = (weight(x) if type(x) is list else DATA[kind](rng, x) for x in subject.shapes)
    return [fuelcpu.to_torch(to_dtype(x, dtype)) for x in drawn]


def several(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def prepared_once(prepare):
    """For each subject and type."""
    known = {}

    def run(subject, tensors):
        if (key := (id(subject), tensors[0].dtype)) not in known:
            known[key] = prepare(subject, tensors)
        return known[key]([ops.contiguize(x) for x in tensors])

    return run


def exported(subject, tensors):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, *x: subject.function(TORCH, *x)})()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, tuple(tensors), model := io.BytesIO(), dynamo=False, opset_version=20)
    return model.getvalue()


@prepared_once
def by_onnxruntime(subject, tensors):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(exported(subject, tensors), options)
    return lambda arrays: session.run(None, {x.name: a for x, a in zip(session.get_inputs(), arrays, strict=True)})


@prepared_once
def by_openvino(subject, tensors):
    import openvino

    model = openvino.Core().read_model(exported(subject, tensors))
    ready = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda arrays: ready(arrays).to_tuple()


@prepared_once
def by_jax(subject, tensors):
    import jax

    compiled = jax.jit(lambda *x: subject.function(jax_names(), *x))
    return lambda arrays: compiled(*arrays)


def without_onednn(subject, tensors):
    with torch.backends.mkldnn.flags(enabled=False), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return subject.function(TORCH, *tensors)


def by_steps(subject, tensors):
    """With attention's scores and probabilities rounded."""

    def attention(q, k, v, causal, scale=None):
        hidden = torch.ones(q.shape[2], k.shape[2]).triu(1).bool() & causal
        return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    return subject.function(SimpleNamespace(**vars(TORCH) | {"attention": attention}), *tensors)


def in_f32(subject, tensors, **fault):
    return [y.to(tensors[0].dtype) for y in several(subject.function(TORCH, *(x.float() for x in tensors), **fault))]


ALL = "f32 bf16 f16"
LIBRARIES = {
    "PyTorch with oneDNN": (lambda subject, tensors: subject.function(TORCH, *tensors), ALL),
    "PyTorch without": (without_onednn, ALL),
    "PyTorch by steps": (by_steps, "bf16 f16"),
    "PyTorch in f32": (in_f32, "bf16 f16"),
    "ONNX Runtime": (by_onnxruntime, "f32 f16"),
    "OpenVINO": (by_openvino, "f32 f16"),
    "JAX": (by_jax, ALL),
}


def _array(x):
    return ops.contiguize(x.detach()) if torch.is_tensor(x) else np.array(x)


def _values(results):
    return np.concatenate([wide(_array(x)).ravel() for x in results])


def _spoiled(results):
    """Faults that any kernel may have."""
    first, *rest = (x.detach().contiguous() for x in results)
    stale, one = first.clone(), first.clone()
    stale.view(-1)[-8:], one.view(-1)[first.abs().argmax()] = first.view(-1)[:8], 0
    return {"stale end": (stale, *rest), "one element": (one, *rest), "5% too large": (first * 1.05, *rest)}


def outputs(subject, tensors, dtype, libraries):
    """(label, whether it is right, the results). A fault counts if it errs 10 times as much as any library."""
    right = {
        name: several(run(subject, tensors))
        for name, (run, dtypes) in LIBRARIES.items()
        if name in libraries and dtype in dtypes.split() and (subject.function is not gradients or "PyTorch" in name)
    }
    exact = subject.function(SimpleNamespace(**vars(TORCH) | {"wide": lambda x: x}), *(x.double() for x in tensors))
    exact = _values(several(exact))

    def error(results):
        return np.linalg.norm(_values(results) - exact)

    worst = max(error(results) for name, results in right.items() if name != "PyTorch by steps")
    yield from ((name, True, results) for name, results in right.items())
    wrong = _spoiled(right["PyTorch with oneDNN"])
    for fault in filter(None, subject.faults.split(",")):
        wrong[fault] = several(subject.function(TORCH, *tensors, fault=fault))
    yield from ((name, False, results) for name, results in wrong.items() if error(results) > 10 * worst)


def accepted_by_assert_close(subject, tensors, results):
    try:
        torch.testing.assert_close([fuelcpu.to_torch(_array(x)) for x in results], in_f32(subject, tensors))
    except AssertionError:
        return False
    return True
