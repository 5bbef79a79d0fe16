"""A plan holds only while the objects that its function can reach stay as they were when it was traced."""

import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, repeat
from operator import call, is_
from typing import Any

import numpy as np

from fuelcpu import to_torch
from fuelcpu.graph._memory import Memory, memory_of
from fuelcpu.graph._trees import ATOMS
from fuelcpu.graph._walk import MISSING, Walk


def _are_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in ATOMS and repr(old) == repr(new))


def _state_of(generator: Any) -> Any:
    if hasattr(generator, "initial_seed"):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.SystemRandom):
        return None
    return generator.getstate() if isinstance(generator, random.Random) else pickle.dumps(generator)


def rewind(generator: Any, state: Any) -> None:
    if hasattr(generator, "initial_seed"):
        generator.set_state(to_torch(np.frombuffer(state, np.uint8).copy()))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(pickle.loads(state).get_state(legacy=False))
    else:
        old = pickle.loads(state)
        getattr(generator, "bit_generator", generator).state = getattr(old, "bit_generator", old).state


class Surroundings:
    """What a walk found, in the form that is quickest to compare."""

    def __init__(self, walk: Walk) -> None:
        self.names, self.logs = walk.names, walk.logs
        self.consumable, self._generators, self._sized = walk.consumable, walk.generators, walk.sized
        self.known = set(walk.children)
        """The identities of the objects."""
        self.before = [(site, site.contents()) for site in walk.sites]
        self.attribute_names = [(x, {*x}) for x in walk.sized if type(x) is dict]
        self.memories, self.tensors = set[Memory](), []
        for x in (x for x in walk.arrays if getattr(x, "is_cpu", True)):
            with suppress(ValueError, TypeError, BufferError, RuntimeError, AttributeError):  # An op would refuse it.
                self.memories.add(memory_of(x))
                self.tensors += [x] if hasattr(x, "data_ptr") else []
        named = [(site.holder, site.mapping, name) for site in walk.sites for name in site.names or ()]
        self._items = [*zip(*((x.get, name) for _, x, name in named if x is not None), strict=True)] or [(), ()]
        self._attributes = [*zip(*((x, name) for x, mapping, name in named if mapping is None), strict=True)] or [
            (),
            (),
        ]
        whole = [site.holder for site in walk.sites if site.names is None]
        self._containers = whole + [x.values() for x in whole if hasattr(x, "keys")]
        self._values, self._sizes = [*self._current_values()], self._current_sizes()

    def _current_values(self) -> Iterator[Any]:
        missing = repeat(MISSING)
        return chain(map(call, *self._items, missing), map(getattr, *self._attributes, missing), *self._containers)

    def _current_sizes(self) -> list[int]:
        sizes = [*map(len, self._sized)]
        return sizes + [x.data_ptr() for x in self.tensors] if self.tensors else sizes

    def are_unchanged(self) -> bool:
        try:
            return self._sizes == self._current_sizes() and (
                all(map(is_, self._values, self._current_values()))
                or all(map(_are_same, self._values, self._current_values()))
            )
        except (ValueError, RuntimeError):  # A cell was emptied, or another thread is changing a container.
            return False

    def draws(self) -> list[tuple[Any, Any]]:
        """The random generators in reach, and the libraries' own, each with its state."""
        legacy = getattr(getattr(sys.modules.get("numpy.random"), "mtrand", None), "_rand", None)
        shared = random.random.__self__, legacy, getattr(sys.modules.get("torch"), "default_generator", None)  # type: ignore[attr-defined]
        return [(x, _state_of(x)) for x in (*self._generators, *shared) if x is not None]
