"""The start and the end of a stream's capture."""

from cuda.bindings.driver import CUstreamCaptureStatus as Progress

from kfuse.interop.emulator.abi import Failure, Status, require
from kfuse.interop.emulator.host import Host, words
from kfuse.interop.emulator.streams import Capture, Place, Stream


class Captures:
    """Answers the calls about captures. Each is relaxed: it forbids calls only on its own streams and events."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def cuStreamBeginCapture_v2(self, stream: Stream) -> None:
        require(not stream.is_legacy, Status.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        require(not stream.place, Status.CUDA_ERROR_ILLEGAL_STATE)
        stream.place = Place(Capture(stream), ())

    def cuStreamEndCapture(self, stream: Stream, out: int) -> None:
        if stream.place is None:
            raise Failure(Status.CUDA_ERROR_ILLEGAL_STATE)
        capture = stream.place.capture
        require(capture.origin is stream, Status.CUDA_ERROR_STREAM_CAPTURE_UNMATCHED)
        capture.is_over = True
        self._host.offer(out, 0 if capture.is_broken else capture.graph.handle)
        if capture.is_broken:
            capture.graph.release()
            raise Failure(Status.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)

    def cuStreamIsCapturing(self, stream: Stream, out: int) -> None:
        if stream.place is None:
            progress = Progress.CU_STREAM_CAPTURE_STATUS_NONE
        elif stream.place.capture.is_broken:
            progress = Progress.CU_STREAM_CAPTURE_STATUS_INVALIDATED
        else:
            progress = Progress.CU_STREAM_CAPTURE_STATUS_ACTIVE
        self._host.store(out, progress, "i")

    def cuStreamGetCaptureInfo(self, stream: Stream, out: int, out_id: int) -> None:
        self.cuStreamGetCaptureInfo_v2(stream, out, out_id, 0, 0, 0)

    def cuStreamGetCaptureInfo_v2(
        self, stream: Stream, out: int, out_id: int, out_graph: int, out_nodes: int, out_count: int
    ) -> None:
        self.cuStreamGetCaptureInfo_v3(stream, out, out_id, out_graph, out_nodes, 0, out_count)

    def cuStreamGetCaptureInfo_v3(
        self, stream: Stream, out: int, out_id: int, out_graph: int, out_nodes: int, out_edges: int, out_count: int
    ) -> None:
        self.cuStreamIsCapturing(stream, out)
        if stream.place:
            graph, nodes = stream.place.capture.graph, [node.handle for node in stream.place.after]
            for address, value in ((out_id, graph.handle), (out_graph, graph.handle), (out_count, len(nodes))):
                self._host.offer(address, value)
            for address, values in ((out_nodes, nodes), (out_edges, [0] * len(nodes))):
                if address:
                    self._host.store(address, self._host.publish(words(values), graph))
