"""`overlays.py PTX CASE`: disturbs a graph that allocates memory, after it has run. It prints what the graph leaves."""

import ctypes
import sys

N = 512
driver = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    status = driver[name](*(ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments))
    assert status == 0, (name, status)


def make(name, *arguments):
    call(name, ctypes.byref(made := ctypes.c_uint64()), *arguments)
    return made.value


def launch(name, *values, shared_bytes=0):
    pointers = (ctypes.c_char_p * len(values))(*(each.to_bytes(8, "little") for each in values))
    call("cuLaunchKernel", kernels[name], N // 128, 1, 1, 128, 1, 1, shared_bytes, stream, pointers, 0)


def run_graph(on):
    call("cuGraphLaunch", instance, on)
    call("cuCtxSynchronize")
    call("cuMemcpyDtoH_v2", values := (ctypes.c_int * N)(), x, 4 * N)
    print(sum(values))


def released_context():
    """A library looks at the primary context, which is not this one, and lets go."""
    make("cuDevicePrimaryCtxRetain", 0)
    call("cuDevicePrimaryCtxRelease_v2", 0)
    call("cuGraphNodeSetEnabled", instance, nodes[5], 0)
    run_graph(stream)


def lowered_limit():
    call("cuFuncSetAttribute", kernels["scale"], 8, 512)
    run_graph(make("cuStreamCreate", 1))


def unloaded_module():
    call("cuModuleUnload", module)
    call("cuGraphExecDestroy", instance)


ptx, case = sys.argv[1], globals()[sys.argv[2]]
call("cuInit", 0)
make("cuCtxCreate_v2", 0, 0)
module, stream, x = make("cuModuleLoad", ptx.encode()), make("cuStreamCreate", 1), make("cuMemAlloc_v2", 4 * N)
kernels = {name: make("cuModuleGetFunction", module, name.encode()) for name in ("scale", "bump")}
call("cuMemsetD32Async", x, 7, N, stream)
call("cuStreamBeginCapture_v2", stream, 0)
for step in range(3):
    launch("scale", x, shared_bytes=1024 * (case is lowered_limit and not step))
    launch("bump", x, step)
call("cuMemFreeAsync", make("cuMemAllocAsync", 4 * N, stream), stream)
call("cuStreamEndCapture", stream, ctypes.byref(graph := ctypes.c_uint64()))
call("cuGraphGetNodes", graph, nodes := (ctypes.c_uint64 * 8)(), ctypes.byref(ctypes.c_uint64(8)))
instance = make("cuGraphInstantiateWithFlags", graph, 0)
run_graph(stream)
case()
