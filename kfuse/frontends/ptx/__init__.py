"""Reads PTX, and lifts it to LLVM IR.

`parser` turns text into the tree of `syntax`. `lifter` walks a kernel and all that it reaches, keeping the names of
each function in a `Frame`, and hands every instruction to the table in `instructions`.
"""

from kfuse.frontends.ptx.inline import lift_assembly
from kfuse.frontends.ptx.lifter import lift_kernel
from kfuse.frontends.ptx.parser import parse_ptx
from kfuse.frontends.ptx.syntax import PtxFunction, PtxModule
from kfuse.frontends.ptx.variables import lift_variables

__all__ = ["PtxFunction", "PtxModule", "lift_assembly", "lift_kernel", "lift_variables", "parse_ptx"]
