"""`audit_torch`: checks PyTorch's ops as a program runs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fuelcpu._core.errors import FuelError, error_prefix
from fuelcpu.check._arguments import Arguments, has_floats
from fuelcpu.check._functions.machine import Machine, results_of
from fuelcpu.check._functions.reading import Function, arrays_in, read
from fuelcpu.check._functions.trial import judge_function
from fuelcpu.check._judge.compare import compare_given
from fuelcpu.check._judge.findings import as_result
from fuelcpu.check._report import Report
from fuelcpu.check._rules.arithmetic import PROFILES, Profile, as_profile

_MOST_CACHED_FUNCTIONS = 512


def _judge_call(function: Function, gots: list[Any], profile: Profile) -> Report:
    """Judges one PyTorch call. If it amounts to one of our ops, that op's rule is used, which is tighter."""
    working = [at for at, node in enumerate(function.nodes) if not node.op.moves]
    if len(working) == len(gots) == 1 and working[0] == len(function.nodes) - 1:
        (result,), machine = function.results, Machine(function)
        for node in function.nodes[:-1]:
            machine.store(machine.computed(node, machine.call(node)))
        given, made = machine.call(function.nodes[-1]), results_of(function.nodes[-1])[0]
        is_whole = made.buffer is result.buffer and made.form.size == result.form.size
        if isinstance(given, Arguments) and is_whole and made.form.is_dense and result.form.is_dense:
            got = as_result(gots[0]).reshape(made.form.shape)
            return compare_given(given.widened() if working[0] else given, got, profile)
    return judge_function(function, gots, profile)


class Audit:
    """What `audit_torch` found.

    `failures` and `inconclusive` list the reports of the calls with those verdicts, in the order of the calls.
    `checked` and `unchecked` count the calls, by PyTorch's name for the op.
    """

    def __init__(self, profile: Profile | None) -> None:
        self._profile = profile
        self._functions: dict[Any, Function | None] = {}
        """A cache of each kind of call, traced into our ops. None marks a kind that cannot be checked."""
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

    def _function_of(self, call: Any) -> Function | None:
        """Returns the call as a function of our ops, bound to the call's operands, or None if it has no such form."""
        if call.cache_key not in self._functions:
            if len(self._functions) >= _MOST_CACHED_FUNCTIONS:
                self._functions.clear()
            try:
                function = read(call.run_on_cpu, call.tensors, is_torch=True)
                without_data: Any = function.arguments | dict.fromkeys([*function.arguments][: len(call.tensors)])
                self._functions[call.cache_key] = function._replace(name=call.name, arguments=without_data)
            except (FuelError, RuntimeError):  # We have no rule for it, or PyTorch cannot trace it without its data.
                self._functions[call.cache_key] = None
        if not (known := self._functions[call.cache_key]):
            return None
        return known._replace(
            arguments=known.arguments | dict(zip(known.arguments, map(as_result, call.operands), strict=False))
        )

    def _default_profile(self, call: Any, function: Function) -> Profile:
        if call.gpu:
            known = PROFILES.get(call.gpu, PROFILES["tf32"])
            return replace(known, tf32=known.tf32 and call.allows_tf32)
        dtypes = [x.form.dtype for x in function.arguments if has_floats(x.form.dtype)]
        return PROFILES["tensor_core" if function.has_fp8 or any(x.itemsize < 4 for x in dtypes) else "ieee"]

    def _judge(self, name: str, call: Any, function: Function | None, result: Any) -> None:
        if not function:
            self.unchecked[name] += 1
            return
        try:
            profile = self._profile or self._default_profile(call, function)
            report = _judge_call(function, arrays_in(call.checked_results(result)), profile)
        except FuelError:
            self.unchecked[name] += 1
            return
        report.source = f"{name}, checked call {self.checked.total()}"
        self.checked[name] += 1
        {"fail": self.failures, "inconclusive": self.inconclusive}.get(report.verdict, []).append(report)


@contextmanager
def audit_torch(profile: str | Profile | None = None) -> Iterator[Audit]:
    """Checks each PyTorch op that runs in the `with` block, on any device, and yields the `Audit` of them.

    Each op is checked against its own inputs, so errors do not pile up from one op to the next.

    On a GPU, the default profile is that GPU's. Elsewhere it is "tensor_core" for floats of under 32 bits, which
    PyTorch's kernels need, and otherwise "ieee".
    """
    from torch.utils._python_dispatch import TorchDispatchMode

    from fuelcpu.torch._audited import AuditedCall, is_view_op, outside_dispatch_mode, run_decomposed

    with error_prefix("audit_torch"):
        audit = Audit(None if profile is None else as_profile(profile))

    class Auditing(TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if not hasattr(op, "_schema") or is_view_op(op):
                return op(*args, **kwargs)
            with self:  # In inference mode, ops such as linear have not been decomposed yet.
                if (result := run_decomposed(op, args, kwargs)) is not NotImplemented:
                    return result
            with outside_dispatch_mode():
                call = AuditedCall.of(op, args, kwargs)
                function = audit._function_of(call) if call else None
            result = op(*args, **kwargs)
            with outside_dispatch_mode():
                audit._judge(str(op), call, function, result)
            return result

    with Auditing():
        yield audit
