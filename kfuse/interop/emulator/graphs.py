"""The calls that build, inspect and launch graphs."""

import struct
from collections.abc import Sequence
from types import NoneType
from typing import TypeVar

from cuda.bindings.driver import CUgraphExecUpdateResult as Update
from cuda.bindings.driver import CUgraphNodeType

from kfuse.interop.emulator.abi import Failure, Resource, Status, Unsigned, require
from kfuse.interop.emulator.copies import Copies, Copy, Fill
from kfuse.interop.emulator.host import Host, words
from kfuse.interop.emulator.kernels import Kernels, Launch
from kfuse.interop.emulator.modules import Modules
from kfuse.interop.emulator.nodes import Allocation, Graph, Node, Work
from kfuse.interop.emulator.streams import Stream, Streams

W = TypeVar("W")

_KERNEL = struct.Struct("<Q7I4xQQ")  # a CUDA_KERNEL_NODE_PARAMS. Version 2 goes on with a kernel and a context
_ATTRIBUTE_BYTES = 64
_TYPES: dict[type, str] = {Launch: "KERNEL", Copy: "MEMCPY", Fill: "MEMSET", Graph: "GRAPH", NoneType: "EMPTY"}
_TYPES[Allocation] = "MEM_ALLOC"


class Instance(Resource):
    """A CUgraphExec."""

    if_unknown = Status.CUDA_ERROR_INVALID_VALUE

    def __init__(self, original: Graph) -> None:
        original.in_order()  # which refuses a cycle
        super().__init__()
        self.graph = original.clone(self)


class Graphs:
    """Answers the calls about graphs. Every edge is of the default kind, whose data are zeros."""

    def __init__(self, host: Host, streams: Streams, copies: Copies, modules: Modules, kernels: Kernels) -> None:
        self._host, self._streams, self._copies, self._modules, self._kernels = host, streams, copies, modules, kernels

    def cuGraphCreate(self, out: int) -> None:
        self._host.store(out, Graph().handle)

    def cuGraphClone(self, out: int, graph: Graph) -> None:
        require(not graph.has_memory, Status.CUDA_ERROR_NOT_SUPPORTED)
        self._host.store(out, graph.clone().handle)

    def cuGraphDestroy(self, graph: Graph) -> None:
        graph.release()

    def cuGraphDestroyNode(self, node: Node) -> None:
        for dependent in _dependents(node):
            dependent.dependencies.remove(node)
        node.release()

    def cuGraphAddEmptyNode(self, out: int, graph: Graph, after: int, count: int) -> None:
        self._add(out, graph, after, count, None)

    def cuGraphAddKernelNode(self, out: int, graph: Graph, after: int, count: int, description: int) -> None:
        self._add(out, graph, after, count, self._launch_at(description))

    def cuGraphAddMemcpyNode(self, out: int, graph: Graph, after: int, count: int, description: int) -> None:
        self._add(out, graph, after, count, self._copies.checked_copy(self._host.structure(description, Copy)))

    def cuGraphAddMemsetNode(self, out: int, graph: Graph, after: int, count: int, description: int) -> None:
        self._add(out, graph, after, count, self._copies.checked_fill(self._host.structure(description, Fill)))

    def cuGraphAddChildGraphNode(self, out: int, graph: Graph, after: int, count: int, child: Graph) -> None:
        require(child is not graph)
        self._add(out, graph, after, count, child)

    def cuGraphAddDependencies(self, graph: Graph, befores: int, afters: int, count: int) -> None:
        edges = list(zip(self._nodes_at(graph, befores, count), self._nodes_at(graph, afters, count), strict=True))
        require(len(set(edges)) == count)
        require(all(before is not after and before not in after.dependencies for before, after in edges))
        for before, after in edges:
            after.dependencies.append(before)

    def cuGraphAddDependencies_v2(self, graph: Graph, befores: int, afters: int, data: int, count: int) -> None:
        require(not (data and any(self._host.array(data, count))), Status.CUDA_ERROR_NOT_SUPPORTED)
        self.cuGraphAddDependencies(graph, befores, afters, count)

    def cuGraphGetNodes(self, graph: Graph, out: int, count: int) -> None:
        self._list(count, (out, graph.nodes))

    def cuGraphGetRootNodes(self, graph: Graph, out: int, count: int) -> None:
        self._list(count, (out, [node for node in graph.nodes if not node.dependencies]))

    def cuGraphGetEdges(self, graph: Graph, out_befores: int, out_afters: int, count: int) -> None:
        self.cuGraphGetEdges_v2(graph, out_befores, out_afters, 0, count)

    def cuGraphGetEdges_v2(self, graph: Graph, out_befores: int, out_afters: int, out_data: int, count: int) -> None:
        befores, afters = ([edge[end] for edge in graph.edges] for end in (0, 1))
        self._list(count, (out_befores, befores), (out_afters, afters), (out_data, []))

    def cuGraphNodeGetDependencies(self, node: Node, out: int, count: int) -> None:
        self._list(count, (out, node.dependencies))

    def cuGraphNodeGetDependencies_v2(self, node: Node, out: int, out_data: int, count: int) -> None:
        self._list(count, (out, node.dependencies), (out_data, []))

    def cuGraphNodeGetDependentNodes(self, node: Node, out: int, count: int) -> None:
        self._list(count, (out, _dependents(node)))

    def cuGraphNodeGetDependentNodes_v2(self, node: Node, out: int, out_data: int, count: int) -> None:
        self._list(count, (out, _dependents(node)), (out_data, []))

    def cuGraphNodeGetType(self, node: Node, out: int) -> None:
        self._host.store(out, getattr(CUgraphNodeType, f"CU_GRAPH_NODE_TYPE_{_TYPES[type(node.work)]}"), "i")

    def cuGraphKernelNodeGetParams(self, node: Node, out: int) -> None:
        function, call, arguments = _work_of(node, Launch)
        start = self._host.publish(arguments, node)
        pointers = self._host.publish(words(start + offset for offset, _ in function.kernel.parameters), node)
        self._host.write(out, _KERNEL.pack(function.handle, *call.grid, *call.block, call.shared_bytes, pointers, 0))

    def cuGraphKernelNodeGetParams_v2(self, node: Node, out: int) -> None:
        self.cuGraphKernelNodeGetParams(node, out)
        function = _work_of(node, Launch).function
        kernel = 0 if function.kernel.library.is_hidden else function.kernel.handle
        self._host.write(out + _KERNEL.size, words([kernel, function.module.context.handle]))

    def cuGraphKernelNodeSetParams(self, node: Node, description: int) -> None:
        _work_of(node, Launch)
        node.work = self._launch_at(description)

    def cuGraphKernelNodeGetAttribute(self, node: Node, attribute: int, out: int) -> None:
        _work_of(node, Launch)
        self._host.write(out, bytes(_ATTRIBUTE_BYTES))

    def cuGraphMemcpyNodeGetParams(self, node: Node, out: int) -> None:
        self._host.write(out, bytes(_work_of(node, Copy)))

    def cuGraphMemsetNodeGetParams(self, node: Node, out: int) -> None:
        self._host.write(out, bytes(_work_of(node, Fill)))

    def cuGraphChildGraphNodeGetGraph(self, node: Node, out: int) -> None:
        self._host.store(out, _work_of(node, Graph).handle)

    def cuGraphInstantiate(self, out: int, graph: Graph) -> None:
        self._host.store(out, Instance(graph).handle)

    def cuGraphUpload(self, instance: Instance, stream: Stream) -> None:
        """Its kernels were compiled as they were added."""

    def cuGraphLaunch(self, instance: Instance, stream: Stream) -> None:
        self._streams.submit(stream, instance.graph)

    def cuGraphExecKernelNodeSetParams(self, instance: Instance, node: Node, description: int) -> None:
        require(node in instance.graph.copy_of)
        self.cuGraphKernelNodeSetParams(instance.graph.copy_of[node], description)

    def cuGraphNodeSetEnabled(self, instance: Instance, node: Node, is_enabled: Unsigned) -> None:
        require(node in instance.graph.copy_of and isinstance(node.work, Launch | Copy | Fill))
        instance.graph.copy_of[node].is_enabled = bool(is_enabled)

    def cuGraphNodeGetEnabled(self, instance: Instance, node: Node, out: int) -> None:
        require(node in instance.graph.copy_of and isinstance(node.work, Launch | Copy | Fill))
        self._host.store(out, instance.graph.copy_of[node].is_enabled, "I")

    def cuGraphExecUpdate_v2(self, instance: Instance, graph: Graph, out: int) -> None:
        """The nodes of the first graph still name those of the instance."""
        result = _compare(instance.graph, graph)
        self._host.write(out, words([result, 0, 0]))
        require(result == Update.CU_GRAPH_EXEC_UPDATE_SUCCESS, Status.CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE)
        for own, other in zip(instance.graph.nodes, graph.nodes, strict=True):
            own.take(other.work)

    def cuGraphExecDestroy(self, instance: Instance) -> None:
        instance.release()

    cuGraphAddKernelNode_v2 = cuGraphAddKernelNode
    cuGraphKernelNodeSetParams_v2 = cuGraphKernelNodeSetParams
    cuGraphExecKernelNodeSetParams_v2 = cuGraphExecKernelNodeSetParams
    cuGraphInstantiate_v2 = cuGraphInstantiateWithFlags = cuGraphInstantiate

    def _launch_at(self, description: int) -> Launch:
        handle, x, y, z, tx, ty, tz, *rest = _KERNEL.unpack(self._host.read(description, _KERNEL.size))
        function = self._modules.function(handle or self._host.array(description + _KERNEL.size, 1)[0])
        return self._kernels.launch_of(function, (x, y, z), (tx, ty, tz), *rest)

    def _nodes_at(self, graph: Graph, address: int, count: int) -> list[Node]:
        nodes = [Node.of(handle) for handle in self._host.array(address, count)]
        require(all(node.graph is graph for node in nodes))
        return nodes

    def _add(self, out: int, graph: Graph, after: int, count: int, work: "Work | None") -> None:
        dependencies = self._nodes_at(graph, after, count)
        require(out and len(set(dependencies)) == count)
        self._host.store(out, Node(graph, work, dependencies).handle)

    def _list(self, count: int, *columns: tuple[int, Sequence[Node]]) -> None:
        """Fill arrays as far as there is room, and their rest with zeros. Without the first, only count."""
        first, nodes = columns[0]
        room = self._host.array(count, 1)[0] if first else len(nodes)
        for out, column in columns:
            if out:
                self._host.write(out, words(node.handle for node in column[:room]).ljust(8 * room, b"\0"))
        self._host.store(count, min(room, len(nodes)))


def _work_of(node: Node, kind: type[W]) -> W:
    if not isinstance(node.work, kind):
        raise Failure
    return node.work


def _dependents(node: Node) -> list[Node]:
    return [each for each in node.graph.nodes if node in each.dependencies]


def _compare(old: Graph, new: Graph) -> int:
    """Nodes pair up in the order in which they were added."""
    partner = dict(zip(old.nodes, new.nodes, strict=False))
    if len(old.nodes) != len(new.nodes) or [(partner[a], partner[b]) for a, b in old.edges] != new.edges:
        return int(Update.CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED)
    if any(type(own.work) is not type(other.work) for own, other in partner.items()):
        return int(Update.CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED)
    return int(Update.CU_GRAPH_EXEC_UPDATE_SUCCESS)
