"""Serves the forwarder of one process. If this fails or is killed, the program goes on as it was written."""

import concurrent.futures
import contextlib
import functools
import inspect
import os
import pickle
import struct
import time
from collections.abc import Callable, Iterable

from kfuse import workers
from kfuse.backends.nvptx.resources import Resources
from kfuse.cache import store
from kfuse.errors import VerificationError
from kfuse.frontends import sources
from kfuse.frontends.binaries.native import Driver, LoadedModule
from kfuse.frontends.binaries.recompiling import Source
from kfuse.frontends.cuda.declarations import Declarations
from kfuse.interop.driver import bursts
from kfuse.interop.driver.accounts import Accounts
from kfuse.interop.driver.bursts import Excerpt, Excerpts, Gap, Pace
from kfuse.interop.driver.checks import Checks
from kfuse.interop.driver.commands import Seen
from kfuse.interop.driver.contests import Contests
from kfuse.interop.driver.context import Context, Use
from kfuse.interop.driver.device import RemoteDevice
from kfuse.interop.driver.kernels import Module, NativeKernel
from kfuse.interop.driver.lines import Lines
from kfuse.interop.driver.memory import Memory, Remote
from kfuse.interop.driver.messages import FREE, Entry, News, Order, Shape, Timed, entries_in, words
from kfuse.interop.driver.offers import Offers
from kfuse.interop.driver.reporting import Reporter
from kfuse.interop.driver.settings import Settings
from kfuse.interop.driver.twins import Twin
from kfuse.interop.driver.verdicts import Verdict, Verdicts
from kfuse.planner import client
from kfuse.report import Report
from kfuse.scheduler.regions import why_unfused
from kfuse.settings import is_on


class Session:
    """A method `on_x` takes the news `X`: a parameter for each of its words, and then its bytes."""

    def __init__(self, offers: Offers, verdicts: Verdicts, pid: int, settings: Settings, reporter: Reporter) -> None:
        self._channel, self._pid, self._settings, self._reporter = offers.channel, pid, settings, reporter
        self._contexts: dict[int, Context] = {}
        self._modules: dict[int, Module] = {}
        self._kernels: dict[int, NativeKernel] = {}
        self._verdicts, self._twins = verdicts, list[Twin]()
        self._memory, self._pace, self._lines = Memory(), Pace(), Lines()
        self._offers, self._contests = offers, Contests(offers, Checks() if settings.verifies else None)
        cause = why_unfused(settings.fuses or is_on("KFUSE_DISABLE"))  # that variable has cleared `fuses`
        self._accounts = Accounts(self._kernels, self._lines, cause, settings.waits)
        self._excerpts, self._excerpts_across_waits = Excerpts(Gap.WAIT), Excerpts(Gap.OTHER)
        self._failure: VerificationError | None = None
        """For the end of its region to raise."""
        self._has_skippable_waits = self._is_between_bursts = self._has_exited = False
        texts = [sources.decode(sources.read_bytes(each), str(each), str(each)) for each in settings.sources]
        self._declaration_of = Declarations("\n".join(texts)).of if texts else None

    def run(self) -> None:
        readers = [_reader(getattr(self, f"on_{each.name.lower()}")) for each in News]
        with contextlib.suppress(EOFError):
            while not self._has_exited:
                for kind, body in self._channel.receive(self._pace.timeout()):
                    readers[kind](body)
                self._advance()
        if self._has_exited:
            self._conclude()

    # What the program has

    def on_context(self, number: int, capability: int, shared: int, threads: int, version: int, card: bytes) -> None:
        name, driver, settings = card.decode(errors="replace"), Driver(capability, version), self._settings
        device = RemoteDevice(name, driver, shared, threads, settings.device)
        parts = self._kernels, self._contests, self._accounts
        self._contexts[number] = Context(number, device, *parts, defers_all=settings.defers_all)
        self._reporter.note_user(self._pid)

    def on_module(self, number: int, has_options: int, source_bytes: int, data: bytes) -> None:
        origin, _, rest = data.partition(b"\0")
        source = Source.decode(rest[:source_bytes]) if source_bytes else None
        code = functools.partial(LoadedModule, rest[source_bytes:], has_options=bool(has_options), source=source)
        self._modules[number] = Module(number, os.fsdecode(origin), code, self._declaration_of)

    def on_kernel(
        self,
        number: int,
        context: int,
        module: int,
        has_layout: int,
        registers: int,
        shared: int,
        local: int,
        data: bytes,
    ) -> None:
        symbol, _, layout = data.partition(b"\0")
        name, usage = symbol.decode(errors="replace"), Resources("", registers, shared, local)
        device = self._contexts[context].device
        self._kernels[number] = NativeKernel(name, self._modules[module], device, layout if has_layout else None, usage)

    def on_allocation(self, start: int, stop: int, is_shared: int, context: int, module: int, symbol: bytes) -> None:
        self._memory = self._memory.with_change(start, Remote(start, stop, bool(is_shared)))
        if symbol:
            self._memory.variables[context, module, symbol.decode(errors="replace")] = start

    def on_freed(self, start: int, _nothing: bytes) -> None:
        self._memory = self._memory.with_change(start, None)

    # What it launches

    def on_seen(self, context: int, lane: int, gap: int, position: int, still_to_come: int, data: bytes) -> None:
        (seen,) = self._seen(entries_in(data), position, follows_a_wait=gap == Gap.WAIT)
        if kernel := self._kernels.get(seen.entry.shape.kernel):
            kernel.sightings += 1
        self._has_skippable_waits |= gap == Gap.WAIT and self._settings.reports and not self._settings.skips_syncs
        self._is_between_bursts = not still_to_come
        for excerpts in (self._excerpts, self._excerpts_across_waits):
            excerpts.add(context, lane, gap, seen)
            if not still_to_come:
                excerpts.finish(has_end=False)

    def on_line(self, time: int, text: bytes) -> None:
        self._lines.note(time, os.fsdecode(text))

    def on_question(self, numbers: bytes) -> None:
        self._describe(number for (number,) in struct.iter_unpack("<Q", numbers))
        self._channel.send(Order.SCHEDULE)

    def on_batch(self, context: int, is_flush: int, end: int, data: bytes) -> None:
        entries = list(entries_in(data))
        batch = self._seen(entries, end - sum(each.shape.kernel != FREE for each in entries))
        self._describe(each.entry.shape.kernel for each in batch)  # the forwarder may have had them from the disk
        self._channel.send(Order.SCHEDULE, words(*self._contexts[context].schedule(batch, bool(is_flush))))

    def on_graph(self, context: int, number: int, waits: int, data: bytes) -> None:
        entries = self._seen(entries_in(data), self._accounts.launches)
        self._describe(each.entry.shape.kernel for each in entries)
        if waits:  # it asks for each run when it builds the twin, and a graph cannot stop for a check
            self._verdicts.send(number, Verdict.DROP if self._settings.verifies else Verdict.KEEP)
        else:
            self._twins.append(Twin(number, self._contexts[context], self._verdicts, entries))

    def _seen(self, entries: Iterable[Entry], position: int, *, follows_a_wait: bool = False) -> list[Seen]:
        found = []
        for entry in entries:
            memory = self._memory.kept().with_blocks(entry.blocks)
            found.append(seen := Seen(entry, memory, position, follows_a_wait, self._lines.of(entry)))
            position += not seen.is_a_free
        return found

    # What has run

    def on_switched(self, fuses: int, _nothing: bytes) -> None:
        self._accounts.wants_plans = bool(fuses)

    def on_written(self, _context: int, reach: int, shape: bytes) -> None:
        self._accounts.note_written(Shape.decode(shape), reach)

    def on_ran(self, way: int, _nothing: bytes) -> None:
        self._accounts.note_run(*self._contests.way(way))

    def on_blamed(self, cause: bytes) -> None:
        self._accounts.blame(cause.decode())

    def on_times(self, kind: int, number: int, _detail: int, data: bytes) -> None:
        seconds = [milliseconds / 1000 for (milliseconds,) in struct.iter_unpack("<f", data)]
        if seconds and kind == Timed.KERNEL and self._settings.device is None:
            self._accounts.note_time(number, *seconds)

    def on_difference(self, check: int, start: int, data: bytes) -> None:
        assert self._contests.checks
        error, has_regions = self._contests.checks.judge(check, start, data), self._settings.has_only_regions
        if has_regions:
            self._failure = self._failure or error
        elif error:
            self._reporter.hand_over_failure(error, self._pid)
        self._channel.send(Order.JUDGEMENT, words(bool(error) and not has_regions))

    def on_doubted(self, plan: int, _nothing: bytes) -> None:
        if piece := self._contests.pieces.get(plan):
            self._accounts.doubt(piece)

    def on_marked(self, mark: int, position: int, _nothing: bytes) -> None:
        self._accounts.mark(mark, position)

    def on_report(self, first: int, last: int, _nothing: bytes) -> None:
        self._describe(number for number, kernel in self._kernels.items() if kernel.sightings)
        self._channel.send(Order.ANSWER, pickle.dumps((self._accounts.between(first, last), self._failure)))
        self._failure = None

    def on_recall(self, _nothing: bytes) -> None:
        """`Offers` has answered."""

    def on_expected(self, _nothing: bytes) -> None:
        """That was for the reception."""

    def on_exit(self, _nothing: bytes) -> None:
        self._has_exited = True

    # Deciding

    def _describe(self, numbers: Iterable[int]) -> None:
        known = {number: self._kernels[number] for number in numbers if number in self._kernels}
        if new := {number: kernel for number, kernel in known.items() if not kernel.is_prepared}:
            self._pace.hurry()
            workers.run_each(NativeKernel.prepare, list(new.values()))
        for number, kernel in new.items():
            self._offers.describe(number, kernel.description())

    def _advance(self) -> None:
        """Study what has been seen, and use the plans that have come. A kernel that comes once is not worth lifting."""
        least = 2 if self._settings.fuses else 1
        self._describe(number for number, kernel in self._kernels.items() if kernel.sightings >= least)
        begun = time.monotonic()
        for excerpt in self._excerpts.due():
            context = self._contexts[excerpt.context]
            self._study(excerpt, context.offer if self._settings.fuses else self._accounts.suggest_fusing)
        for excerpt in self._excerpts_across_waits.due():
            if self._has_skippable_waits:
                self._study(excerpt, self._accounts.suggest_skipping)
        if self._is_between_bursts:
            self._pace.rest(time.monotonic() - begun)
            self._is_between_bursts = False
        for context in self._contexts.values():
            context.collect()
        self._contests.conclude()
        self._twins = [twin for twin in self._twins if not twin.advance()]
        if self._pace.take():
            self._channel.send(Order.WATCH, words(bursts.LENGTH))

    def _study(self, excerpt: Excerpt, use: Use) -> None:
        context = self._contexts[excerpt.context]
        runs = list(context.translator.runs_in(excerpt.from_a_step()))
        for k, run in enumerate(runs):
            has_start, has_end = k > 0 or excerpt.has_start, k + 1 < len(runs) or excerpt.has_end
            context.study(run, use, has_start=has_start, has_end=has_end, at_first_sight=not self._settings.fuses)

    def _conclude(self) -> None:
        """A report waits for the plans that were asked for. Otherwise they only reach the disk cache."""
        if self._settings.reports:
            self._finish_planning()
            resident = max((each.device.target.resident_threads for each in self._contexts.values()), default=0)
            self._reporter.hand_over(Report(self._accounts.between(), resident), self._pid)
        for log in (log for context in self._contexts.values() for log in context.logs):
            log.close()
        self._channel.send(Order.FAREWELL)
        if store.is_on():
            self._finish_planning()

    def _finish_planning(self) -> None:
        for excerpts in (self._excerpts, self._excerpts_across_waits):
            excerpts.finish(has_end=True)
        self._advance()
        answers = [order.answer for each in self._contexts.values() for order, _ in each.orders.values()]
        with contextlib.suppress(TimeoutError):
            for _ in concurrent.futures.as_completed(answers, client.DEADLINE_SECONDS):
                for context in self._contexts.values():  # at once, since the next run may be waiting for this one
                    context.collect()
        for twin in self._twins:
            twin.advance()


def _reader(method: Callable[..., None]) -> Callable[[bytes], None]:
    head = struct.Struct(f"<{len(inspect.signature(method).parameters) - 1}Q")
    return lambda body: method(*head.unpack_from(body), body[head.size :])
