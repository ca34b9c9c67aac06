"""What became of a region's launches: `records` are the data, and `Report` shows them as a `table`, `dot` or a `page`.

A page is made in stages: `outline` chooses what to show, `layout` places it, `drawing` writes SVG, and `page` HTML.
"""

from kfuse.report.records import KernelReport, Submission, Temporary
from kfuse.report.report import Report

__all__ = ["KernelReport", "Report", "Submission", "Temporary"]
