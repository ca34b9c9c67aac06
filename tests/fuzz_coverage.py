"""Runs the fuzzer on a copy of kfuse, and prints the share of each package's lines that it reaches, in any process.

python tests/fuzz_coverage.py [the fuzzer's options]
"""

import collections
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import coverage

from planted_faults import FORWARDER, copy_project, rebuild

MEASURING = """
import os, threading, time, coverage
def start():
    measuring = coverage.Coverage({folder!r} + "/data/lines", data_suffix=True, include={folder!r} + "/kfuse/*")
    measuring.set_option("run:disable_warnings", ["no-data-collected", "already-imported"])
    measuring.start()
    def keep_saving():  # workers are killed, and save nothing at their end
        while not time.sleep(1):
            measuring.save()
    threading.Thread(target=keep_saving, daemon=True).start()
start()
os.register_at_fork(after_in_child=start)
"""


def python_lines(folder):
    """Yield each file with its numbers of lines that ran, and of all."""
    measured = coverage.Coverage(str(folder / "data/lines"))
    measured.combine()
    for file in folder.glob("kfuse/**/*.py"):
        _, lines, _, missing, _ = measured.analysis2(str(file))
        yield file, len(lines) - len(missing), len(lines)


def c_lines(folder):
    for notes in (folder / "kfuse" / FORWARDER).glob("*.gcno"):
        report = subprocess.run(["gcov", "--json-format", "--stdout", notes], capture_output=True, check=True).stdout
        for each in (each for each in json.loads(report)["files"] if each["file"].endswith(".c")):
            yield folder / each["file"], sum(line["count"] > 0 for line in each["lines"]), len(each["lines"])


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        copy_project(name)
        rebuild(name, f"{FORWARDER}/plans.c", CFLAGS="--coverage")
        (folder / "sitecustomize.py").write_text(MEASURING.format(folder=name))
        environment = os.environ | {"PYTHONPATH": f"{folder}:{folder}/tests"}
        subprocess.run([sys.executable, "-m", "fuzz", *sys.argv[1:]], cwd=folder, env=environment, check=True)
        reached, lines = collections.Counter(), collections.Counter()
        for file, ran, count in (*python_lines(folder), *c_lines(folder)):
            for package in file.relative_to(folder / "kfuse").parents[:-1]:
                reached[package], lines[package] = reached[package] + ran, lines[package] + count
        for package in sorted(+lines):
            print(f"{package!s:32} {reached[package] / lines[package]:4.0%} of {lines[package]:5}")


if __name__ == "__main__":
    main()
