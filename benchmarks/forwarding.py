"""Times what `kfuse exec` costs a program that it cannot speed up: at its start, and in each call. It needs a GPU.

A host's speed can change by more than that within a second, so the program runs with and without kfuse in short turns.
"""

import contextlib
import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CALLS = ("a getter", "a call that submits first", "a launch")
STARTS, CALL_TURNS, SCRIPT_TURNS, STEPS = 5, 150, 60, "500"
EXEC = [sys.executable, "-m", "kfuse", "exec", "--"]


def seconds_to_start(command: list[str]) -> float:
    begun = time.time()
    return float(subprocess.check_output(command)) - begun


def in_turns(command: list[str], count: int) -> list[list[list[float]]]:
    """Return, for each turn, the numbers that a command prints alone and under kfuse."""

    def turn(process: subprocess.Popen[bytes]) -> list[float]:
        process.stdin.write(b"\n")
        return list(map(float, process.stdout.readline().split()))

    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        processes = [stack.enter_context(subprocess.Popen(each, **pipes)) for each in (command, EXEC + command)]
        return [list(map(turn, processes)) for _ in range(count)]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("kernels") / "forwarded.cu", f"{folder}/forwarded"
        subprocess.run(["nvcc", "-O2", "-arch=sm_90", source, "-lcuda", "-o", program], check=True)
        starts = zip(
            *([seconds_to_start(way) for way in ([program], [*EXEC, program])] for _ in range(STARTS)), strict=True
        )
        print("up to the first launch: {:.3f} s alone, {:.3f} s under kfuse".format(*map(statistics.median, starts)))
        turns = in_turns([program, "calls"], CALL_TURNS)
        for k, call in enumerate(CALLS):
            low, more, high = statistics.quantiles(under[k] - alone[k] for alone, under in turns)
            usual = statistics.median(alone[k] for alone, _ in turns)
            print(f"{call}: {usual:.0f} ns alone, {more:.0f} ns more under kfuse (quartiles {low:.0f} and {high:.0f})")
    for library in filter(importlib.util.find_spec, ("torch", "jax")):
        turns = in_turns(
            [sys.executable, str(Path(__file__).with_name("foreign_scripts.py")), library, STEPS], SCRIPT_TURNS
        )
        alone, under = (sum(turn[way][0] for turn in turns) for way in (0, 1))
        differs = "" if all(one[1] == other[1] for one, other in turns) else ", and ITS RESULTS DIFFER"
        print(f"a {library} loop: {alone:.3f} s alone, {under:.3f} s under kfuse, {alone / under:.2f} x{differs}")


if __name__ == "__main__":
    main()
