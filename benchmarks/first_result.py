"""Times each workload's first result in a new process: with an empty disk cache (cold), and then again (warm).

The clock runs from reading the kernels' source until the device has finished one fused step. Before it starts, the
libraries are imported, the queue is made and the arrays are on the device. Making a queue also starts a worker process,
and on a GPU loads the launch loop while the driver makes its context.
"""

import argparse
import functools
import hashlib
import importlib
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import kfuse
from check import SUMMED_BY_FLOAT_ATOMICS
from contenders import INTERPOLATING_FORMULAS, UNROLLED_FORMULAS, bind
from workloads import WORKLOADS, Workload

SIZE = 1 << 22
"""Large enough for the plans of a full-sized run, and quick to fill with random numbers."""


def through_kfuse(workload: Workload, device: str | None) -> dict[str, Any]:
    queue = kfuse.Queue(device)
    arrays = {name: queue.array(data) for name, data in workload.inputs.items()}
    for name, layout in workload.fresh.items():
        arrays[name] = queue.array(np.zeros(*layout)) if name in workload.outputs else queue.empty(*layout)
    launches = [(each, [bind(argument, arrays) for argument in each.args]) for each in workload.launches]
    module = None
    if workload.file.suffix == ".py":  # importing it compiles nothing
        module = runpy.run_path(str(workload.file))
        importlib.import_module("kfuse.interop.numba.catching")
    queue.wait()

    start = time.perf_counter()
    kernels = module or kfuse.Program.from_file(workload.file)
    with queue.fusion():
        for each, arguments in launches:
            queue.launch(kernels[each.kernel], each.grid, each.block, *arguments, shared_bytes=each.shared_bytes)
        queue.discard(*(arrays[name] for name in workload.dead))
    queue.wait()
    seconds = time.perf_counter() - start

    results = b"".join(arrays[name].numpy().tobytes() for name in sorted({*workload.outputs} - SUMMED_BY_FLOAT_ATOMICS))
    stats = kfuse.stats()
    bits = hashlib.sha256(results).hexdigest()
    return {"seconds": seconds, "bits": bits, "compiles": stats.compiles, "disk_hits": stats.disk_hits}


def through_torch(workload: Workload, device: str | None) -> dict[str, Any]:
    import torch._dynamo
    import torch._inductor.compile_fx

    where = "cuda" if kfuse.Queue(device).device.startswith("cuda") else "cpu"
    synchronize = getattr(torch, where).synchronize
    inputs = {name: torch.from_numpy(data).to(where) for name, data in workload.inputs.items()}
    synchronize()
    start = time.perf_counter()
    torch.compile(lambda arrays: workload.formula(torch, arrays), dynamic=False)(inputs)
    synchronize()
    return {"seconds": time.perf_counter() - start}


CONTENDERS = {"kfuse": through_kfuse, "torch": through_torch}


def in_new_process(contender: str, name: str, arguments: argparse.Namespace, folder: str) -> dict[str, Any]:
    caches = ("KFUSE_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    environment = os.environ | {cache: f"{folder}/{name}/{cache}" for cache in caches} | {"KFUSE_CACHE_MB": ""}
    command = [sys.executable, __file__, name, "--once", contender, "--size", str(arguments.size)]
    command += ["--device", arguments.device] if arguments.device else []
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def compare(arguments: argparse.Namespace, folder: str) -> bool:
    """Print a line for each workload, and return whether every warm run compiled nothing and gave the same bits."""
    names = arguments.names or list(WORKLOADS)
    peers = [name for name in names if arguments.torch and name not in UNROLLED_FORMULAS | INTERPOLATING_FORMULAS]

    def run_all(contender: str, names: list[str]) -> dict[str, dict[str, Any]]:
        run = functools.partial(in_new_process, contender, arguments=arguments, folder=folder)
        with ThreadPoolExecutor(arguments.jobs) as pool:
            return dict(zip(names, pool.map(run, names), strict=True))

    colds, warms, torches = run_all("kfuse", names), run_all("kfuse", names), run_all("torch", peers)
    for name, cold, warm in zip(names, colds.values(), warms.values(), strict=True):
        line = f"{name:10} cold {cold['seconds']:6.3f} s  warm {warm['seconds']:6.4f} s"
        line += f" ({warm['seconds'] / cold['seconds']:.3f} of cold)"
        if peer := torches.get(name):
            line += f"  torch.compile {peer['seconds']:5.2f} s (cold is {cold['seconds'] / peer['seconds']:.2f} of it)"
        bits = "the same bits" if warm["bits"] == cold["bits"] else "OTHER BITS"
        print(f"{line}  warm: {warm['compiles']} compiles, {warm['disk_hits']} disk hits, {bits}")
    return all(warms[name]["bits"] == colds[name]["bits"] and not warms[name]["compiles"] for name in names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--device", help="by default the GPU, or else the CPU")
    parser.add_argument("--size", type=int, default=SIZE)
    parser.add_argument("--jobs", type=int, default=max(1, len(os.sched_getaffinity(0)) // 3), help="side by side")
    parser.add_argument("--torch", action="store_true", help="also time torch.compile with empty caches")
    parser.add_argument("--once", choices=CONTENDERS, help="time one workload in this process, and print JSON")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    if arguments.once:
        workload = WORKLOADS[arguments.names[0]](np.random.default_rng(0), arguments.size)
        print(json.dumps(CONTENDERS[arguments.once](workload, arguments.device)))
        return
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not compare(arguments, folder))


if __name__ == "__main__":
    main()
