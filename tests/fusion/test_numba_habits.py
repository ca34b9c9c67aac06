"""Kernels as Numba's users write them: Python's indices and loops, with the first index from threadIdx.x."""

import re

import numpy as np
import pytest
from numba import cuda, float32

import kfuse
from harness import floats, fused, groups

STEPS = ((0, 0, 0), (1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, 1), (0, 0, -1))
STEP_ARRAY = np.array(STEPS, np.int8)
BLOCK = (8, 4, 2)


def cover(queue, kernel, shape, *args, block=BLOCK):
    block = block[: len(shape)]
    queue.launch(kernel, tuple(-(-extent // side) for extent, side in zip(shape, block, strict=True)), block, *args)


@cuda.jit
def pull_by_array(f, g):
    x, y, z = cuda.grid(3)
    q, nx, ny, nz = f.shape
    if x < nx and y < ny and z < nz:
        for k in range(q):
            g[k, x, y, z] = f[k, (x - STEP_ARRAY[k, 0]) % nx, (y - STEP_ARRAY[k, 1]) % ny, (z - STEP_ARRAY[k, 2]) % nz]


@cuda.jit
def pull_by_tuples(f, g):
    x, y, z = cuda.grid(3)
    _, nx, ny, nz = f.shape
    if x >= nx or y >= ny or z >= nz:
        return
    for k, (dx, dy, dz) in enumerate(STEPS):
        g[k, x, y, z] = f[k, (x - dx + nx) % nx, (y - dy + ny) % ny, (z - dz + nz) % nz]


@cuda.jit
def pull_by_negative_indices(f, g):
    x, y, z = cuda.grid(3)
    _, nx, ny, nz = f.shape
    if x < nx and y < ny and z < nz:
        for k in range(len(STEPS)):
            a, b, c = x - STEPS[k][0], y - STEPS[k][1], z - STEPS[k][2]
            g[k, x, y, z] = f[k, a if a < nx else 0, b if b < ny else 0, c if c < nz else 0]


@cuda.jit
def total(g, heat):
    x, y, z = cuda.grid(3)
    if x < heat.shape[0] and y < heat.shape[1] and z < heat.shape[2]:
        heat[x, y, z] = 0
        for k in range(g.shape[0]):
            heat[x, y, z] += g[k, x, y, z]


@cuda.jit
def hot_face(heat):
    x, y = cuda.grid(2)
    if x < heat.shape[0] and y < heat.shape[1]:
        heat[x, y, -1] = 7


@cuda.jit
def relax(g, heat, out):
    x, y, z = cuda.grid(3)
    if x < heat.shape[0] and y < heat.shape[1] and z < heat.shape[2]:
        for k in range(7):
            out[k, x, y, z] = float32(0.5) * (g[k, x, y, z] + heat[x, y, z] / float32(7))


PULLS = pytest.mark.parametrize("pull", [pull_by_array, pull_by_tuples, pull_by_negative_indices])


def diffuse(queue, pull, f, out):
    shape = f.shape[1:]
    g, heat = queue.empty_like(f), queue.empty(shape, np.float32)
    cover(queue, pull, shape, f, g)
    cover(queue, total, shape, g, heat)
    cover(queue, hot_face, shape[:2], heat)
    cover(queue, relax, shape, g, heat, out)


@PULLS
def test_a_lattice_step_in_three_dimensions_is_one_kernel(queue, pull):
    f = floats(7, 11, 9, 37)
    result = fused(queue, lambda f, out: diffuse(queue, pull, f, out), f=f, out=0 * f)
    assert groups(result) == [[0, 1, 2, 3]]
    assert result.report.eliminated_bytes == 8 * f[0].nbytes
    g = np.stack([np.roll(f[k], step, (0, 1, 2)) for k, step in enumerate(STEPS)])
    heat = g.sum(0)
    heat[..., -1] = 7
    assert np.allclose(result.out, 0.5 * (g + heat / 7), atol=1e-5)


@PULLS
def test_a_large_lattice_needs_no_division_and_few_registers(pull):
    queue = kfuse.Queue("sim")
    f, out = (queue.empty((7, 200, 190, 210), np.float32) for _ in range(2))
    with queue.record() as graph:
        diffuse(queue, pull, f, out)
    (kernel,) = graph.report.kernels
    assert kernel.local_bytes == 0
    assert kernel.registers <= 64
    assert not re.search(r"\b(div|rem)\.[su]", kernel.ptx)


@cuda.jit
def sweep(u, new):
    i, j = cuda.grid(2)
    if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1:
        around = float32(0)
        for di, dj in ((-1, 0), (1, 0), (0, -1), (0, 1)):
            around += u[i + di, j + dj]
        new[i, j] = around / 4


@cuda.jit
def fix_ends(new):
    j = cuda.grid(1)
    if j < new.shape[1]:
        new[0, j] = 1
        new[-1, j] = 0


@cuda.jit
def fix_sides(new):
    i = cuda.grid(1)
    if i < len(new):
        new[i, 0] = new[i, -1] = 2


@cuda.jit
def damp(u, new, out):
    i, j = cuda.grid(2)
    if i < u.shape[0] and j < u.shape[1]:
        out[i, j] = u[i, j] + float32(0.75) * (new[i, j] - u[i, j])


def test_a_jacobi_sweep_takes_its_boundaries_along(queue, device):
    def script(u, out):
        new = queue.empty_like(u)
        cover(queue, sweep, u.shape, u, new)
        cover(queue, fix_ends, u.shape[1:], new)
        cover(queue, fix_sides, u.shape[:1], new)
        cover(queue, damp, u.shape, u, new, out)

    u = floats(45, 70)
    result = fused(queue, script, u=u, out=0 * u)
    if device != "cpu":  # where the boundaries cross, only recomputing can part the corners
        assert groups(result) == [[0, 1, 2, 3]]
        assert result.report.eliminated_bytes == u.nbytes
    new = sum(np.roll(u, step, axis) for step in (1, -1) for axis in (0, 1)) / 4
    new[0], new[-1], new[:, 0], new[:, -1] = 1, 0, 2, 2
    assert np.allclose(result.out, u + 0.75 * (new - u), atol=1e-5)


@cuda.jit
def scale_strided(x, out):
    for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
        out[i] = x[i] + x[i]


@cuda.jit
def add_while(x, y, out):
    i = cuda.threadIdx.x + cuda.blockIdx.x * cuda.blockDim.x
    while i < len(x):
        out[i] = x[i] + y[-1 - i]
        i += cuda.blockDim.x * cuda.gridDim.x


@cuda.jit
def scale_plane(x, out):
    first_i, first_j = cuda.grid(2)
    step_i, step_j = cuda.gridsize(2)
    for i in range(first_i, x.shape[0], step_i):
        for j in range(first_j, x.shape[1], step_j):
            out[i, j] = x[i, j] + x[i, j]


@pytest.mark.parametrize("n", [700, 100_003])
def test_grid_stride_loops_fuse_whatever_their_grids(queue, n):
    def script(x, out):
        t, u = queue.empty_like(x), queue.empty_like(x)
        queue.launch(scale_strided, 3, 64, x, t)
        queue.launch(add_while, 5, 32, t, x, u)
        queue.launch(scale_strided, 7, 96, u, out)

    x = floats(n)
    result = fused(queue, script, x=x, out=0 * x)
    assert groups(result) == [[0, 1, 2]]
    assert result.report.eliminated_bytes == 2 * x.nbytes
    assert np.array_equal(result.out, 2 * (2 * x + x[::-1]))


@pytest.mark.parametrize("shape", [(45, 70), (700, 301)])
def test_nested_grid_stride_loops_fuse(queue, shape):
    def script(x, out):
        t = queue.empty_like(x)
        queue.launch(scale_plane, (2, 3), (8, 4), x, t)
        cover(queue, damp, shape, x, t, out)

    x = floats(*shape)
    result = fused(queue, script, x=x, out=0 * x)
    assert groups(result) == [[0, 1]]
    assert result.report.eliminated_bytes == x.nbytes
    assert np.allclose(result.out, 1.75 * x)


@pytest.mark.parametrize("order", "CF")
def test_neighbouring_threads_get_neighbouring_addresses(order):
    queue = kfuse.Queue("sim")
    u, new, out = (queue.empty((2048, 1024), np.float32) for _ in range(3))
    u, new, out = (each.T if order == "F" else each for each in (u, new, out))
    with queue.record() as graph:
        cover(queue, damp, u.shape, u, new, out)
    assert "st.global.v4" in graph.report.kernels[0].ptx


@cuda.jit
def rotate(x, shift, modulus, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = x[(i + shift) % modulus]


@pytest.mark.parametrize(("shift", "modulus"), [(0, 300), (-7, 300), (-607, 300), (5, -300), (-301, -300), (-9, 7)])
def test_remainders_take_the_sign_of_the_divisor(queue, shift, modulus):
    def script(x, out):
        t = queue.empty_like(x)
        queue.launch(scale_strided, 5, 64, x, t)
        queue.launch(rotate, 5, 64, t, shift, modulus, out)

    x = floats(300)
    result = fused(queue, script, x=x, out=0 * x)
    assert np.array_equal(result.out, 2 * x[(np.arange(300) + shift) % modulus])
    assert abs(modulus) != 300 or groups(result) == [[0, 1]]
