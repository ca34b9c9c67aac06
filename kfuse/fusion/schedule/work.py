"""The work budget of a plan, which bounds planning by what fusing can gain.

Work is counted in steps, from the shape of what is proved, written and compiled. So neither the machine nor what is
already in the memos changes a plan. A step takes about 0.1 ms.
"""

import copy
from collections.abc import Hashable, Iterable

from kfuse.frontends.listing import Listing
from kfuse.fusion import cost
from kfuse.fusion.accesses import accesses_of
from kfuse.fusion.analysis.footprint import Footprint
from kfuse.fusion.analysis.launches import footprint_of
from kfuse.fusion.group import Group
from kfuse.fusion.launch import Batch, Launch
from kfuse.fusion.refusal import Objection, Reason
from kfuse.fusion.target import Target
from kfuse.ir.cfg import ControlFlow, Loop
from kfuse.ir.model import Instruction, Module
from kfuse.ir.values import Integer
from kfuse.memos import memoized

LEAST_STEPS = 25_000
MOST_STEPS = 250_000
"""Well within the deadline of the process that plans."""

_STEPS_PER_SECOND = 10_000
_RUNS = 500  # after which a plan should have paid for itself
_RUNS_OF_A_LOOP = 10_000
_STEPS_PER_COMPILE, _STEPS_PER_LOOP, _UNROLLING = 400, 150, 2
_DIVISIONS = frozenset({"fdiv", "frem", "sdiv", "udiv", "srem", "urem"})
_FAILED_PROOF, _HOPELESS_PROOF = 100, 2_500


class OutOfWorkError(Exception):
    """The plan's work budget does not cover a kernel."""


class WorkBudget:
    """The steps that one plan may take. Work that it repeats is paid for once, as the memos then have its result."""

    def __init__(self, batch: Batch, target: Target) -> None:
        self._saving = cost.most_saved(batch.launches, target)
        runs = _RUNS_OF_A_LOOP if batch.repeats or batch.following else _RUNS
        self._total = min(LEAST_STEPS + int(self._saving * runs * _STEPS_PER_SECOND), MOST_STEPS)
        is_small = sum(map(steps_to_compile_launch, batch.launches)) <= self._total // 2
        self.steps_per_kernel = self._total // (2 if is_small else 5)
        """The most that compiling one kernel should take. In a large batch, repeated launches share a small one."""
        self.share = 1.0
        """How much of the total may be gone by the end of the current stage."""
        self._spent = 0
        self._paid: set[Hashable] = set()

    def apart(self) -> "WorkBudget":
        """Return a budget of the same size, for work that leaves less to do for this one."""
        other = copy.copy(self)
        other.share, other._spent, other._paid = 1.0, 0, set()
        return other

    def afford(self, what: Hashable, steps: int) -> bool:
        """Pay for some work if it is within the budget, and return whether it is."""
        if what not in self._paid and self._spent + steps > self.share * self._total:
            return False
        self.charge(what, steps)
        return True

    def charge(self, what: Hashable, steps: int) -> None:
        """Pay for work that is already done."""
        if what not in self._paid:
            self._paid.add(what)
            self._spent += steps

    def compile(self, *modules: Module) -> None:
        """Pay for compiling a kernel, or several side by side, or raise `OutOfWorkError`."""
        kinds = {Listing.of(module): module for module in modules}
        steps = _STEPS_PER_COMPILE + sum(map(steps_to_compile_module, kinds.values()))
        if not self.afford(tuple(map(Listing.of, modules)), steps):
            raise OutOfWorkError

    def charge_failure(self, proof: Hashable, objection: Objection) -> None:
        """A proof that fails has tried every proposal, and may have used all that isl was allowed."""
        self.charge(("failed", proof), _HOPELESS_PROOF if objection.reason is Reason.BUDGET else _FAILED_PROOF)

    def objection(self, work: str) -> Objection:
        saving = f"fusing this batch could save at most about {1e6 * self._saving:,.0f} us a run"
        return Objection(Reason.BUDGET, f"{work} would take longer than it is worth: {saving}")


def launches_in(group: Group) -> tuple[Launch, ...]:
    """Return what stands for a group in a budget. Which groups are one object depends on the memos."""
    return tuple(placement.member.launch for placement in group.placements)


def steps_to_place(launch: Launch, group: Group) -> int:
    """Each access of a new member is placed, and compared with those of the others."""
    return 10 + len(accesses_of(launch)) * (4 + len(group.placements) // 4)


def steps_to_place_on_a_lattice(period: Iterable[Launch]) -> int:
    return sum(50 + 40 * len(accesses_of(launch)) for launch in period)


def steps_to_compile_tile(instructions: int) -> int:
    """A tile's code is written twice, and has its loads and stores besides."""
    return _STEPS_PER_COMPILE + 10 * instructions


def steps_to_recompute(group: Group) -> int:
    return 3 * _accesses_in(group)


def steps_to_write(group: Group) -> int:
    """Return the steps for one copy of a group's cell."""
    instructions = sum(len(each.member.footprint.code.flow.home) * len(each.turns) for each in group.placements)
    return 5 + 3 * _accesses_in(group) + instructions // 6


def steps_to_compile_cell(group: Group) -> int:
    return sum(
        _steps_to_compile(each.member.footprint, each.member.split) * len(each.turns) for each in group.placements
    )


def steps_to_compile_launch(launch: Launch) -> int:
    footprint = footprint_of(launch)
    return _steps_to_compile(footprint, ()) if footprint else 0


@memoized(4096)
def _steps_to_compile(footprint: Footprint, split: tuple[Loop, ...]) -> int:
    """Index arithmetic mostly folds away."""
    flow, integers = footprint.code.flow, footprint.code.integers
    kept = (each for each in flow.home if not (each.name and integers.is_knowable(each.result)))
    return _steps_in(flow, kept, len(split))


@memoized(512)
def steps_to_compile_module(module: Module) -> int:
    flow = ControlFlow(module.entry)
    return _steps_in(flow, flow.home)


def _steps_in(flow: ControlFlow, instructions: Iterable[Instruction], split_loops: int = 0) -> int:
    """The compilers unroll loops."""
    looping = {label for label in flow.order if len(flow.nest(label)) > split_loops}
    steps = sum(_steps_of(each) * (_UNROLLING if flow.home[each] in looping else 1) for each in instructions)
    return steps + _STEPS_PER_LOOP * (len(flow.loops) - split_loops)


def _steps_of(instruction: Instruction) -> int:
    """The assembler expands a precise division or square root into a subroutine."""
    if instruction.opcode in _DIVISIONS and not isinstance(instruction.operands[1], Integer):
        return 40 if instruction.opcode == "fdiv" else 100
    return 40 if instruction.callee_name.startswith("llvm.sqrt") else 3


def _accesses_in(group: Group) -> int:
    return sum(len(each.member.accesses) * len(each.turns) for each in group.placements)
