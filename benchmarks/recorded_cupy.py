"""Times the workloads' formulas in CuPy, and the same code recorded by kfuse and replayed. It needs a GPU."""

import argparse
import sys
import time

import cupy
import numpy as np

import kfuse
from timing import gpu_seconds
from workloads import GPU_SIZE, WORKLOADS

FORMULAS = ("chain", "adam", "options", "harris", "layernorm")


def microseconds(step) -> float:
    return 1e6 * gpu_seconds(step, 0, lambda: None, steps=5)


def measure(name: str, size: int) -> bool:
    workload = WORKLOADS[name](np.random.default_rng(size), size)
    inputs = {key: cupy.asarray(data) for key, data in workload.inputs.items()}
    wanted = workload.formula(cupy, inputs)
    start = time.perf_counter()
    with kfuse.Queue("cuda").record() as graph:
        results = workload.formula(cupy, inputs)
    graph.replay().wait()
    first = time.perf_counter() - start
    agrees = all(cupy.linalg.norm(results[key] - want) <= 1e-5 * cupy.linalg.norm(want) for key, want in wanted.items())
    plain, replay = microseconds(lambda: workload.formula(cupy, inputs)), microseconds(graph.replay)
    line = f"{name:10} {graph.report.launches} -> {len(graph.report.kernels)} in {first:.1f} s"
    line += f"  CuPy {plain:.0f}  replay {replay:.0f} ({plain / replay:.1f} x)"
    if name == "chain":  # the others slice, or return several arrays by name
        fused = cupy.fuse(kernel_name=name)(lambda x, y: workload.formula(cupy, {"x": x, "y": y})["z"])
        by_cupy = microseconds(lambda: fused(inputs["x"], inputs["y"]))
        line += f"  cupy.fuse {by_cupy:.0f} ({by_cupy / replay:.2f} x)"
    print(line, "ok" if agrees else "wrong", sep="  ", flush=True)
    return bool(agrees)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(FORMULAS)}; by default all")
    parser.add_argument("--size", type=int, default=GPU_SIZE)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(FORMULAS):
        parser.error(f"no such formula: {', '.join(sorted(unknown))}")
    sys.exit(not all([measure(name, arguments.size) for name in arguments.names or FORMULAS]))  # noqa: C419


if __name__ == "__main__":
    main()
