"""The input of fusion: launches and discards, reduced to what a proof may rely on."""

from typing import NamedTuple

from kfuse.frontends.kernel import Dim3, Kernel


class Buffer(NamedTuple):
    """An allocation, numbered within one batch. Buffers never overlap.

    Offsets count from some multiple of 16 bytes in it, and may be negative. No proof needs its size.
    """

    number: int
    exposed: bool = False
    """Whether its address has been let out, so that a pointer of unknown origin may lead here."""
    guessed: bool = False
    """Whether some address is only taken to belong to it, because it points there. A plan then runs only if all that
    its launches may access there at known offsets lies within the allocation."""


class Address(NamedTuple):
    buffer: Buffer
    offset: int


class Launch(NamedTuple):
    kernel: Kernel
    grid: Dim3
    block: Dim3
    shared_bytes: int
    inputs: tuple[Address | int | None, ...]
    """For each input of the kernel's body: where it points, its value if an index or a guard needs it, or None."""


class Discard(NamedTuple):
    """Nobody will read what a view holds after the first `position` launches."""

    position: int
    start: Address
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


class Batch(NamedTuple):
    """Everything that a plan depends on, and so the key of the plan cache."""

    launches: tuple[Launch, ...]
    discards: tuple[Discard, ...] = ()
    abandoned: frozenset[Buffer] = frozenset()
    """The buffers that nothing can reach after the batch and what follows it."""
    orderings: tuple[tuple[int, int], ...] = ()
    """Pairs of launches that events put in order."""
    following: tuple[Launch, ...] = ()
    """Launches that certainly come next. They are not planned, but what they overwrite need not be stored."""
    repeats: bool = False
    """Whether the batch may run again on the same buffers, as a recorded graph does."""
    only_loops: bool = False
    """Whether the plan is wanted only if it has a time loop. If not, it has no steps."""
    limits: tuple[tuple[int, int, int], ...] = ()
    """A launch, one of its unknown inputs, and a limit: that is a natural number below it."""
