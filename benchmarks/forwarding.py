"""Times what `kfuse exec` costs a program that it cannot speed up: at its start, and in each call. It needs a GPU."""

import importlib.util
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CALLS = ("a getter", "a call that submits first", "a launch")
STARTS, RUNS, SCRIPT_RUNS, STEPS = 5, 3, 2, "20000"
EXEC = [sys.executable, "-m", "kfuse", "exec", "--"]


def figures(command: list[str]) -> list[float]:
    """Return the seconds up to the first launch, and the nanoseconds of each kind of call."""
    begun = time.time()
    first_launch, *calls = map(float, subprocess.check_output(command).split())
    return [first_launch - begun, *calls]


def loop_seconds(command: list[str]) -> float:
    errors = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return float(re.findall(r"^seconds (\S+)", errors, re.MULTILINE)[-1])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("kernels") / "forwarded.cu", f"{folder}/forwarded"
        subprocess.run(["nvcc", "-O2", "-arch=sm_90", source, "-lcuda", "-o", program], check=True)
        ways = [program], [*EXEC, program]
        starts = zip(*([figures(way)[0] for way in ways] for _ in range(STARTS)), strict=True)
        print("up to the first launch: {:.3f} s alone, {:.3f} s under kfuse".format(*map(statistics.median, starts)))
        runs = [[figures([*way, "calls"])[1:] for way in ways] for _ in range(RUNS)]
        for k, call in enumerate(CALLS):
            alone, under = (min(run[way][k] for run in runs) for way in (0, 1))
            print(f"{call}: {alone:.0f} ns alone, {under:.0f} ns under kfuse")
    for library in filter(importlib.util.find_spec, ("torch", "jax")):
        script = [sys.executable, str(Path(__file__).with_name("foreign_scripts.py")), library, STEPS]
        turns = zip(
            *([loop_seconds(way) for way in (script, [*EXEC, *script])] for _ in range(SCRIPT_RUNS)), strict=True
        )
        alone, under = map(min, turns)
        print(f"a {library} loop: {alone:.3f} s alone, {under:.3f} s under kfuse, {alone / under:.2f} x")


if __name__ == "__main__":
    main()
