"""Declining to fuse is an answer."""

import enum
from dataclasses import dataclass, replace
from typing import NamedTuple

KEEPS_CHANGING = "which keeps changing"
"""Ends what a detail says of an integer argument that a plan takes as unknown."""
BELONGS_TO = "it belongs to"
"""Starts what a detail says of a kernel in a library that the user did not build."""


class Reason(enum.Enum):
    """Why two launches run as separate kernels."""

    CROSS_THREAD_READ = "a thread reads what another thread wrote"
    CROSS_THREAD_WRITE = "a thread overwrites what another thread read or wrote"
    UNKNOWN_INDEX = "an index is not known before the kernel runs"
    UNKNOWN_POINTER = "a pointer could lead to any memory"
    OUTPUT_ORDER = "both print, and their lines would mix"
    BLOCK_KERNEL = "a kernel whose threads work together cannot keep its blocks"
    EARLY_EXIT = "threads that leave a kernel early would meet the wrong barrier"
    OPAQUE_KERNEL = "a kernel does something that cannot be analysed"
    FOREIGN_KERNEL = "kfuse cannot take a kernel, and its own library runs it"
    FOREIGN_ARRAY = "another library may use an array unseen, so a launch cannot wait"
    NO_PTX = "a binary has only machine code for a kernel"
    ARITHMETIC = "the FMAs of a kernel's machine code could not be reproduced"
    NO_PLACEMENT = "the threads of one cannot be matched to those of the other"
    CYCLE = "a launch that cannot join them must run between them"
    TOO_LARGE = "the fused kernel would be too large"
    SPILLS = "the fused kernel would run out of registers"
    SLOWER = "the fused kernel would be slower"
    CHANGING = "their sizes change too often to be worth a proof"
    NO_PLAN = "no plan that gains was ready, and nobody waited for one"
    BUDGET = "the proof ran out of its budget"
    INTERNAL_ERROR = "kfuse failed"


class Objection(NamedTuple):
    """A refusal that does not know its launches' positions yet."""

    reason: Reason
    detail: str


PROOF_OVER_BUDGET = Objection(Reason.BUDGET, "the proof took too many steps")


@dataclass(frozen=True)
class Refusal:
    """The launches at positions `first` and `second` were not fused. If they are one, it could fuse with nothing."""

    first: int
    second: int
    reason: Reason
    detail: str

    def __str__(self) -> str:
        launches = self.first if self.first == self.second else f"{self.first} and {self.second}"
        return f"{launches}: {self.reason.name}: {self.detail}"

    def with_remark(self, text: str) -> "Refusal":
        return replace(self, detail=f"{self.detail}; {text}")
