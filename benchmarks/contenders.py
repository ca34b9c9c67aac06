"""The ways to run a workload. Each returns its first results and a timer, or None if it cannot take part."""

import importlib.util
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu

import kfuse
from check import kernels_of
from time_loops import TimeLoop
from timing import Action, Timer, call, gpu_timer, host_timer
from workloads import View, Workload

Arrays = dict[str, Any]

NOT_FOR_XLA = {"fdtd", "lbm"}  # their formulas assign to arrays
NOT_FOR_TORCH = {"fdtd", "particles"}  # tracing a hundred steps would take minutes, and torch has no interp
ELEMENTWISE = {"chain", "adam", "options"}  # cupy.fuse takes these
RECORDED_FORMULAS = ELEMENTWISE | {"harris", "layernorm"}
SETTLING_RUNS = 32  # more than a trial of kfuse's rivals takes


class Outcome(NamedTuple):
    results: dict[str, np.ndarray]
    timer: Timer
    first_seconds: float | None = None
    """The time to its first result, compiling included."""
    report: kfuse.Report | None = None
    settled_results: dict[str, np.ndarray] | None = None
    """Those of the rival that kfuse has kept, which is the one that is timed."""

    def figures(self, seconds: float) -> dict[str, float]:
        first = {"first_seconds": self.first_seconds} if self.first_seconds else {}
        kernels = self.report.kernels if self.report else []
        counts = {"launches": self.report.launches, "kernels": len(kernels)} if self.report else {}
        depth = {"depth": max(each.steps for each in kernels)} if kernels else {}
        return {"seconds": seconds} | first | counts | depth


@dataclass
class Bench:
    name: str
    workload: Workload
    queue: kfuse.Queue
    stream: int | None
    """None on the CPU."""
    runs_in_a_batch: int = 20
    """On a GPU."""

    @property
    def is_on_gpu(self) -> bool:
        return self.stream is not None

    def has(self, package: str) -> bool:
        """Whether a peer that needs a GPU and this package can run."""
        return self.is_on_gpu and installed(package)

    def timer(self, step: Action, reset: Action = lambda: None, stream: int | None = None) -> Timer:
        if self.stream is None:
            return host_timer(step, reset)
        return gpu_timer(step, self.stream if stream is None else stream, reset, self.runs_in_a_batch)


def bind(argument: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(argument, View):
        return arrays[argument.array][argument.part]
    return arrays[argument] if isinstance(argument, str) else argument


class Launches:
    """A workload's launches on a queue, as a user's time step would make them."""

    def __init__(self, bench: Bench) -> None:
        self.workload, self.queue = bench.workload, bench.queue
        self.settling_runs = SETTLING_RUNS if bench.is_on_gpu else 1
        self.initial = {name: self.queue.array(data) for name, data in self.workload.inputs.items()}
        self.arrays = {name: self.queue.empty_like(array) for name, array in self.initial.items()}
        self.arrays |= {name: self.queue.empty(*layout) for name, layout in self.workload.fresh.items()}
        self.dead = [self.arrays[name] for name in self.workload.dead]
        program = kernels_of(self.workload.file)
        self.calls = [
            (
                (program[each.kernel], each.grid, each.block, *(bind(arg, self.arrays) for arg in each.args)),
                each.shared_bytes,
            )
            for each in self.workload.launches
        ]
        self.reset()

    def reset(self) -> None:
        for name in self.workload.outputs:
            if name not in self.initial:
                self.queue.fill(self.arrays[name], 77)  # reused memory could hold another contender's answers
        for name, array in self.initial.items():
            self.queue.copy(self.arrays[name], array)

    def step(self, fuse: bool) -> kfuse.Region:
        with self.queue.fusion(fuse) as region:
            self.launch_all()
        return region

    def launch_all(self) -> None:
        for arguments, shared_bytes in self.calls:
            if shared_bytes:
                self.queue.launch(*arguments, shared_bytes=shared_bytes)
            else:
                self.queue.launch(*arguments)
        self.queue.discard(*self.dead)

    def results(self) -> dict[str, np.ndarray]:
        return {name: self.arrays[name].numpy() for name in self.workload.outputs}

    def settle(self, step: Action) -> dict[str, np.ndarray]:
        """Run until kfuse has chosen among its rivals, and return the results of one more run."""
        for _ in range(self.settling_runs):
            self.reset()
            step()
        self.queue.wait()  # the verdict falls in the first run after the device has finished the trial
        self.reset()
        step()
        return self.results()


def in_a_region(bench: Bench) -> Outcome:
    start = time.perf_counter()
    kernels_of(bench.workload.file)
    reading = time.perf_counter() - start
    launches = Launches(bench)
    bench.queue.wait()
    start = time.perf_counter()
    region = launches.step(True)
    bench.queue.wait()
    first = reading + time.perf_counter() - start
    results, step = launches.results(), lambda: launches.step(True)
    settled = launches.settle(step)
    return Outcome(results, bench.timer(step, launches.reset), first, region.report, settled)


def unfused(bench: Bench) -> Outcome:
    launches = Launches(bench)
    launches.step(False)
    return Outcome(launches.results(), bench.timer(lambda: launches.step(False), launches.reset))


def replayed(bench: Bench) -> Outcome:
    launches = Launches(bench)
    with bench.queue.record() as graph:
        launches.launch_all()
    graph.replay()
    results, settled = launches.results(), launches.settle(graph.replay)
    return Outcome(results, bench.timer(graph.replay, launches.reset), report=graph.report, settled_results=settled)


def cuda_graph(bench: Bench) -> Outcome | None:
    if not bench.is_on_gpu:
        return None
    launches = Launches(bench)
    launches.step(False)  # compiles and allocates, which a capture must not
    launches.reset()
    call(cu.cuStreamBeginCapture, bench.stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    launches.step(False)
    graph = call(cu.cuGraphInstantiate, call(cu.cuStreamEndCapture, bench.stream), 0)
    call(cu.cuGraphLaunch, graph, bench.stream)
    return Outcome(launches.results(), bench.timer(lambda: call(cu.cuGraphLaunch, graph, bench.stream), launches.reset))


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def in_periods(loop: TimeLoop, formula: Callable[..., Arrays], xp: Any, clock: list[Any]) -> Callable[[Arrays], Arrays]:
    """Return what runs a whole loop by calling a formula once for each period. `clock` has the number of each step."""
    periods = [clock[first : first + loop.period] for first in range(0, loop.steps, loop.period)]

    def run(inputs: Arrays) -> Arrays:
        state: Arrays = {}
        for times in periods:
            state = formula(xp, inputs | state, times)
        return state

    return run


def compiled_by_torch(workload: Workload, device: str) -> Callable[[Arrays], Arrays]:
    """Of a time loop only one period is compiled, since tracing all its steps would take minutes."""
    import torch

    if not isinstance(workload, TimeLoop):
        return torch.compile(lambda arrays: workload.formula(torch, arrays), dynamic=False)
    clock = [torch.tensor(float(t), device=device) for t in range(workload.steps)]  # each int would be compiled anew
    period = torch.compile(workload.formula, dynamic=False, fullgraph=True)  # fails, rather than run uncompiled
    return in_periods(workload, period, torch, clock)


def torch_compile(bench: Bench) -> Outcome | None:
    """The compiled formula, called from Python or replayed as a CUDA graph, whichever is faster."""
    if not bench.has("torch") or bench.name in NOT_FOR_TORCH:
        return None
    import torch

    inputs = {name: torch.from_numpy(data).cuda() for name, data in bench.workload.inputs.items()}
    start = time.perf_counter()
    step = compiled_by_torch(bench.workload, "cuda")
    outputs = step(inputs)
    torch.cuda.synchronize()
    first = time.perf_counter() - start
    results = {name: tensor.cpu().numpy() for name, tensor in outputs.items()}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(inputs)
    called, as_graph = bench.timer(lambda: step(inputs), stream=0), bench.timer(graph.replay, stream=0)
    return Outcome(results, lambda: min(called(), as_graph()), first)


def xla(bench: Bench) -> Outcome | None:
    if not bench.has("jax") or bench.name in NOT_FOR_XLA:
        return None
    import jax

    is_wide = any(data.dtype == np.float64 for data in bench.workload.inputs.values())
    with jax.enable_x64(is_wide):
        inputs = jax.device_put(bench.workload.inputs)
        compiled = jax.jit(lambda arrays: bench.workload.formula(jax.numpy, arrays))
        latest = [compiled(inputs)]
        results = jax.device_get(latest[0])

    def step() -> None:
        latest[0] = compiled(inputs)

    def timer() -> float:
        with jax.enable_x64(is_wide):
            return host_timer(step, lambda: None, lambda: jax.block_until_ready(latest), steps=50)()

    return Outcome(results, timer)


def numpy_formula(bench: Bench) -> Outcome | None:
    return None if bench.is_on_gpu else formula_as_it_stands(bench, np)


def cupy_formula(bench: Bench) -> Outcome | None:
    return formula_as_it_stands(bench, importlib.import_module("cupy")) if bench.has("cupy") else None


def formula_as_it_stands(bench: Bench, xp: Any) -> Outcome:
    inputs = inputs_in(xp, bench)
    results = on_host(bench.workload.formula(xp, inputs))
    return Outcome(results, bench.timer(lambda: bench.workload.formula(xp, inputs), stream=0))


def cupy_fuse(bench: Bench) -> Outcome | None:
    if not bench.has("cupy") or bench.name not in ELEMENTWISE:
        return None
    import cupy

    workload, inputs = bench.workload, inputs_in(cupy, bench)

    @cupy.fuse(kernel_name=bench.name)
    def step(*arrays: Any) -> tuple[Any, ...]:
        outputs = workload.formula(cupy, dict(zip(inputs, arrays, strict=True)))
        return tuple(outputs[name] for name in workload.outputs)

    results = on_host(dict(zip(workload.outputs, step(*inputs.values()), strict=True)))
    return Outcome(results, bench.timer(lambda: step(*inputs.values()), stream=0))


def recorded_cupy(bench: Bench) -> Outcome | None:
    """The formula in CuPy, recorded and fused by kfuse."""
    if not bench.has("cupy") or bench.name not in RECORDED_FORMULAS:
        return None
    import cupy

    inputs = inputs_in(cupy, bench)
    start = time.perf_counter()
    with kfuse.Queue(bench.queue.device).record() as graph:
        outputs = bench.workload.formula(cupy, inputs)
    graph.replay().wait()
    first = time.perf_counter() - start
    timer = bench.timer(graph.replay, lambda: (inputs, outputs), stream=0)  # its reset keeps the arrays alive
    return Outcome(on_host(outputs), timer, first, graph.report)


def inputs_in(xp: Any, bench: Bench) -> dict[str, Any]:
    return {name: xp.asarray(data) for name, data in bench.workload.inputs.items()}


def on_host(arrays: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: to_host(array) for name, array in arrays.items()}


def to_host(array: Any) -> np.ndarray:
    return array.get() if hasattr(array, "get") else array


def numba_launches(bench: Bench) -> Outcome | None:
    """Numba's kernels as Numba itself launches them, on its own arrays."""
    if not bench.is_on_gpu or bench.workload.file.suffix != ".py":
        return None
    from numba import cuda

    workload, stream = bench.workload, cuda.external_stream(bench.stream)
    initial = {name: cuda.to_device(data, stream) for name, data in workload.inputs.items()}
    arrays = {name: cuda.to_device(data, stream) for name, data in workload.inputs.items()}
    arrays |= {name: cuda.device_array(*layout, stream=stream) for name, layout in workload.fresh.items()}
    calls = [
        (
            kernels_of(workload.file)[each.kernel][each.grid, each.block, stream, each.shared_bytes],
            [bind(argument, arrays) for argument in each.args],
        )
        for each in workload.launches
    ]

    def step() -> None:
        for kernel, arguments in calls:
            kernel(*arguments)

    def reset() -> None:
        for name, array in initial.items():
            arrays[name].copy_to_device(array, stream)

    step()
    stream.synchronize()
    return Outcome({name: arrays[name].copy_to_host() for name in workload.outputs}, bench.timer(step, reset))


def numba_by_hand(bench: Bench) -> Outcome | None:
    if bench.is_on_gpu or not installed("numba"):
        return None
    from by_hand import LOOPS

    if bench.name not in LOOPS:
        return None
    workload, loop = bench.workload, LOOPS[bench.name]
    arrays = {name: data.copy() for name, data in workload.inputs.items()}
    arrays |= {name: np.zeros(*workload.fresh[name]) for name in workload.outputs if name in workload.fresh}
    loop(**arrays)
    results = {name: arrays[name].copy() for name in workload.outputs}

    def reset() -> None:
        for name, data in workload.inputs.items():
            arrays[name][:] = data

    return Outcome(results, bench.timer(lambda: loop(**arrays), reset))


PEERS: dict[str, Callable[[Bench], Outcome | None]] = {
    "graph": cuda_graph,
    "torch.compile": torch_compile,
    "xla": xla,
    "numpy": numpy_formula,
    "recorded": recorded_cupy,  # before CuPy has compiled the same kernels for itself
    "cupy": cupy_formula,
    "cupy.fuse": cupy_fuse,
    "numba": numba_by_hand,
    "numba.cuda": numba_launches,
}
