"""A parameter sweep on Dask: how much energy do pendulums keep, for each strength of damping?

The program is compiled once, here, and travels to the workers as an argument. Needs `pip install distributed`.
"""

import argparse

import numpy as np
from distributed import Client, LocalCluster

import kfuse

SOURCE = """
#define I (blockIdx.x * blockDim.x + threadIdx.x)

__global__ void accelerate(const float* angle, const float* speed, float damping, float* acceleration, int n) {
    if (I < n) acceleration[I] = -sinf(angle[I]) - damping * speed[I];
}

__global__ void advance(float* value, const float* rate, float dt, int n) {
    if (I < n) value[I] += dt * rate[I];
}
"""
BLOCK, DT = 256, 0.01


def energy_left(damping, program, n, steps):
    """Run on a worker. Return the pendulums' mean energy at the end, and the report of one step."""
    queue, grid = kfuse.Queue(), -(-n // BLOCK)
    angle = queue.array(np.linspace(0, 3, n, dtype=np.float32))
    speed, acceleration = queue.zeros_like(angle), queue.empty_like(angle)
    with queue.record() as step:
        queue.launch(program["accelerate"], grid, BLOCK, angle, speed, damping, acceleration, n)
        queue.launch(program["advance"], grid, BLOCK, speed, acceleration, DT, n)
        queue.launch(program["advance"], grid, BLOCK, angle, speed, DT, n)
        queue.discard(acceleration)
    step.replay(steps)
    return np.mean(speed.numpy() ** 2 / 2 + 1 - np.cos(angle.numpy())), step.report


def main(n, steps):
    program = kfuse.Program.from_cuda(SOURCE)
    dampings = [0.0, 0.1, 0.2, 0.4, 0.8, 1.6]
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        energies, reports = zip(
            *client.gather(client.map(energy_left, dampings, program=program, n=n, steps=steps)), strict=True
        )
    for damping, energy in zip(dampings, energies, strict=True):
        print(f"damping {damping}: energy {energy:.6f}")
    print(reports[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a quick run")
    main(*((1000, 200) if parser.parse_args().small else (1 << 18, 1000)))
