"""Lets a graph set a short kernel up while the one before it drains (programmatic dependent launch, from sm_90 on)."""

import math
import re

from kfuse.backends.device import Call

OLDEST_CAPABILITY = 90
_MOST_THREADS = 1 << 18  # a longer kernel gains next to nothing


def is_short(call: Call) -> bool:
    return math.prod(call.grid) * math.prod(call.block) <= _MOST_THREADS


def waiting_by_itself(ptx: str) -> str:
    """Return a kernel that first of all waits for the one before it to end.

    Its inputs may change after it has started, so none of its loads is read-only any more.
    """
    ptx = re.sub(r"\b(ld\.global\S*)\.nc\b", r"\1", ptx)
    return re.sub(r"\.entry [^{]*\{\n", r"\g<0>\tgriddepcontrol.wait;\n", ptx, count=1)
