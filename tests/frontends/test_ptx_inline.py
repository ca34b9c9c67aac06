"""Inline PTX in LLVM IR."""

import pytest

from kfuse.errors import CompileError
from kfuse.frontends.ptx import lift_assembly
from kfuse.ir import llvm
from kfuse.ir.builder import Builder
from kfuse.ir.printer import print_function


def lift_first_block(function):
    builder, results = Builder(function), {}
    builder.block = function.blocks[0]
    instructions, builder.block.instructions = builder.block.instructions, []
    for instruction in instructions:
        instruction.map_uses(lambda value: results.get(value, value))
        if not instruction.assembly:
            builder.emit(instruction)
        elif (value := lift_assembly(builder, instruction)) is not None:
            results[instruction.result] = value
    function.map_uses(lambda value: results.get(value, value))


def lifted(body):
    module = llvm.read(f"define i32 @f(ptr %p) {{\nentry:\n{body}\n}}")
    lift_first_block(module.functions["f"])
    return llvm.run_passes(module, "sroa", "sccp", "simplify_cfg", "instruction_combine").functions["f"]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ('asm "mad.lo.s32 $0, $1, ${2}, ${3:r};", "=r,r,n,r"(i32 3, i32 4, i32 5)', 17),
        ('asm "add.s32 $0, $0, $2;", "=r,0,r"(i32 3, i32 4)', 7),
        ('asm "{ .reg .pred %p; setp.lt.f32 %p, $1, 1.0; selp.s32 $0, 1, 2, %p; }", "=r,f"(float 0.5)', 1),
        ('asm ".reg .u32 t; mul.lo.u32 t, $1, $1; mul.lo.u32 $0, t, $1;", "=r,r"(i32 3)', 27),
        ('asm "mov.b32 $0, {$1, $2};", "=r,h,h"(half 1.0, i8 1)', 0x0001_3C00),
        ('asm "mov.u32 $0, 1; bra $$L${:uid}; mov.u32 $0, 2; $$L${:uid}:", "=&r"()', 1),
    ],
)
def test_results(call, expected):
    function = lifted(f"%r = call i32 {call}\nbr label %end\nend:\n%s = phi i32 [%r, %entry]\nret i32 %s")
    assert function.blocks[-1].terminator.operands[0].value == expected


def test_several_results_and_a_carry_between_statements():
    function = lifted("""
        %low = call i32 asm sideeffect "add.cc.u32 $0, $1, 1;", "=r,r"(i32 -1)
        %both = call {i32, i32} asm sideeffect "addc.u32 $1, $2, 40; mov.u32 $0, 0;", "=r,=r,r"(i32 %low)
        %high = extractvalue {i32, i32} %both, 1
        ret i32 %high""")
    assert function.blocks[-1].terminator.operands[0].value == 41


def test_memory_accesses_become_plain():
    function = lifted('call void asm sideeffect "st.global.cs.u32 [$0+8], 5;", "l,~{memory}"(ptr %p)\nret i32 0')
    (store,) = (instruction for instruction in function.instructions() if instruction.opcode == "store")
    assert (store.operands[0].value, store.address.type.space, store.align) == (5, 1, 4)


@pytest.mark.parametrize(
    ("template", "constraints", "message"),
    [
        ("{ .reg .pred p; @p bra a; a: mov.u32 $0, $1; nonsense; }", "=r,r", "nonsense is not supported"),
        ("mov.u32 $0, $1", "=r,r", "expected ';'"),
        ("mov.u32 $0, $2;", "=r,r", "no operand 2"),
        ("mov.u32 $0, $1;", "=r,x", "constraint 'x'"),
        ("ret;", "=r,r", "cannot return"),
        (".reg .pred later; setp.eq.u32 later, $1, 0;", "=r,r", "other inline assembly"),
    ],
)
def test_a_refusal_leaves_the_function_as_it_was(template, constraints, message):
    text = f'define i32 @f(i32 %x) {{\n%r = call i32 asm "{template}", "{constraints}"(i32 %x)\nret i32 %r\n}}'
    function = llvm.read(text).functions["f"]
    call, _ = function.blocks[0].instructions
    function.blocks[0].instructions = []
    builder, before = Builder(function), print_function(function)
    with pytest.raises(CompileError, match=message):
        lift_assembly(builder, call)
    assert print_function(function) == before
    assert builder.block is function.blocks[0]
