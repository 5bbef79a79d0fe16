"""Symbolic sizes, which let one plan serve many shapes.

A `Size` is a polynomial over symbols and floor divisions, with the value that it has in the call that is being traced:
its sample. Arithmetic builds formulas. A comparison answers from the sample and records a guard, which a later call
must pass to use the plan. Taking the number itself, as `int(size)` does, records the guard `size == sample`. So code
that knows nothing of sizes costs an extra plan, and is never wrong.

There is one exception: a `Size` hashes by its structure, so a set or a dict does not find an equal `int`.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

Monomial = tuple[int, ...]
"""A product of factors, as their sorted indices in `Symbols._factors`. The empty tuple is the constant term."""
Terms = dict[Monomial, int]
"""A polynomial, as the coefficient of each monomial."""

_LEAST_SYMBOL = 2  # 0 and 1 decide emptiness and broadcasting, so they are constants.


class _Factor(NamedTuple):
    """A symbol or a floor division."""

    code: str
    sample: int
    least: int | None
    division: tuple[Any, Any] | None = None


class Symbols:
    """The symbols of one graph, and the guards that have been recorded on them."""

    def __init__(self, values: Sequence[int] = ()) -> None:
        """`values` are the sample call's sizes. Equal ones share a symbol, and must then be equal in every call."""
        self._factors: list[_Factor] = []
        self._interned: dict[Any, Size] = {}
        self._quotients: dict[tuple[Any, Any], Size] = {}
        self._guards: dict[str, None] = {}
        self._conditions: list[str] = []
        self.samples = (*values,)
        self.is_pinned = False
        """Whether some code has converted a size to an `int`, so that the graph is valid only for that value."""
        self.sizes: list[Any] = []
        """A `Size` or an `int` for each of the values."""
        for at, value in enumerate(values):
            if value < _LEAST_SYMBOL:
                condition, size = f"== {value}", value
            elif (first := self.samples.index(value)) < at:
                condition, size = f"== given{first}", self.sizes[first]
            else:
                condition, size = f">= {_LEAST_SYMBOL}", self._new_factor(_Factor(f"given{at}", value, _LEAST_SYMBOL))
            self._conditions.append(f"given{at} {condition}")
            self.sizes.append(size)

    def _new_factor(self, factor: _Factor) -> Any:
        self._factors.append(factor)
        return self.size_of({(len(self._factors) - 1,): 1})

    def size_of(self, terms: Terms) -> Any:
        """Returns the interned `Size` of a polynomial, so that equal ones are one object, or an `int` if constant."""
        key = tuple(sorted(term for term in terms.items() if term[1]))
        if not (key and key[-1][0]):
            return key[0][1] if key else 0
        if (size := self._interned.get(key)) is None:
            sample = sum(scale * math.prod(self._factors[at].sample for at in factors) for factors, scale in key)
            size = self._interned[key] = Size(self, dict(key), sample)
        return size

    def bounds(self, terms: Terms) -> tuple[float, float]:
        """Returns a lower and an upper bound on a polynomial, which hold for all sizes.

        Each factor is rewritten as its minimum plus a non-negative excess. If the coefficients of the excesses then all
        have one sign, the constant term is a bound.
        """
        shifted: Terms = Counter()
        for factors, scale in terms.items():
            leasts: list[Any] = [self._factors[at].least for at in factors]
            if None in leasts:
                return -math.inf, math.inf
            for kept in product((False, True), repeat=len(factors)):
                monomial = tuple(at for at, keeps in zip(factors, kept, strict=True) if keeps)
                shifted[monomial] += scale * math.prod(x for x, keeps in zip(leasts, kept, strict=True) if not keeps)
        constant, scales = shifted.pop((), 0), shifted.values()
        return constant if min(scales) >= 0 else -math.inf, constant if max(scales) <= 0 else math.inf

    def quotient(self, dividend: Any, divisor: Any) -> Any:
        """Returns the factor for a floor division that does not simplify. The divisor must be positive."""
        if (dividend, divisor) not in self._quotients:
            low = bounds_of(dividend)[0]
            least = None if low < 0 else int(low) // divisor if type(divisor) is int else 0
            sample = sample_of(dividend) // sample_of(divisor)
            factor = _Factor(f"({dividend!r}) // ({divisor!r})", sample, least, (dividend, divisor))
            self._quotients[dividend, divisor] = self._new_factor(factor)
        return self._quotients[dividend, divisor]

    def division_in(self, monomial: Monomial) -> tuple[Any, Any] | None:
        return self._factors[monomial[0]].division if len(monomial) == 1 else None

    def guard(self, condition: str) -> None:
        self._guards[condition] = None

    def evaluator(self, formulas: Sequence[Any]) -> Callable[..., Any]:
        """Compiles a function from a call's sizes to the formulas' values. It returns None if a guard fails.

        A formula is an integer, a `Size`, or a tuple of formulas.
        """
        lines = [
            f"def evaluate({', '.join(f'given{at}' for at in range(len(self.sizes)))}):",
            f"    if not ({' and '.join(self._conditions) or True}): return None",
            "    try:",
            *(f"        s{at} = {factor.code}" for at, factor in enumerate(self._factors)),
            "        pass",
            "    except ZeroDivisionError: return None",
            f"    if {' and '.join(self._guards) or True}: return {(*formulas,)!r}",
        ]
        exec("\n".join(lines), names := dict[str, Any]())
        return names["evaluate"]  # type: ignore[no-any-return]

    def reader(self, sizes: Sequence[int]) -> Callable[[Any], Any]:
        """Returns a function that evaluates each `Size` in nested containers. `sizes` must pass the guards."""
        names = {f"given{at}": size for at, size in enumerate(sizes)}
        for at, factor in enumerate(self._factors):
            names[f"s{at}"] = eval(factor.code, names)
        return partial(map_sizes, lambda size: sum(_term(names, *term) for term in size.terms.items()))


def _term(names: dict[str, int], factors: Monomial, scale: int) -> int:
    return scale * math.prod(names[f"s{at}"] for at in factors)


def _operator(on_sizes: Callable[[Any, Any], Any] | None, on_numbers: Any, reflected: bool = False) -> Any:
    """Makes a binary operator of `Size`. A non-integer operand, or no `on_sizes`, pins the size to its sample."""

    def method(self: Size, other: Any) -> Any:
        if on_sizes and (type(other) is int or type(other) is Size):
            # Results are cached, since layers repeat their arithmetic. Any guard was recorded the first time.
            key = (method, other) if type(other) is int else (method, None, id(other))
            if (result := self._results.get(key)) is None:
                result = self._results[key] = on_sizes(other, self) if reflected else on_sizes(self, other)
            return result
        if type(other) is not Size and not isinstance(other, float | complex):
            if not hasattr(other, "__index__") or getattr(other, "ndim", 0) != 0:
                return NotImplemented
            other = operator.index(other)
        pair = (other, self) if reflected else (self, other)
        if on_sizes and not isinstance(other, float | complex):
            return on_sizes(*pair)
        return on_numbers(*(int(x) if type(x) is Size else x for x in pair))

    return method


def _terms(x: Any) -> Terms:
    return x.terms if type(x) is Size else {(): x}


def _symbols(a: Any, b: Any) -> Symbols:
    if type(a) is type(b) and a.symbols is not b.symbols:
        raise TypeError("two sizes belong to different traces")
    return (a if type(a) is Size else b).symbols  # type: ignore[no-any-return]


def _add(a: Any, b: Any, sign: int = 1) -> Any:
    terms = dict(_terms(a))
    for factors, scale in _terms(b).items():
        terms[factors] = terms.get(factors, 0) + sign * scale
    return _symbols(a, b).size_of(terms)


def _subtract(a: Any, b: Any) -> Any:
    return _add(a, b, -1)


def _multiply(a: Any, b: Any) -> Any:
    terms: Terms = {}
    for (left, x), (right, y) in product(_terms(a).items(), _terms(b).items()):
        factors = tuple(sorted(left + right))
        terms[factors] = terms.get(factors, 0) + x * y
    return _symbols(a, b).size_of(terms)


def _power(base: Any, exponent: Any) -> Any:
    return math.prod([base] * exponent) if type(exponent) is int and 0 <= exponent <= 8 else int(base) ** int(exponent)


def _long_division(a: Any, b: Size) -> tuple[Any, Any]:
    """Divides two polynomials. Returns the quotient and the remainder, both with integer coefficients."""

    def highest(terms: Terms) -> tuple[Monomial, int]:
        return max(terms.items(), key=lambda term: (len(term[0]), term[0][::-1]))

    quotient, remainder, (lead, lead_scale) = 0, 0, highest(b.terms)
    while type(a) is Size:
        factors, scale = highest(a.terms)
        if Counter(lead) <= Counter(factors) and scale % lead_scale == 0:
            step = b.symbols.size_of({(*(Counter(factors) - Counter(lead)).elements(),): scale // lead_scale})
            quotient, a = quotient + step, a - step * b
        else:
            term = b.symbols.size_of({factors: scale})
            remainder, a = remainder + term, a - term
    return quotient, remainder + a


def _floor_divide(a: Any, b: Any) -> Any:
    if not b:
        raise ZeroDivisionError("a size is divided by zero")
    if b < 0:
        return -a // -b
    symbols = _symbols(a, b)
    if type(b) is Size:
        whole, rest = _long_division(a, b)
        for extra in (0, -1):
            if always_at_least(left := rest - extra * b, 0) and always_at_least(b, left + 1):
                return whole + extra
        return whole + symbols.quotient(rest, b)
    # Quotients are put in a canonical form, so that equal sizes that were computed in different ways are one object.
    whole = symbols.size_of({factors: scale // b for factors, scale in a.terms.items()})
    terms = {factors: scale % b for factors, scale in a.terms.items() if scale % b}
    constant = terms.pop((), 0)
    if not terms:
        return whole
    common = math.gcd(b, *terms.values())
    terms, constant, b = {factors: scale // common for factors, scale in terms.items()}, constant // common, b // common
    (factors, scale), *others = terms.items()
    if scale == 1 and not others and (inner := symbols.division_in(factors)) and type(inner[1]) is int:
        return whole + (inner[0] + constant * inner[1]) // (inner[1] * b)
    return whole + symbols.quotient(symbols.size_of(terms | {(): constant}), b)


def _remainder(a: Any, b: Any) -> Any:
    return a - a // b * b


def _at_least(a: Any, b: Any) -> bool:
    low, high = bounds_of(gap := a - b)
    if low >= 0 or high < 0:
        return low >= 0
    gap.symbols.guard(f"{gap!r} {'>=' if gap.sample >= 0 else '<'} 0")
    return gap.sample >= 0  # type: ignore[no-any-return]


def _equal(a: Any, b: Any) -> bool:
    low, high = bounds_of(gap := a - b)
    if low > 0 or high < 0 or low == high:
        return low == 0
    gap.symbols.guard(f"{gap!r} {'!=' if gap.sample else '=='} 0")
    return not gap.sample


class Size:
    """A symbolic integer: a polynomial, and its value (`sample`) in the traced call.

    It does not subclass `int`, because C and NumPy would then read the sample without recording a guard.
    """

    __slots__ = ("_bounds", "_results", "sample", "symbols", "terms")
    __array_ufunc__ = None  # NumPy's scalars leave their operators to ours.

    def __init__(self, symbols: Symbols, terms: Terms, sample: int) -> None:
        self.symbols, self.terms, self.sample = symbols, terms, sample
        self._bounds: tuple[float, float] | None = None
        self._results: dict[Any, Any] = {}

    def __index__(self) -> int:
        self.symbols.is_pinned = True
        self.symbols.guard(f"{self!r} == {self.sample}")
        return self.sample

    __add__ = __radd__ = _operator(_add, operator.add)
    __mul__ = __rmul__ = _operator(_multiply, operator.mul)
    __sub__, __rsub__ = (_operator(_subtract, operator.sub, reflected) for reflected in (False, True))
    __floordiv__, __rfloordiv__ = (_operator(_floor_divide, operator.floordiv, x) for x in (False, True))
    __mod__, __rmod__ = (_operator(_remainder, operator.mod, reflected) for reflected in (False, True))
    __pow__, __rpow__ = (_operator(_power, operator.pow, reflected) for reflected in (False, True))
    __truediv__, __rtruediv__ = (_operator(None, operator.truediv, reflected) for reflected in (False, True))
    __ge__, __le__ = (_operator(_at_least, operator.ge, reflected) for reflected in (False, True))
    __lt__, __gt__ = (_operator(lambda a, b: not _at_least(a, b), operator.lt, x) for x in (False, True))
    __eq__ = _operator(_equal, operator.eq)
    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        return _multiply(self, -1)

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return not _equal(self, 0)

    def __floor__(self) -> Size:
        return self

    __pos__ = __ceil__ = __trunc__ = __floor__

    def __repr__(self) -> str:
        """The formula, in Python."""
        terms = (
            "*".join([str(scale)] * (scale != 1 or not factors) + [f"s{at}" for at in factors])
            for factors, scale in reversed(self.terms.items())
        )
        return " + ".join(terms).replace("+ -", "- ")


def bounds_of(x: Any) -> tuple[float, float]:
    """Returns the known lower and upper bounds of an integer or a `Size`."""
    if type(x) is not Size:
        return x, x
    if x._bounds is None:
        x._bounds = x.symbols.bounds(x.terms)
    return x._bounds


def always_at_least(a: Any, b: Any) -> bool:
    """Whether a >= b is known to hold for all sizes. It records no guard."""
    return bounds_of(a - b)[0] >= 0


def always_equal(a: Any, b: Any) -> bool:
    """Whether two sizes, or two sequences of them, are known to be equal for all sizes. It records no guard."""
    if a is b:
        return True
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(always_equal, a, b))
    return type(a) is not Size and type(b) is not Size and bool(a == b)


def exact_quotient(a: Any, b: Any) -> Any:
    """Returns a / b if the division is known to be exact for all sizes, and otherwise None. It records no guard."""
    if type(b) is Size:
        quotient, remainder = _long_division(a, b)
        return quotient if always_equal(remainder, 0) else None
    return None if not b or any(scale % b for scale in _terms(a).values()) else a // b


def map_sizes(function: Callable[[Size], Any], tree: Any) -> Any:
    if isinstance(tree, tuple | list):
        items = [map_sizes(function, item) for item in tree]
        return (
            items if isinstance(tree, list) else tuple.__new__(type(tree) if hasattr(tree, "_fields") else tuple, items)
        )
    if isinstance(tree, dict):
        return {name: map_sizes(function, item) for name, item in tree.items()}
    return function(tree) if type(tree) is Size else tree


def sample_of(tree: Any) -> Any:
    """Replaces each `Size` in `tree` with its value in the traced call, and records no guard.

    Use the result only for choices that are correct either way, such as those based on cost.
    """
    return tree if type(tree) is int else map_sizes(operator.attrgetter("sample"), tree)


def has_sizes(tree: Any) -> bool:
    if isinstance(tree, tuple | list | dict):
        return any(map(has_sizes, tree.values() if isinstance(tree, dict) else tree))
    return type(tree) is Size
