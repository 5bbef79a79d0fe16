"""The registry of ops. An `OpDef` holds all that the compiler, the checker, the bench and the tests know of an op."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, get_args

from fuelcpu._core.errors import FuelError, prefix_error
from fuelcpu.ops._runner import product_flops
from fuelcpu.ops._samples import MATRIX, Sample
from fuelcpu.ops._tracing import active_tracer, tracers

Function = TypeVar("Function", bound=Callable[..., Any])

OPS: dict[str, OpDef] = {}
"""The definition of each op in `fuelcpu.ops`, by name."""


class OpDef:
    """An op's function (`body`) and its metadata. The fields below are set by keywords of the constructor."""

    axes: str | None = None
    """The recipe for its operands (see `_samples.py`). None makes them all one shape, and "" means no recipe."""
    key: str = ""
    """The op's name in the dispatch table. It defaults to the op's own name."""
    exact: bool = False
    """Whether every correct implementation gives the same values."""
    moves: bool = False
    """Whether the op only copies elements, so that even NaNs and subnormals keep their bits."""
    roundoffs: float = 8
    """The error that the checker allows, in unit roundoffs of the result, unless it has a rule for this op."""
    elementwise: bool = False
    """Whether the op is elementwise, so that its result may overwrite an operand."""
    costly: bool = False
    """Whether the NumPy reference is too slow for this op at realistic sizes."""
    makes_weight: bool = False
    wraps: str = ""
    """The more general op that the body calls. A trace records that op, so the compiler never sees this one."""
    refuses: str = ""
    """The NumPy dtype kinds, such as "iu", for which some operand values raise an error, as a divisor of 0 does."""

    def __init__(self, body: Callable[..., Any], family: str, samples: Sequence[Sample] = (), **fields: Any) -> None:
        self.body, self.family, self._samples = body, family, samples
        self.name: str = fields.pop("name", body.__name__)
        if unknown := fields.keys() - OpDef.__annotations__.keys():
            raise TypeError(f"an op has no {', '.join(unknown)}")
        vars(self).update(fields)
        self.key, self.exact = self.key or self.name, self.exact or self.moves

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.body, eval_str=True).parameters)

    @functools.cached_property
    def roles(self) -> dict[str, str | None]:
        """The role of each parameter except `out`, from its annotation in `_types.py`. An option's role is None."""
        kinds = {name: (p.annotation, *get_args(p.annotation)) for name, p in self.parameters.items() if name != "out"}
        return {
            name: next((kind.__metadata__[0] for kind in choices if hasattr(kind, "__metadata__")), None)
            for name, choices in kinds.items()
        }

    @functools.cached_property
    def positional(self) -> int:
        return sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in self.parameters.values())

    @functools.cached_property
    def _defaults(self) -> tuple[list[Any], int, dict[str, int]]:
        defaults = [self.parameters[name].default for name in self.roles]
        return defaults, defaults.count(inspect.Parameter.empty), {name: at for at, name in enumerate(self.roles)}

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
        """Returns an argument for each of `roles`, and `out`. A valid call avoids `inspect`, which is slow."""
        defaults, required, places = self._defaults
        arguments, usual = [*args, *defaults[len(args) :]], len(args) <= self.positional
        for name, value in kwargs.items():
            if places.get(name, -1) >= len(args):
                arguments[places[name]] = value
            elif name != "out" or name not in self.parameters:
                usual = False
        if not usual or (len(args) < required and any(x is inspect.Parameter.empty for x in arguments)):
            inspect.signature(self.body).bind(*args, **kwargs)
        return arguments, kwargs.get("out")

    @property
    def operands(self) -> list[str]:
        return [name for name, role in self.roles.items() if role not in (None, "position", "lengths")]

    @functools.cached_property
    def writes(self) -> str | None:
        """The name of the operand that the op changes in place, if any."""
        return next((name for name, role in self.roles.items() if role == "written"), None)

    @property
    def recipe(self) -> str:
        required = (name for name in self.operands if self.parameters[name].default is inspect.Parameter.empty)
        return " ".join("*n" for _ in required) if self.axes is None else self.axes

    @functools.cached_property
    def samples(self) -> Sequence[Sample]:
        samples = self._samples or [Sample(MATRIX)]
        for sample in samples:
            sample.axes, sample.keys = sample.axes or self.recipe, sample.keys or self.key
        return samples

    def refuses_values(self, operands: Sequence[Any]) -> bool:
        return any(x.dtype.kind in self.refuses for x in operands)

    def flops(self, *args: Any, **kwargs: Any) -> int:
        """Runs the op, and counts the multiplications and additions in its products (see `product_flops`)."""
        return product_flops(lambda: self.body(*args, **kwargs))

    def public(self) -> Any:
        """Wraps the body in the function that users call, which handles tracing and names the op in errors."""
        body, is_recorded = self.body, not self.wraps

        @functools.wraps(body)
        def function(*args: Any, **kwargs: Any) -> Any:
            try:
                if tracers and is_recorded and (tracer := active_tracer()):
                    return tracer.apply(self, args, kwargs)
                return body(*args, **kwargs)
            except FuelError as error:
                prefix_error(self.name, error, instead_of=self.wraps)
                raise

        return function

    def __repr__(self) -> str:
        return self.name


def family(name: str, **shared: Any) -> Callable[..., Callable[[Function], Function]]:
    """Returns the decorator `op(*samples, **fields)` for a family of ops. `shared` gives defaults for `fields`."""

    def op(*samples: Sample, **fields: Any) -> Callable[[Function], Function]:
        def define(body: Function) -> Function:
            OPS[body.__name__] = definition = OpDef(body, name, samples, **shared | fields)
            return definition.public()  # type: ignore[no-any-return]

        return define

    return op
