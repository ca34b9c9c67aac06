"""The process that a program runs in. It ends in the program's `exit`, and never returns to Python."""

import contextlib
import ctypes
import os
import pickle
import signal
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from kfuse.errors import DeviceError, Error
from kfuse.frontends import sources
from kfuse.frontends.cuda.declarations import Declarations
from kfuse.frontends.program import Program
from kfuse.frontends.recipe import Recipe
from kfuse.interop.cudart.abi import Table, calls_of, shim_source
from kfuse.interop.cudart.build import Build
from kfuse.interop.cudart.copies import Copies
from kfuse.interop.cudart.kernels import Kernels
from kfuse.interop.cudart.memory import Memory
from kfuse.interop.cudart.process import JOB, OUTCOME, Job, Outcome
from kfuse.interop.cudart.queries import Queries, capability_of, status_of
from kfuse.interop.cudart.streams import Streams
from kfuse.interop.cudart.work import Work
from kfuse.scheduler.queue import Queue

_LIBC = ctypes.CDLL(None)
_SET_PARENT_DEATH_SIGNAL = 1


def main() -> None:
    """The parent starts this with its `sys.path` and the private folder as arguments."""
    _LIBC.prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))  # never outlive the parent
    child = _Child(Path(sys.argv[2]))
    try:
        child.run()
    except Exception as error:
        child.give_up(error)


class _Child:
    def __init__(self, folder: Path) -> None:
        self._folder, self._outcome, self._has_faulted = folder, Outcome(), False
        self._job: Job = pickle.loads(folder.joinpath(JOB).read_bytes())

    def run(self) -> None:
        """Build the program, and call its `main` inside a region that lasts for good."""
        job = self._job
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        declarations = Declarations(sources.decode(sources.read_bytes(job.source), job.name, job.name))
        queue = Queue(job.device)
        build = Build(job.source, job.name, job.options, capability_of(queue._scheduler.device), self._folder)
        compiled = build.compile()
        self._region = queue.fusion(job.fuse).__enter__()
        self._work = work = Work(queue, defers=not self._region._history.why_unfused)
        program, memory = Program(Recipe("ptx", compiled.ptx, declaration_of=declarations.of)), Memory(work)
        queries = Queries(work.device, memory)
        parts = memory, queries, Copies(work, memory, program), Kernels(work, memory, queries, program), Streams(work)
        calls = calls_of([self, *parts])
        library = build.link(compiled, shim_source(calls))
        if compiled.log and job.shows_warnings:
            print(compiled.log, file=sys.stderr, flush=True)
        self._leave(Outcome(compiled.log))
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them
            signal.signal(number, signal.SIG_DFL)
        words = [ctypes.create_string_buffer(os.fsencode(each)) for each in (job.name, *job.arguments)]
        table = Table(calls, self._note_fault, self.give_up)
        arguments = (ctypes.c_void_p * (len(words) + 1))(*map(ctypes.addressof, words))
        table.load(library).kfuse_run_main(len(words), arguments)

    def kfuse_finish(self) -> None:
        """Called by `exit`, after the program's destructors."""
        try:
            if not self._has_faulted:
                self._work.wait(None)
        finally:
            self._leave(self._outcome._replace(report=self._region.report))

    def give_up(self, error: BaseException) -> NoReturn:
        """End the program, for a reason that no error code of CUDA's could give."""
        if not isinstance(error, Error):
            error = Error("kfuse failed while it ran the program:\n" + "".join(traceback.format_exception(error)))
        with contextlib.suppress(OSError):
            self._leave(self._outcome._replace(error=error))
        _LIBC.fflush(None)
        os._exit(1)

    def _note_fault(self, fault: DeviceError) -> int:
        self._has_faulted = True
        self._work.show_output()
        print(f"kfuse: {fault}", file=sys.stderr, flush=True)
        return status_of(fault)

    def _leave(self, outcome: Outcome) -> None:
        """Write the outcome for the parent, whole or not at all."""
        self._outcome = outcome
        (draft := self._folder / f"{OUTCOME}.new").write_bytes(pickle.dumps(outcome))
        draft.replace(self._folder / OUTCOME)
