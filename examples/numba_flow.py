"""Flow past a cylinder by the lattice Boltzmann method (D2Q9), saved as a picture of its vortices.

The kernels and their launches are ordinary Numba; one `with` block fuses them. It runs on the CPU if there is no GPU.
Needs `pip install 'kfuse[numba]' pillow`.
"""

import argparse
import warnings

import numpy as np
from numba import cuda, float32
from PIL import Image

import kfuse

CX = (0, 1, 0, -1, 0, 1, -1, -1, 1)
CY = (0, 0, 1, 0, -1, 1, 1, -1, -1)
OPPOSITE = (0, 3, 4, 1, 2, 7, 8, 5, 6)
WEIGHTS = np.array([16, 4, 4, 4, 4, 1, 1, 1, 1], np.float32) / 36
SPEED, VISCOSITY = np.float32(0.1), 0.02
RELAXATION = np.float32(1 / (3 * VISCOSITY + 0.5))


@cuda.jit(device=True)
def equilibrium(k, density, ux, uy):
    along = float32(3 * CX[k]) * ux + float32(3 * CY[k]) * uy
    return (
        WEIGHTS[k] * density * (float32(1) + along + float32(0.5) * along * along - float32(1.5) * (ux * ux + uy * uy))
    )


@cuda.jit
def blow(f, columns):
    """Set the first columns to a uniform wind."""
    x, y = cuda.grid(2)
    if x < columns and y < f.shape[1]:
        for k in range(9):
            f[k, y, x] = equilibrium(k, float32(1), SPEED, float32(0))


@cuda.jit
def measure(f, density, ux, uy):
    x, y = cuda.grid(2)
    if x < f.shape[2] and y < f.shape[1]:
        mass = px = py = float32(0)
        for k in range(9):
            mass += f[k, y, x]
            px += float32(CX[k]) * f[k, y, x]
            py += float32(CY[k]) * f[k, y, x]
        density[y, x], ux[y, x], uy[y, x] = mass, px / mass, py / mass


@cuda.jit
def collide(f, density, ux, uy, solid, out):
    """Relax the fluid towards its equilibrium, and turn back what has hit the cylinder."""
    x, y = cuda.grid(2)
    if x < f.shape[2] and y < f.shape[1]:
        for k in range(9):
            relaxed = f[k, y, x] + RELAXATION * (equilibrium(k, density[y, x], ux[y, x], uy[y, x]) - f[k, y, x])
            out[k, y, x] = f[OPPOSITE[k], y, x] if solid[y, x] else relaxed


@cuda.jit
def stream(f, out):
    """Move each population one cell along its direction, wrapping around the edges."""
    x, y = cuda.grid(2)
    _, height, width = f.shape
    if x < width and y < height:
        for k in range(9):
            out[k, y, x] = f[k, (y - CY[k]) % height, (x - CX[k]) % width]


def simulate(solid, steps):
    """Return the velocity's two components, and kfuse's report."""
    queue, (height, width) = kfuse.Queue(), solid.shape
    grid, block = (-(-width // 32), -(-height // 8)), (32, 8)
    solid = queue.array(solid)
    f, collided = (queue.empty((9, height, width), np.float32) for _ in range(2))
    density, ux, uy = (queue.empty((height, width), np.float32) for _ in range(3))

    with queue.fusion() as region:
        blow[grid, block](f, width)
        for _ in range(steps):
            measure[grid, block](f, density, ux, uy)
            collide[grid, block](f, density, ux, uy, solid, collided)
            stream[grid, block](collided, f)
            blow[(1, grid[1]), block](f, 1)
    return ux.numpy(), uy.numpy(), region.report


def cylinder(height, width):
    y, x = np.ogrid[:height, :width]
    return np.hypot(x - width / 5, y - 0.48 * height) < height / 11


def picture(ux, uy, solid):
    """Red turns clockwise, and blue the other way."""
    turning = np.tanh(80 * (np.gradient(uy, axis=1) - np.gradient(ux, axis=0)))
    colors = np.dstack(
        [np.interp(turning, [-1, 0, 1], ramp) for ramp in [(30, 255, 190), (90, 255, 30), (170, 255, 40)]]
    )
    colors[solid] = 60
    return Image.fromarray(colors[:, :-4].astype(np.uint8))  # the last columns feel the inlet, around the edge


def main(height, steps, path):
    solid = cylinder(height, 3 * height)
    ux, uy, report = simulate(solid, steps)
    picture(ux, uy, solid).save(path)
    print(f"fastest flow: {np.hypot(ux, uy)[~solid].max():.6f}")
    print(f"saved {path}")
    print(report)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a quick run")
    parser.add_argument("--output", default="flow.png", help="the picture's path (default: %(default)s)")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Grid size")  # Numba frowns on the inlet's small grid
    main(*((40, 100) if options.small else (160, 10_000)), options.output)
