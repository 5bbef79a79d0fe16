"""Encodes placed steps for `fc_replay`. dispatch/replay.c declares the layout."""

import struct
from collections.abc import Mapping, Sequence

from fuelcpu._dtypes import short_name
from fuelcpu._native import PACKET_HEAD, lib
from fuelcpu.graph._ir import Buffer, Step, View


def encode(steps: Sequence[Step], places: Mapping[Buffer, tuple[int, int]]) -> bytes:
    """`places` has a base, counted from 1, and an offset for each buffer that has no address of its own."""

    def place(view: View | None) -> tuple[int, int, int]:
        if view is None:
            return 0, 0, 0
        base, start = places.get(view.buffer, (0, view.buffer.address))
        return base, start + view.span[0], view.span[1]

    parts = [struct.pack("q", len(steps))]
    for step in steps:
        packet, patches, operands = step._call.packet, step._call.patches, [*step._operands, *step._results]
        words = [PACKET_HEAD.unpack_from(packet)[0], len(operands), len(patches), len(packet) - PACKET_HEAD.size]
        words += [word for view in operands for word in place(view)]
        for field, slot in patches:
            view, addend = step._positions[slot]
            words += [*place(view), getattr(lib, f"FC_{short_name(view.dtype).upper()}"), addend, field]
        parts += [struct.pack(f"{len(words)}q", *words), packet[PACKET_HEAD.size :]]
    return b"".join(parts)
