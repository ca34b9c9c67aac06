"""What lifted instructions compute, seen by letting LLVM fold them. Expected values follow the PTX manual."""

import random

import pytest

from kfuse.frontends import semantics
from kfuse.frontends.ptx import lift_kernel, parse_ptx
from kfuse.ir import llvm
from kfuse.ir.builder import Builder
from kfuse.ir.model import Function, Module, Parameter
from kfuse.ir.types import F32, I32, I64, I128, Vector
from kfuse.ir.values import Integer, integer

NAN, ONE, TWO, TINY = "0f7FC00000", "0f3F800000", "0f40000000", "0f00000001"
MINUS_ONE = 0xFFFF_FFFF


def lift(code):
    """`h`, `r` and `d` are the results, of 16, 32 and 64 bits."""
    return lift_kernel(
        parse_ptx(f""".version 8.0 .entry k(.param .u64 out) {{
            .reg .b16 h, g; .reg .b32 r, a, b; .reg .b64 d, o; .reg .pred p, q;
            ld.param.u64 o, [out]; mov.b16 h, 0; mov.b32 r, 0; mov.b64 d, 0;
            {code};
            st.volatile.b16 [o], h; st.volatile.b32 [o], r; st.volatile.b64 [o], d;
        }}"""),
        "k",
    )


def fold(code):
    module = llvm.run_passes(lift(code), "sroa", "sccp", "simplify_cfg", "instruction_combine")
    results = [store.operands[0] for store in module.entry.instructions() if store.opcode == "store"]
    assert all(isinstance(result, Integer) for result in results), results
    return max(result.value % (1 << result.type.bits) for result in results)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("add.s32 r, 0x7FFFFFFF, 1", 0x8000_0000),
        ("add.sat.s32 r, 0x7FFFFFFF, 1", 0x7FFF_FFFF),
        ("sub.sat.s32 r, 0x80000000, 1", 0x8000_0000),
        ("add.u16x2 r, 0x0001FFFF, 0x00010001", 0x0002_0000),
        ("mul.hi.s32 r, -1, 2", MINUS_ONE),
        ("mul.hi.u32 r, -1, 2", 1),
        ("mul.hi.u64 d, -1, 16", 15),
        ("mul.wide.s16 r, -2, 3", 2**32 - 6),
        ("mad.wide.u32 d, -1, 2, 0x100000000", 0x2_FFFF_FFFE),
        ("mad.hi.sat.s32 r, 0x7FFFFFFF, 0x7FFFFFFF, 0x7FFFFFFF", 0x7FFF_FFFF),
        ("mul24.lo.s32 r, 0x12FFFFFF, 5", 2**32 - 5),
        ("mad24.hi.u32 r, 0xFFFFFF, 0x10000, 1", 0x100_0000),
        ("sad.s32 r, -3, 4, 10", 17),
        ("sad.u32 r, 4, -3, 0", 2**32 - 7),
        ("dp4a.s32.u32 r, 0xFF010203, 0xFF010101, 1000", 1000 - 255 + 6),
        ("dp2a.hi.u32.s32 r, 0x00020003, 0xFF040000, 0", 10),
        ("div.s32 r, -7, 2", 2**32 - 3),
        ("rem.s32 r, -7, 2", MINUS_ONE),
        ("div.s32 r, 0x80000000, -1", 0x8000_0000),
        ("div.s32 r, 5, -1", 2**32 - 5),
        ("rem.s64 d, 0x8000000000000000, -1", 0),
        ("mov.b32 a, 0; div.u32 r, 5, a", MINUS_ONE),
        ("abs.s32 r, 0x80000000", 0x8000_0000),
        ("min.u32 r, -1, 2", 2),
        ("min.relu.s32 r, -1, 2", 0),
        ("max.s16x2 r, 0xFFFF0005, 0x00010002", 0x0001_0005),
        ("vabsdiff4.u32.u32.u32 r, 0xFF000105, 0x00FF0302, 0", 0xFFFF_0203),
        ("vabsdiff2.u32.s32.u32.add r, 0xFFFF0001, 0x00010004, 10", 15),
        ("vadd4.s32.s32.s32.sat r, 0x7F800101, 0x01FF01FF, 0", 0x7F80_0200),
        ("add.cc.u32 a, -1, 1; addc.cc.u32 a, -1, 0; addc.u32 r, 5, 0", 6),
        ("add.cc.u32 a, -1, 1; addc.u32 a, 0, 0; addc.u32 r, 0, 0", 1),
        ("sub.cc.u64 o, 0, 1; subc.cc.u64 o, 0, 0; subc.u64 d, 5, 1", 3),
        ("sub.cc.u32 a, 1, 1; subc.u32 r, 5, 1", 4),
        ("mad.lo.cc.u32 a, -1, -1, -1; madc.hi.u32 r, -1, -1, 0", MINUS_ONE),
    ],
)
def test_integer_arithmetic(code, expected):
    assert fold(code) == expected


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("shl.b32 r, 1, 32", 0),
        ("shl.b16 h, 1, 0x10000", 0),
        ("shr.u64 d, -1, 63", 1),
        ("shr.s32 r, -8, -1", MINUS_ONE),
        ("shr.s16 h, 0x4000, 0x10001", 0),
        ("shf.l.wrap.b32 r, 0xAB000000, 0x12, 40", 0x12AB),
        ("shf.l.clamp.b32 r, 1, 2, 40", 1),
        ("shf.r.clamp.b32 r, 1, 2, 32", 2),
        ("shf.r.wrap.b32 r, 0x100, 0xAB, 8", 0xAB00_0001),
        ("cnot.b32 r, 0", 1),
        ("popc.b64 r, -1", 64),
        ("clz.b32 r, 0", 32),
        ("brev.b32 r, 3", 0xC000_0000),
        ("bfind.u32 r, 0", MINUS_ONE),
        ("bfind.s64 r, -5", 2),
        ("bfind.shiftamt.u32 r, 4", 29),
        ("bfind.shiftamt.s32 r, -1", MINUS_ONE),
        ("bfe.u32 r, 0xABCD, 0x104, 8", 0xBC),
        ("bfe.s32 r, 0xABCD, 4, 8", 0xFFFF_FFBC),
        ("bfe.s32 r, -1, 4, 0", 0),
        ("bfe.s32 r, 0x80000000, 28, 40", 0xFFFF_FFF8),
        ("bfe.s64 d, -2, 200, 1", 2**64 - 1),
        ("bfe.u32 r, -1, 32, 8", 0),
        ("bfi.b32 r, 0xFAB, 0x11111111, 8, 8", 0x1111_AB11),
        ("bfi.b32 r, -1, 1, 28, 32", 0xF000_0001),
        ("bfi.b64 d, -1, 1, 64, 8", 1),
        ("szext.wrap.s32 r, 0x80, 40", 0xFFFF_FF80),
        ("szext.clamp.u32 r, -1, 40", MINUS_ONE),
        ("bmsk.wrap.b32 r, 33, 2", 6),
        ("bmsk.clamp.b32 r, 30, 40", 0xC000_0000),
        ("prmt.b32 r, 0x33221100, 0xF7665544, 0xF941", 0xFF00_4411),
        ("prmt.b32.f4e r, 0x33221100, 0x77665544, 5", 0x4433_2211),
        ("prmt.b32.b4e r, 0x33221100, 0x77665544, 0", 0x5566_7700),
        ("prmt.b32.ecr r, 0x33221100, 0x77665544, 2", 0x2222_1100),
        ("prmt.b32.rc16 r, 0x33221100, 0x77665544, 1", 0x3322_3322),
    ],
)
def test_bits(code, expected):
    assert fold(code) == expected


def test_lop3_gives_back_its_table_on_the_inputs_that_define_it():
    for table in (0, 0xFF, 0x80, 0x96, 0xCA, *random.Random(0).sample(range(256), 8)):
        assert fold(f"lop3.b32 r, 0xF0, 0xCC, 0xAA, {table}; and.b32 r, r, 0xFF") == table


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("fma.rn.f32 r, 0f3F800001, 0f3F7FFFFE, 0fBF800000", 0xA880_0000),
        ("rcp.rn.f64 d, 2.0", 0x3FE0_0000_0000_0000),
        (f"min.f32 r, {NAN}, {ONE}", 0x3F80_0000),
        ("min.f32 r, 0f00000000, 0f80000000", 0x8000_0000),
        (f"max.NaN.f32 r, {NAN}, {ONE}", 0x7FC0_0000),
        (f"copysign.f32 r, -1.0, {TWO}", 0xC000_0000),
        ("mov.b32 a, 0x40003C00; add.f16x2 r, a, a", 0x4400_4000),
        ("mov.b16 g, 0x4000; mul.bf16 h, g, g", 0x4080),
        ("mov.f32 r, 0f7FA00001", 0x7FA0_0001),
        ("mov.f32 r, 0.1", 0x3DCC_CCCD),
        ("mov.b64 d, {1, 2}", 0x2_0000_0001),
        ("mov.b32 {_, h}, 0xABCD1234", 0xABCD),
        ("cvt.s32.s8 r, 0x180", 0xFFFF_FF80),
        ("cvt.u64.s16 d, -1", 2**64 - 1),
        ("cvt.s64.u32 d, -1", MINUS_ONE),
        ("cvt.s8.u32 r, 0x1FF", MINUS_ONE),
        ("cvt.u8.s32 r, -1", 0xFF),
        ("cvt.sat.u8.s32 r, -1", 0),
        ("cvt.sat.u8.s32 r, 300", 255),
        ("cvt.sat.s8.s32 r, -300", 0xFFFF_FF80),
        ("cvt.sat.s32.u32 r, -1", 0x7FFF_FFFF),
        ("cvt.sat.u64.s32 d, -1", 0),
        ("cvt.rn.f32.u32 r, -1", 0x4F80_0000),
        ("cvt.rni.f32.f32 r, 2.5", 0x4000_0000),
        ("cvt.rmi.f32.f32 r, -0.5", 0xBF80_0000),
        (f"cvt.rn.f16x2.f32 r, {TWO}, {ONE}", 0x4000_3C00),
        ("mov.b16 g, 0x3F80; cvt.f32.bf16 r, g", 0x3F80_0000),
        ("set.lt.u32.s32 r, -1, 0", MINUS_ONE),
        ("set.lo.f32.u32 r, 0, -1", 0x3F80_0000),
        ("mov.b32 a, 0x40003C00; mov.b32 b, 0x3C003C00; set.gt.u32.f16x2 r, a, b", 0xFFFF_0000),
        ("mov.b32 a, 0x40003C00; mov.b32 b, 0x3C003C00; set.eq.f16x2.f16x2 r, a, b", 0x3C00),
        ("slct.u32.f32 r, 1, 2, 0f80000000", 1),
        (f"slct.u32.f32 r, 1, 2, {NAN}", 2),
        ("slct.ftz.u32.f32 r, 1, 2, 0f80000001", 1),
    ],
)
def test_floats_and_conversions(code, expected):
    assert fold(code) == expected


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("setp.lt.s32 p, -1, 0", True),
        ("setp.lt.u32 p, -1, 0", False),
        (f"setp.ne.f32 p, {NAN}, {ONE}", False),
        (f"setp.neu.f32 p, {NAN}, {ONE}", True),
        (f"setp.num.f32 p, {NAN}, {ONE}", False),
        (f"setp.gt.f32 p, {TINY}, 0f00000000", True),
        (f"setp.gt.ftz.f32 p, {TINY}, 0f00000000", False),
        (f"setp.lt.ftz.f32 p, {TINY}, 0f00800000", True),
        ("mov.pred q, 0; setp.eq.or.s32 p, 1, 2, !q", True),
        ("mov.pred p, 1; setp.eq.and.s32 q|p, 1, 2, p", True),
        ("mov.b32 a, 0x40003C00; mov.b32 b, 0x3C003C00; setp.gt.f16x2 q|p, a, b", True),
        ("testp.normal.f32 p, 0f00000000", True),
        (f"testp.subnormal.f32 p, {TINY}", True),
        (f"testp.finite.f32 p, {NAN}", False),
    ],
)
def test_predicates(code, expected):
    assert fold(f"{code}; selp.u32 r, 1, 0, p") == expected


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("mov.pred p, 0; @p mov.b32 r, 1; @!p add.s32 r, r, 2", 2),
        ("mov.b32 r, 1; { add.s32 r, r, 1; .reg .b32 r; mov.b32 r, 7; }", 2),
        ("{ bra end; mov.b32 r, 8; end: add.s32 r, r, 1; } bra end; mov.b32 r, 9; end: add.s32 r, r, 2", 3),
        ("t: .branchtargets L<3>; brx.idx 1, t; L0: add.s32 r, r, 1; L1: add.s32 r, r, 2; L2: add.s32 r, r, 4", 6),
        (".local .align 4 .b8 m[4]; st.local.u32 [m], 0x8000; ld.local.s8 r, [m+1]", 0xFFFF_FF80),
        (".local .v2 .u16 m; .reg .v2 .u16 v; st.local.u32 [m], 0x20001; ld.local.v2.u16 v, [m]; mov.b16 h, v.y", 2),
    ],
)
def test_control_scopes_and_memory(code, expected):
    assert fold(code) == expected


def only_assembly(code):
    (call,) = (instruction for instruction in llvm.run_passes(lift(code)).entry.instructions() if instruction.assembly)
    return call.assembly


@pytest.mark.parametrize(
    ("code", "template", "constraints"),
    [
        ("ex2.approx.ftz.f32 r, a", "ex2.approx.ftz.f32 $0, $1;", "=f,f"),
        ("fma.rm.f64 d, d, 1.0, d", "fma.rm.f64 $0, $1, $2, $3;", "=d,d,d,d"),
        ("mul.ftz.f32 r, a, b", "mul.rn.ftz.f32 $0, $1, $2;", "=f,f,f"),
        ("fma.rn.relu.f16x2 r, a, b, a", "fma.rn.relu.f16x2 $0, $1, $2, $3;", "=r,r,r,r"),
        ("cvt.rzi.s8.f32 r, a", "cvt.rzi.s8.f32 $0, $1;", "=h,f"),
        ("cvt.rn.satfinite.e4m3x2.f32 h, a, b", "cvt.rn.satfinite.e4m3x2.f32 $0, $1, $2;", "=h,f,f"),
        ("cvt.rzi.u8.bf16 h, g", "cvt.rzi.u8.f32 $0, $1;", "=h,f"),
        ("vadd4.u32.u32.u32 r.b0, a, b, r", "vadd4.u32.u32.u32 $0.b0, $1, $2, $3;", "=r,r,r,r"),
        ("add.novel.s32 r, a, 4", "add.novel.s32 $0, $1, 4;", "=r,r"),
        ("vadd.s32.u32.s32 r, a.b1, b.h0", "vadd.s32.u32.s32 $0, $1.b1, $2.h0;", "=r,r,r"),
    ],
)
def test_arithmetic_without_an_equivalent_is_pure_assembly(code, template, constraints):
    assembly = only_assembly(code)
    assert (assembly.template, assembly.constraints, assembly.side_effects) == (template, constraints, False)


@pytest.mark.parametrize(
    ("code", "template", "constraints"),
    [
        ("ld.global.novel.u32 r, [o+4]", "ld.global.novel.u32 $0, [$1];", "=r,l,0,~{memory}"),
        ("elect.sync r|p, -1", "elect.sync $0|$1, -1;", "=r,=b,0,1,~{memory}"),
        ("cp.async.wait_all", "cp.async.wait_all;", "~{memory}"),
    ],
)
def test_anything_else_clobbers_memory(code, template, constraints):
    assembly = only_assembly(code)
    assert (assembly.template, assembly.constraints, assembly.side_effects) == (template, constraints, True)


def built(of, build):
    function = Function("f", parameters=[Parameter(of, "x")])
    builder = Builder(function)
    result = build(builder, function.parameters[0].value)
    function.return_type = result.type
    builder.ret(result)
    return list(llvm.run_passes(Module({"f": function})).functions["f"].instructions())[:-1]


@pytest.mark.parametrize("of", [I32, I64, Vector(4, I32)], ids=str)
def test_constant_amounts_and_divisors_need_no_guard(of):
    (shifted,) = built(of, lambda builder, x: semantics.shift(builder, "ashr", x, integer(of, 3)))
    (divided,) = built(of, lambda builder, x: semantics.divide(builder, "sdiv", x, integer(of, 3)))
    assert (shifted.opcode, divided.opcode) == ("ashr", "sdiv")


def test_guards_work_on_vectors():
    of = Vector(2, I32)
    assert built(of, lambda builder, x: semantics.shift(builder, "shl", x, x))[-1].opcode == "select"
    assert built(of, lambda builder, x: semantics.divide(builder, "srem", x, x))[-1].opcode == "select"


def test_float_to_int_is_one_conversion_a_lane():
    code = built(Vector(2, F32), lambda builder, x: semantics.float_to_int(builder, x, Vector(2, I64), signed=False))
    assert [call.assembly.template for call in code if call.assembly] == ["cvt.rzi.u64.f32 $0, $1;"] * 2
    (call,) = built(F32, lambda builder, x: semantics.float_to_int(builder, x, I128, signed=True))
    assert call.callee_name == "llvm.fptosi.sat.i128.f32"
