"""What fusion and launch checks need to know about a device."""

from dataclasses import dataclass

from kfuse.frontends.kernel import Dim3


@dataclass(frozen=True)
class Target:
    vector_bytes: int
    """The widest access of one thread, or 0 where the back end vectorises across threads itself."""
    block_threads: int
    """The block size of kernels whose shape kfuse chooses."""
    parameter_bytes: int = 4096
    shared_bytes: int = 227 * 1024
    """The most shared memory that a block may have, static and dynamic together."""
    max_threads: int = 1024
    max_block: Dim3 = (1024, 1024, 64)
    max_grid: Dim3 = (2**31 - 1, 65535, 65535)


GPU = Target(vector_bytes=16, block_threads=128)
CPU = Target(vector_bytes=0, block_threads=1024)
