"""Times what `kfuse exec` costs a program that it cannot speed up: at its start, and in each call. It needs a GPU.

A host's speed can change by more than that within a second, so the program runs with and without kfuse in short turns.
Two processes of one script can differ by a tenth, so each way has several.
"""

import contextlib
import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CALLS = {"cuCtxGetDevice": "a getter", "cuCtxGetCacheConfig": "a call that submits first", "cuLaunchKernel": "a launch"}
STARTS, PROCESSES, SCRIPT_TURNS, STEPS = 5, 5, 30, "500"
EXEC = [sys.executable, "-m", "kfuse", "exec", "--"]


def time_starts(program: str) -> None:
    def seconds(command: list[str]) -> float:
        begun = time.time()
        return float(subprocess.check_output(command)) - begun

    starts = zip(*((seconds([program]), seconds([*EXEC, program])) for _ in range(STARTS)), strict=True)
    print("up to the first launch: {:.3f} s alone, {:.3f} s under kfuse".format(*map(statistics.median, starts)))


def time_calls(program: str) -> None:
    lines = [line.split() for line in subprocess.check_output([*EXEC, program, "calls"], text=True).splitlines()]
    for call, words in CALLS.items():
        turns = [(float(alone), float(under)) for name, alone, under in lines if name == call]
        low, more, high = statistics.quantiles(under - alone for alone, under in turns)
        usual = statistics.median(alone for alone, _ in turns)
        print(f"{words}: {usual:.0f} ns alone, {more:.0f} ns more under kfuse (quartiles {low:.0f} and {high:.0f})")


def time_script(library: str) -> None:
    def turn(process: subprocess.Popen[bytes]) -> tuple[float, bytes]:
        process.stdin.write(b"\n")
        seconds, checksum = process.stdout.readline().split()
        return float(seconds), checksum

    script = [sys.executable, str(Path(__file__).with_name("foreign_scripts.py")), library, STEPS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(subprocess.Popen(way, **pipes)) for way in [script, EXEC + script] * PROCESSES]
        turns = [list(map(turn, processes)) for _ in range(1 + SCRIPT_TURNS)]
    totals = [sum(seconds for seconds, _ in own[1:]) for own in zip(*turns, strict=True)]  # at first, others still load
    alone, under = totals[::2], totals[1::2]
    differs = "" if all(len({checksum for _, checksum in each}) == 1 for each in turns) else ", and ITS RESULTS DIFFER"
    print(
        f"a {library} loop: {min(alone):.3f} to {max(alone):.3f} s alone, {min(under):.3f} to {max(under):.3f} s under "
        f"kfuse, {sum(alone) / sum(under):.2f} x{differs}"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("kernels") / "forwarded.cu", f"{folder}/forwarded"
        subprocess.run(["nvcc", "-O2", "-arch=sm_90", source, "-lcuda", "-ldl", "-o", program], check=True)
        time_starts(program)
        time_calls(program)
    for library in filter(importlib.util.find_spec, ("torch", "jax")):
        time_script(library)


if __name__ == "__main__":
    main()
