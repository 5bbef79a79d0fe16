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
    """The model, and the whole models inside it. Those of transformers, encoders included, name their main input."""
    return (part for part in model.modules() if part is model or hasattr(type(part), "main_input_name"))


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def compiled_apart(function: Callable[..., Any], options: Mapping[str, Any], **settings: Any) -> Callable[..., Any]:
    """With a limit on recompiling of its own. Dynamo also counts the graphs of each code object, so that is new too."""
    own_call = FunctionType(_call.__code__.replace(), _call.__globals__)
    apart = {"isolate_recompiles": True, "recompile_limit": _MOST_GRAPHS}
    return MethodType(torch.compile(own_call, backend=backend, options=dict(options), **apart, **settings), function)


class CompiledForward:
    """It takes the place of a module's `forward`. A copy, or a pickle, compiles again."""

    __module__ = "fuelcpu.torch"

    def __init__(self, module: Module, options: Mapping[str, Any], earlier: Any = None) -> None:
        self.module, self.options = module, options
        self.earlier = earlier
        """What some other library had put in that place."""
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
        """Libraries read its signature, to learn which arguments the model takes."""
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
        # A float that Dynamo takes for dynamic makes it trace twice. By default it misses a hook that is added later.
        with torch._dynamo.config.patch(allow_rnn=True, specialize_float=True, skip_nnmodule_hook_guards=False):
            if self._compiled:
                return self._compiled(*args, **kwargs)
            with self._first_call:  # Threads that start together would each trace.
                compiled = self._compiled or compiled_apart(self.__wrapped__, self.options, dynamic=True)
                try:
                    return compiled(*args, **kwargs)
                finally:
                    self._compiled = compiled
