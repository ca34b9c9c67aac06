"""The plain data of reports. It is made once for each plan, and holds on to nothing of the device."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from kfuse.backends.device import Call
from kfuse.frontends.kernel import Dim3
from kfuse.fusion.refusal import Refusal


@dataclass(frozen=True)
class KernelReport:
    """One kernel that ran. From `ptx` on, its fields are None on the CPU."""

    name: str
    members: tuple[int, ...]
    """The positions of its launches in the region."""
    member_names: tuple[str, ...]
    grid: Dim3
    block: Dim3
    llvm_ir: str | None = field(repr=False)
    ptx: str | None = field(default=None, repr=False)
    registers: int | None = None
    shared_bytes: int | None = None
    local_bytes: int | None = None
    seconds: float | None = None
    """Its time, if that was measured on a GPU."""
    unfused_seconds: float | None = None
    """The time of its members as written, if they were measured beside it."""
    steps: int = 1
    """How many steps of a time loop it runs."""

    @classmethod
    def of(cls, call: Call, llvm_ir: str | None, members: tuple[int, ...]) -> KernelReport:
        report = cls(call.executable.name, members, call.members, call.grid, call.block, llvm_ir)
        if (resources := call.executable.resources) is None:
            return report
        return replace(
            report,
            ptx=resources.ptx,
            registers=resources.registers,
            shared_bytes=resources.shared_bytes + call.shared_bytes,
            local_bytes=resources.local_bytes,
        )


def step_of(kernel: KernelReport) -> tuple[str, ...]:
    """Return the names of the members that make up one of its steps."""
    return kernel.member_names[: len(kernel.members) // kernel.steps]


@dataclass(frozen=True)
class Temporary:
    """Bytes that never reached memory, named by the first launch that writes them and its kernel's parameter."""

    position: int
    kernel: str
    parameter: str
    nbytes: int


@dataclass(eq=False)
class Submission:
    """One batch, with positions that count from its own start. All runs of a plan share one, which may get times."""

    launches: int
    kernels: tuple[KernelReport, ...] = ()
    edges: tuple[tuple[int, int], ...] = ()
    """Pairs of indices into `kernels`."""
    refusals: tuple[Refusal, ...] = ()
    temporaries: tuple[Temporary, ...] = ()
    dependencies: tuple[tuple[int, int], ...] = ()
    """Pairs of positions. Launches that were not planned were not analysed, and have none."""
    scratch_bytes: int = 0

    @property
    def eliminated_bytes(self) -> int:
        return sum(each.nbytes for each in self.temporaries)

    def kernels_from(self, start: int) -> list[KernelReport]:
        """Return the kernels with their positions in a region where the batch begins at `start`. So do the others."""
        return [replace(each, members=tuple(start + member for member in each.members)) for each in self.kernels]

    def refusals_from(self, start: int) -> list[Refusal]:
        return [replace(each, first=start + each.first, second=start + each.second) for each in self.refusals]

    def temporaries_from(self, start: int) -> list[Temporary]:
        return [replace(each, position=start + each.position) for each in self.temporaries]

    def dependencies_from(self, start: int) -> list[tuple[int, int]]:
        return [(start + before, start + after) for before, after in self.dependencies]
