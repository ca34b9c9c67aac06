"""What makes a kernel opaque: code that is not understood, or by which it may wait for a thread that fusion would run
after it."""

from collections.abc import Iterable

from kfuse.frontends.listing import NEEDS_ITS_PARAMETERS
from kfuse.fusion.analysis.effects import Effect, describe, effect_of
from kfuse.fusion.analysis.influence import doomed_blocks, steered_regions
from kfuse.fusion.analysis.origins import SHARED_MEMORY, Origins
from kfuse.ir.cfg import ControlFlow, Loop
from kfuse.ir.model import MEMORY, Function, Instruction


def find_obstacle(kernel: Function, flow: ControlFlow, origins: Origins) -> str:
    """Name the first thing that makes a kernel opaque, or return "" if nothing does."""
    if NEEDS_ITS_PARAMETERS in kernel.attributes:
        return "a __grid_constant__ parameter whose address it hands on"
    if not flow.is_reducible or any(len(loop.latches) > 1 for loop in flow.loops.values()):
        return "a loop with several entries"
    unknown = [each for each in flow.home if effect_of(each) is Effect.UNKNOWN]
    doomed = doomed_blocks(flow) if unknown else set()
    for instruction in unknown:
        only_precedes_a_trap = instruction.opcode == "fence" and flow.home[instruction] in doomed
        if not only_precedes_a_trap and not _is_in_a_warps_tail(instruction, flow, origins):
            return describe(instruction)
    outermost = (loop for label, loop in flow.loops.items() if len(flow.nest(label)) == 1)
    return "a loop that may wait for another thread" if any(_may_spin(each, flow) for each in outermost) else ""


def uses_an_atomics_result(flow: ControlFlow, among: Iterable[Instruction]) -> bool:
    """Whether the kernel uses what one of these instructions returns as an atomic."""
    results = {each.result for each in among if each.opcode in ("atomicrmw", "cmpxchg") and each.name}
    return any(value in results for instruction in flow.home for value in instruction.uses())


def _is_in_a_warps_tail(access: Instruction, flow: ControlFlow, origins: Origins) -> bool:
    """Old reductions end with volatile accesses to shared memory, and count on a warp to run in step.

    Those reach only their own block, which stays whole. After a barrier, what ran before cannot have parted the warp.
    """
    if access.opcode not in ("load", "store") or access.ordering or origins.of(access.address) != {SHARED_MEMORY}:
        return False
    home = flow.blocks[flow.home[access]].instructions
    dominating = (each for label in flow.dominators(flow.home[access]) for each in flow.blocks[label].instructions)
    return any(".barrier.cta.sync." in each.callee_name for each in (*home[: home.index(access)], *dominating))


def _may_spin(nest: Loop, flow: ControlFlow) -> bool:
    """Whether what other threads do meanwhile may decide when a loop ends. Any load may bring what the nest stores."""
    accesses = [each for each, label in flow.home.items() if label in nest.blocks and each.opcode in MEMORY]
    if not uses_an_atomics_result(flow, accesses) and not any("volatile" in each.flags for each in accesses):
        return False
    for branch, region in steered_regions(flow, accesses).items():
        for loop in flow.nest(branch) if branch in nest.blocks else ():
            inside = (label for label in (branch, *region) if label in loop.blocks)
            if any(target not in loop.blocks for label in inside for target in flow.graph.successors(label)):
                return True
    return False
