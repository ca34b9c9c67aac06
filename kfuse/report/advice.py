"""The few changes that would gain most: what to do about the refusals among the kernels that take the most time."""

import re

from kfuse.fusion.refusal import BELONGS_TO, KEEPS_CHANGING, Reason
from kfuse.report.summary import Summary
from kfuse.report.wording import printable

_MOST = 3
_REMEDIES = {
    Reason.CROSS_THREAD_READ: "let a thread read only what it wrote, or write to a temporary",
    Reason.CROSS_THREAD_WRITE: "write to another array",
    Reason.UNKNOWN_INDEX: "compute the index from thread ids and integer arguments",
    Reason.UNKNOWN_POINTER: "pass the array as a pointer argument",
    Reason.OUTPUT_ORDER: "print from one kernel only",
    Reason.BLOCK_KERNEL: "give the kernels the same blocks, on the same data",
    Reason.EARLY_EXIT: "guard the work, and not the barrier",
    Reason.OPAQUE_KERNEL: "move what cannot be analysed into a kernel of its own",
    Reason.FOREIGN_ARRAY: "keep the array in device memory that nobody else sees",
    Reason.NO_PTX: "keep the PTX when you build",
    Reason.ARITHMETIC: "build for this GPU with -arch=sm_XX, and keep that toolkit's ptxas on the PATH",
    Reason.NO_PLACEMENT: "index the shared array alike in both kernels",
    Reason.CHANGING: "launch with the same sizes in every step",
}
"""The other reasons are kfuse's own, or mean that fusing would not pay."""
_INCURABLE = BELONGS_TO, KEEPS_CHANGING  # another's library, and an index that is computed from arguments already


def advice_for(summary: Summary) -> list[str]:
    """Rank the changes by the share of time in the kernels that they name. Curing a refusal is taken to save half."""
    shares = summary.shares
    gains = {
        text: gain * sum(shares.get(name, 0) for name in names) for text, (names, gain) in summary.suggestions.items()
    }
    refusals = {(each.reason, each.detail) for submission in summary.tallies for each in submission.refusals}
    advised = set()
    for reason, detail in sorted(refusals, key=lambda each: (len(each[1]), each[1])):
        named = [name for name in shares if name in detail and re.search(rf"(?<!\w){re.escape(name)}(?!\w)", detail)]
        is_curable = not any(words in detail for words in _INCURABLE)
        if reason in _REMEDIES and named and is_curable and (reason, *named) not in advised:
            advised.add((reason, *named))
            gains[f"{_REMEDIES[reason]}: {detail}"] = sum(shares[name] for name in named) / 2
    return [printable(text) for text in sorted(gains, key=lambda text: (-gains[text], text))[:_MOST]]
