"""PyTorch's side of `audit_torch`: turns a call of an op, on any device, into a traceable function of CPU tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from fuelcpu.torch._narrow_types import FP8
from fuelcpu.torch._nodes import aten

_NVIDIA = {
    (7, 0): "v100",
    (8, 0): "a100",
    (8, 6): "a100",
    (8, 7): "a100",
    (8, 9): "ada",
    (9, 0): "h100",
    (10, 0): "b200",
}
_AMD = {"gfx90a": "mi250", "gfx942": "mi300"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_GPU_ATTENTIONS = {f"_scaled_dot_product_{name}_attention" for name in ("flash", "efficient", "cudnn")}


@contextmanager
def outside_dispatch_mode() -> Iterator[None]:
    """Lets code inside a dispatch mode trace as if it were outside one.

    A dispatch mode turns off parts of PyTorch's dispatcher that tracing needs. Autocast must stay off.
    """
    with (
        _disable_current_modes(), enable_reentrant_dispatch(), torch.inference_mode(False), torch.no_grad(),
        torch._C._DisableAutocast(),
    ):  # fmt: skip
        yield


def is_view_op(op: Any) -> bool:
    """Whether an op computes no values: it returns a view, or changes only the shape and strides of its operand."""
    return bool(op.is_view or op._opname == "_unsafe_view" or torch.Tag.inplace_view in op.tags)


def run_decomposed(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs a composite op as PyTorch's own sequence of other ops. Returns NotImplemented if the op has a kernel."""
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if not (torch._C._dispatch_has_kernel(op.name()) and has(_COMPOSITE)):
        return NotImplemented
    tensors = (x for x in tree_flatten((args, kwargs))[0] if isinstance(x, Tensor))
    if any(x.is_nested or has(torch._C._dispatch_key_for_device(x.device.type)) for x in tensors):
        return NotImplemented
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def gpu_of(device: torch.device) -> str | None:
    """Returns the name of the checker's profile for a GPU, "other" if it has no profile, or None if it is no GPU."""
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return _AMD.get(properties.gcnArchName.partition(":")[0], "other")
    return _NVIDIA.get((properties.major, properties.minor), "other")


def _attention_on_cpu(given: dict[str, Any]) -> Any:
    options = {"attn_mask": given.get("attn_bias"), "scale": given.get("scale")}
    operands = given["query"], given["key"], given["value"], given.get("dropout_p", 0.0), given.get("is_causal", False)
    return aten._scaled_dot_product_flash_attention_for_cpu(*operands, **options)


class AuditedCall:
    """One call of an ATen op, with its input tensors on the CPU.

    Calls with equal `kind` differ only in their tensors' values, so they can share one trace.
    """

    def __init__(self, op: Any, leaves: list[Any], structure: Any) -> None:
        self.op, self.name, self._structure = op, op._opname, structure
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        # The op may write to its inputs, or a view may be flagged as negated.
        self.tensors = [x.detach().resolve_neg().to("cpu", copy=op._schema.is_mutable) for x in tensors]
        self._leaves = [Tensor if isinstance(x, Tensor) else x for x in leaves]
        self.cache_key = op, str(structure), repr(self._leaves), *((x.shape, x.stride(), x.dtype) for x in self.tensors)
        self.gpu = next(filter(None, (gpu_of(x.device) for x in tensors)), None)

    @classmethod
    def of(cls, op: Any, args: Any, kwargs: Any) -> Self | None:
        """Captures a call, or returns None if its result does not follow from the values of plain tensors."""
        leaves, structure = tree_flatten((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        plain = all(
            type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not (x.is_meta or x.is_nested)
            for x in tensors
        )
        return (
            cls(op, leaves, structure)
            if tensors and plain and op.namespace == "aten" and "empty" not in op._opname
            else None
        )

    @property
    def operands(self) -> list[Tensor]:
        """The input tensors as the traced function takes them, with fp8 widened to f32."""
        return [x.float() if x.dtype in FP8 else x for x in self.tensors]

    @property
    def allows_tf32(self) -> bool:
        settings = torch.backends.cudnn.conv if "convolution" in self.name else torch.backends.cuda.matmul
        return bool(settings.fp32_precision == "tf32")

    def checked_results(self, results: Any) -> Any:
        """Returns the results that should be checked.

        A forward op's further results are what it saves for its gradient, in a form that differs by device.
        """
        all_count = "backward" in self.name or self.name == "topk"
        return results[0] if isinstance(results, tuple) and not all_count else results

    def run_on_cpu(self, *tensors: Tensor) -> Any:
        """Repeats the call on these CPU tensors. This is the function that the checker traces."""
        fresh = (x.clone() if self.op._schema.is_mutable else x for x in tensors)
        leaves = [next(fresh) if x is Tensor else x for x in self._leaves]
        args, kwargs = tree_map_only(
            torch.device, lambda _: torch.device("cpu"), tree_unflatten(leaves, self._structure)
        )
        if self.name in _GPU_ATTENTIONS:
            names = (x.name for x in self.op._schema.arguments)
            return self.checked_results(_attention_on_cpu(dict(zip(names, args, strict=False)) | kwargs))
        return self.checked_results(self.op(*args, **kwargs))
