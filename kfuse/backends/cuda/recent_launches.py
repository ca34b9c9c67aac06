"""The kernels that may have caused a GPU's fault, which the driver reports only at some later call."""

import collections
import weakref
from collections.abc import Iterable

MOST_SUBMISSIONS, _MOST_NAMED = 256, 12

RecentLaunches = collections.deque[tuple[str, ...]]
"""The titles of each chain that a stream was given since it was last waited for."""

_BY_STREAM: weakref.WeakValueDictionary[tuple[int, int], RecentLaunches] = weakref.WeakValueDictionary()


def launches_on(context: int, stream: int | None) -> RecentLaunches:
    """Return a stream's list, which all its wrappers share. They add to it, and clear it after a wait."""
    return _BY_STREAM.setdefault((context, stream or 0), collections.deque(maxlen=MOST_SUBMISSIONS))


def name_recent_launches() -> str:
    """Return a sentence to follow the driver's error. A fault on any stream fails them all."""
    streams = [tuple(recent) for each in _BY_STREAM.valuerefs() if (recent := each())]
    if not (titles := _latest_first(title for chains in streams for chain in chains for title in chain)):
        return ". kfuse has launched nothing since it last waited for the GPU"
    if len(titles) > _MOST_NAMED or any(len(chains) == MOST_SUBMISSIONS for chains in streams):
        titles = [*titles[:_MOST_NAMED], "earlier ones"]
    names = "; ".join(titles)
    return f". Launched since the last wait, latest first: {names}. The sim device names the thread and the array"


def _latest_first(titles: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(reversed(list(titles))))
