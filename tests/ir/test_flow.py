import itertools

from kfuse.ir import edit, llvm
from kfuse.ir.builder import Builder
from kfuse.ir.cfg import ControlFlow
from kfuse.ir.model import KERNEL_CONVENTION, Function, Module, Parameter
from kfuse.ir.printer import print_module
from kfuse.ir.types import PTR

NESTED = {
    "entry": "outer",
    "outer": "inner",
    "inner": "side latch",
    "side": "latch",
    "latch": "inner tail",
    "tail": "outer exit",
    "orphan": "inner",
    "exit": "",
}


def kernel(body):
    return llvm.read(f"define ptx_kernel void @k(ptr %p, i1 %c) {{\n{body}\n}}").entry


def flow_of(successors):
    endings = ("ret void", "br label %{}", "br i1 %c, label %{}, label %{}")
    blocks = (f"{label}: {endings[len(to.split())].format(*to.split())}" for label, to in successors.items())
    return ControlFlow(kernel("\n".join(blocks)))


def verified(function):
    return llvm.read(print_module(Module({function.name: function}))).entry


def test_nested_loops():
    flow = flow_of(NESTED)
    outer, inner = flow.nest("side")
    assert (outer.header, outer.latches, outer.blocks - inner.blocks) == ("outer", ["tail"], {"outer", "tail"})
    assert (inner.header, inner.depth, inner.blocks) == ("inner", 2, {"inner", "side", "latch"})
    assert flow.is_reducible
    assert flow.loop_of("exit") is None
    assert flow.dominators("latch") == ["inner", "outer", "entry"]
    assert "orphan" not in flow.order


def test_a_loop_with_two_entries_is_irreducible():
    assert not flow_of({"entry": "a b", "a": "b", "b": "a exit", "exit": ""}).is_reducible


def test_always_reaches_looks_at_one_iteration():
    flow = flow_of(NESTED)
    assert flow.always_reaches("inner", {"latch"}, ())
    assert flow.always_reaches("entry", {"tail"}, ())
    assert not flow.always_reaches("inner", {"side"}, ())
    assert flow.always_reaches("inner", {"side"}, fatal={"latch"})


def test_asking_of_many_blocks_gives_the_answers_for_each_alone():
    flow = flow_of(NESTED | {"exit": "left right", "left": "end", "right": "end", "end": ""})
    for targets in itertools.combinations(flow.order, 2):
        for starts in (flow.order, flow.order[::-1]):
            for fatal in ((), {"right"}):
                alone = [start for start in starts if flow.always_reaches(start, targets, fatal)]
                assert flow.always_reaching(starts, targets, fatal) == alone


def test_dead_code_goes_even_in_a_cycle():
    function = kernel("""
        entry:
          %unused = load i32, ptr %p
          %watched = load volatile i32, ptr %p
          %stored = zext i1 %c to i32
          br label %loop
        loop:
          %count = phi i32 [ %unused, %entry ], [ %next, %loop ]
          %next = add i32 %count, 1
          store i32 %stored, ptr %p
          br label %loop""")
    edit.remove_dead_code(function)
    assert list(verified(function).definitions()) == ["watched", "stored"]


def test_phis_follow_the_edges_that_remain():
    function = kernel("""
        entry: br i1 %c, label %side, label %join
        side: br label %join
        join:
          %which = phi i32 [ 1, %entry ], [ 2, %side ]
          ret void""")
    function.blocks[0].terminator.labels = ["join", "join"]
    edit.remove_unreachable_blocks(function)
    _, join = verified(function).blocks
    assert join.phis[0].labels == ["entry", "entry"]


def test_a_body_can_be_spliced_twice_and_its_returns_fall_through():
    body = kernel("""
        entry:
          %slot = alloca i32
          br i1 %c, label %early, label %work
        early: ret void
        work:
          store ptr %slot, ptr %p
          ret void""")
    host = Function("host", parameters=[Parameter(PTR, "out")], convention=KERNEL_CONVENTION)
    builder, out = Builder(host), host.parameters[0].value
    for _ in range(2):
        edit.splice(builder, body.copy(), lambda free: out if free.name == "p" else builder.load(free.type, out), "m")
    builder.ret()
    opcodes = [instruction.opcode for instruction in verified(host).instructions()]
    assert opcodes[:2] == ["alloca", "alloca"]
    assert (opcodes.count("store"), opcodes.count("ret")) == (2, 1)
