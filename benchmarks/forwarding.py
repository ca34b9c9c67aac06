"""Times what `kfuse exec` costs a program that it cannot speed up: at its start, and in each call. It needs a GPU.

A host's speed can change by more than that within a second, so the program runs with and without kfuse in short turns.
"""

import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CALLS = {"cuCtxGetDevice": "a getter", "cuCtxGetCacheConfig": "a call that submits first", "cuLaunchKernel": "a launch"}
STARTS, SCRIPT_TURNS, STEPS = 5, 60, "500"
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
    with subprocess.Popen(script, **pipes) as plain, subprocess.Popen(EXEC + script, **pipes) as forwarded:
        turns = [(turn(plain), turn(forwarded)) for _ in range(SCRIPT_TURNS)]
    alone, under = (sum(seconds for seconds, _ in way) for way in zip(*turns, strict=True))
    differs = "" if all(one[1] == other[1] for one, other in turns) else ", and ITS RESULTS DIFFER"
    print(f"a {library} loop: {alone:.3f} s alone, {under:.3f} s under kfuse, {alone / under:.2f} x{differs}")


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
