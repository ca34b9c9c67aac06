"""Stream capture: another library's GPU work, written down node by node instead of run."""

import ctypes
import itertools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import networkx as nx
from cuda.bindings import driver as cu

from kfuse.backends.cuda.driver import Context, memory_at
from kfuse.errors import CompileError
from kfuse.frontends.kernel import Dim3, Kernel

_ACTION = "capture another library's work"
_Type = cu.CUgraphNodeType


class Graph:
    """Owns a CUDA graph."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        weakref.finalize(self, cu.cuGraphDestroy, handle).atexit = False


@dataclass(eq=False)
class CapturedWork(Kernel):
    """Nodes that run as they were captured. To the rest of kfuse it is a kernel that cannot be lifted."""

    graph: Graph | None = None


class KernelNode(NamedTuple):
    name: str
    module: int
    grid: Dim3
    block: Dim3
    shared_bytes: int
    arguments: list[bytes] | None


class FillNode(NamedTuple):
    target: int
    element: bytes
    elements: int


class Rows(NamedTuple):
    """One side of a copy."""

    address: int
    pitch: int


class CopyNode(NamedTuple):
    target: Rows
    source: Rows
    height: int
    row_bytes: int


class CapturingStream:
    """A stream whose work goes into a graph between `begin` and `end`, and the means to read such a graph."""

    def __init__(self, context: Context) -> None:
        self._context, self._call = context, context.call
        self._stream = self._call(_ACTION, cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self.handle = int(self._stream)
        weakref.finalize(self, cu.cuStreamDestroy, self._stream).atexit = False

    def begin(self) -> None:
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED  # libraries allocate and compile meanwhile
        self._call(_ACTION, cu.cuStreamBeginCapture, self._stream, relaxed)
        self._context.capturing.add(self.handle)

    def end(self) -> Graph:
        self._context.capturing.discard(self.handle)
        return Graph(self._call(_ACTION, cu.cuStreamEndCapture, self._stream))

    @property
    def has_work(self) -> bool:
        """True also once the capture is broken, which `end` then reports."""
        error, status, *_, dependencies = cu.cuStreamGetCaptureInfo(self._stream)
        return bool(error or dependencies or status != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE)

    def nodes(self, graph: Graph) -> list[Any]:
        """Return the nodes in an order that keeps their dependencies."""
        nodes = {int(node): node for node in self._listed(cu.cuGraphGetNodes, graph.handle)}
        order: nx.DiGraph[int] = nx.DiGraph()
        order.add_nodes_from(nodes)
        for key, node in nodes.items():
            order.add_edges_from((key, int(later)) for later in self._listed(cu.cuGraphNodeGetDependentNodes, node))
        return [nodes[key] for key in nx.topological_sort(order)]

    def read(self, node: Any) -> KernelNode | FillNode | CopyNode | None:
        """Return what a node does, if that is a launch, or a plain fill or copy on the device."""
        kind = self._call(_ACTION, cu.cuGraphNodeGetType, node)
        if kind == _Type.CU_GRAPH_NODE_TYPE_KERNEL:
            return _kernel_node(node)
        if kind == _Type.CU_GRAPH_NODE_TYPE_MEMSET:
            fill = self._call(_ACTION, cu.cuGraphMemsetNodeGetParams, node)
            element = fill.value.to_bytes(4, "little")[: fill.elementSize]
            return FillNode(int(fill.dst), element, fill.width) if fill.height == 1 else None
        if kind == _Type.CU_GRAPH_NODE_TYPE_MEMCPY:
            return copy_node(self._call(_ACTION, cu.cuGraphMemcpyNodeGetParams, node))
        return None

    def extract(self, graph: Graph, node: Any) -> Graph:
        """Return a graph of one node, with all its attributes."""
        clone = Graph(self._call(_ACTION, cu.cuGraphClone, graph.handle))
        kept = int(self._call(_ACTION, cu.cuGraphNodeFindInClone, node, clone.handle))
        for other in self._listed(cu.cuGraphGetNodes, clone.handle):
            if int(other) != kept:
                self._call(_ACTION, cu.cuGraphDestroyNode, other)
        return clone

    def _listed(self, query: Any, subject: Any) -> Iterable[Any]:
        count = self._call(_ACTION, query, subject, 0)
        return self._call(_ACTION, lambda: query(subject, count)[:2]) if count else []


def copy_node(copy: Any) -> CopyNode | None:
    """Return what a `CUDA_MEMCPY3D` does, if it copies rows of one plane within the device."""
    sides = []
    for side in ("dst", "src"):
        names = ("MemoryType", "Device", "Pitch", "XInBytes", "Y", "Z")
        kind, address, pitch, x, y, z = (int(getattr(copy, side + name)) for name in names)
        if kind == cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED:  # the caller has left it to the driver to tell
            kind = memory_at(address).kind
        if kind != cu.CUmemorytype.CU_MEMORYTYPE_DEVICE or z or copy.Depth != 1:
            return None
        if (y or copy.Height > 1) and pitch < x + copy.WidthInBytes:
            return None
        sides.append(Rows(address + y * pitch + x, pitch if copy.Height > 1 else 0))
    return CopyNode(sides[0], sides[1], copy.Height, copy.WidthInBytes)


def _kernel_node(node: Any) -> KernelNode | None:
    error, launch = cu.cuGraphKernelNodeGetParams(node)
    if error or not int(launch.func):
        return None
    name, module = cu.cuFuncGetName(launch.func)[1], cu.cuFuncGetModule(launch.func)[1]
    grid = launch.gridDimX, launch.gridDimY, launch.gridDimZ
    block = launch.blockDimX, launch.blockDimY, launch.blockDimZ
    text = name.decode(errors="replace") if name else "kernel"
    return KernelNode(text, int(module or 0), grid, block, launch.sharedMemBytes, _arguments(launch))


def _arguments(launch: Any) -> list[bytes] | None:
    if not launch.kernelParams:
        return None if launch.extra else []
    answers = (cu.cuFuncGetParamInfo(launch.func, index) for index in itertools.count())
    sizes = [size for _, _, size in itertools.takewhile(lambda answer: not answer[0], answers)]
    addresses = (ctypes.c_size_t * len(sizes)).from_address(launch.kernelParams)
    return list(map(ctypes.string_at, addresses, sizes)) or None


def as_kernel(graph: Graph, name: str, why: str) -> CapturedWork:
    """Return a graph as a kernel. `why` is the reason that it cannot be lifted."""

    def refuse() -> NoReturn:
        raise CompileError(why)

    return CapturedWork(name, name, (), refuse, graph=graph)


def capture(context: Context, action: Callable[[int], object]) -> Graph:
    """Return all that an action puts on the stream that it is given."""
    stream = CapturingStream(context)
    stream.begin()
    try:
        action(stream.handle)
    finally:
        graph = stream.end()
    return graph
