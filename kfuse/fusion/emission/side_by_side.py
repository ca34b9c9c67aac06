"""Horizontal fusion: independent kernels on separate ranges of blocks.

Kernels with the same code share one copy of it, and differ only in a row of arguments. The rows, and the block at which
each starts, are one parameter, in which a block finds its row by bisection.
"""

import itertools
from collections.abc import Sequence

from kfuse.fusion.emission.linking import link
from kfuse.fusion.emission.writer import Argument, Constant, FusedKernel, annotate, new_kernel
from kfuse.ir import llvm
from kfuse.ir.builder import Builder
from kfuse.ir.dumps import dump
from kfuse.ir.model import Instruction, Parameter
from kfuse.ir.printer import print_module
from kfuse.ir.types import I32, I64, PTR, VOID, Array, Struct
from kfuse.ir.values import Value, integer

_TABLE = Parameter(PTR, "table").value


def row_type(kernel: FusedKernel) -> Struct:
    """Return the layout of a kernel's row in the table: its first block, then its arguments."""
    return Struct((I32, *(parameter.type for parameter in kernel.module.entry.parameters)))


def emit_side_by_side(kernels: Sequence[FusedKernel]) -> FusedKernel:
    """Merge kernels that have one block size, and whose `Scalar` arguments name launches of one batch."""
    texts = {module: print_module(module) for module in {kernel.module for kernel in kernels}}
    kinds: dict[str, list[FusedKernel]] = {}
    for kernel in kernels:
        kinds.setdefault(texts[kernel.module], []).append(kernel)
    names = tuple(name for kernel in kernels for name in kernel.member_names)
    module = new_kernel(names)
    (entry,) = module.functions.values()
    annotate(entry, kernels[0].block_threads)

    # Each kind's rows are preceded by the block at which the kind ends.
    table = Struct(tuple(each for rows in kinds.values() for each in (I32, Array(len(rows), row_type(rows[0])))))
    entry.parameters = [Parameter(PTR, _TABLE.name, ("align 8",), byval=table)]
    builder, offsets = Builder(entry), table.offsets
    block = builder.call(I32, "llvm.nvvm.read.ptx.sreg.ctaid.x")
    arguments: list[Argument] = []
    blocks = 0
    for kind, rows in enumerate(kinds.values()):
        *starts, blocks = itertools.accumulate((row.blocks for row in rows), initial=blocks)
        arguments.append(Constant(I32, blocks))
        for start, row in zip(starts, rows, strict=True):
            arguments += [Constant(I32, start), *row.arguments]
        end = builder.load(I32, builder.offset(_TABLE, offsets[2 * kind]))
        with builder.when(builder.compare("ult", block, end), f"kind{kind}"):
            layout = row_type(rows[0])
            row_start = _find_row(
                builder, builder.offset(_TABLE, offsets[2 * kind + 1]), len(rows), layout.stride, block
            )
            fields = zip(layout.fields, layout.offsets, strict=True)
            first, *values = (builder.load(of, builder.offset(row_start, offset)) for of, offset in fields)
            builder.call(VOID, link(module, rows[0], f"h{kind}").name, *values, builder.binary("sub", block, first))
            builder.ret()
    builder.ret()

    module = llvm.run_passes(module, "always_inliner", "global_dead_code_eliminate")
    dump(module.entry.name, "fuse.2-side_by_side.ll", module)
    shared_bytes = max(each.shared_bytes for each in kernels)
    eliminated = tuple(sorted(each for kernel in kernels for each in kernel.eliminated))
    return FusedKernel(module, names, blocks, kernels[0].block_threads, shared_bytes, tuple(arguments), eliminated)


def _find_row(builder: Builder, rows: Value, count: int, stride: int, block: Value) -> Value:
    """Return the last row that starts at or before `block`."""
    if count == 1:
        return rows

    def row_at(index: Value) -> Value:
        return builder.offset(rows, builder.resize(builder.binary("mul", index, stride), I64))

    before, search = builder.block, builder.new_block("search")
    builder.jump(search)
    builder.block = search
    low, size = (Instruction("phi", I32, operands=[integer(I32, start)], labels=[before.label]) for start in (0, count))
    builder.emit(low, "low")
    half = builder.binary("lshr", builder.emit(size, "size"), 1)
    middle = builder.binary("add", low.result, half)
    found = builder.select(builder.compare("ule", builder.load(I32, row_at(middle)), block), middle, low.result)
    left = builder.binary("sub", size.result, half)
    for phi, value in ((low, found), (size, left)):
        phi.operands.append(value)
        phi.labels.append(search.label)
    done = builder.new_block("found")
    builder.branch(builder.compare("ugt", left, 1), search, done)
    builder.block = done
    return row_at(found)
