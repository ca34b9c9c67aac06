"""Runs random programs in several processes, and prints what they covered. `make fuzz` calls it."""

import argparse
import collections
import contextlib
import gc
import hashlib
import itertools
import multiprocessing
import os
import random
import sys
import time
import traceback
from multiprocessing.connection import wait
from typing import NamedTuple

import kfuse
from footprints import audited
from fuzz.features import features, has_fused
from fuzz.programs import Program, as_test
from fuzz.rounds import run_round
from fuzz.running import check

_ROUND = 200
_HANG_SECONDS = 600  # on a busy machine, a program that uses up its planning budgets takes minutes
_PROGRESS_SECONDS = 60


class Passed(NamedTuple):
    identity: bytes
    fused: bool
    features: set[tuple[str, str]]


class Failed(NamedTuple):
    """Each failure of a round is smaller than the one before, so the last one stands."""

    seed: int
    program: Program
    error: str


def work(device, audits, seeds, parent):
    """Run rounds until one fails or the parent ends the process. It hears of each program first, in case of a crash."""
    gc.set_threshold(100_000)  # the default spends a tenth of the time collecting
    for seed in seeds:
        passed = set()

        def test(program, seed=seed, passed=passed):
            if program in passed:
                return
            parent.send(program)
            try:
                # A used queue plans by its history, so a failure might not repeat.
                with kfuse.Queue(device) as queue, audited() if audits else contextlib.nullcontext():
                    reports = check(queue, program)
            except Exception:
                parent.send(Failed(seed, program, traceback.format_exc(-4)))
                raise
            passed.add(program)
            identity = hashlib.sha256(repr(program).encode()).digest()
            parent.send(Passed(identity, has_fused(reports), features(program, reports)))

        run_round(seed, _ROUND, test)


class Campaign:
    def __init__(self):
        self.fused, self.failures, self.coverage = {}, {}, collections.Counter()
        self._started = time.monotonic()
        self._latest = {}
        """For each process that lives, the program that it last began, and when."""

    @property
    def seconds(self):
        return time.monotonic() - self._started

    def run(self, options):
        context, processes = multiprocessing.get_context("spawn"), []
        for job in range(options.jobs):
            ours, theirs = context.Pipe(duplex=False)
            seeds = range(options.seed + job, sys.maxsize, options.jobs)
            processes.append(
                context.Process(target=work, args=(options.device, options.audit, seeds, theirs), daemon=True)
            )
            processes[-1].start()
            theirs.close()
            self._latest[ours] = None, self.seconds
        next_progress = _PROGRESS_SECONDS
        with contextlib.suppress(KeyboardInterrupt):
            while self._latest and self.seconds < options.seconds and len(self.fused) < options.programs:
                self._listen()
                if self.seconds > next_progress:
                    next_progress += _PROGRESS_SECONDS
                    print(self.headline(), flush=True)
        for pipe in self._latest.keys() & self.failures.keys():  # still shrinking
            print(self.failures[pipe])
        for process in processes:
            process.kill()
            process.join()

    def _listen(self):
        for pipe in wait(list(self._latest), timeout=1):
            try:
                self._note(pipe, pipe.recv())
            except EOFError:
                self._lose(pipe, "its process ended")
        for pipe, (_, since) in list(self._latest.items()):
            if self.seconds - since > _HANG_SECONDS:
                self._lose(pipe, f"no answer in {_HANG_SECONDS} s")

    def _note(self, pipe, message):
        if isinstance(message, Program):
            self._latest[pipe] = message, self.seconds
        elif isinstance(message, Failed):
            self.failures[pipe] = f"Round {message.seed}: {message.error}\n{as_test(message.program)}"
        elif message.identity not in self.fused:
            self.fused[message.identity] = message.fused
            self.coverage.update(message.features)

    def _lose(self, pipe, why):
        """A process ends after its first failure, which is shown at once, since the others may go on for hours."""
        program, _ = self._latest.pop(pipe)
        self.failures.setdefault(pipe, f"{why}\n{as_test(program) if program else 'before its first program'}")
        print(self.failures[pipe], flush=True)

    def headline(self):
        ran, fused = len(self.fused), sum(self.fused.values())
        share = f"{fused} ({fused / max(ran, 1):.0%}) fused something"
        return f"{ran} distinct programs agreed in {self.seconds:.0f} s; {share}; {len(self.failures)} failed"

    def table(self):
        topics = itertools.groupby(sorted(self.coverage.items()), key=lambda item: item[0][0])
        return "\n".join(f"{topic:14}{', '.join(f'{case} {n}' for (_, case), n in cases)}" for topic, cases in topics)


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--seconds", type=float, help="stop after this long; 60 if there is no other limit")
    parser.add_argument("--programs", type=int, help="stop after this many distinct programs")
    parser.add_argument("--device", default="sim")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many processes")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="of the first round")
    parser.add_argument("--audit", action="store_true", help="on sim, also compare footprints with recorded accesses")
    options = parser.parse_args()
    options.seconds = options.seconds or (float("inf") if options.programs else 60)
    options.programs = options.programs or float("inf")
    print(f"device {options.device}, jobs {options.jobs}, seed {options.seed}", flush=True)

    os.environ["KFUSE_CACHE_MB"], os.environ["KFUSE_CACHE_DIR"] = "0", os.devnull  # nothing here is worth keeping
    campaign = Campaign()
    campaign.run(options)
    print(f"\nPrograms with each feature:\n{campaign.table()}\n\n{campaign.headline()}")
    if campaign.failures:
        sys.exit(1)
    if 2 * sum(campaign.fused.values()) < max(len(campaign.fused), 1):
        sys.exit("fewer than half of the programs fused anything")
