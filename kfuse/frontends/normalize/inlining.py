"""Inlines calls, so that a kernel is one function unless it recurses or calls through a pointer."""

import networkx as nx

from kfuse.errors import CompileError
from kfuse.frontends.limits import INLINED_INSTRUCTIONS
from kfuse.frontends.normalize.unit import Unit
from kfuse.ir import llvm
from kfuse.ir.model import Module


def inline(unit: Unit) -> None:
    """Inline calls and turn registers into values, leaving the arithmetic on addresses as its author wrote it."""
    mark_for_inlining(unit.module)
    unit.module = llvm.run_passes(unit.module, "always_inliner", "global_dead_code_eliminate", "sroa", "simplify_cfg")


def mark_for_inlining(module: Module) -> None:
    """Make every function but the entry internal, and have LLVM inline those that cannot call themselves."""
    calls: nx.DiGraph[str] = nx.DiGraph()
    calls.add_nodes_from(module.functions)
    for name, function in module.functions.items():
        calls.add_edges_from((name, call.callee_name) for call in function.instructions() if call.callee_name in calls)
    inlined_sizes: dict[str, int] = {}
    for cycle in nx.strongly_connected_components(calls):  # callees come first
        for name in cycle:
            function, is_recursive = module.functions[name], len(cycle) > 1 or calls.has_edge(name, name)
            size = sum(1 + inlined_sizes.get(each.callee_name, 0) for each in function.instructions())
            if size > INLINED_INSTRUCTIONS:
                excess = f"more than {INLINED_INSTRUCTIONS:,} instructions once its calls are inlined"
                raise CompileError(f"{name} has {excess}, which is the limit: use loops, or several kernels")
            if function.blocks and not function.is_kernel:
                function.linkage = "internal"
                function.attributes = ("convergent", "noinline" if is_recursive else "alwaysinline")
                inlined_sizes[name] = 0 if is_recursive else size
    module.entry.linkage = ""
