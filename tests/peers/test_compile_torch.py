"""`compile` on functions that use PyTorch's tensors."""

import pytest

import fuelcpu
from fuelcpu import ops
from fuelcpu.graph import TracingError
from tests.harness import replayed

pytestmark = pytest.mark.peers


def test_a_tensor_is_state_only_as_an_argument(torch):
    kept = torch.zeros(4)
    compiled = replayed(lambda x, state: (ops.add(state[1:2], x, out=state[1:2]), torch.zeros(1)))
    for count in (1, 2, 3):
        results = compiled(torch.ones(1), kept)
        assert [(type(x), x.item()) for x in results] == [(torch.Tensor, x) for x in (count, 0)]
        results[1][0] = 7
    with pytest.raises(TracingError, match="pass it as an argument"):
        replayed(lambda x: ops.add(kept, x, out=kept))(torch.ones(4))


@pytest.mark.filterwarnings("ignore:fuelcpu.compile")
def test_a_gradient_flows_through_a_plain_call_and_is_never_dropped_by_a_replay(torch):
    w, x = torch.ones(3, requires_grad=True), torch.arange(3.0)
    fuelcpu.compile(lambda w: (w * x).sum())(w).backward()
    assert w.grad.tolist() == [0, 1, 2]
    for function, argument in [(replayed(lambda w: w * x), w), (replayed(lambda x: x * w), x)]:
        with torch.no_grad():
            assert function(argument).tolist() == [0, 1, 2]
        with pytest.raises(TracingError, match="needs a gradient"):
            function(argument)


def test_a_modules_weight_is_packed_once(torch, monkeypatch):
    layer, packings, lay_out = torch.nn.Linear(256, 256), [], fuelcpu.PackedWeight._lay_out
    monkeypatch.setattr(fuelcpu.PackedWeight, "_lay_out", lambda *args: packings.append(lay_out(*args)))
    compiled = replayed(lambda x: ops.linear(x.transpose(0, 1), layer.weight, layer.bias))
    for rows in range(1, 12):
        x = torch.randn(256, rows)
        torch.testing.assert_close(fuelcpu.to_torch(compiled(x)), layer(x.T))
    assert len(packings) == 1


def test_a_tensors_sum_of_bytes_is_signed(torch):
    x = torch.ones(300, dtype=torch.uint8)
    torch.testing.assert_close(replayed(lambda x: x.sum())(x), x.sum())
