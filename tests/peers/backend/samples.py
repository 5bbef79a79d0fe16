"""Runs one of PyTorch's OpInfo samples eagerly and through the backend, without Dynamo, which would take longer."""

import copy
import random
import warnings

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch.aot_autograd import aot_function
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from fuelcpu.torch._backend import compilers
from fuelcpu.torch._explain import run_and_report
from fuelcpu.torch._options import parse
from tests.peers.backend.harness import assert_agree, strides

PLAIN = {"fw_compiler": lambda module, _: module, "keep_inference_input_mutations": True}


def samples_of(op, dtype, most, gradients=False):
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=gradients))
    chosen = random.Random(0).sample(samples, min(most, len(samples)))
    return [x.noncontiguous() if at % 3 == 2 else x for at, x in enumerate(chosen)]


def _function_of(op, sample):
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [at for at, x in enumerate(leaves) if torch.is_tensor(x)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = tree_unflatten([given.get(at, x) for at, x in enumerate(leaves)], structure)
        results = [x for x in tree_leaves(op.op(first, *args, **kwargs)) if torch.is_tensor(x)]
        # Which of several equal elements topk picks is not specified.
        return results[:1] if op.name == "topk" and first.dtype != torch.float32 else results

    return function, [leaves[at] for at in places]


def _outcome(function, tensors):
    """The results, any gradients, and the inputs afterwards."""
    tensors = copy.deepcopy([x.detach().requires_grad_(x.requires_grad) for x in tensors])
    torch.manual_seed(1)
    results = function(*tensors)
    sources, ends = [x for x in tensors if x.requires_grad], [y for y in results if y.requires_grad]
    weights = [torch.linspace(-1, 2, y.numel()).reshape(y.shape).to(y.dtype) for y in ends]
    gradients = torch.autograd.grad(ends, sources, weights, materialize_grads=True) if ends else []
    return results, gradients, tensors


def _foreseen(function, tensors):
    """PyTorch's compiler does not always foresee the strides of its own kernels."""
    with (mode := FakeTensorMode(allow_non_fake_inputs=True)), enable_python_dispatcher():
        return function(*map(mode.from_tensor, tensors))


def _can_compile(function, tensors, wanted):
    try:
        assert_agree(_outcome(aot_function(function, **PLAIN), tensors), wanted)
    except Exception:
        return False
    return True


def _assert_right(got, wanted, function, tensors):
    """Where eager f32 is itself off by more than the tolerance, as where a norm cancels, eager f64 decides."""
    try:
        assert_agree(got, wanted)
    except AssertionError:
        if {x.dtype for x in tensors} != {torch.float32}:
            raise
        exact = _outcome(function, [x.double() for x in tensors])
        assert_agree(got, [x.float() if x.is_floating_point() else x for x in tree_leaves(exact)])


def check(op, sample):
    """Gives the graphs that ran: none if AOTAutograd cannot match eager with PyTorch's own kernels either."""
    function, tensors = _function_of(op, sample)
    with warnings.catch_warnings(action="ignore"):
        try:
            wanted = _outcome(function, tensors)
        except Exception:
            return []
        try:
            got, graphs = run_and_report(lambda: _outcome(aot_function(function, **compilers(parse(None))), tensors))
            _assert_right(got, wanted, function, tensors)
        except Exception:
            if _can_compile(function, tensors, wanted):
                raise
            return []
        assert strides(got[0]) == strides(wanted[0]) or strides(got[0]) == strides(_foreseen(function, tensors))
    return graphs
