"""What the planner is asked, and what it answers, as plain data."""

from typing import Any, NamedTuple

from kfuse.cache import Shelf, digest
from kfuse.errors import CompileError
from kfuse.frontends.kernel import Body, Field, Kernel, Variable, interface_of
from kfuse.frontends.listing import Listing
from kfuse.fusion.bounds import Written
from kfuse.fusion.emission.temporaries import Eliminated
from kfuse.fusion.emission.writer import Constant, Scalar, Scratch
from kfuse.fusion.launch import Address, Batch, Buffer, Launch
from kfuse.fusion.plan import FusedCall, Plan, Step
from kfuse.fusion.refusal import Reason, Refusal
from kfuse.fusion.target import Target
from kfuse.ir.types import Int


class KernelImage(NamedTuple):
    """All that a plan may learn of a kernel."""

    digest: str
    interface: dict[str, Any]
    code: Listing | str
    """Its normalised code, or why it cannot be lifted."""
    inputs: tuple[Field | str, ...]
    """Variables go by their names."""

    @classmethod
    def of(cls, kernel: Kernel, why_unlifted: str | None) -> "KernelImage":
        interface = interface_of(kernel)
        if why_unlifted is not None:
            return cls(digest(interface, why_unlifted), interface, why_unlifted, ())
        inputs = tuple(each.name if isinstance(each, Variable) else each for each in kernel.body.inputs)
        return cls(digest(interface, kernel.body.listing.digest, inputs), interface, kernel.body.listing, inputs)

    def to_kernel(self) -> Kernel:
        def body() -> Body:
            if isinstance(self.code, str):
                raise CompileError(self.code)
            return Body(self.code, tuple(Variable(x, b"") if isinstance(x, str) else x for x in self.inputs))

        return Kernel(**self.interface, _normalize=body)


class Job(NamedTuple):
    """A batch, and the device that it is for."""

    kernels: tuple[KernelImage, ...]
    batch: Batch
    """Its launches have positions in `kernels` in place of kernels, which would bring their programs along."""
    fuses: bool
    target: Target
    architecture: str | None

    def name(self, toolchain: object) -> str:
        """Return the job's key in the disk cache. Kernels that are alike but not the same are told apart."""
        batch = self.batch._replace(abandoned=frozenset()), sorted(self.batch.abandoned)
        return digest([each.digest for each in self.kernels], batch, self.fuses, self.target, toolchain)


def with_kernels(batch: Batch, kernels: Any) -> Batch:
    """Return a batch in which `kernels[kernel]` replaces each kernel."""

    def replaced(launches: tuple[Launch, ...]) -> tuple[Launch, ...]:
        return tuple(Launch(kernels[kernel], *rest) for kernel, *rest in launches)  # type: ignore[arg-type]

    return batch._replace(launches=replaced(batch.launches), following=replaced(batch.following))


class Traffic(NamedTuple):
    """The first and the last byte of each access that may read from before a batch, and of each that may write."""

    reads: tuple[tuple[Buffer | None, tuple[int, int]], ...] = ()
    writes: tuple[tuple[Buffer | None, tuple[int, int]], ...] = ()


class Answer(NamedTuple):
    """A plan, and what else running it needs to know of its batch."""

    plan: Plan
    reached: tuple[Written, ...] = ()
    """What may be accessed at known offsets in each guessed buffer. Outside its allocation, the guess was wrong."""
    traffic: Traffic | None = None
    """Only for a batch that repeats."""
    unbounded: frozenset[int] = frozenset()
    """The guessed buffers that are also accessed at unknown offsets."""
    least_seconds: float = 0
    """The least time that the launches could take as written."""


_RECORDS = Plan, Step, FusedCall, Scratch, Eliminated, Listing, Address, Buffer, Scalar, Constant, Int, Refusal, Reason
ANSWERS: Shelf[Answer] = Shelf("plan", Answer, Traffic, Written, *_RECORDS)
