"""A region's totals, found in time that does not grow with how often its steps repeat."""

import collections
import functools

from kfuse.fusion.refusal import Reason
from kfuse.report.history import History
from kfuse.report.wording import counted, size

NOTHING_SUBMITTED = "nothing has been submitted; only kfuse.fuse() on a GPU sees other libraries' launches"


class Summary:
    """What the table and the page are made from: each distinct submission once, and the totals."""

    def __init__(self, history: History, resident_threads: int) -> None:
        self.tallies = history.tallies()
        self.why_unfused = history.why_unfused
        self.early_submissions = dict(history.early_submissions)
        self.suggestions = dict(history.suggestions)
        self.launches = self.kernels = self.eliminated_bytes = 0
        self.reasons: collections.Counter[Reason] = collections.Counter()
        for submission, (_, times) in self.tallies.items():
            self.launches += submission.launches * times
            self.kernels += len(submission.kernels) * times
            self.eliminated_bytes += submission.eliminated_bytes * times
            for refusal in submission.refusals:
                self.reasons[refusal.reason] += times
        self.scratch_bytes = max((submission.scratch_bytes for submission in self.tallies), default=0)
        frames = (kernel.local_bytes or 0 for submission in self.tallies for kernel in submission.kernels)
        self.reserved_bytes = max(frames, default=0) * resident_threads

    @functools.cached_property
    def seconds(self) -> dict[str, float]:
        """The GPU's time in each of the author's kernels, from the timed runs. Members share a fused one's."""
        total: dict[str, float] = collections.defaultdict(float)
        for submission, (_, times) in self.tallies.items():
            for kernel in submission.kernels:
                for name in kernel.member_names if kernel.seconds else ():
                    total[name] += times * (kernel.seconds or 0) / len(kernel.member_names)
        return dict(total)

    @functools.cached_property
    def shares(self) -> dict[str, float]:
        """Each kernel's share of `seconds`, or of the launches where nothing was timed."""
        launches = collections.Counter[str]()
        for submission, (_, times) in self.tallies.items():
            for name in (name for kernel in submission.kernels for name in kernel.member_names):
                launches[name] += times
        weights = {name: self.seconds.get(name, 0) if self.seconds else count for name, count in launches.items()}
        total = sum(weights.values())
        return {name: weight / total for name, weight in weights.items()}

    @property
    def headline(self) -> str:
        if not self.launches:
            return f"0 launches: {NOTHING_SUBMITTED}"
        line = f"{counted(self.launches, 'launch')} -> {counted(self.kernels, 'kernel')}"
        if self.eliminated_bytes:
            line += f", {size(self.eliminated_bytes)} of temporaries eliminated"
        return f"{line} ({self.why_unfused})" if self.why_unfused else line
