"""Searches for inputs on which a kernel fails."""

from fuelcpu.check._explore.search import explore, replay

__all__ = ["explore", "replay"]
