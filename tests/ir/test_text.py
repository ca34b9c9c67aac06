import dataclasses

import pytest

from kfuse.ir import llvm
from kfuse.ir.builder import Builder
from kfuse.ir.model import (
    BINARY,
    CASTS,
    KERNEL_CONVENTION,
    MEMORY,
    TERMINATORS,
    Function,
    Instruction,
    Module,
    Parameter,
    Variable,
)
from kfuse.ir.printer import print_module
from kfuse.ir.types import I8, I32, PTR, Array
from kfuse.ir.values import Literal, quote, unquote

INTEGER_OPERATIONS = sorted(opcode for opcode in BINARY if not opcode.startswith("f"))
EVERY_FORM = f"""
target triple = "nvptx64-nvidia-cuda"
@table = internal addrspace(4) constant [2 x {{ i8, float }}] [{{ i8, float }} {{ i8 -1, float 1.5 }},
                                                              {{ i8, float }} zeroinitializer], align 8
@inside = addrspace(1) externally_initialized global ptr addrspace(4) getelementptr (i8, ptr addrspace(4) @table, i64 4)
@dynamic = external addrspace(3) global [0 x i8], align 16

define internal i32 @helper(ptr byval(<{{ i8, i32 }}>) align 4 %packed) alwaysinline {{
entry:
  ret i32 7
}}

define ptx_kernel void @k(ptr noalias %p, i32 %i, float %f, <2 x half> %v) "nvvm.maxntid"="64" {{
entry:
  {" ".join(f"%{opcode} = {opcode} i32 %i, 3" for opcode in INTEGER_OPERATIONS)}
  {" ".join(f"%{opcode} = {opcode} nnan float %f, 0.5" for opcode in sorted(BINARY - set(INTEGER_OPERATIONS)))}
  %flagged = add nuw nsw i32 %i, -1
  %fneg = fneg <2 x half> %v
  %freeze = freeze i32 poison
  %trunc = trunc i32 %i to i8
  %zext = zext nneg i32 %i to i64
  %sext = sext i32 %i to i128
  %fptrunc = fptrunc float %f to bfloat
  %fpext = fpext <2 x half> %v to <2 x double>
  %fptoui = fptoui float %f to i16
  %fptosi = fptosi float %f to i32
  %uitofp = uitofp i32 %i to float
  %sitofp = sitofp i32 %i to double
  %ptrtoint = ptrtoint ptr %p to i64
  %ptrtoaddr = ptrtoaddr ptr %p to i64
  %inttoptr = inttoptr i64 %zext to ptr
  %bitcast = bitcast <2 x half> %v to i32
  %global = addrspacecast ptr %p to ptr addrspace(1)
  %less = icmp samesign ult i32 %i, 5
  %lanes = fcmp uno <2 x half> %v, <half 0xH3C00, half undef>
  %select = select i1 %less, ptr %p, ptr null
  %slots = alloca [3 x i16], i32 %i, align 8
  %slot = getelementptr inbounds [3 x i16], ptr %slots, i64 0, i32 %i
  %constant = load float, ptr addrspace(1) %global, align 4, !invariant.load !{{}}
  %polled = load atomic volatile i32, ptr %p syncscope("block") acquire, align 4
  store volatile i8 %trunc, ptr addrspacecast (ptr addrspace(3) @dynamic to ptr), align 1
  store atomic i32 %i, ptr %p release, align 4
  %old = atomicrmw fadd ptr %p, float %f syncscope("device") monotonic, align 4
  %pair = cmpxchg weak ptr %p, i32 0, i32 %i acq_rel monotonic, align 4
  fence syncscope("device") seq_cst
  %won = extractvalue {{ i32, i1 }} %pair, 1
  %nested = insertvalue {{ i8, [2 x i1] }} undef, i1 %won, 1, 0
  %lane = extractelement <2 x half> %v, i32 %i
  %changed = insertelement <2 x half> %v, half %lane, i32 0
  %wide = shufflevector <2 x half> %v, <2 x half> %changed, <3 x i32> <i32 3, i32 poison, i32 0>
  %called = call i32 @helper(ptr byval(<{{ i8, i32 }}>) align 4 %p)
  %indirect = call float %p(i32 1)
  %both = call {{ i32, i32 }} asm sideeffect "mov.b64 {{$0, $1}}, $2;\\0A", "=r,=r,l"(i64 %zext) convergent
  switch i32 %i, label %done [ i32 0, label %dead
                               i32 -1, label %loop ]
loop:
  %count = phi i32 [ 0, %entry ], [ %count, %loop ]
  br i1 %less, label %loop, label %last
last:
  br label %done
dead:
  unreachable
done:
  ret void
}}
"""


def as_llvm_prints(source):
    text = source if isinstance(source, str) else print_module(source)
    return sorted(llvm.reprint(text).splitlines())  # the order of definitions means nothing


def test_every_instruction_form_survives_reading_and_printing():
    module = llvm.read(EVERY_FORM)
    assert {each.opcode for each in module.entry.instructions()} >= BINARY | CASTS | MEMORY | TERMINATORS
    assert as_llvm_prints(module) == as_llvm_prints(EVERY_FORM)


def test_a_copy_has_every_field_and_shares_no_list():
    original = Instruction(*([field.name] for field in dataclasses.fields(Instruction)))
    copy = original.copy()
    assert dataclasses.astuple(copy) == dataclasses.astuple(original)
    assert copy.operands is not original.operands and copy.labels is not original.labels


def test_a_load_is_not_repeated_after_many_branches():
    step = "%c# = icmp eq i32 %n, # br i1 %c#, label %then#, label %next# then#: %y# = getelementptr i32, ptr %y, i64 #"
    step += " store i32 %first, ptr %y# br label %next# next#:"
    source = f"""define ptx_kernel void @k(ptr noalias %x, ptr noalias %y, i32 %n) {{
        %first = load i32, ptr %x {" ".join(step.replace("#", str(number)) for number in range(1, 60))}
        %again = load i32, ptr %x store i32 %again, ptr %y ret void }}"""
    assert llvm.emit_ptx(source, "sm_90", 88).count("ld.global") == 1


def test_results_have_the_types_that_llvm_gives_them():
    module = llvm.read(EVERY_FORM)
    results = [each.result for each in module.entry.blocks[0].instructions if each.name]
    builder = Builder(module.entry)
    builder.block.instructions.pop()
    for result in results:  # LLVM refuses a use under another type
        builder.select(module.entry.definitions()["less"].result, result, result)
    builder.ret()
    assert len(llvm.read(print_module(module)).entry.blocks[-1].instructions) == len(results) + 1


def test_numbered_values_get_names_that_clash_with_nothing():
    module = llvm.read("define i32 @f(i32, i32 %v0) {\n %2 = add i32 %0, %v0\n br label %3\n3:\n ret i32 %2\n}")
    function = llvm.read(print_module(module)).functions["f"]
    assert len({parameter.name for parameter in function.parameters}) == 2
    assert function.blocks[0].instructions[0].operands == [parameter.value for parameter in function.parameters]


@pytest.mark.parametrize(
    "name", ['a"b', "a\\22", "}\ndefine void @evil() {", "; x", "naïve λ", "7", "%a, !dbg #0", "a = type b"]
)
def test_hostile_names_stay_text(name):
    function = Function(name, parameters=[Parameter(PTR, name + "p")], convention=KERNEL_CONVENTION)
    text = Variable(name + "v", Array(len(name.encode()), I8))
    text.initializer = Literal(text.type, "c" + quote(name))
    builder = Builder(function)
    with builder.when(builder.compare("eq", builder.load(I32, text.symbol), 0), name):
        builder.store(builder.alloca(I32, hint=name + "s"), function.parameters[0].value)
    builder.ret()

    module = llvm.read(print_module(Module({name: function}, {text.name: text})))
    assert (list(module.functions), module.entry.parameters[0].name) == ([name], name + "p")
    assert name + "s" in module.entry.definitions()
    assert name in [block.label for block in module.entry.blocks]
    assert unquote(module.variables[text.name].initializer.text).decode() == name
