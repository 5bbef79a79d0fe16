"""Keeps what is derived from frozen weights, such as packed copies, for as long as those weights stay the same.

There are two checks. Each call compares a few samples of every weight, which shows any dense change. When that fails,
or when the caller's stamp is new, every byte is compared, and only what came from a changed weight is made again.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from fuelcpu._core.dtypes import Array
from fuelcpu._core.native import ffi, lib, span_of

Span = tuple[int, int]
"""An address and a number of bytes."""

_SAMPLES = 6
_BYTES_FOR_A_SAMPLE = 1 << 20  # A large weight gets more, since it may be a stack of experts.
_CACHE_LINE = 64
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_MOST_STAMPS = 8


def _extent(array: Array) -> Span:
    """From its first byte to its last."""
    _, start, size = span_of(array)
    return start, size


def _samples(array: Array) -> list[Span]:
    """All of a vector or of a small array. Otherwise cache lines, spread over the rows and the columns."""
    start, size = _extent(array)
    if size == array.nbytes and (array.ndim < 2 or size <= _SAMPLES * _CACHE_LINE):
        return [(start, size)]
    if not array.size:
        return []
    array = array.transpose(np.argsort(array.strides)[::-1]).squeeze()
    array = array if array.ndim > 1 else array.reshape(-1, 1)
    columns = array.shape[-1]
    rows, has_runs = array.size // columns, array.strides[-1] == array.itemsize
    # Rows are taken at even steps. Multiples of the golden ratio spread the columns, and keep off any diagonal.
    count = _SAMPLES * (1 if has_runs and columns > 1 else 8) + array.nbytes // _BYTES_FOR_A_SAMPLE
    places = [
        (2 * at + 1) * rows // (2 * count) * columns + int(at * _GOLDEN_RATIO % 1 * columns) for at in range(count)
    ]
    bits = array.view(f"u{array.itemsize}")
    if not bits.flat[places].any():
        # Scaling a sparse weight changes none of its zeros.
        row = int(bits.any(-1).argmax())
        places.append(row * columns + int(bits[np.unravel_index(row, bits.shape[:-1])].argmax()))
    indices = np.unravel_index(places, array.shape)
    addresses = span_of(array)[0] + np.dot(array.strides, indices)
    if size == array.nbytes:
        lines = (addresses - addresses % _CACHE_LINE).clip(start, start + size - _CACHE_LINE)
        return [(line, _CACHE_LINE) for line in lines.tolist()]
    # The gaps between its elements are not the weight's, and may change at any time.
    left_in_row = (columns - indices[-1]) * array.itemsize if has_runs else array.itemsize
    sizes = np.minimum(left_in_row, _CACHE_LINE - addresses % _CACHE_LINE)
    return [*zip(addresses.tolist(), sizes.tolist(), strict=True)]


class Fingerprint:
    """A digest of some spans of memory. It does not keep that memory alive."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans, self._count = ffi.new("fc_span[]", spans), len(spans)
        self.digest: int = lib.fc_digest(self._spans, self._count)

    @classmethod
    def sampled(cls, arrays: Iterable[Array]) -> "Fingerprint":
        return cls([span for array in arrays for span in _samples(array)])

    @classmethod
    def whole(cls, array: Array) -> "Fingerprint":
        return cls([_extent(array)])

    def matches(self) -> bool:
        """The caller must know that the memory is still there."""
        return lib.fc_digest(self._spans, self._count) == self.digest  # type: ignore[no-any-return]


class FrozenWeight(NamedTuple):
    values: Array
    """A view of the weight's own memory. The store does not keep it."""
    owner: object
    """The object whose death frees that memory. The store refers to it weakly."""
    owner_address: int
    """Where the owner's memory starts. If that changes, the owner has given up its earlier memory."""


class _Source:
    """One weight with one set of values."""

    def __init__(self, values: Array) -> None:
        self.extent, self.digest = _extent(values), Fingerprint.whole(values).digest
        self.is_retired = False
        self.derived_keys: set[_DerivedKey] = set()
        self.users: weakref.WeakSet[_WeightSet] = weakref.WeakSet()


_DerivedKey = tuple[Hashable, tuple[_Source, ...]]


class _Owner(NamedTuple):
    reference: weakref.ref[Any]
    address: int
    sources: dict[Hashable, _Source]
    """By address, shape, strides and dtype."""


class WeightStore:
    """The values that are derived from weights. Each goes when one of its sources changes, or when their owner dies.

    It takes no lock, since an owner may die on any thread at any time. Two threads may both make a value, and then
    both use the first.
    """

    def __init__(self) -> None:
        self._owners: dict[int, _Owner] = {}
        self._derived: dict[_DerivedKey, Any] = {}

    def __len__(self) -> int:
        return len(self._derived)

    def derived(self, recipe: Hashable, weights: Sequence[FrozenWeight], make: Callable[[], Any]) -> Any:
        """What `make` gives for these weights. Callers that name an equal recipe share it."""
        key = recipe, tuple(self.source(weight, verify=False) for weight in weights)
        if (value := self._derived.get(key)) is None:
            value = self._derived.setdefault(key, make())
            for source in key[1]:
                source.derived_keys.add(key)
            if any(source.is_retired for source in key[1]):
                self._drop(key)
        return value

    def source(self, weight: FrozenWeight, verify: bool) -> _Source:
        """With `verify`, it reads all of the weight, and drops whatever came from other values."""
        values, sources = weight.values, self._sources_in(weight)
        place = span_of(values)[0], values.shape, values.strides, values.dtype
        if (known := sources.get(place)) is None:
            return sources.setdefault(place, _Source(values))
        if not verify or (current := _Source(values)).digest == known.digest:
            return known
        self._retire(known)
        sources[place] = current
        return current

    def note_write(self, owner: object, span: Callable[[], Span]) -> None:
        """Drops whatever came from a part of the owner's memory. `span` is called only if the owner has weights."""
        if known := self._owners.get(id(owner)):
            start, size = span()
            for place, source in [*known.sources.items()]:
                if start < sum(source.extent) and source.extent[0] < start + size:
                    known.sources.pop(place, None)
                    self._retire(source)

    def clear(self) -> None:
        for owner_id in [*self._owners]:
            self._forget_owner(owner_id)

    def _sources_in(self, weight: FrozenWeight) -> dict[Hashable, _Source]:
        owner_id = id(weight.owner)
        if (known := self._owners.get(owner_id)) and known.address == weight.owner_address:
            return known.sources
        if known:
            self._forget_owner(owner_id)
        reference = weakref.ref(weight.owner, lambda _: self._forget_owner(owner_id))
        return self._owners.setdefault(owner_id, _Owner(reference, weight.owner_address, {})).sources

    def _forget_owner(self, owner_id: int) -> None:
        if known := self._owners.pop(owner_id, None):
            for source in [*known.sources.values()]:
                self._retire(source)

    def _retire(self, source: _Source) -> None:
        source.is_retired = True
        for key in [*source.derived_keys]:
            self._drop(key)
        with suppress(KeyError):  # No user is left.
            while True:
                source.users.pop().leave_cache()

    def _drop(self, key: _DerivedKey) -> None:
        self._derived.pop(key, None)
        for source in key[1]:
            source.derived_keys.discard(key)


class _WeightSet:
    """All the frozen weights of one call of a graph, and the plans that were built for them."""

    def __init__(self, cache: "PlanCache", addresses: Hashable, samples: Fingerprint, digests: list[int]) -> None:
        self._cache, self._addresses = weakref.ref(cache), addresses
        self.samples, self.digests = samples, digests
        self.stamps: tuple[Any, ...] = ()
        """Models may share their weights' memory, and yet each have a stamp of its own."""
        self.plans: dict[Any, Any] = {}

    def leave_cache(self) -> None:
        if cache := self._cache():
            cache.sets.pop(self._addresses, None)


class PlanCache:
    """One graph's plans: a dictionary for each set of weights, which lasts while those weights stay the same.

    `addresses` names the weights' memory, whose shapes, strides and dtypes must be the same in every call. `stamp`
    is anything else that the caller knows about the weights, such as counts of writes, and is only compared.
    """

    def __init__(self, store: WeightStore) -> None:
        self._store = store
        self.sets: dict[Hashable, _WeightSet] = {}

    def find(self, addresses: Hashable, stamp: Any) -> dict[Any, Any] | None:
        """The quick check of each call. If it gives None, call `verify`."""
        known = self.sets.get(addresses)
        return known.plans if known and stamp in known.stamps and known.samples.matches() else None

    def verify(self, addresses: Hashable, stamp: Any, weights: Sequence[FrozenWeight]) -> dict[Any, Any]:
        """Reads every weight whole. The plans are kept if none has changed."""
        samples = Fingerprint.sampled(weight.values for weight in weights)
        sources = [self._store.source(weight, verify=True) for weight in weights]
        digests = [source.digest for source in sources]
        known = self.sets.get(addresses)
        if not known or known.digests != digests:
            known = self.sets[addresses] = _WeightSet(self, addresses, samples, digests)
        for source in sources:
            source.users.add(known)
        known.stamps = (stamp, *known.stamps)[:_MOST_STAMPS]
        return known.plans
