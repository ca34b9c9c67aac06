"""Hands a process's report over. With several processes, each file's name has the id of its own."""

import contextlib
import json
import mmap
import os
import pickle
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from kfuse.errors import Error
from kfuse.interop.driver.settings import Settings
from kfuse.saving import save_text

if TYPE_CHECKING:
    from kfuse.report import Report

_JOB_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


class Reporter:
    """Prints and saves a command's reports. The daemon makes one, which its sessions inherit."""

    def __init__(self, settings: Settings, command_id: int) -> None:
        self._settings, self._command_id = settings, command_id
        self._ids = memoryview(mmap.mmap(-1, 24)).cast("q")
        """Shared: the first process that used a GPU, the last, and one that has reported as the only one."""
        self._is_one_of_a_job = any(os.environ.get(name, "1") != "1" for name in _JOB_SIZES)

    def note_user(self, pid: int) -> None:
        self._ids[0], self._ids[1] = self._ids[0] or pid, pid

    def hand_over(self, report: "Report", pid: int) -> None:
        settings, (first, last, once_alone) = self._settings, self._ids
        if settings.pickle and pid == self._command_id:
            settings.pickle.write_bytes(pickle.dumps(report))
        if not report.launches and pid not in (first, last):
            return
        is_alone = first == last and not self._is_one_of_a_job
        self._ids[2] = pid if is_alone else 0
        if settings.prints_report:
            print(f"{'' if is_alone else f'process {pid}: '}{report._with_advice()}", file=sys.stderr)
        for path in filter(None, (settings.html, settings.json)):
            if once_alone and path.is_file():
                with contextlib.suppress(OSError):  # another session was quicker
                    path.rename(_with_id(path, once_alone))
            try:
                save = type(report).save_html if path is settings.html else save_json
                save(report, path if is_alone else _with_id(path, pid))
            except Error as error:
                print(f"kfuse: {error}", file=sys.stderr)

    def hand_over_failure(self, error: Error, pid: int) -> None:
        if self._settings.pickle and pid == self._command_id:
            self._settings.pickle.write_bytes(pickle.dumps(error))
        else:
            print(f"kfuse: {error}", file=sys.stderr)


def save_json(report: "Report", path: Path) -> None:
    save_text(path, json.dumps(report.to_dict()) + "\n")


def _with_id(path: Path, pid: int) -> Path:
    return path.with_name(f"{path.stem}.{pid}{path.suffix}")
