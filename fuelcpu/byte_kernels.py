"""Every kernel by name, on `CpuStorageBytes`: input buffers, then the output buffer, then parameters.

The functions are made from the kernel list. See docs/byte-kernels.md.
"""

import inspect as _inspect
import typing as _typing

from fuelcpu._core import errors as _errors
from fuelcpu._core import storage as _storage
from fuelcpu.dispatch import _kernels
from fuelcpu.dispatch._kernels import call as _call


def _define(name: str, kernel: _kernels.Kernel, key: _kernels.Key) -> _typing.Callable[..., _typing.Any]:
    kinds, kind = kernel.public_signature(), _inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = _inspect.Signature(
        [_inspect.Parameter(argument, kind, annotation=kinds[argument]) for argument in kinds]
    )

    def byte_kernel(*args: _typing.Any, **kwargs: _typing.Any) -> _typing.Any:
        if kwargs or len(args) != len(kinds):
            try:
                args = signature.bind(*args, **kwargs).args
            except TypeError as error:
                raise _errors.FuelTypeError(f"{name}: {error}, expected ({', '.join(kinds)})") from None
        params = dict(zip(kinds, args, strict=True))
        storages = {buffer: params.pop(buffer, None) for buffer in kernel.buffer_names}
        if kernel.allocates:
            with _errors.error_prefix(name):
                size = kernel.allocates(**_call.checked_parameters(kernel, params))
                storages["out"] = _storage.CpuStorageBytes.alloc(size)
        _call.call_kernel(name, kernel, key, storages, params)
        return storages["out"] if kernel.allocates else None

    byte_kernel.__name__ = byte_kernel.__qualname__ = name
    byte_kernel.__doc__ = f"The {kernel.op} kernel. Each buffer's length must be exactly what the call implies."
    byte_kernel.__signature__ = signature  # type: ignore[attr-defined]
    return byte_kernel


_FUNCTIONS = {name: _define(name, *entry) for name, entry in _kernels.named_kernels().items()}
globals().update(_FUNCTIONS)
__all__ = sorted(_FUNCTIONS)
