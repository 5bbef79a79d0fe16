"""The validity rules, under the vendor's names where it has them."""

import math
from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple

from fuelcpu._core.errors import FuelTypeError, error_prefix
from fuelcpu.pool._bundles import (
    S2,
    S3S3D1,
    S4D2,
    Aggregate,
    BackProp,
    Bundle,
    GradAccumulate,
    ParamLoad,
    ParamLoad2,
    TransposeStats,
    decode,
    places,
)
from fuelcpu.pool._fields import FLOAT_TAGS, TAG_BYTES, BundleError, Descriptor, Dtype, Tag, Walk
from fuelcpu.pool._memory import PARTITIONS, REGISTER_MARK, REGISTERS, Place, locate, memories

_GRADIENT_INPUTS = (*FLOAT_TAGS, Dtype.int32)
BY_REGISTER = 2


class Operand(NamedTuple):
    """A bundle's descriptor or pointer. A pointer is represented as a walk of one element."""

    name: str
    walk: Descriptor
    dtype_field: str
    dtype: int
    register: int | None
    alignment_rule: str | None = None
    """The name of the rule for a pointer's alignment. It is None for a descriptor."""


def _require(holds: bool, rule: str, field: str, found: Any, expected: Any) -> None:
    if not holds:
        raise BundleError(rule, field, f"is {found}, expected {expected}")


def _prefix(bundle: Bundle) -> str:
    return "bnga" if isinstance(bundle, GradAccumulate) else "bnga2"


def operands(bundle: Any) -> dict[str, Operand]:
    found = {}
    for name, place in places(type(bundle)).items():
        value = getattr(bundle, name)
        if isinstance(place, Walk):
            field = "out_dtype" if name == "dst" else "in_dtype" if isinstance(bundle, S4D2) else f"{name}_dtype"
            register = value.address - REGISTER_MARK if value.address >> 29 == 4 else None
            found[name] = Operand(name, value, field, getattr(bundle, field), register)
        elif name in ("mean", "inv_std", "scale"):
            rule = {ParamLoad: "has_valid_bn_param_load_imm0", ParamLoad2: "has_valid_s2_bnpl2_imm_ptr"}.get(
                type(bundle)
            )
            register = value if getattr(bundle, f"{name}_selector", 1) == BY_REGISTER else None
            dtype = getattr(bundle, "imm_dtype", 0) or Dtype.fp32
            found[name] = Operand(
                name,
                Descriptor(value, (1,), (1,)),
                "imm_dtype",
                dtype,
                register,
                rule or f"{_prefix(bundle)}_imm_check",
            )
    return found


@lru_cache(4096)
def checked_place(operand: Operand, word: int, channels: int, arch: int) -> Place:
    """Checks an operand's address, which is in the bundle or comes from a register, and returns its place."""
    name, size, shown, pointer = operand.name, TAG_BYTES[operand.dtype], f"at {word:#x}", operand.alignment_rule
    start_rule = "tpb_addr_active_channels" if pointer else "start_addr_active_channels"
    _require(word % size == 0, pointer or "tensor_start_addr_valid", name, shown, f"a multiple of {size}")
    place = locate(word, arch)
    _require(
        place is not None,
        start_rule if pointer else "tensor_start_addr_valid",
        name,
        shown,
        "an address in SBUF or PSUM",
    )
    assert place
    memory, partition, offset = place
    if name == "dst" and memory.name == "psum":
        _require(size == 4, "tensor_start_addr_valid", name, f"{size} bytes wide", "4 to write PSUM")
    _require(offset < memory.usable, start_rule, name, f"at byte {offset}", f"one of {memory.name}'s {memory.usable}")
    starts = range(0, PARTITIONS, 128 if channels > 64 else 64 if channels > 32 else 32)
    _require(
        partition in starts,
        start_rule,
        name,
        f"in partition {partition}",
        f"one of {list(starts)} for {channels} channels",
    )
    travels = [size * step * (num - 1) for step, num in zip(operand.walk.steps, operand.walk.nums, strict=True)]
    low, high = (offset + sum(pick(travel, 0) for travel in travels) for pick in (min, max))
    _require(
        low >= 0 and high + size <= memory.usable,
        "walk_in_bounds",
        name,
        f"a walk from byte {low} to {high + size}",
        f"one within {memory.usable}",
    )
    return place


def _check_operand(operand: Operand, channels: int, arch: int) -> None:
    name, word, register = operand.name, operand.walk.address, operand.register
    if not operand.alignment_rule:
        _require(word >> 29 in (0, 4), "addr_mode_supported", name, f"marked {word >> 24 & 0xE0:#x}", "0x0 or 0x80")
    if register is None:
        checked_place(operand, word, channels, arch)
    else:
        rule = "is_valid_imm_reg" if operand.alignment_rule else "tensor_start_addr_valid"
        _require(register < REGISTERS, rule, name, f"in register {register:#x}", f"one below {REGISTERS}")


def _require_dtypes(bundle: Bundle, rule: str, allowed: Collection[int], *names: str) -> None:
    for name in names:
        tag = getattr(bundle, name)
        _require(tag in allowed, rule, name, Tag(0).show(tag), " or ".join(map(Tag(0).show, allowed)))


def _require_count(bundle: Bundle, rule: str, name: str, expected: int) -> None:
    count = getattr(bundle, name).elements
    _require(count == expected, rule, name, f"{count} elements", expected)


def _require_reserved_zero(bundle: Bundle, rule: str) -> None:
    byte = (bundle.reserved.bit_length() - 1) // 8
    _require(not bundle.reserved, rule, "reserved", f"not 0 in byte {byte:#x}", 0)


def _check_statistics(bundle: S4D2) -> None:
    _require_reserved_zero(bundle, "s4d2_bn_reserved_zero")
    count, halves = bundle.src.elements, {"even_count": bundle.even_count, "odd_count": bundle.odd_count}
    if isinstance(bundle, Aggregate):
        _require(count % 3 == 0, "has_bnstats_agg_src_element_cnt", "src", f"{count} elements", "a multiple of 3")
        _require_count(bundle, "has_bnstats_agg_dst_element_cnt", "dst", 2)
        for name, value in halves.items():
            _require(value == 0, "s4d2_bn_zero_counts", name, value, 0)
        _require_dtypes(bundle, "s4d2_bn_agg_in_type", FLOAT_TAGS, "in_dtype")
        _require_dtypes(bundle, "s4d2_bn_agg_out_type", FLOAT_TAGS, "out_dtype")
        return
    _require(count <= 512, "has_bnstats2_src_element_cnt", "src", f"{count} elements", "at most 512")
    _require_count(bundle, "has_bnstats2_dst_element_cnt", "dst", 6)
    for name, value in halves.items():
        _require(math.isfinite(value), f"has_bns_finite_{name}", name, value, "a finite number")
    _require_dtypes(bundle, "s4d2_bn_stats_out_type", FLOAT_TAGS, "out_dtype")
    for name, value in (
        {"channels": bundle.channels, "src": count}.items() if isinstance(bundle, TransposeStats) else ()
    ):
        _require(value % 32 == 0, "is_valid_transpose_batchnorm_stats2", name, value, "a multiple of 32")


def _check_gradients(bundle: S3S3D1, arch: int) -> None:
    prefix = _prefix(bundle)
    _require_dtypes(bundle, f"{prefix}_valid_input_type", _GRADIENT_INPUTS, "x_dtype", "dy_dtype")
    _require_dtypes(bundle, f"{prefix}_valid_output_type", FLOAT_TAGS, "out_dtype")
    _require_count(bundle, f"{prefix}_src_element_cnt_check", "dy", bundle.x.elements)
    _require_count(bundle, f"{prefix}_dst_element_cnt_check", "dst", 3)
    if isinstance(bundle, GradAccumulate):
        _require(arch < 50, "bn_grad_arch_gate", "opcode", "0x63", f"0x94 at level {arch}")
        _require_dtypes(bundle, "bnga_valid_immediate_type", (Dtype.invalid, *_GRADIENT_INPUTS), "imm_dtype")
        return
    _require_dtypes(bundle, "bnga2_valid_input_type", _GRADIENT_INPUTS, "imm_dtype")
    for name in ("mean_selector", "inv_std_selector"):
        _require(getattr(bundle, name) in (1, 2), "bnga2_imm_check", name, getattr(bundle, name), "1 or 2")


def _check_load(bundle: S2) -> None:
    _require(math.isfinite(bundle.n), "finite_n", "n", bundle.n, "a finite number")
    if isinstance(bundle, ParamLoad):
        _require_reserved_zero(bundle, "s2_bn_reserved_zero")
        _require_count(bundle, "has_bn_param_load_src_element_cnt", "src", 3)
        _require_dtypes(bundle, "s2_bn_dtype", FLOAT_TAGS, "src_dtype")
    else:
        _require_reserved_zero(bundle, "s2_bnpl2_reserved_zero")
        _require_count(bundle, "has_bnpl2_src_element_cnt", "src", 2)
        _require_dtypes(bundle, "has_valid_s2_bnpl2_dtype", FLOAT_TAGS, "src_dtype", "imm_dtype")
    for name, *_, rule in operands(bundle).values():
        selector = getattr(bundle, f"{name}_selector", 0)
        _require(selector <= BY_REGISTER, str(rule), f"{name}_selector", selector, "0, 1 or 2")


def _check_partitions(x: Operand, dy: Operand, arch: int) -> None:
    ours, theirs = (locate(operand.walk.address, arch) for operand in (x, dy))
    if ours and theirs and ours.memory == theirs.memory:
        _require(ours.memory.name == "sbuf", "tt_valid_partitions", "dy", "in PSUM with x", "one of the two in SBUF")
        same = ours.partition // 32 == theirs.partition // 32
        _require(same, "tt_valid_partitions", "dy", f"in partition {theirs.partition}", "x's group of 32")


def check_rules(bundle: Any, arch: int) -> None:
    """Raises a `BundleError` for the first rule that a bundle breaks. Its values must already fit their fields."""
    _require(bundle.inst_word_len == 0x10, "has_valid_neuron_header", "inst_word_len", bundle.inst_word_len, 0x10)
    rule = "s3s3d1_bn_channels" if isinstance(bundle, S3S3D1) else "check_active_channels"
    _require(1 <= bundle.channels <= PARTITIONS, rule, "channels", bundle.channels, f"1 to {PARTITIONS}")
    found = operands(bundle)
    for name, (_, _, nums), field, tag, _, pointer in found.values():
        banned = (Dtype.invalid, Dtype.uint64, Dtype.int64, *[Dtype.fp32r] * (name != "dst"))
        _require(
            bool(pointer) or (tag < len(Dtype) and tag not in banned),
            "is_valid_dtype",
            field,
            Tag(0).show(tag),
            "a tensor's dtype",
        )
        _require(0 not in nums, f"tensor{len(nums)}d_valid", name, f"a walk of {list(nums)}", "no num of 0")
    if isinstance(bundle, S4D2):
        _check_statistics(bundle)
    elif isinstance(bundle, S3S3D1):
        _check_gradients(bundle, arch)
    elif isinstance(bundle, BackProp):
        _require(bundle.alu_op == 0, "s3s3d3_tt_is_zero_op", "alu_op", bundle.alu_op, 0)
        _require_count(bundle, "s3s3d3_tt_src_element_cnt_check", "dy", bundle.x.elements)
        _require_count(bundle, "s3s3d3_tt_dst_element_cnt_check", "dst", bundle.x.elements)
    else:
        _check_load(bundle)
    for operand in found.values():
        _check_operand(operand, bundle.channels, arch)
    if "dy" in found:
        _check_partitions(found["x"], found["dy"], arch)


def validate(bundle: Bundle | bytes, arch: int = 30) -> None:
    """Raises a `BundleError` if a bundle, or its 64 bytes, breaks a rule at this level of the architecture."""
    with error_prefix("validate"):
        memories(arch)
        if not isinstance(bundle, Bundle | bytes | bytearray | memoryview):
            raise FuelTypeError(f"bundle is a {type(bundle).__name__}, expected a Bundle or its bytes")
    check_rules(decode(bundle.encode() if isinstance(bundle, Bundle) else bundle), arch)
