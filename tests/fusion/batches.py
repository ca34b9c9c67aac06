"""Plans batches that are built by hand, without a queue."""

from kfuse.backends.nvptx import codegen
from kfuse.frontends.listing import Listing
from kfuse.fusion.isl import sets
from kfuse.fusion.launch import Address, Buffer, Launch
from kfuse.fusion.pipeline import plan_fusion
from kfuse.fusion.target import GPU


def launch_of(kernel, n, buffers, floats=0):
    """Return a launch of a thread for each element. The kernel takes its arrays, its floats, and then `n`."""
    arrays = (Address(Buffer(number), 0) for number in buffers)
    return Launch(kernel, (-(-n // 128), 1, 1), (128, 1, 1), 0, (*arrays, *[None] * floats, n))


def resources_of(module):
    return codegen.build(Listing.of(module), "sm_90").resources


def plan_of(batch, assemble=None):
    with sets.LOCK:
        return plan_fusion(batch, GPU, assemble or resources_of)
