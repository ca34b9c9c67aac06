"""Heat spreads through a plate from a hot edge. The step is ordinary CuPy, recorded once and replayed fused.

Needs `pip install 'kfuse[cupy]'` and a GPU.
"""

import argparse

import cupy

import kfuse


def plate(size):
    u = cupy.zeros((size, size), cupy.float32)
    u[0] = 100
    return u


def step(u):
    """Python runs only while recording, so the step updates `u` in place, where the next replay finds it."""
    inside = u[1:-1, 1:-1]
    inside += 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * inside)


def main(size, steps):
    plain = plate(size)
    for _ in range(steps):
        step(plain)

    fused, queue = plate(size), kfuse.Queue("cuda")
    with queue.record() as graph:
        step(fused)
    graph.replay(steps).wait()

    print(f"mean temperature: {float(fused.mean()):.6f}")
    print(f"largest difference from CuPy: {float(abs(fused - plain).max()):.1e}")
    print(graph.report)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a quick run")
    main(*((128, 100) if parser.parse_args().small else (2048, 5000)))
