"""Measures how long compiling takes. Each timing comes from a new process with an empty disk cache."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KERNELS = Path(__file__).parent / "kernels"
PROGRAMS = 64


def programs() -> list[str]:
    """The workloads' sources in turn, each with a kernel of its own, so that no two are the same."""
    texts = [path.read_text() for path in sorted(KERNELS.glob("*.cu"))]
    own = "\n__global__ void wave_{0}(double* x) {{ x[threadIdx.x] = sin({0}.5 * x[threadIdx.x]) + exp(x[{0}]); }}\n"
    return [texts[number % len(texts)] + own.format(number) for number in range(PROGRAMS)]


def time_compile_all(jobs: int) -> None:
    """The workers' start and the loading of NVRTC count. The driver's start, which any use of a GPU pays, does not."""
    import kfuse
    from kfuse.backends import driver

    sources = programs()
    driver.gpu_count()
    start, busy = time.perf_counter(), time.process_time()
    compiled = kfuse.compile_all(sources, jobs=jobs)
    print(time.perf_counter() - start, time.process_time() - busy)
    assert all(f"wave_{number}" in program for number, program in enumerate(compiled))


def in_new_process(call: str) -> list[float]:
    """Return the numbers that a function of this file prints."""
    script = f"import sys; sys.path.append({str(KERNELS.parent)!r}); import compiling; compiling.{call}"
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"KFUSE_CACHE_DIR": cache}
        output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    return [float(word) for word in output.split()]


def parallel() -> str:
    (eight, serial), (one, _) = (in_new_process(f"time_compile_all({jobs})") for jobs in (8, 1))
    times = f"{one:.2f} s with 1 job, {eight:.2f} s with 8 ({one / eight:.1f} x)"
    return f"{PROGRAMS} programs on {len(os.sched_getaffinity(0))} cores: {times}, {serial:.2f} s of it in the parent"


CASES = {case.__name__: case for case in (parallel,)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default all")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    for name in arguments.names or CASES:
        print(f"{name:10}", CASES[name](), flush=True)


if __name__ == "__main__":
    main()
