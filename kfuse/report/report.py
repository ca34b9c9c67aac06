"""The report that users hold."""

from typing import Any

from kfuse.fusion.refusal import Refusal
from kfuse.report.advice import advice_for
from kfuse.report.dot import write_dot
from kfuse.report.history import History
from kfuse.report.records import KernelReport, Temporary
from kfuse.report.summary import Summary
from kfuse.report.table import time_lines, write_table
from kfuse.saving import StrPath, save_text


class Report:
    """The report on what a region has submitted so far, or one replay of a graph.

    It prints as a short table, and shows as a picture in a notebook.
    """

    def __init__(self, history: History, resident_threads: int = 0) -> None:
        self._history, self._resident_threads = history, resident_threads

    @property
    def launches(self) -> int:
        """How many commands were recorded."""
        return self._summary().launches

    @property
    def kernels(self) -> list[KernelReport]:
        """Each kernel that ran, fused or not, in the order of submission."""
        return [each for start, submission in self._history for each in submission.kernels_from(start)]

    @property
    def edges(self) -> list[tuple[int, int]]:
        """The dependencies between kernels that were submitted together, as indices into `kernels`."""
        edges, first = [], 0
        for _, submission in self._history:
            edges += [(first + before, first + after) for before, after in submission.edges]
            first += len(submission.kernels)
        return edges

    @property
    def dependencies(self) -> list[tuple[int, int]]:
        """The pairs of launches, planned together, that must keep their order. Those that others imply are left out."""
        return [each for start, submission in self._history for each in submission.dependencies_from(start)]

    @property
    def refusals(self) -> list[Refusal]:
        """Why launches that share data stayed apart."""
        return [each for start, submission in self._history for each in submission.refusals_from(start)]

    @property
    def temporaries(self) -> list[Temporary]:
        """Each temporary that never reached memory."""
        return [each for start, submission in self._history for each in submission.temporaries_from(start)]

    @property
    def eliminated_bytes(self) -> int:
        """The size of the temporaries that never reached memory."""
        return self._summary().eliminated_bytes

    @property
    def reserved_bytes(self) -> int:
        """The local memory that the driver keeps for these kernels: the largest frame, for all threads that fit."""
        return self._summary().reserved_bytes

    @property
    def scratch_bytes(self) -> int:
        """The most memory that was borrowed at a time, for second copies of a time loop's arrays."""
        return self._summary().scratch_bytes

    @property
    def early_submissions(self) -> dict[str, int]:
        """What forced launches to be submitted before the region ended, and how often."""
        return dict(self._history.early_submissions)

    @property
    def advice(self) -> list[str]:
        """The few changes that would gain most, largest first. Each names a kernel."""
        return advice_for(self._summary())

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain data that `json.dumps` takes."""
        return {
            "launches": self.launches,
            "kernels": [_plain(kernel) for kernel in self.kernels],
            "edges": [list(edge) for edge in self.edges],
            "dependencies": [list(pair) for pair in self.dependencies],
            "temporaries": [_plain(temporary) for temporary in self.temporaries],
            "eliminated_bytes": self.eliminated_bytes,
            "reserved_bytes": self.reserved_bytes,
            "scratch_bytes": self.scratch_bytes,
            "refusals": [_plain(refusal) | {"reason": refusal.reason.name} for refusal in self.refusals],
            "early_submissions": self.early_submissions,
            "advice": self.advice,
        }

    def to_dot(self) -> str:
        """Return the graph of all launches for Graphviz. Fused kernels are clusters, and refusals dashed edges."""
        return write_dot(self._history)

    def save_html(self, path: StrPath) -> None:
        """Write the picture as one page that needs no network. If that fails, a file that was there is unchanged."""
        from kfuse.report.page import write_page  # slow to import, and seldom needed

        save_text(path, write_page(self._summary()))

    def _repr_html_(self) -> str:
        from kfuse.report.page import write_fragment

        return write_fragment(self._summary())

    def __str__(self) -> str:
        return write_table(self._summary())

    __repr__ = __str__

    def _with_advice(self) -> str:
        summary = self._summary()
        return "\n  ".join([write_table(summary), *time_lines(summary), *(f"advice: {x}" for x in advice_for(summary))])

    def _summary(self) -> Summary:
        return Summary(self._history, self._resident_threads)


def _plain(record: KernelReport | Refusal | Temporary) -> dict[str, Any]:
    return {key: list(value) if isinstance(value, tuple) else value for key, value in vars(record).items()}
