"""Makes the cases that `explore` tries, and the smaller cases that it shrinks a failure through."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from numpy import iterable

from fuelcpu import ops
from fuelcpu._core import scalars
from fuelcpu._core.dtypes import Array
from fuelcpu._core.geometry import Shape
from fuelcpu.check._arguments import is_float
from fuelcpu.check._explore.recipes import SIZES, TILED, Fill, Rng
from fuelcpu.ops._registry import OpDef
from fuelcpu.ops._samples import Draw, Recipe, Sample, parse_recipe, shapes_of

_WEIGHT_BLOCK = 256


class Case(NamedTuple):
    """The arguments of one call. `smaller` yields cases like it with a shorter axis."""

    inputs: Sequence[Any]
    options: dict[str, Any]
    smaller: Callable[[], Iterator["Case"]] = lambda: iter(())

    def simpler(self) -> Iterator["Case"]:
        """Yields the smaller cases, and then this case with one input rounded to whole numbers."""
        yield from self.smaller()
        for at, x in enumerate(self.inputs):
            if is_float(x) and (rounded := ops.round(x)).tobytes() != x.tobytes():
                yield Case([*self.inputs[:at], rounded, *self.inputs[at + 1 :]], self.options)


def _lengths_below(size: int, unit: int) -> list[int]:
    """Returns shorter lengths to try, which are multiples of `unit`, shortest first."""
    lengths = {unit, size // 2, size - unit, *(size - 2**power for power in range(1, 10))}
    return sorted(n for n in lengths if 0 < n < size and n % unit == 0)


def _length(rng: Rng, letter: str, unit: int) -> int:
    return -(-int(rng.choice(SIZES.get(letter, SIZES["m"]))) // unit) * unit


def _known_sizes(recipe: Recipe, shapes: Sequence[Shape]) -> dict[str, Shape]:
    """Returns the size of each named axis that these shapes settle."""
    sizes: dict[str, Shape] = {}
    for (axes, _), shape in zip(recipe, shapes, strict=False):
        named = axes.lstrip("*")
        sizes["*"] = shape[: -len(named)]
        sizes |= {name: (size,) for name, size in zip(named[::-1], shape[::-1], strict=False)}
    return sizes


def _shapes(rng: Rng, recipe: Recipe, fixed: Sequence[Shape], multiple_of: int, op: str) -> list[Shape]:
    letters = dict.fromkeys([*SIZES, *"".join(axes for axes, _ in recipe if not op)])
    sizes: dict[str, Shape] = {name: (_length(rng, name, multiple_of if name in TILED else 1),) for name in letters}
    sizes["*"] = () if op in ("matmul", "fused_linear") else sizes["m" if multiple_of > 1 or op == "linear" else "*"]
    sizes |= _known_sizes(recipe, fixed)
    sizes["g"] = sizes.get("g", sizes["h"])
    return [*fixed, *shapes_of(recipe[len(fixed) :], sizes)]


def _operands(new: Draw, recipe: Recipe, shapes: Sequence[Shape], fill: Fill) -> list[Array]:
    operands: list[Array] = []
    sizes = _known_sizes(recipe, shapes)
    for shape, (_, kind) in zip(shapes, itertools.chain(recipe, itertools.repeat(("", ""))), strict=False):
        values = new.rng.standard_normal(shape) if operands else fill(new.rng, shape)
        operands.append(new.operand(shape, kind, sizes.get(kind[-1:], (1,))[0], values))
    return operands


def _cut_short(recipe: Recipe, inputs: Sequence[Array], multiple_of: int) -> Iterator[Case]:
    """Yields copies of the inputs with one named axis shortened, keeping either its start or its end."""
    labels = [
        ["*"] * (x.ndim - len(axes.lstrip("*"))) + list(axes.lstrip("*").replace("g", "h"))
        for (axes, _), x in zip(recipe, inputs, strict=True)
    ]
    named = [*zip(labels, inputs, strict=True)]
    for name, size in {name: size for names, x in named for name, size in zip(names, x.shape, strict=True)}.items():
        for length in () if name.isdigit() else _lengths_below(size, multiple_of if name in TILED + "*" else 1):
            for part in (slice(length), slice(-length, None)):
                parts = [x[tuple(part if own == name else slice(None) for own in names)].copy() for names, x in named]
                yield Case(parts, {}, partial(_cut_short, recipe, parts, multiple_of))


def from_recipe(op: str, recipe: Recipe, multiple_of: int, new: Draw, fill: Fill, fixed: Sequence[Shape]) -> Case:
    """Makes a case from a recipe, which names each operand's axes. A case with `fixed` shapes is never shortened."""
    inputs = _operands(new, recipe, _shapes(new.rng, recipe, fixed, multiple_of, op), fill)
    return Case(inputs, {}) if fixed else Case(inputs, {}, partial(_cut_short, recipe, inputs, multiple_of))


def needs_sample(op: OpDef, keywords: Mapping[str, Any]) -> bool:
    """Whether the op's recipe and these keywords lack a required argument, so that a sample must supply the call."""
    required = [name for name, parameter in op.parameters.items() if parameter.default is inspect.Parameter.empty]
    return not op.recipe or any(name not in keywords for name in required[len(op.recipe.split()) :])


def _sampled(sample: Sample, new: Draw, fill: Fill, sizes: list[int], units: list[int]) -> Case:
    def smaller() -> Iterator[Case]:
        for at, unit in enumerate(units):
            for length in _lengths_below(sizes[at], unit):
                yield _sampled(sample, new, fill, [*sizes[:at], length, *sizes[at + 1 :]], units)

    try:
        inputs, options = sample.arguments(new, sizes)
    except ValueError:  # Not all sizes suit the sample, and a call with no arguments is skipped.
        return Case([], {})
    if inputs and is_float(first := inputs[0]):
        inputs[0] = new.operand(first.shape, parse_recipe(sample.axes)[0][1], values=fill(new.rng, first.shape))
    return Case(inputs, options, smaller)


def from_sample(op: OpDef, multiple_of: int, new: Draw, fill: Fill, fixed: Sequence[Shape]) -> Case:
    """Makes a case from one of the op's registered samples, with that sample's options, at small sizes."""
    sample = op.samples[int(new.rng.integers(len(op.samples)))]
    known, sizes, units = _known_sizes(parse_recipe(sample.axes), fixed), list[int](), list[int]()
    for letters in (word.partition(":")[0] for word in sample.text.split() if ":" in word):
        blocks = letters == "k" and op.family == "quantised"
        units.append(_WEIGHT_BLOCK if blocks else multiple_of if letters[-1] in TILED else 1)
        given = [known[letter][0] for letter in letters if known.get(letter)]
        sizes.append(given[0] if given else _length(new.rng, letters[-1], units[-1]))
    return _sampled(sample, new, fill, sizes, [] if fixed else units)


def given_cases(shapes: Any, recipe: Recipe) -> list[list[Shape]]:
    """Parses the `shapes` argument of `explore` into a list of operand shapes for each case."""
    entries: Any = scalars.sequence("shapes", shapes)
    entries = [entries] if not all(map(iterable, entries)) else entries
    cases = [list(scalars.nested_sizes("shapes", x if all(map(iterable, x)) else [x])) for x in entries]
    # For an op whose first operand does not settle the others, a plain list of shapes is one case.
    settled = bool(recipe) and set("".join(axes for axes, _ in recipe)) <= set(recipe[0][0])
    return (
        [[case[0] for case in cases]]
        if not settled and len(recipe) in (0, len(cases)) and all(len(case) == 1 for case in cases)
        else cases
    )
