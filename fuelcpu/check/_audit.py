"""`audit_torch`: checks PyTorch's ops as a program runs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fuelcpu._core.errors import FuelError, FuelTypeError, blaming
from fuelcpu.check._arguments import Arguments, on_host
from fuelcpu.check._aten import TRANSLATIONS
from fuelcpu.check._judge.compare import compare_given
from fuelcpu.check._report import Report
from fuelcpu.check._rules.arithmetic import Profile, as_profile


class Audit:
    """What `audit_torch` found. `checked` and `unchecked` count calls by PyTorch's name for the op."""

    def __init__(self, profile: Profile | None) -> None:
        self._profile = profile
        self.checked: Counter[str] = Counter()
        self.unchecked: Counter[str] = Counter()
        self.failures: list[Report] = []
        self.inconclusive: list[Report] = []

    @property
    def first_failure(self) -> Report | None:
        """The earliest call that failed, if any did."""
        return next(iter(self.failures), None)

    def __str__(self) -> str:
        counts = (
            f"{self.checked.total()} calls checked: {len(self.failures)} failed, {len(self.inconclusive)} inconclusive"
        )
        skipped = ", ".join(f"{name} ({count})" for name, count in self.unchecked.most_common()) or "none"
        return "\n".join([counts, f"not checked: {skipped}", *map(str, self.failures[:1])])

    def _judge(self, name: str, given: Arguments | None, result: Any) -> None:
        try:
            if given is None:
                raise FuelTypeError("no such op")
            profile = self._profile or ("tensor_core" if given.dtype.itemsize < 4 else "ieee")
            report = compare_given(given, result[0] if isinstance(result, tuple) else result, profile)
        except FuelError:
            self.unchecked[name] += 1
            return
        report.source = f"{name}, checked call {self.checked.total()}"
        self.checked[name] += 1
        {"fail": self.failures, "inconclusive": self.inconclusive}.get(report.verdict, []).append(report)


def _as_ours(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    """The op may write to its inputs, so then they are copied."""
    schema = function._schema

    def host(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [host(item) for item in value]
        value = on_host("", value)
        return value.copy() if schema.is_mutable and isinstance(value, np.ndarray) else value

    if function.namespace != "aten" or not (translate := TRANSLATIONS.get(function._opname.removesuffix("_"))):
        return None
    named = {argument.name: argument.default_value for argument in schema.arguments}
    named |= dict(zip(named, args, strict=False)) | kwargs
    try:
        call = translate(**{name: host(value) for name, value in named.items() if name != "out"})
        return Arguments(*call) if call else None
    except (TypeError, NotImplementedError):  # An overload with other parameters, or a tensor with no data.
        return None


@contextmanager
def audit_torch(profile: str | Profile | None = None) -> Iterator[Audit]:
    """Checks each PyTorch op that runs in the block, on any device, against that op's own inputs.

    The default profile is "tensor_core" for narrow floats, as PyTorch needs, and otherwise "ieee".
    """
    from torch.utils._python_dispatch import TorchDispatchMode

    with blaming("audit_torch"):
        audit = Audit(None if profile is None else as_profile(profile))

    class Auditing(TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if not hasattr(function, "_schema") or function.is_view or function._opname in ("_unsafe_view", "detach_"):
                return function(*args, **kwargs)
            if (given := _as_ours(function, args, kwargs)) is None:
                # In inference mode, ops such as linear arrive whole.
                with self:
                    if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
                        return result
            result = function(*args, **kwargs)
            audit._judge(str(function), given, result)
            return result

    with Auditing():
        yield audit
