"""A valid bundle of each opcode, at level 30."""

from fuelcpu import pool
from fuelcpu.pool import Descriptor, Dtype

F32, PSUM, PARTITION = Dtype.fp32, 0x2000000, 0x40000


def walk(address, count, rank, step=1):
    return Descriptor(address, (step,) + (1,) * (rank - 1), (count,) + (1,) * (rank - 1))


_S4D2 = {"in_dtype": F32, "out_dtype": F32, "channels": 32}
_PAIR = {
    "x": walk(0, 64, 3),
    "dy": walk(0x400, 64, 3),
    "x_dtype": F32,
    "dy_dtype": F32,
    "out_dtype": F32,
    "channels": 32,
}
_GRADIENTS = {**_PAIR, "mean": 0x800, "inv_std": 0x804, "imm_dtype": F32, "dst": walk(0x900, 3, 1)}
_LOAD = {"n": 64, "src_dtype": F32, "channels": 32, "mean": 0x800}

VALID = {
    bundle.opcode: bundle
    for bundle in [
        pool.Stats(src=walk(0, 64, 4), dst=walk(0x900, 6, 2), even_count=32, odd_count=32, **_S4D2),
        pool.TransposeStats(src=walk(0, 64, 4), dst=walk(0x900, 6, 2), even_count=32, odd_count=32, **_S4D2),
        pool.Aggregate(src=walk(0x900, 6, 4), dst=walk(0x800, 2, 2), **_S4D2),
        pool.GradAccumulate(**_GRADIENTS),
        pool.GradAccumulate2(**_GRADIENTS),
        pool.ParamLoad(src=walk(0x900, 3, 2), **_LOAD),
        pool.ParamLoad2(src=walk(0x900, 2, 2), scale=0x808, imm_dtype=F32, **_LOAD),
        pool.BackProp(dst=walk(0xA00, 64, 3), **_PAIR),
    ]
}
