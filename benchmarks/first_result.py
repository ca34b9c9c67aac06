"""Times each workload's first result in a new process: with an empty disk cache (cold), and then again (warm).

The clock runs from reading the kernels' source until the device has finished one fused step. Before it starts, the
libraries are imported, the queue is made and the arrays are on the device. Making a queue also starts a worker process,
and on a GPU loads the launch loop while the driver makes its context.

A time loop's cold first result, in a region and recorded, is its planning time.

As a script, it is that new process: `first_result.py kfuse|replay|torch WORKLOAD DEVICE SIZE` prints figures as JSON.
"""

import hashlib
import importlib
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import kfuse
from check import exact_outputs
from contenders import NOT_FOR_TORCH, bind
from time_loops import TIMED_LOOPS
from workloads import WORKLOADS, Workload

SIZE = 1 << 22
"""Large enough for the plans of a full-sized run, and quick to fill with random numbers."""
CACHES = ("KFUSE_CACHE_DIR", "CUDA_CACHE_PATH", "CUPY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
CORES_FOR_EACH = 4


def through_kfuse(workload: Workload, device: str, *, records: bool = False) -> dict[str, Any]:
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
    with queue.record() if records else queue.fusion() as block:
        for each, arguments in launches:
            queue.launch(kernels[each.kernel], each.grid, each.block, *arguments, shared_bytes=each.shared_bytes)
        queue.discard(*(arrays[name] for name in workload.dead))
    if records:
        block.replay()
    queue.wait()
    seconds = time.perf_counter() - start

    results = b"".join(arrays[name].numpy().tobytes() for name in exact_outputs(workload))
    return {"seconds": seconds, "bits": hashlib.sha256(results).hexdigest(), "compiles": kfuse.stats().compiles}


def through_torch(workload: Workload, device: str) -> dict[str, Any]:
    import torch._dynamo
    import torch._inductor.compile_fx

    where = "cuda" if device.startswith("cuda") else "cpu"
    synchronize = getattr(torch, where).synchronize
    inputs = {name: torch.from_numpy(data).to(where) for name, data in workload.inputs.items()}
    synchronize()
    start = time.perf_counter()
    torch.compile(lambda arrays: workload.formula(torch, arrays), dynamic=False)(inputs)
    synchronize()
    return {"seconds": time.perf_counter() - start}


CONTENDERS = {"kfuse": through_kfuse, "replay": partial(through_kfuse, records=True), "torch": through_torch}


def caches_in(folder: str) -> dict[str, str]:
    """Return the environment in which every compiler keeps its cache in this folder."""
    return {cache: f"{folder}/{cache}" for cache in CACHES} | {"KFUSE_CACHE_MB": ""}


def in_new_process(contender: str, name: str, device: str, folder: str, size: int = SIZE) -> dict[str, Any]:
    command = [sys.executable, __file__, contender, name, device, str(size)]
    return json.loads(subprocess.check_output(command, env=os.environ | caches_in(f"{folder}/{name}")))


def side_by_side(run: Callable[[str], dict[str, Any]], names: list[str]) -> dict[str, dict[str, Any]]:
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // CORES_FOR_EACH)) as pool:
        return dict(zip(names, pool.map(run, names), strict=True))


def in_new_processes(contender: str, names: list[str], device: str, folder: str) -> dict[str, dict[str, Any]]:
    return side_by_side(lambda name: in_new_process(contender, name, device, folder), names)


def faults(cold: dict[str, Any], warm: dict[str, Any]) -> list[str]:
    found = ["the warm run gives other bits"] if warm["bits"] != cold["bits"] else []
    return found + ([f"the warm run compiles {warm['compiles']} kernels"] if warm["compiles"] else [])


def measure(names: list[str], device: str, *, with_torch: bool) -> dict[str, dict[str, Any]]:
    for_torch = [name for name in names if with_torch and name not in NOT_FOR_TORCH]
    with tempfile.TemporaryDirectory() as folder:
        colds, warms = (in_new_processes("kfuse", names, device, folder) for _ in range(2))
        torches = in_new_processes("torch", for_torch, device, folder)
    results = {
        name: {"cold": cold["seconds"], "warm": warms[name]["seconds"], "faults": faults(cold, warms[name])}
        for name, cold in colds.items()
    }
    for name, torch in torches.items():
        results[name]["torch.compile"] = torch["seconds"]
    return results


def measure_planning(names: list[str], device: str, size: int) -> dict[str, dict[str, Any]]:
    """Time loops are planned at the run's own size, since their numbers of steps and their tiles depend on it."""

    def run(name: str) -> dict[str, Any]:
        seconds, found = {}, []
        for way, contender in (("region", "kfuse"), ("replay", "replay")):
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                try:
                    seconds[way] = in_new_process(contender, name, device, folder, size)["seconds"]
                except subprocess.CalledProcessError as error:
                    found.append(f"the process that plans its {way} ended with status {error.returncode}")
        return {"seconds": seconds, "faults": found}

    return side_by_side(run, names)


if __name__ == "__main__":
    contender, name, device, size = sys.argv[1:]
    workload = (WORKLOADS | TIMED_LOOPS)[name](np.random.default_rng(0), int(size))
    print(json.dumps(CONTENDERS[contender](workload, device)))
