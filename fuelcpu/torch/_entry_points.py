"""Compiles the parts of a model that libraries call.

`Module.compile` covers only `module(...)` itself. But `generate` calls an encoder by itself, and peft and
sentence-transformers call `forward`. So each such part gets a `forward` that is compiled when it is first called.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.nn import Module

from fuelcpu.torch._backend import backend

_MOST_GRAPHS = 64


def entry_points(model: Module) -> Iterator[Module]:
    """Yields the model, and each transformers model inside it, encoders included. Those have a `main_input_name`."""
    return (part for part in model.modules() if part is model or hasattr(type(part), "main_input_name"))


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def compile_isolated(function: Callable[..., Any], options: Mapping[str, Any], **settings: Any) -> Callable[..., Any]:
    """Compiles a function with a recompile limit of its own.

    Dynamo also counts graphs for each code object, so the function is called through a new code object.
    """
    own_call = FunctionType(_call.__code__.replace(), _call.__globals__)
    apart = {"isolate_recompiles": True, "recompile_limit": _MOST_GRAPHS}
    return MethodType(torch.compile(own_call, backend=backend, options=dict(options), **apart, **settings), function)


class CompiledForward:
    """Replaces a module's `forward`, and compiles it on the first call. A copy or a pickle compiles again."""

    __module__ = "fuelcpu.torch"

    def __init__(self, module: Module, options: Mapping[str, Any], earlier: Any = None) -> None:
        self.module, self.options = module, options
        self.earlier = earlier
        """The `forward` that another library had set on the module before us, if any."""
        self._compiled: Callable[..., Any] | None = None
        self._first_call = threading.RLock()

    def __getstate__(self) -> tuple[Any, ...]:
        return self.module, self.options, self.earlier

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        CompiledForward.__init__(self, *state)

    @classmethod
    def install(cls, module: Module, options: Mapping[str, Any]) -> None:
        cls.remove(module)
        vars(module)["forward"] = cls(module, options, vars(module).get("forward"))

    @classmethod
    def remove(cls, module: Module) -> None:
        if isinstance(ours := vars(module).get("forward"), cls):
            del module.forward
            vars(module).update({"forward": ours.earlier} if ours.earlier else {})

    @property
    def __wrapped__(self) -> Any:
        """The uncompiled `forward`. Libraries read its signature to learn which arguments the model takes."""
        return self.earlier or MethodType(type(self.module).forward, self.module)

    @property
    def __name__(self) -> str:
        return "forward"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return self._run(args, kwargs)
        if self.earlier is not None:
            return self.earlier(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _run(self, args: Any, kwargs: Any) -> Any:
        # Dynamo traces twice if it treats a float as dynamic, and by default has no guard for hooks added later.
        with torch._dynamo.config.patch(allow_rnn=True, specialize_float=True, skip_nnmodule_hook_guards=False):
            if self._compiled:
                return self._compiled(*args, **kwargs)
            with self._first_call:  # Without the lock, threads that start together would each trace.
                compiled = self._compiled or compile_isolated(self.__wrapped__, self.options, dynamic=True)
                try:
                    return compiled(*args, **kwargs)
                finally:
                    self._compiled = compiled
