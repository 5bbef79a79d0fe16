"""`compile` on functions that use PyTorch's tensors."""

import pytest

import fuelcpu
from fuelcpu import ops

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore:fuelcpu.compile")]


def test_a_new_tensor_is_scratch_and_a_kept_one_is_state(torch):
    kept = torch.zeros(4)

    def function(x):
        made = torch.zeros(1)
        return ops.add(made, x, out=made), ops.add(kept[1:2], x, out=kept[1:2]), torch.zeros(1)

    compiled = fuelcpu.compile(function)
    for count in (1, 2, 3):
        results = compiled(torch.ones(1))
        assert [(type(x), x.item()) for x in results] == [(torch.Tensor, x) for x in (1, count, 0)]
        results[0][0] = results[2][0] = 7


def test_pytorch_reads_state_and_draws(torch):
    def results(prepare):
        state = torch.zeros(1)
        reads = prepare(lambda x: ops.mul(ops.add(state, x, out=state), state.sqrt()))
        draws = prepare(lambda x: ops.add(x, torch.rand(1)))
        torch.manual_seed(0)
        return [f(torch.ones(1)).tolist() for _ in range(5) for f in (reads, draws)]

    assert results(fuelcpu.compile) == results(lambda f: f)


def test_a_modules_weight_is_packed_once_and_its_replacement_is_seen(torch, monkeypatch):
    layer, packings, lay_out = torch.nn.Linear(256, 256), [], fuelcpu.PackedWeight._lay_out
    monkeypatch.setattr(fuelcpu.PackedWeight, "_lay_out", lambda *args: packings.append(lay_out(*args)))
    compiled = fuelcpu.compile(lambda x: ops.linear(x.transpose(0, 1), layer.weight, layer.bias))
    for rows in range(1, 12):
        if rows == 9:
            layer.weight = torch.nn.Parameter(layer.weight * 2)
        x = torch.randn(256, rows)
        torch.testing.assert_close(fuelcpu.to_torch(compiled(x)), layer(x.T))
    assert len(packings) == 2
