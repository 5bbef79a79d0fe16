import dataclasses
import pickle
import re

import numpy as np
import pytest

from fuelcpu import FuelError, pool
from fuelcpu.pool import BundleError, Coefficient, Dtype, Tensor
from tests.harness import ROOT
from tests.pool.samples import PARTITION, PSUM, VALID, walk

NAN, INF = float("nan"), float("inf")


def at(offset, memory="sbuf"):
    return pool.address(memory, 32, offset)


def test_the_worked_bundles():
    emitter = pool.Emitter()
    emitter.stats(Tensor(0x4000, "bf16", [1, 5]), Tensor(0x5000, "fp32", [6]), 128)
    x, dy = Tensor(at(0x4000), "bf16", [49, 4], [1, 64]), Tensor(at(0x800, "psum"), "fp32", [196])
    emitter.gradients(x, dy, Coefficient(at(0x5100)), Coefficient(register=7), Tensor(at(0x5200), "f32", [3]), 32, 0x94)
    emitter.backprop2(
        x, dy, x, Tensor(at(0x5200), "f32", [2]), Coefficient(at(0x5300)), Coefficient(at(0x5100)), 196, 32
    )
    first, second, load, _ = pool.decode_program(emitter.program)
    load = dataclasses.replace(load, wait_mode=5, wait_idx=3, update_mode=19, update_idx=4, sem_value=1)
    assert first.encode() + second.encode() + load.encode() == bytes.fromhex("""
        61100000 00000000 00000000 00400000 01000100 01000100 05000100 01000100
        060a8000 00000000 00004040 00000040 00500000 01000100 06000100 00000000
        94100000 00000000 00000000 00518000 00408000 01004000 01003100 04000100
        00081002 01000100 0100c400 01000100 00528000 01000300 07000000 a6aa2120
        8e100000 05031304 01000000 00528000 01000100 02000100 00000000 00004443
        0a0a2000 00000000 00538000 00518000 01010000 00000000 00000000 00000000
    """)


@pytest.mark.parametrize("opcode", VALID)
def test_any_bytes_survive_decoding_and_the_text_form(opcode):
    rng = np.random.default_rng(opcode)
    for _ in range(200):
        raw = bytes(
            [opcode, *np.where(rng.random(63) < 0.5, rng.integers(0, 256, 63), rng.choice([0, 0x7F, 0x80, 0xFF], 63))]
        )
        bundle = pool.decode(raw)
        assert bundle.encode() == pool.assemble(pool.disassemble(raw).upper()) == raw
        assert pickle.loads(pickle.dumps(bundle)) == bundle
    assert pool.assemble(pool.disassemble(bytes(70))) == bytes(70)


BROKEN = [
    ("has_valid_neuron_header", 0x61, {"inst_word_len": 15}),
    ("check_active_channels", 0x65, {"channels": 0}),
    ("s3s3d1_bn_channels", 0x94, {"channels": 129}),
    *(("is_valid_dtype", 0x65, {name: tag}) for name, tag in [("x_dtype", 11), ("dy_dtype", 12), ("out_dtype", 16)]),
    *(("addr_mode_supported", 0x61, {"src": walk(mark << 24, 64, 4)}) for mark in (0x20, 0x40, 0x60, 0xA0, 0xC0, 0xE0)),
    ("tensor1d_valid", 0x63, {"dst": walk(0, 0, 1)}),
    ("tensor2d_valid", 0x64, {"src": walk(0, 0, 2)}),
    ("tensor3d_valid", 0x63, {"x": walk(0, 0, 3), "dy": walk(0, 0, 3)}),
    ("tensor4d_valid", 0x61, {"src": walk(0, 0, 4)}),
    *(("tensor_start_addr_valid", 0x61, {"src": walk(word, 64, 4)}) for word in (2, 0x2400000, 0x80000040)),
    ("tensor_start_addr_valid", 0x61, {"dst": walk(PSUM, 6, 2), "out_dtype": Dtype.bf16}),
    ("start_addr_active_channels", 0x61, {"src": walk(32 * PARTITION, 64, 4), "channels": 33}),
    ("start_addr_active_channels", 0x61, {"src": walk(224 << 10, 64, 4)}),
    ("tpb_addr_active_channels", 0x63, {"mean": PARTITION}),
    ("walk_in_bounds", 0x61, {"src": walk(248, 64, 4, step=-1)}),
    ("walk_in_bounds", 0x61, {"src": walk(PSUM + (16 << 10) - 252, 64, 4)}),
    ("tt_valid_partitions", 0x65, {"dy": walk(32 * PARTITION, 64, 3)}),
    ("tt_valid_partitions", 0x94, {"dy": walk(PSUM, 64, 3), "x": walk(PSUM, 64, 3)}),
    ("s4d2_bn_reserved_zero", 0x62, {"reserved": 1 << 8 * 0x3F}),
    ("s2_bn_reserved_zero", 0x64, {"reserved": 1 << 8 * 0x21}),
    ("s2_bnpl2_reserved_zero", 0x8E, {"reserved": 1 << 8 * 0x18}),
    ("has_bnstats2_src_element_cnt", 0x61, {"src": walk(0, 513, 4)}),
    ("has_bnstats2_dst_element_cnt", 0x82, {"dst": walk(0, 5, 2)}),
    ("has_bns_finite_even_count", 0x61, {"even_count": INF}),
    ("has_bns_finite_odd_count", 0x61, {"odd_count": NAN}),
    ("s4d2_bn_stats_out_type", 0x61, {"out_dtype": Dtype.int32}),
    *(("is_valid_transpose_batchnorm_stats2", 0x82, change) for change in ({"channels": 31}, {"src": walk(0, 33, 4)})),
    ("has_bnstats_agg_src_element_cnt", 0x62, {"src": walk(0, 4, 4)}),
    ("has_bnstats_agg_dst_element_cnt", 0x62, {"dst": walk(0, 3, 2)}),
    ("s4d2_bn_zero_counts", 0x62, {"odd_count": 1}),
    ("s4d2_bn_agg_in_type", 0x62, {"in_dtype": Dtype.int32}),
    ("s4d2_bn_agg_out_type", 0x62, {"out_dtype": Dtype.fp32r}),
    *(
        (f"{prefix}_{rule}", opcode, change)
        for prefix, opcode in [("bnga", 0x63), ("bnga2", 0x94)]
        for rule, change in [
            ("valid_input_type", {"dy_dtype": Dtype.int16}),
            ("valid_output_type", {"out_dtype": Dtype.int32}),
            ("src_element_cnt_check", {"dy": walk(0, 63, 3)}),
            ("dst_element_cnt_check", {"dst": walk(0, 2, 1)}),
            ("imm_check", {"inv_std": 2}),
        ]
    ),
    ("bnga_valid_immediate_type", 0x63, {"imm_dtype": Dtype.uint8}),
    ("bnga2_valid_input_type", 0x94, {"imm_dtype": 0}),
    ("bnga2_imm_check", 0x94, {"mean_selector": 0}),
    ("is_valid_imm_reg", 0x94, {"mean_selector": 2, "mean": 64}),
    ("has_bn_param_load_src_element_cnt", 0x64, {"src": walk(0, 2, 2)}),
    ("has_bnpl2_src_element_cnt", 0x8E, {"src": walk(0, 3, 2)}),
    ("s2_bn_dtype", 0x64, {"src_dtype": Dtype.int32}),
    ("has_valid_s2_bnpl2_dtype", 0x8E, {"imm_dtype": Dtype.int32}),
    *(("has_valid_bn_param_load_imm0", 0x64, change) for change in ({"mean_selector": 3}, {"mean": 2})),
    *(("has_valid_s2_bnpl2_imm_ptr", 0x8E, change) for change in ({"scale_selector": 3}, {"scale": 2})),
    ("finite_n", 0x8E, {"n": INF}),
    ("s3s3d3_tt_is_zero_op", 0x65, {"alu_op": 1}),
    ("s3s3d3_tt_src_element_cnt_check", 0x65, {"dy": walk(0, 63, 3)}),
    ("s3s3d3_tt_dst_element_cnt_check", 0x65, {"dst": walk(0, 63, 3)}),
]


@pytest.mark.parametrize(("rule", "opcode", "change"), BROKEN, ids=lambda part: part if isinstance(part, str) else "")
def test_each_rule_by_itself(rule, opcode, change):
    pool.validate(VALID[opcode])
    with pytest.raises(BundleError) as raised:
        pool.validate(dataclasses.replace(VALID[opcode], **change))
    assert (raised.value.rule, raised.value.field in change) == (rule, True)
    assert pickle.loads(pickle.dumps(raised.value)).rule == rule
    assert re.sub(r"bnga2|tensor\dd_valid", lambda m: {"bnga2": "bnga"}.get(m[0], "tensor1d_valid"), rule) in (
        ROOT / "docs/pool.md"
    ).read_text("utf-8")


@pytest.mark.parametrize(
    ("opcode", "change"),
    [
        (0x63, {"imm_dtype": 0}),
        (0x64, {"mean_selector": 0}),
        (0x65, {"dy": walk(pool.through_register(63), 64, 3), "x": walk(PSUM, 64, 3), "out_dtype": Dtype.fp32r}),
        (0x61, {"src": walk(PSUM + (16 << 10) - 256, 64, 4), "even_count": 7, "wait_mode": 255}),
    ],
)
def test_what_is_just_valid(opcode, change):
    assert pool.validate(dataclasses.replace(VALID[opcode], **change)) is None


@pytest.mark.parametrize(("arch", "opcode"), [(20, 0x63), (40, 0x63), (50, 0x94)])
@pytest.mark.parametrize("mode", pool.Mode)
def test_the_emitter_follows_the_arch_gate_in_each_mode(mode, arch, opcode):
    emitter, x, sums, mean = pool.Emitter(arch, mode), Tensor(0, "f32", [8]), Tensor(64, "f32", [3]), Coefficient(128)
    emitter.gradients(x, x, mean, mean, sums, 8)
    emitter.backprop(x, x, x, sums, mean, 8, 8)
    assert emitter.opcodes == {opcode, 0x64, 0x65}
    assert list(emitter.program[::64]) == [opcode, 0x64, 0x65] * (mode is pool.GENERATE_ISACODE)
    before = emitter.program
    for message, call in {
        "offset register": lambda: emitter.gradients(x, x, Coefficient(register=1, offset_register=2), mean, sums, 8),
        "different dtypes": lambda: emitter.gradients(x, x, mean, Coefficient(128, "bf16"), sums, 8),
        "dst_element_cnt_check": lambda: emitter.backprop(x, x, sums, sums, mean, 8, 8),
        "bn_grad_arch_gate|finite": lambda: (
            emitter.gradients(x, x, mean, mean, sums, 8, 0x63) or emitter.backprop(x, x, x, sums, mean, INF, 8)
        ),
    }.items():
        if mode is pool.COLLECT_OPCODES:
            call()
        else:
            with pytest.raises(FuelError, match=message):
                call()
    assert len(emitter.program) - len(before) == 64 * (arch < 50 and mode is pool.GENERATE_ISACODE)
