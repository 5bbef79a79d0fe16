"""Gives each temporary a place in one arena, shared with those whose lives do not meet its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from fuelcpu._errors import FuelMemoryError
from fuelcpu.graph._ir import Buffer, Kind, Step

_ALIGNMENT = 64


@dataclass
class Block:
    buffer: Buffer
    size: int
    first: int
    last: int
    """The steps that it lives from and to, inclusive."""
    offset: int = 0


def _lives(steps: Sequence[Step]) -> list[Block]:
    blocks: dict[Buffer, Block] = {}
    for at, step in enumerate(steps):
        for buffer in (view.buffer for view in step._views() if view.buffer.kind is Kind.TEMPORARY):
            blocks.setdefault(buffer, Block(buffer, -(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT, at, at)).last = at
    return list(blocks.values())


def _free_ranges(placed: Sequence[Block], block: Block, end: float) -> Iterator[tuple[float, int]]:
    """The size and start of each range that is free for all of the block's life."""
    start = 0
    for offset, size in sorted((b.offset, b.size) for b in placed if b.first <= block.last and block.first <= b.last):
        if offset > start:
            yield min(offset, end) - start, start
        start = max(start, offset + size)
    yield end - start, start


def _best_fit(blocks: Sequence[Block]) -> list[Block]:
    placed: list[Block] = []
    for block in blocks:
        _, offset = min(free for free in _free_ranges(placed, block, float("inf")) if free[0] >= block.size)
        placed.append(replace(block, offset=offset))
    return placed


def extent(blocks: Sequence[Block]) -> int:
    return max((block.offset + block.size for block in blocks), default=0)


def live_bytes(blocks: Sequence[Block], step: int) -> int:
    return sum(block.size for block in blocks if block.first <= step <= block.last)


def peak_live_bytes(blocks: Sequence[Block]) -> int:
    changes = sorted(change for b in blocks for change in ((b.first, b.size), (b.last + 1, -b.size)))
    return max(accumulate(size for _, size in changes), default=0)


def place(steps: Sequence[Step], budget: int | None) -> list[Block]:
    """The best of a few greedy orders. One that reaches the peak of live bytes cannot be beaten."""
    blocks = _lives(steps)
    peak, best = peak_live_bytes(blocks), None
    for order in (
        lambda b: -b.size,
        lambda b: -b.size * (b.last - b.first + 1),
        lambda b: b.first - b.last,
        lambda b: b.first,
    ):
        placed = _best_fit(sorted(blocks, key=order))
        best = placed if best is None or extent(placed) < extent(best) else best
        if extent(best) == peak:
            break
    assert best is not None
    if budget is not None and extent(best) > budget:
        block = min((b for b in best if b.offset + b.size > budget), key=lambda b: b.first)
        others = [b for b in best if b is not block]
        largest = max(0, *(size for size, _ in _free_ranges(others, block, budget)))
        raise FuelMemoryError(
            f"memory_budget is {budget} bytes, expected at least {extent(best)}: at step {block.first} "
            f"({steps[block.first].op}), buffer {block.buffer.name} needs {block.size} bytes, "
            f"{live_bytes(others, block.first)} other bytes are live, and the largest free range is {largest} bytes"
        )
    return best
