"""Runs the workloads, time loops and hazards through kfuse's public API and prints one line for each.

    python check.py DEVICE [--values-only] [--size N ...] [NAME | workloads | hazards | loops | loop_hazards ...]

A case passes when the fused run equals the unfused run bit for bit and agrees with the formula. Unless --values-only is
given or the device is "cpu", a case that limits its kernels must also keep to that limit and eliminate its dead arrays.
"""

import argparse
import functools
import runpy
import sys

import numpy as np

import kfuse
from hazards import HAZARDS
from time_loops import LOOP_HAZARDS, LOOPS
from workloads import TEST_SIZE, WORKLOADS, View


def exact_outputs(w):
    """All but cg's `rr`: float atomics sum that, in an order that is open even without fusion."""
    return sorted(name for name in w.outputs if (w.file.stem, name) != ("cg", "rr"))


@functools.cache
def kernels_of(file):
    return runpy.run_path(str(file)) if file.suffix == ".py" else kfuse.Program.from_file(file)


def run(w, device, fused):
    queue, kernels = kfuse.Queue(device), kernels_of(w.file)
    arrays = {name: queue.array(data) for name, data in w.inputs.items()}
    for name, (shape, dtype) in w.fresh.items():  # reused memory could hold the last run's right answers
        arrays[name] = queue.array(np.full(shape, 77, dtype)) if name in w.outputs else queue.empty(shape, dtype)
    queue.wait()
    before = kfuse.stats().device_launches

    def bind(arg):
        if isinstance(arg, View):
            return arrays[arg.array][arg.part]
        return arrays[arg] if isinstance(arg, str) else arg

    with queue.fusion(fused) as region:
        for c in w.launches:
            queue.launch(kernels[c.kernel], c.grid, c.block, *map(bind, c.args), shared_bytes=c.shared_bytes)
        queue.discard(*(arrays[name] for name in w.dead))
    queue.wait()
    launched = kfuse.stats().device_launches - before
    return {name: arrays[name].numpy() for name in w.outputs}, region.report, launched


def faults(w, device, count_kernels):
    plain, _, _ = run(w, device, False)
    fused, report, launched = run(w, device, True)
    for name in exact_outputs(w):
        if plain[name].tobytes() != fused[name].tobytes():
            yield f"{name} changes with fusion"
    wide = {name: data.astype(float) if data.dtype.kind == "f" else data for name, data in w.inputs.items()}
    for name, want in w.formula(np, wide).items():
        tolerance = 1e-4 * np.linalg.norm(want) if fused[name].dtype.kind == "f" else 0
        if not np.linalg.norm(fused[name].astype(float) - want) <= tolerance:
            yield f"{name} is wrong"
    if not 0 < launched == len(report.kernels):
        yield f"{launched} kernels ran, {len(report.kernels)} reported"
    if count_kernels and w.most_kernels:
        if launched > w.most_kernels:
            yield f"{launched} kernels, not {w.most_kernels}"
        dead_bytes = sum(np.prod(w.fresh[name][0]) * np.dtype(w.fresh[name][1]).itemsize for name in w.dead)
        if report.eliminated_bytes < 0.99 * dead_bytes:
            yield f"{report.eliminated_bytes} of {dead_bytes} dead bytes eliminated"


def main(groups):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--size", type=int, action="append")
    parser.add_argument("--values-only", action="store_true")
    args = parser.parse_intermixed_args()
    cases = {name: make for group in groups.values() for name, make in group.items()}
    names = [name for word in args.names or groups for name in groups.get(word, [word])]
    count_kernels, failed = args.device != "cpu" and not args.values_only, []
    for name in names:
        try:
            workloads = (cases[name](np.random.default_rng(n), n) for n in args.size or [TEST_SIZE])
            found = [fault for w in workloads for fault in faults(w, args.device, count_kernels)]
        except Exception as error:
            found = [f"{type(error).__name__}: {error}"]
        print(f"{name:45}", "; ".join(found[:3]) or "ok", flush=True)
        failed += [name] * bool(found)
    print(f"{len(names) - len(failed)} of {len(names)} hold", *failed)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main({"workloads": WORKLOADS, "hazards": HAZARDS, "loops": LOOPS, "loop_hazards": LOOP_HAZARDS})
