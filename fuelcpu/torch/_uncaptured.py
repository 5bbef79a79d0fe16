"""Finds the ops that PyTorch runs outside all of our graphs, the modules that call them, and why."""

import sys
from collections import Counter, defaultdict
from types import FrameType
from typing import Any

import torch
from torch._dynamo.utils import counters
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode

_NOT_COMPILED = "nothing compiled calls it. Compile it too, or use fuelcpu.torch.optimize with trace=True"
_BETWEEN_CALLS = "it runs between calls of the model"
_BY_CLASS = {
    torch.nn.RNNBase: "Dynamo skips recurrent layers. Use optimize, or set torch._dynamo.config.allow_rnn",
    torch.jit.ScriptModule: "Dynamo cannot trace TorchScript. Compile the module that it was made from",
}


def _dynamos_reasons() -> Counter[str]:
    return Counter(counters["graph_break"]) + Counter(counters["unimplemented"])


def _callers(frame: FrameType | None) -> tuple[Module | None, bool]:
    """Returns the innermost module on the call stack, and whether the stack also has a compiled function."""
    module, is_compiled = None, False
    while frame:
        is_compiled |= frame.f_code.co_name == "compile_wrapper"
        if module is None and frame.f_code.co_name in ("forward", "_call_impl"):
            module = found if isinstance(found := frame.f_locals.get("self"), Module) else None
        frame = frame.f_back
    return module, is_compiled


class UncapturedOps(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that counts the ops that PyTorch runs eagerly, by the module that calls them."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.layers_run = 0
        """`explain` adds one for each packed layer that runs, so that the layer's op is not counted as PyTorch's."""
        self._ops = defaultdict[tuple[Module | None, bool], Counter[str]](Counter)
        self._earlier_reasons = _dynamos_reasons()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, result = self.layers_run, func(*args, **kwargs or {})
        if self.layers_run == before and not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            self._ops[_callers(sys._getframe())][str(func.overloadpacket)] += 1
        return result

    def parts(self, model: Module | None, breaks: list[str]) -> dict[tuple[str, str], Counter[str]]:
        """Returns op counts by module name and reason. `breaks` has the graph breaks of the graphs that ran."""
        names = {module: name for name, module in model.named_modules()} if model is not None else {}
        reasons = [text.partition("\n")[0] for text in _dynamos_reasons() - self._earlier_reasons] or breaks
        gave_up = "Dynamo gave up here: " + ("; ".join(dict.fromkeys(reasons)) or "it may have hit its recompile limit")
        found = defaultdict[tuple[str, str], Counter[str]](Counter)
        for (module, is_compiled), ops in self._ops.items():
            why = gave_up if is_compiled else _BETWEEN_CALLS if module is None else _NOT_COMPILED
            why = next((text for kind, text in _BY_CLASS.items() if isinstance(module, kind)), why)
            name = "the caller" if module is None else f"{names.get(module, '')} ({type(module).__name__})".lstrip()
            found[name, why] += ops
        return dict(found)
