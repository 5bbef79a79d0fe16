"""An error that may pass is raised, and the next call tries again."""

import gc
import sys

import pytest
import torch
from torch import nn

import fuelcpu
from tests.harness import run_python
from tests.peers.backend.harness import assert_agree, kernels, left, reported

pytestmark = pytest.mark.peers


class Interruption:
    """Raises an error in a call of one of our functions, as a signal's handler may."""

    def __init__(self, error, calls_before):
        self.error, self.calls_left = error, calls_before

    def __call__(self, frame, event, argument):
        if frame.f_globals.get("__name__", "").startswith("fuelcpu.") and not frame.f_code.co_name.startswith(
            ("<", "__")
        ):
            self.calls_left -= 1
            if self.calls_left == -1:
                raise self.error("interrupted")

    def run(self, function, *args):
        before = sys.gettrace()
        sys.settrace(self)
        try:
            return function(*args)
        finally:
            sys.settrace(before)


@pytest.mark.parametrize("error", [TimeoutError, MemoryError, fuelcpu.FuelMemoryError])
@torch.no_grad()
def test_an_error_anywhere_in_planning_is_raised_and_forgotten(error):
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64))
    ours = torch.compile(model, backend="fuelcpu", dynamic=True, options={"freeze": True})

    def new_work(rows):
        model[0].weight.neg_()
        return torch.randn(rows, 64)

    for rows in (2, 3):
        ours(new_work(rows))
    gc.collect()  # Python would ignore an error in what an earlier test's model does as it dies.
    for turn in range(25):
        x, interruption = new_work(4 + turn), Interruption(error, calls_before=turn**2)
        raised = None
        try:
            interruption.run(ours, x)
        except error as caught:
            raised = caught
        assert bool(raised) == (interruption.calls_left < 0)
        assert raised or turn > 5  # A late one may come after the call's end.
        got, report = reported(lambda x=x: ours(x))
        assert_agree(got, model(x))
        assert not left(report)
        assert "linear" in kernels(report)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_packing_that_runs_short_of_memory_is_tried_again():
    printed = run_python("""
        import resource, torch
        from tests.peers.backend.harness import kernels, reported

        torch.set_grad_enabled(False)
        layer, x = torch.nn.Linear(4096, 4096), torch.randn(2, 4096)
        ours = torch.compile(layer, backend="fuelcpu", options={"freeze": True})
        ours(x)
        first = layer.weight
        layer.weight = torch.nn.Parameter(-first)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (used + (16 << 20), limits[1]))
        try:
            ours(x)
        except MemoryError:
            print("raised")
        resource.setrlimit(resource.RLIMIT_AS, limits)
        print(*kernels(reported(lambda: ours(x))[1]))
    """)
    assert printed.split() == ["raised", "linear"]
