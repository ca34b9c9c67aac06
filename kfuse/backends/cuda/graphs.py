"""A chain of kernels as one CUDA graph, whose arguments can change between runs."""

import collections
import ctypes
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cu

from kfuse.backends.cuda.chains import Function, Subgraph
from kfuse.backends.cuda.driver import Context, explicit_stream
from kfuse.backends.cuda.early_start import is_short
from kfuse.backends.cuda.recent_launches import launches_on
from kfuse.backends.device import Call, Chain, Replayer, Stream
from kfuse.counters import COUNTERS


class CudaGraph(Replayer):
    def __init__(self, stream: Stream, context: Context, chain: Chain, edges: Iterable[tuple[int, int]]) -> None:
        super().__init__(stream, chain)
        self._call, self._handle = context.call, explicit_stream(stream.handle)
        self._recent = launches_on(context.address, stream.handle)
        self._predecessors: dict[int, list[int]] = collections.defaultdict(list)
        for before, after in edges:
            self._predecessors[after].append(before)
        self._functions = {
            k: call.executable for k, call in enumerate(chain.calls) if isinstance(call.executable, Function)
        }
        self._early: set[int] = set()
        for index, function in self._functions.items():
            follows_one_kernel = [_is_plain_kernel(chain.calls[each]) for each in self._predecessors[index]] == [True]
            if function.early_form and follows_one_kernel and is_short(chain.calls[index]):
                self._functions[index] = function.early_form()
                self._early.add(index)
        self._nodes: list[Any] = []
        self._instance: Any = None
        self._arguments = b""
        self._held: list[bytes] = []
        """What each node of the instance has as its arguments."""

    def run(self, arguments: bytes) -> None:
        if self._instance is None:
            self._instantiate(arguments)
        elif arguments != self._arguments:
            self._update(arguments)
        self._recent.append(self._chain.titles)
        self._call("replay a graph", cu.cuGraphLaunch, self._instance, self._handle)
        COUNTERS.device_launches += len(self._nodes)

    def _instantiate(self, arguments: bytes) -> None:
        call, action = self._call, "build a graph"
        graph = call(action, cu.cuGraphCreate, 0)
        weakref.finalize(self, cu.cuGraphDestroy, graph).atexit = False  # updates name its nodes
        self._nodes, self._held, self._arguments = [], list(self._chain.split(arguments)), arguments
        for index, own in enumerate(self._held):
            if isinstance(work := self._chain.calls[index].executable, Subgraph):
                node = call(action, cu.cuGraphAddChildGraphNode, graph, [], 0, work.graph.handle)
            else:
                with self._parameters(index, own) as parameters:
                    node = call(action, cu.cuGraphAddKernelNode, graph, [], 0, parameters)
            self._nodes.append(node)
            for each in self._predecessors[index]:
                call(action, cu.cuGraphAddDependencies, graph, [self._nodes[each]], [node], [self._edge_into(index)], 1)
        self._instance = call(action, cu.cuGraphInstantiate, graph, 0)
        weakref.finalize(self, cu.cuGraphExecDestroy, self._instance).atexit = False

    def _edge_into(self, index: int) -> Any:
        edge = cu.CUgraphEdgeData()
        if index in self._early:
            edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.value
        return edge

    def _update(self, arguments: bytes) -> None:
        """Runs that are under way keep the arguments that they had."""
        self._arguments = b""
        for index, own in enumerate(self._chain.split(arguments)):
            if own != self._held[index]:
                with self._parameters(index, own) as parameters:
                    node = self._nodes[index]
                    self._call("update a graph", cu.cuGraphExecKernelNodeSetParams, self._instance, node, parameters)
                self._held[index] = own
        self._arguments = arguments

    @contextmanager
    def _parameters(self, index: int, arguments: bytes) -> Iterator[Any]:
        """Yield a node's description, which points at memory that lives as long as this context."""
        call, parameters = self._chain.calls[index], cu.CUDA_KERNEL_NODE_PARAMS()
        parameters.func, parameters.sharedMemBytes = self._functions[index].handle, call.shared_bytes
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = call.grid
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = call.block
        with _packed(arguments) as parameters.extra:
            yield parameters


def _is_plain_kernel(call: Call) -> bool:
    return isinstance(call.executable, Function) and not call.executable.is_cooperative


@contextmanager
def _packed(arguments: bytes) -> Iterator[int]:
    """Yield the driver's `extra` for packed arguments. It points at memory that lives as long as this context."""
    buffer, size = ctypes.create_string_buffer(arguments), ctypes.c_size_t(len(arguments))
    extra = (ctypes.c_size_t * 5)(1, ctypes.addressof(buffer), 2, ctypes.addressof(size), 0)
    yield ctypes.addressof(extra) if arguments else 0
