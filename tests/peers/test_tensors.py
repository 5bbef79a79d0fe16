"""PyTorch's tensors on their way in: what is not in a tensor's memory is never read from it."""

from functools import partial

import numpy as np
import pytest

import fuelcpu
from fuelcpu import FuelTypeError, ops
from tests.harness import replayed

pytestmark = pytest.mark.peers
eager_and_compiled = pytest.mark.parametrize("wrap", [lambda f: f, replayed], ids=["eager", "compiled"])


def with_storage_of(torch, nbytes, start=0):
    x = torch.ones(start + 4)[start:]
    x.untyped_storage().resize_(nbytes)
    return x


def fake(torch):
    with torch._subclasses.FakeTensorMode():
        return torch.ones(4)


@eager_and_compiled
@pytest.mark.parametrize(
    "make", [fake, *(partial(with_storage_of, nbytes=n, start=at) for n, at in [(0, 0), (0, 64), (8, 0)])]
)
def test_a_tensor_without_its_memory_is_refused(make, wrap, torch):
    negate, ones = wrap(lambda x, out: ops.neg(x, out=out)), torch.ones(4)
    negate(ones, torch.empty(4))
    for x, out in ((make(torch), torch.empty(4)), (ones, make(torch))):
        with pytest.raises(FuelTypeError, match="cannot be"):
            negate(x, out)


@eager_and_compiled
def test_lazy_values_are_read_right_and_never_written(wrap, torch):
    x = torch.ones(3, requires_grad=True)
    x.sgn().sum().backward()
    negative = torch.complex(torch.ones(3), torch.full((3,), 2.0)).conj().imag
    negate = wrap(lambda x, out: ops.neg(x, out=out))
    for lazy, value in ((x.grad, 0), (negative, 2)):
        assert negate(lazy, torch.empty(3)).tolist() == [value] * 3
        with pytest.raises(FuelTypeError, match="cannot be written"):
            negate(torch.ones(3), lazy)


@eager_and_compiled
def test_autograd_notices_every_write(wrap, torch):
    saved, w = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
    for write in (lambda x, y: ops.neg(x, out=y), lambda x, y: ops.write_rows(y, x, np.arange(2))):
        function = wrap(write)
        for _ in range(3):
            loss = (w * saved).sum()
            function(torch.ones(2, 2), saved)
            with pytest.raises(RuntimeError, match="modified by an inplace"):
                loss.backward()


def test_a_list_of_tensors_that_numpy_cannot_read_is_named(torch):
    for item in (torch.ones(2, dtype=torch.bfloat16), torch.nn.Parameter(torch.ones(2))):
        with pytest.raises(FuelTypeError, match="stack it"):
            ops.neg([item, item])


@eager_and_compiled
def test_a_dtype_may_be_pytorchs(wrap, torch):
    assert wrap(lambda x: ops.cast(x, torch.bfloat16))(torch.ones(2)).dtype.name == "bfloat16"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (2 if str(x.dtype) == "torch.float32" else 3),
        lambda x: x.T.flatten(),
        lambda x: x.view(x.size(1), -1).squeeze(0),
        lambda x: x.sum(dim=1, keepdim=True) + x.mean(-1, True),
    ],
)
def test_a_traced_tensor_means_what_pytorch_does(function, torch):
    x = torch.arange(6.0).reshape(2, 3)
    torch.testing.assert_close(replayed(function)(x), function(x))


@pytest.mark.parametrize("function", [lambda x: x.max(1), lambda x: (x > 1) * 2.5])
def test_or_else_it_is_refused(function, torch):
    with pytest.raises(fuelcpu.graph.TracingError, match="use ops"):
        replayed(function)(torch.ones(2, 3))


def test_a_list_does_not_hide_a_freed_tensor(torch):
    with pytest.raises(FuelTypeError, match="freed"):
        ops.neg([with_storage_of(torch, 0, 4)])


def test_an_expanded_result_and_an_unreadable_option_are_refused(torch):
    for _ in range(2):
        ops.neg(torch.ones(4), out=torch.zeros(4))
        with pytest.raises(fuelcpu.FuelValueError, match="out is broadcast"):
            ops.neg(torch.ones(4), out=torch.zeros(1).expand(4))
    with pytest.raises(FuelTypeError, match="cannot be read"):
        ops.clamp([1], torch.zeros((), device="meta"))


def test_a_returned_view_follows_its_storage(torch):
    x = torch.arange(1 << 20)[2:]
    view = replayed(lambda x: x[1::2])(x)
    x.share_memory_()
    assert (view.data_ptr(), view[-1]) == (x[1::2].data_ptr(), x[-1])


def test_compile_takes_a_bare_producer(torch):
    x = torch.ones(2)
    bare = type("Bare", (), {"__dlpack__": x.__dlpack__, "__dlpack_device__": x.__dlpack_device__})()
    assert replayed(ops.neg)(bare).tolist() == [-1, -1]
