"""A little of everything that the disk cache keeps. It prints what a user would see, and what it cost."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np

import kfuse

SOURCE = """
#define EACH(i, n) int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < n)
__constant__ float table[2] = {0.3f, 0.7f};
extern "C" __global__ void wave(const float* x, float* y, int n) { EACH(i, n) y[i] = sqrtf(x[i]) * table[i % 2]; }
__global__ void shift(const float* x, float* y, int n) { EACH(i, n) y[i] = x[(int)(n - 1.0f - i)]; }
"""


def main(device, n):
    queue, program = kfuse.Queue(device), kfuse.Program.from_cuda(SOURCE)
    x, y, z, t = (queue.array(np.arange(n, dtype=np.float32)) for _ in range(4))
    with queue.fusion() as region:
        queue.fill(t, 1.25)
        queue.launch(program["wave"], 8, 64, t, y, n)
        queue.launch(program["shift"], 8, 64, y, z, n)
        queue.discard(t)
    with queue.record() as graph:
        queue.launch(program["wave"], 8, 64, x, t, n)
        queue.launch(program["wave"], 8, 64, t, y, n)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        graph.replay(2)
    seen = {
        "bits": [each.numpy().tobytes().hex() for each in (y, z)],
        "reports": [region.report.to_dict(), graph.report.to_dict()],
        "warnings": [each.category.__name__ for each in caught],
    }
    loaded = Path("/proc/self/maps").read_text()
    compilers = [name for name in ("libnvrtc", "libnvJitLink") if name in loaded]
    stats = kfuse.stats()
    print(json.dumps({"seen": seen, "compiles": stats.compiles, "disk_hits": stats.disk_hits, "compilers": compilers}))


if __name__ == "__main__":
    if "--no-compiling" in sys.argv:
        kfuse.workers.call = kfuse.frontends.ptx.source.parse_ptx = None
        kfuse.planner.traits.summary_of = None
    main(sys.argv[1], int(sys.argv[2]))
