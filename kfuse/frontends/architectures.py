"""The GPU architectures that CUDA 13 knows, and the limits in which they differ."""

from dataclasses import dataclass, replace

from kfuse.ir.types import round_up

REGISTERS = 65_536
"""Of one multiprocessor, and the most that a block may have."""
WARP_SIZE = 32
MAX_LOCAL_BYTES = 512 << 10
"""For one thread."""

_PARTITIONS = 4  # of a multiprocessor; each has its own registers, and a warp lives in one
_REGISTER_STEP, _SHARED_STEP = 8, 128
_FIRST_WITH_RESERVE, _RESERVED_SHARED = 80, 1024
_FIRST_WITH_OWN_TARGET = 90


@dataclass(frozen=True)
class Architecture:
    """A compute capability, such as 90, and what one of its multiprocessors holds at a time."""

    capability: int
    threads: int
    blocks: int
    block_shared_bytes: int
    """The most shared memory that one block may have, static and dynamic together."""

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def targets(self) -> tuple[str, ...]:
        """What its code is assembled for. An `a` target has all of its instructions, those of its family's `f` too."""
        return (self.name, f"{self.name}a") if self.capability >= _FIRST_WITH_OWN_TARGET else (self.name,)

    @property
    def reserved_shared_bytes(self) -> int:
        """What the driver keeps of each block's shared memory."""
        return _RESERVED_SHARED if self.capability >= _FIRST_WITH_RESERVE else 0

    @property
    def shared_bytes(self) -> int:
        return self.block_shared_bytes + self.reserved_shared_bytes

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """Return how many blocks of a kernel one multiprocessor holds, as CUDA's occupancy calculator does."""
        warps = min(self.threads // WARP_SIZE, most_warps(registers))
        step = _SHARED_STEP if self.reserved_shared_bytes else 2 * _SHARED_STEP
        shared = round_up(shared_bytes + self.reserved_shared_bytes, step)
        return min(self.blocks, warps * WARP_SIZE // round_up(threads, WARP_SIZE), self.shared_bytes // max(shared, 1))


def most_warps(registers: int) -> int:
    """Return for how many warps a multiprocessor has the registers, given those of one thread."""
    granted = round_up(max(registers, 1), _REGISTER_STEP)
    return REGISTERS // _PARTITIONS // (WARP_SIZE * granted) * _PARTITIONS


ARCHITECTURES = {
    f"sm_{capability}": Architecture(capability, threads, blocks, shared_kib << 10)
    for capability, threads, blocks, shared_kib in (
        (75, 1024, 16, 64),
        (80, 2048, 32, 163),
        (86, 1536, 16, 99),
        (87, 1536, 16, 163),
        (88, 1536, 16, 99),
        (89, 1536, 24, 99),
        (90, 2048, 32, 227),
        (100, 2048, 32, 227),
        (103, 2048, 32, 227),
        (107, 1024, 16, 227),
        (110, 1536, 24, 227),
        (120, 1536, 24, 99),
        (121, 1536, 24, 99),
    )
}
DEFAULT = ARCHITECTURES["sm_90"]


def architecture_of(capability: int) -> Architecture:
    """Return the one in the table. Any other is taken to be like the one before it."""
    older = [each for each in ARCHITECTURES.values() if each.capability <= capability]
    return replace(older[-1] if older else ARCHITECTURES["sm_75"], capability=capability)
