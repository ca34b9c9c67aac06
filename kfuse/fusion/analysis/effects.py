"""What each instruction does besides computing a value and accessing memory."""

import enum
import re

from kfuse.ir.model import MEMORY, Instruction

ITERATION = "kfuse.iteration"
"""Reads which iteration of its grid-stride loop a thread stands for. Emission replaces it, like any thread id."""
_THREAD_ID = re.compile(r"llvm\.nvvm\.read\.ptx\.sreg\.(n?tid|n?ctaid)\.([xyz])\Z")
_COOPERATIVE = re.compile(
    r"llvm\.nvvm\.(barrier\.cta\.|bar\.warp\.|shfl\.|vote\.|match\.|redux\.|activemask"
    r"|read\.ptx\.sreg\.(laneid|lanemask))"
)
_PURE = re.compile(
    r"llvm\.(abs|bitreverse|bswap|canonicalize|ceil|copysign|ctlz|ctpop|cttz|fabs|floor|fma|fpto[su]i\.sat|fsh[lr]"
    r"|is\.fpclass|ldexp|m(ax|in)(num|imum|imumnum)|nearbyint|rint|round|roundeven|sqrt|trunc|[su](cmp|max|min)"
    r"|[su](add|sub|mul)\.(sat|with\.overflow)|vector\.reduce|nvvm\.read\.ptx\.sreg\.warpsize)(\.|\Z)"
)
_BULK = re.compile(r"llvm\.mem(cpy|move|set)\.")
_RELAXED = ("", "unordered", "monotonic")


class Effect(enum.Enum):
    NONE = enum.auto()
    BULK = enum.auto()  # memcpy, memmove or memset
    PRINT = enum.auto()
    ABORT = enum.auto()
    COOPERATE = enum.auto()  # a barrier or a warp operation
    UNKNOWN = enum.auto()


def thread_id(instruction: Instruction) -> tuple[str, int] | None:
    """Return the register (`tid`, `ntid`, `ctaid`, `nctaid` or `ITERATION`) and axis that an instruction reads."""
    if instruction.callee_name == ITERATION:
        return ITERATION, 0
    found = _THREAD_ID.match(instruction.callee_name)
    return (found[1], "xyz".index(found[2])) if found else None


def effect_of(instruction: Instruction) -> Effect:
    """Whatever is not listed here is `UNKNOWN`, which keeps its kernel from fusing."""
    if instruction.opcode == "fence":
        return Effect.UNKNOWN
    if instruction.opcode in MEMORY:
        return Effect.UNKNOWN if _signals(instruction) else Effect.NONE
    if instruction.opcode != "call":
        return Effect.NONE
    if assembly := instruction.assembly:
        return Effect.UNKNOWN if assembly.side_effects or "memory" in assembly.constraints else Effect.NONE
    name = instruction.callee_name
    if thread_id(instruction) or _PURE.match(name):
        return Effect.NONE
    if _COOPERATIVE.match(name):
        return Effect.COOPERATE
    if _BULK.match(name):
        return Effect.BULK
    return {"vprintf": Effect.PRINT, "__assertfail": Effect.ABORT, "llvm.trap": Effect.ABORT}.get(name, Effect.UNKNOWN)


def _signals(access: Instruction) -> bool:
    """Whether an access is one that threads use to signal each other."""
    orderings = [word for word in access.ordering.split() if not word.startswith("syncscope")]
    polls = bool(access.ordering) and access.opcode in ("load", "store")
    return polls or "volatile" in access.flags or any(word not in _RELAXED for word in orderings)


def describe(instruction: Instruction) -> str:
    """Name an instruction for a refusal."""
    if assembly := instruction.assembly:
        return f"the instruction `{assembly.template.split()[0] if assembly.template.strip() else 'asm'}`"
    if instruction.opcode == "call":
        return f"a call to {instruction.callee_name or 'a function pointer'}"
    if instruction.opcode == "fence":
        return "a memory fence"
    return f"a {'volatile' if 'volatile' in instruction.flags else 'synchronising'} {instruction.opcode}"
