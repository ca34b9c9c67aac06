"""Runs the kernel tests in numba-cuda's wheel, each inside a region, so that its launches go through kfuse.

A test that fails runs twice more: under plain Numba, and through kfuse with Numba compiling each kernel as well. If
only the first run fails, its answers are right, and it looks at what Numba compiled. The exit status is 1 if any test
gives a different answer. It needs pytest-xdist, filecheck and cffi, and is also the plugin that pytest loads.
"""

import argparse
import collections
import contextlib
import faulthandler
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import kfuse

KFUSE, COMPILING, NUMBA = "kfuse", "compiling", "numba"
ABOUT_CALLS = re.compile(r"DID NOT WARN|Warning not triggered|to (be|have been) called|Calls not found")
ENDED = ("passed", "failed", "skipped")
LONGEST_TEST = 600


# In pytest


class Module(pytest.Module):
    """pytest would import it as part of the package `cuda`, which is another."""

    def _getobj(self):
        return importlib.import_module(f"numba.cuda.tests.cudapy.{self.path.stem}")


class Log:
    """A line for each test when it is found, and another when it has ended."""

    def __init__(self, folder: Path, mode: str) -> None:
        self.path = folder / f"{mode}.jsonl"

    def write(self, test: str, outcome: str, **details: object) -> None:
        with self.path.open("a") as log:
            log.write(json.dumps({"test": test, "outcome": outcome, "launches": 0, "fallbacks": {}} | details) + "\n")

    def read(self, *outcomes: str) -> dict[str, dict]:
        results = map(json.loads, self.path.read_text().splitlines() if self.path.exists() else [])
        return {each["test"]: each for each in results if each["outcome"] in (outcomes or ENDED)}


class Controller:
    def __init__(self, log: Log) -> None:
        self.log = log

    def pytest_collectreport(self, report):
        if report.failed:
            self.log.write(report.nodeid, "unimported", error=report.longreprtext[-3000:])

    def pytest_xdist_node_collection_finished(self, ids):
        for test in set(ids) - set(self.log.read("found")):
            self.log.write(test, "found")

    def pytest_handlecrashitem(self, crashitem):
        if crashitem not in self.log.read("failed"):
            self.log.write(crashitem, "failed", error="it crashed or hung")


class Worker:
    def __init__(self, log: Log, settings: dict) -> None:
        self.log, self.mode, self.done = log, settings["mode"], set(log.read())
        self.queue, self.result = kfuse.Queue(settings["device"]), {}
        if not hasattr(np, "row_stack"):  # plain Numba needs it too
            np.row_stack = np.vstack
        if self.mode == COMPILING:
            compile_with_numba_too()

    @pytest.fixture(scope="class")
    def initialize_from_pytest_config(self, request):
        """The wheel's tests ask for this, and its conftest.py is not shipped."""
        request.cls._dump_failed_filechecks = False

    def pytest_collect_directory(self, path, parent):
        return pytest.Dir.from_parent(parent, path=path)

    def pytest_pycollect_makemodule(self, module_path, parent):
        return Module.from_parent(parent, path=module_path)

    def pytest_collection_modifyitems(self, items):
        items.reverse()  # the slowest are late in the alphabet

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        if item.nodeid in self.done:
            pytest.skip("it is in the log")
        self.result = {"test": item.nodeid, "outcome": "passed", "seconds": 0}
        faulthandler.dump_traceback_later(LONGEST_TEST, exit=True, file=sys.__stderr__)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        if self.mode == NUMBA:
            return (yield)
        region = self.queue.fusion()
        try:
            with region:
                return (yield)
        finally:
            outside = [each.detail for each in region.report.refusals if each.reason is kfuse.Reason.FOREIGN_KERNEL]
            self.result |= {
                "launches": region.report.launches - len(outside),
                "fallbacks": collections.Counter(each.partition(": ")[2] for each in outside),
            }

    def pytest_runtest_logreport(self, report):
        if not self.result:
            return
        self.result["seconds"] += report.duration
        if report.failed and self.result["outcome"] != "failed":
            self.result |= {"outcome": "failed", "error": report.longreprtext[-3000:]}
        elif report.skipped and type(report) is pytest.TestReport and self.result["outcome"] == "passed":
            self.result["outcome"] = "skipped"
        if report.when == "teardown":
            faulthandler.cancel_dump_traceback_later()
            self.log.write(**self.result)
            self.result = {}
            try:
                self.queue.wait()
            except kfuse.DeviceError:  # every later test would fail; xdist starts another worker
                os._exit(1)


def compile_with_numba_too() -> None:
    from numba.cuda import dispatcher

    with kfuse.Queue("cpu").fusion():  # so that kfuse's hooks lie beneath these
        call, for_all = dispatcher.CUDADispatcher.call, dispatcher.ForAll.__call__

    keyword = dispatcher._LAUNCH_CONFIG_KW

    def compile_and_call(kernel, arguments, configuration):
        with contextlib.suppress(Exception):
            dispatcher._dispatcher.Dispatcher._cuda_call(kernel, *arguments, **{keyword: configuration})
        return call(kernel, arguments, configuration)

    def specialize_and_call(tasks, *arguments):
        with contextlib.suppress(Exception):
            tasks.dispatcher.specialize(*arguments)
        return for_all(tasks, *arguments)

    dispatcher.CUDADispatcher.call, dispatcher.ForAll.__call__ = compile_and_call, specialize_and_call


def pytest_configure(config):
    settings = json.loads(os.environ["NUMBA_SUITE"])
    log = Log(Path(settings["folder"]), settings["mode"])
    config.pluginmanager.register(Worker(log, settings) if hasattr(config, "workerinput") else Controller(log))


# In the script


def start(mode: str, tests: list[str], jobs: int, arguments: argparse.Namespace) -> subprocess.Popen:
    root = Path(importlib.util.find_spec("numba_cuda").origin).parent / "numba/cuda/tests/cudapy"
    settings = {"mode": mode, "device": arguments.device, "folder": str(arguments.log)}
    paths = [Path(__file__).resolve().parent, Path(kfuse.__file__).parents[1], os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {
        "NUMBA_SUITE": json.dumps(settings),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "KFUSE_CACHE_DIR": tempfile.mkdtemp(),
    }
    command = [sys.executable, "-m", "pytest", "-p", "xdist", "-p", Path(__file__).stem, "-p", "no:cacheprovider"]
    command += ["-q", "--tb=short", "--assert=plain", "--disable-warnings", "--continue-on-collection-errors"]
    command += ["-c", os.devnull, f"--rootdir={root}", f"-n{jobs}", "--maxschedchunk=2", "--max-worker-restart=200"]
    with (arguments.log / f"{mode}.txt").open("w") as output:
        command += [str(root / test) for test in tests or [""]]
        options = {"stdout": output, "stderr": output, "start_new_session": True}
        return subprocess.Popen(command, cwd=tempfile.mkdtemp(), env=environment, **options)


def wait(runs: list[subprocess.Popen], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    try:
        for run in runs:
            with contextlib.suppress(subprocess.TimeoutExpired):
                run.wait(deadline - time.monotonic())
    finally:
        for run in runs:
            if run.poll() is None:
                os.killpg(run.pid, signal.SIGKILL)


def summarise(folder: Path) -> bool:
    """Return whether every test that passes under Numba gives the same answers through kfuse."""
    first, compiling, plain = (Log(folder, mode).read() for mode in (KFUSE, COMPILING, NUMBA))
    seen = Log(folder, KFUSE).read("found")
    ran = {test: result for test, result in first.items() if result["outcome"] != "skipped"}
    print(f"{len(seen)} tests: {len(ran)} ran, {len(first) - len(ran)} skipped themselves,", end=" ")
    print(f"{len(seen) - len(first)} did not end in time")

    for file in sorted(set(Log(folder, KFUSE).read("unimported")) - {test.partition("::")[0] for test in seen}):
        print(f"  {file} cannot be imported")

    kinds = collections.Counter((bool(each["launches"]), bool(each["fallbacks"])) for each in ran.values())
    print(f"  {kinds[True, False]} went through kfuse, {kinds[True, True]} did so in part,", end=" ")
    print(f"{kinds[False, True]} fell back, and {kinds[False, False]} launched nothing")
    reasons = sum((collections.Counter(each["fallbacks"]) for each in ran.values()), collections.Counter())
    print(f"{sum(each['launches'] for each in ran.values())} launches went through kfuse; {reasons.total()} fell back")
    for reason, count in reasons.most_common():
        print(f"  {count:6} {reason[:110]}")

    verdicts = collections.defaultdict(list)
    for test in sorted(test for test, result in ran.items() if result["outcome"] == "failed"):
        verdicts[verdict(compiling.get(test), plain.get(test))].append(test)
    print(f"{len(ran) - sum(map(len, verdicts.values()))} tests passed")
    for name, tests in sorted(verdicts.items()):
        print(f"{len(tests)} {name}", *(tests if name != ALSO_FAIL else ()), sep="\n  ")
    return bool(ran) and not verdicts.keys() & {DIFFERENT, UNJUDGED}


ALSO_FAIL, UNJUDGED = "fail under plain Numba too", "failed, and were not run again in time"
DIFFERENT = "give a different answer, or a different error"


def verdict(compiling: dict | None, plain: dict | None) -> str:
    if plain is not None and plain["outcome"] != "passed":
        return ALSO_FAIL
    if compiling is not None and compiling["outcome"] == "passed":
        return "inspect what Numba compiled, and pass once it has"
    if plain is None or compiling is None:
        return UNJUDGED
    return "watch Numba's own calls or warnings" if ABOUT_CALLS.search(compiling["error"]) else DIFFERENT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="*", metavar="TEST", help="such as test_atomics.py; by default all")
    parser.add_argument("--device", help="by default the GPU, or else the CPU")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many processes; by default one a core")
    parser.add_argument(
        "--seconds", type=float, default=1e6, help="the most that the first run may take, and the reruns"
    )
    parser.add_argument("--log", type=Path, help="a folder for the results; the tests that it holds are not run again")
    arguments = parser.parse_args()
    arguments.log = (arguments.log or Path(tempfile.mkdtemp())).resolve()
    arguments.log.mkdir(parents=True, exist_ok=True)
    wait([start(KFUSE, arguments.tests, arguments.jobs, arguments)], arguments.seconds)
    if not Log(arguments.log, KFUSE).read():
        sys.exit(f"no test ran:\n{(arguments.log / f'{KFUSE}.txt').read_text()[-3000:]}")
    failed, reruns = set(Log(arguments.log, KFUSE).read("failed")), []
    for mode in (COMPILING, NUMBA):
        if tests := sorted(failed - set(Log(arguments.log, mode).read())):
            reruns.append(start(mode, tests, min(len(tests), arguments.jobs // 2) or 1, arguments))
    wait(reruns, arguments.seconds)
    is_same = summarise(arguments.log)
    print(f"The failures are in {arguments.log}")
    sys.exit(not is_same)


if __name__ == "__main__":
    main()
