"""Whether a legal group is worth running as one kernel.

A kernel takes a launch, plus the longest of moving its bytes, issuing its instructions and starting its threads, each
stretched if it has too few threads or blocks to fill the device. Recomputation shows as instructions.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from kfuse.fusion.accesses import BufferAccess, accesses_of, spanned_bytes
from kfuse.fusion.analysis.footprint import Footprint
from kfuse.fusion.group import Group
from kfuse.fusion.isl import sets
from kfuse.fusion.launch import Address, Buffer, Launch
from kfuse.fusion.members import Member
from kfuse.fusion.refusal import Objection, Reason
from kfuse.fusion.target import Rates, Target
from kfuse.ir.model import Instruction
from kfuse.memos import memoized

MOST_MEMBERS = 128

_MOST_INSTRUCTIONS = 20_000
_SECTOR_BYTES = 32
_BOUNDS_PER_MEMBER = 4
_UNKNOWN_TRIPS = 8
_SHORT_IN_LAUNCHES = 3
_FASTEST_MEMORY = 4  # times the target's rate, which allows for caches and for newer devices
_SECONDS_IN_A_GRAPH = 1.3e-6
_FREE = frozenset({"phi", "br", "ret", "unreachable", "alloca", "getelementptr", "bitcast", "addrspacecast", "freeze"})
_SLOW = 8  # a precise division or square root


def check(grown: Group, before: Group, added: Member, target: Target) -> Objection | None:
    """Refuse a group that is too large, or slower than it was without its new member plus that member alone."""
    if not before.placements:
        return check_grid(_most_blocks(grown, target), target)
    if objection := check_size(grown, target):
        return objection
    fused, apart = seconds(grown, target), seconds(before, target) + seconds_as_written(added, target)
    return slower(fused, apart)


def slower(fused: float, apart: float) -> Objection | None:
    if fused <= apart:
        return None
    return Objection(Reason.SLOWER, f"it would take about {1e6 * fused:.0f} us, against {1e6 * apart:.0f} us apart")


def check_size(group: Group, target: Target) -> Objection | None:
    if len(group.placements) > MOST_MEMBERS:
        return Objection(Reason.TOO_LARGE, f"a kernel takes at most {MOST_MEMBERS} launches that share data")
    if instruction_count(group) > _MOST_INSTRUCTIONS:
        return Objection(Reason.TOO_LARGE, f"it would have more than {_MOST_INSTRUCTIONS} instructions")
    inputs = [value for placement in group.placements for value in placement.member.launch.inputs]
    shared = {value.buffer if isinstance(value, Address) else value for value in inputs}
    if 8 * (len(shared) + inputs.count(None) + _BOUNDS_PER_MEMBER * len(group.placements)) > target.parameter_bytes:
        return Objection(Reason.TOO_LARGE, f"its arguments would take more than {target.parameter_bytes} bytes")
    return check_grid(_most_blocks(group, target), target)


def check_grid(blocks: int, target: Target) -> Objection | None:
    """A fused kernel has all of its blocks on the first axis."""
    if blocks <= target.max_grid[0]:
        return None
    return Objection(Reason.TOO_LARGE, f"its grid could have more than {target.max_grid[0]:,} blocks")


def _most_blocks(group: Group, target: Target) -> int:
    """Rows of cells are padded, but never to twice their length."""
    if group.space.threads:
        return sets.volume(group.bounds[: group.space.block_rank])
    return 2 * sets.volume(group.bounds) // target.block_threads


def instruction_count(group: Group) -> int:
    return sum(code_size(each.member.footprint) * len(each.turns) for each in group.placements)


def seconds(group: Group, target: Target, temporaries: Collection[Buffer | None] | None = None) -> float:
    """Estimate a group's time. By default, whatever one member writes and a later one reads is taken as a temporary."""
    accesses, space = [access for each in group.placements for access in each.member.accesses], group.space
    work = sum(work_of(each.member) * sets.volume(box) for each in group.placements for box in each.bounds)
    threads = sets.volume(group.bounds[:-1] if space.threads else group.bounds)
    blocks = sets.volume(group.bounds[: space.block_rank]) if space.threads else threads
    traffic = _traffic(accesses, _handed_on(accesses) if temporaries is None else temporaries)
    return _seconds(target.rates, traffic, work, threads, blocks)


def is_short(group: Group, target: Target) -> bool:
    """Whether a kernel's time is mostly that of its launch."""
    return seconds(group, target) < _SHORT_IN_LAUNCHES * target.rates.launch_seconds


def seconds_as_written(member: Member, target: Target) -> float:
    return seconds_on_its_threads([member], (), target)


def seconds_on_its_threads(members: Sequence[Member], temporaries: Collection[Buffer | None], target: Target) -> float:
    """Estimate the time of the last member's launch, if it did the work of all."""
    launch, size = members[-1].launch, members[-1].size
    blocks, work = math.prod(launch.grid), sum(work_of(member) * member.size for member in members)
    traffic = _traffic([access for member in members for access in member.accesses], temporaries)
    return _seconds(target.rates, traffic, work, min(blocks * math.prod(launch.block), max(size, 1)), blocks)


def in_a_graph(target: Target) -> Target:
    """Return the target as a replay finds it, which starts kernels much more cheaply."""
    return replace(target, rates=replace(target.rates, launch_seconds=_SECONDS_IN_A_GRAPH))


def most_saved(launches: Sequence[Launch], target: Target) -> float:
    """Return the seconds saved if all these were one kernel, and what one hands to another stayed out of memory."""
    each = [accesses_of(launch) for launch in launches]
    every = [access for accesses in each for access in accesses]
    traffic = sum(_traffic(accesses, ()) for accesses in each) - _traffic(every, _handed_on(every))
    return (len(launches) - 1) * target.rates.launch_seconds + max(traffic, 0) / target.rates.bytes_per_second


def least_seconds(launches: Sequence[Launch], target: Target) -> float:
    """Return a time that launches as written cannot beat: that of the bytes which they certainly move."""

    def is_certain(each: BufferAccess) -> bool:
        return each.offset is not None and each.pattern is not None and each.pattern.certain_span == each.pattern.span

    traffic = sum(_traffic(list(filter(is_certain, accesses_of(launch))), ()) for launch in launches)
    return traffic / (_FASTEST_MEMORY * target.rates.bytes_per_second)


def _seconds(rates: Rates, traffic: int, work: int, threads: int, blocks: int) -> float:
    busy = min(1.0, max(threads, 1) / rates.saturating_threads, max(blocks, 1) / rates.saturating_blocks)
    limits = traffic / rates.bytes_per_second, work / rates.instructions_per_second, threads / rates.threads_per_second
    return rates.launch_seconds + max(limits) / busy


def _handed_on(accesses: Sequence[BufferAccess]) -> set[Buffer | None]:
    first_use: dict[Buffer | None, bool] = {}
    handed = set()
    for access in accesses:
        if first_use.setdefault(access.buffer, not access.reads) and access.reads:
            handed.add(access.buffer)
    return handed


def _traffic(accesses: Sequence[BufferAccess], temporaries: Collection[Buffer | None]) -> int:
    """Count bytes that several accesses share once, and a sparse access by its sectors."""
    total = 0
    for writing in (False, True):
        dense: list[BufferAccess] = []
        for access in accesses:
            if access.buffer not in temporaries and (access.writes if writing else access.reads):
                if access.offset is None:  # as likely a small table in the cache as scattered sectors
                    total += access.count * (access.pattern.site.size if access.pattern else 0)
                elif (sparse := _SECTOR_BYTES * access.count) < access.span[1] - access.span[0]:
                    total += sparse
                else:
                    dense.append(access)
        total += spanned_bytes(dense)
    return total


@memoized(4096)
def work_of(member: Member) -> int:
    """Return about how many instructions one point takes. Index arithmetic mostly folds away."""
    footprint = member.footprint
    flow, evaluation = footprint.code.flow, footprint.evaluation
    trips = {loop: evaluation.most_trips(loop) or _UNKNOWN_TRIPS for loop in flow.loops.values()}
    trips |= dict.fromkeys(member.split, 1)
    return sum(
        _weight(instruction, footprint) * math.prod(trips[loop] for loop in flow.nest(label))
        for instruction, label in flow.home.items()
    )


@memoized(4096)
def code_size(footprint: Footprint) -> int:
    return sum(min(_weight(instruction, footprint), 2) for instruction in footprint.code.flow.home)


@memoized(4096)
def divides(footprint: Footprint) -> bool:
    """Whether the code has a precise division or square root."""
    return any(_weight(instruction, footprint) == _SLOW for instruction in footprint.code.flow.home)


def _weight(instruction: Instruction, footprint: Footprint) -> int:
    if instruction.opcode in _FREE or (instruction.name and footprint.code.integers.is_knowable(instruction.result)):
        return 0
    return _SLOW if instruction.opcode == "fdiv" or instruction.callee_name.startswith("llvm.sqrt") else 1
