"""Two caches: a store of what is derived from constants, such as packed weights, and programs by frozen weights.

All graphs share the store. Its keys say how a value was made, down to a digest of the source bytes, so an entry cannot
go stale. The store keeps a value only while some program does.

A program can go stale, if the frozen weights that it was compiled for change. So each call compares a few samples of
every frozen weight, which detects any change that touches most elements. If the samples differ, or if the caller's
stamp is new, every byte is compared.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fuelcpu._core.dtypes import Array
from fuelcpu._core.native import ffi, lib, span_of
from fuelcpu._runtime import ProgramCache

_Made = TypeVar("_Made")

Span = tuple[int, int]
"""An address and a number of bytes."""

_SAMPLES = 6
_BYTES_FOR_A_SAMPLE = 1 << 20  # A large weight gets more, since it may be a stack of experts.
_CACHE_LINE = 64
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_MOST_STAMPS = 8


def _extent(array: Array) -> Span:
    """The span from the array's lowest byte to its highest."""
    _, start, size = span_of(array)
    return start, size


def _samples(array: Array) -> list[Span]:
    """The spans of an array that each call checks for changes.

    A vector or a small array without gaps is checked whole. For any other array, the spans are cache lines that are
    spread over the rows and the columns.
    """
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
        # Every sample is zero, and would miss a scaling of a sparse weight. So add a nonzero element.
        row = int(bits.any(-1).argmax())
        places.append(row * columns + int(bits[np.unravel_index(row, bits.shape[:-1])].argmax()))
    indices = np.unravel_index(places, array.shape)
    addresses = span_of(array)[0] + np.dot(array.strides, indices)
    if size == array.nbytes:
        lines = (addresses - addresses % _CACHE_LINE).clip(start, start + size - _CACHE_LINE)
        return [(line, _CACHE_LINE) for line in lines.tolist()]
    # The array has gaps between its elements. Those bytes are not the weight's, and may change at any time.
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
        """Whether the memory still has the same digest. The caller must know that the memory has not been freed."""
        return lib.fc_digest(self._spans, self._count) == self.digest  # type: ignore[no-any-return]


_store: "weakref.WeakValueDictionary[Hashable, Any]" = weakref.WeakValueDictionary()


def derived(key: Hashable, make: Callable[[], _Made]) -> _Made:
    """Returns the stored value for `key`, and calls `make` only if there is none.

    All callers with an equal key share one value, though two threads that race may each call `make`.
    """
    key = lib.fc_get_isa(), key
    value: _Made | None = _store.get(key)
    return _store.setdefault(key, make()) if value is None else value


class FrozenWeight(NamedTuple):
    """A weight that a program treats as a constant, and that must therefore be watched for changes."""

    values: Array
    """A view of the weight's own memory, which is not kept."""
    owner: object
    """The object whose death frees that memory. It is referred to weakly."""
    owner_address: int
    """Where the owner's memory starts. If that changes, the owner has given up its earlier memory."""


class _WeightSet:
    """All the frozen weights of one call of a graph, and the programs that were compiled for them."""

    def __init__(self, cache: "ProgramsByWeights", addresses: Hashable, digests: list[int]) -> None:
        self._cache, self._addresses, self.digests = weakref.ref(cache), addresses, digests
        self.samples = Fingerprint([])
        self.stamps: tuple[Any, ...] = ()
        """The recent stamps that are known to be valid. Models that share weights may each have their own stamp."""
        self.programs: ProgramCache[Any] = ProgramCache()

    def leave_cache(self) -> None:
        if (cache := self._cache()) and cache.sets.get(self._addresses) is self:
            cache.sets.pop(self._addresses, None)


class _Owner(NamedTuple):
    """What is known about an object that owns the memory of frozen weights."""

    reference: weakref.ref[Any]
    address: int
    digests: dict[Hashable, int]
    """The digest of each weight in the owner's memory, by span."""
    users: weakref.WeakSet[_WeightSet]


_owners: dict[int, _Owner] = {}
"""The owners, by `id`. There is no lock, since an owner may die on any thread at any time."""


def _forget_owner(owner_id: int, owners: dict[int, _Owner] = _owners) -> None:
    if known := owners.pop(owner_id, None):
        for user in [*known.users]:
            user.leave_cache()


def _watch(weight: FrozenWeight, digest: int) -> _Owner:
    """Records a weight's digest under its owner.

    If the weight has changed, every graph's programs for that owner are dropped at once, which frees their packed
    copies.
    """
    owner_id, span = id(weight.owner), _extent(weight.values)
    known = _owners.get(owner_id)
    if known and (known.address != weight.owner_address or known.digests.get(span, digest) != digest):
        _forget_owner(owner_id)
    reference = weakref.ref(weight.owner, lambda _, forget=_forget_owner: forget(owner_id))  # type: ignore[misc]
    known = _owners.setdefault(owner_id, _Owner(reference, weight.owner_address, {}, weakref.WeakSet()))
    known.digests[span] = digest
    return known


def is_watching() -> bool:
    return bool(_owners)


def note_write(owner: object) -> None:
    """Makes the next call compare every byte of the weights in an owner's memory."""
    if known := _owners.get(id(owner)):
        for user in [*known.users]:
            user.stamps = ()


def forget_all() -> None:
    for owner_id in [*_owners]:
        _forget_owner(owner_id)


class ProgramsByWeights:
    """One graph's programs: a cache for each set of weights, which lasts while those weights stay the same.

    `addresses` names the weights' memory, whose shapes, strides and dtypes must be the same in every call. `stamp`
    is anything else that the caller knows about the weights, such as counts of writes, and is only compared.
    """

    def __init__(self) -> None:
        self.sets: dict[Hashable, _WeightSet] = {}

    def find(self, addresses: Hashable, stamp: Any) -> ProgramCache[Any] | None:
        """The programs for these weights, if the stamp is known and the samples match. On None, call `verify`."""
        known = self.sets.get(addresses)
        return known.programs if known and stamp in known.stamps and known.samples.matches() else None

    def verify(self, addresses: Hashable, stamp: Any, weights: Sequence[FrozenWeight]) -> ProgramCache[Any]:
        """Hashes every byte of the weights. Returns their programs, or an empty cache if any weight has changed."""
        samples = Fingerprint.sampled(weight.values for weight in weights)
        digests = [Fingerprint.whole(weight.values).digest for weight in weights]
        for weight, digest in zip(weights, digests, strict=True):
            _watch(weight, digest)
        known = self.sets.get(addresses)
        if not known or known.digests != digests:
            known = self.sets[addresses] = _WeightSet(self, addresses, digests)
        for weight, digest in zip(weights, digests, strict=True):
            _watch(weight, digest).users.add(known)
        known.samples, known.stamps = samples, (stamp, *known.stamps)[:_MOST_STAMPS]
        return known.programs
