"""Times the workloads unfused, fused, replayed, as a CUDA graph and with the installed peers, and checks each result.

Each cell is the median time of a step in microseconds, and its ratio to the floor.
"""

import argparse
import importlib
import os
import sys

import numpy as np
from cuda.bindings import driver as cu

import kfuse
from check import SUMMED_BY_FLOAT_ATOMICS
from contenders import PEERS, Bench, Outcome, by_replay, installed, through_kfuse, to_host
from kfuse.backends.registry import find_device
from timing import call, cpu_bandwidth, gpu_bandwidth
from workloads import CPU_SIZE, GPU_SIZE, WORKLOADS


def faults(bench: Bench, outcomes: dict[str, Outcome]) -> list[str]:
    """Fused must equal unfused bit for bit, and everyone must agree with the formula in double precision."""
    unfused = outcomes["unfused"].results
    found = [
        f"{contender} changes {name}"
        for contender in ("fused", "replay")
        for name in sorted(unfused.keys() - SUMMED_BY_FLOAT_ATOMICS)
        if outcomes[contender].results[name].tobytes() != unfused[name].tobytes()
    ]
    xp = importlib.import_module("cupy") if bench.stream is not None and installed("cupy") else np
    inputs = bench.workload.inputs
    wide = {
        name: xp.asarray(data).astype(float if data.dtype.kind == "f" else data.dtype) for name, data in inputs.items()
    }
    for name, want in bench.workload.formula(xp, wide).items():
        for contender, outcome in outcomes.items():
            error = xp.linalg.norm(xp.asarray(outcome.results[name]).astype(float) - want)
            if not to_host(error <= 1e-4 * xp.linalg.norm(want)):
                found.append(f"{contender} has {name} wrong")
    return found


def measure(bench: Bench, peers: list[str], bandwidth: float) -> list[str]:
    outcomes = {"unfused": through_kfuse(bench, False), "fused": through_kfuse(bench, True), "replay": by_replay(bench)}
    outcomes |= {peer: outcome for peer in peers if (outcome := PEERS[peer](bench))}
    floor = bench.workload.floor_bytes / bandwidth
    found = faults(bench, outcomes)
    cells = (f"{name} {1e6 * each.seconds:.1f} ({each.seconds / floor:.3f})" for name, each in outcomes.items())
    kernels = f"{outcomes['unfused'].kernels} -> {outcomes['fused'].kernels}"
    print(
        f"{bench.name:10} {kernels:10} floor {1e6 * floor:.1f}", *cells, "; ".join(found) or "ok", sep="  ", flush=True
    )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--device", help="by default the GPU, or else the CPU")
    parser.add_argument("--size", type=int)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    device = find_device(arguments.device)
    stream = None if device.ordinal is None else int(call(cu.cuStreamCreate, 0))
    size = arguments.size or (CPU_SIZE if stream is None else GPU_SIZE)
    bandwidth = cpu_bandwidth() if stream is None else gpu_bandwidth(stream)
    print(f"{device.description}: copies {bandwidth / 1e9:.0f} GB/s; size {size}; microseconds (ratio to the floor)")

    found = []
    for name in arguments.names or WORKLOADS:
        workload = WORKLOADS[name](np.random.default_rng(size), size)
        found += measure(
            Bench(name, workload, kfuse.Queue(device.name, stream=stream), stream), arguments.peers, bandwidth
        )
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
