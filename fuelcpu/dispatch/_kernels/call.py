"""Runs an entry of the kernel list on storages. `byte_kernels` and the dispatch table both come through here."""

import pickle
from collections.abc import Mapping
from typing import Any

from fuelcpu._core import native
from fuelcpu._core.errors import FuelTypeError, error_prefix
from fuelcpu._core.storage import CpuStorageBytes
from fuelcpu.dispatch._kernels import Kernel, Key, Operands

_Prepared = tuple[bytes, dict[str, bytes]]
_PREPARED: dict[Any, _Prepared] = {}
_MOST_PREPARED = 4096


def checked_parameters(kernel: Kernel, given: Mapping[str, Any]) -> dict[str, Any]:
    names = [parameter.name for parameter in kernel.parameters]
    required = {parameter.name for parameter in kernel.parameters if parameter.default is parameter.empty}
    if missing := sorted(required - given.keys()):
        raise FuelTypeError(f"params lacks {missing}, expected all of {sorted(required)}")
    if unknown := [name for name in given if name not in names]:
        raise FuelTypeError(f"params has {unknown}, expected only {names}")
    checks = {parameter.name: parameter.annotation.__metadata__[0] for parameter in kernel.parameters}
    return {name: checks[name](name, value) for name, value in given.items()}


def _readable(name: str, storage: Any) -> memoryview:
    if not isinstance(storage, CpuStorageBytes):
        raise FuelTypeError(f"{name} is a {type(storage).__name__}, expected a CpuStorageBytes")
    return storage.bytes()


def _views(kernel: Kernel, storages: Mapping[str, Any]) -> dict[str, Any]:
    views: dict[str, Any] = {}
    for word in kernel.buffers.split():
        name = word.strip("*?")
        if word.startswith("*"):
            if not isinstance(storages[name], list | tuple):
                raise FuelTypeError(f"{name} is a {type(storages[name]).__name__}, expected a list of CpuStorageBytes")
            views[name] = [_readable(f"{name}[{at}]", item) for at, item in enumerate(storages[name])]
        else:
            absent = word.endswith("?") and storages.get(name) is None
            views[name] = None if absent else _readable(name, storages[name])
    return views


def _prepared(
    kernel: Kernel, key: Key, views: dict[str, Any], params: Mapping[str, Any], further: list[str]
) -> _Prepared:
    """Returns a call's packet and extra buffers. They are cached, since packing costs more than a small kernel."""
    sizes = [[*map(len, x)] if isinstance(x, list) else x if x is None else len(x) for x in views.values()]
    try:
        # This one kernel's parameters depend on what a buffer holds.
        known = None if "position_bytes" in views else (id(kernel), key, pickle.dumps((params, sizes, further)))
    except (AttributeError, TypeError, pickle.PicklingError):
        known = None
    if prepared := _PREPARED.get(known):
        return prepared
    fields = kernel.preset(Operands(key, views), **checked_parameters(kernel, params))
    extra_views = {name: fields.pop(name) for name in list(fields) if isinstance(fields[name], bytes)}
    prepared = kernel.routine.packet(fields, results=1 + len(further)), extra_views
    if len(_PREPARED) >= _MOST_PREPARED:
        _PREPARED.clear()
    if known:
        _PREPARED[known] = prepared
    return prepared


def call_kernel(label: str, kernel: Kernel, key: Key, storages: Mapping[str, Any], params: Mapping[str, Any]) -> None:
    """Runs a kernel. `storages` and `params` use the kernel's own names, and `label` prefixes any error message."""
    with error_prefix(label):
        views = _views(kernel, storages)
        further = [name for name in kernel.further_outputs if name in storages]
        packet, extra_views = _prepared(kernel, key, views, params, further)
        views |= extra_views | {name: storages[name].bytes_mut() for name in [kernel.buffer_names[-1], *further]}
    names: list[str] = []
    operands: list[Any] = []
    for slot in kernel.routine_buffers + further:
        view = views.get(slot)
        names += [f"{slot}[{at}]" for at in range(len(view))] if isinstance(view, list) else [slot]
        operands += view if isinstance(view, list) else [view]
    if failure := native.invoke(packet, *operands):
        with error_prefix(label):
            raise native.error_from(failure, names)
