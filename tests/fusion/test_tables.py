"""Indices that short loops take from tables, in CUDA C++."""

import re

import numpy as np
import pytest

import kfuse
from harness import cuda, floats, fused, groups, plane

WIDTH, HEIGHT = 53, 37
DX, DY = (0, 1, -1, 0, 0), (0, 0, 0, 1, -1)
WRAPPED = "f[(k * h + (y - dy[k] + h) % h) * w + (x - dx[k] + w) % w]"
PULLS = {
    "local": ("const int dx[] = {0, 1, -1, 0, 0}, dy[] = {0, 0, 0, 1, -1};", WRAPPED),
    "narrow": ("const signed char dx[] = {0, 1, -1, 0, 0}, dy[] = {0, 0, 0, 1, -1};", WRAPPED),
    "computed": (
        "int xs[] = {x, x ? x - 1 : w - 1, x + 1 < w ? x + 1 : 0, x, x};"
        "int ys[] = {y, y, y, y ? y - 1 : h - 1, y + 1 < h ? y + 1 : 0};",
        "f[(k * h + ys[k]) * w + xs[k]]",
    ),
}
SOURCE = """
#define CELL XY; if (x >= w || y >= h) return; int at = y * w + x, n = w * h
KERNEL pull(const float* f, float* g, int w, int h) {
    CELL; TABLES
    for (int k = 0; k < 5; k++) g[k * n + at] = SOURCE;
}
KERNEL total(const float* g, float* heat, int w, int h) {
    CELL; float sum = 0;
    for (int k = 0; k < 5; k++) sum += g[k * n + at];
    heat[at] = sum;
}
KERNEL relax(const float* g, const float* heat, float* out, int w, int h) {
    CELL;
    for (int k = 0; k < 5; k++) out[k * n + at] = 0.5f * g[k * n + at] + 0.1f * heat[at];
}
KERNEL reflect(const float* g, const bool* wall, float* out, int w, int h) {
    CELL; const int back[] = {0, 2, 1, 4, 3};
    if (wall[at]) for (int k = 0; k < 5; k++) out[k * n + at] = g[back[k] * n + at];
}
"""


def program_for(spelling):
    tables, source = PULLS[spelling]
    return cuda(SOURCE.replace("TABLES", tables).replace("SOURCE", source))


def step(queue, program, f, wall, out, width=WIDTH, height=HEIGHT):
    g, heat = queue.empty_like(f), queue.empty(wall.shape, np.float32)
    for name, *arrays in ("pull", f, g), ("total", g, heat), ("relax", g, heat, out), ("reflect", g, wall, out):
        plane(queue, program[name], width, height, *arrays)


@pytest.mark.parametrize("spelling", PULLS)
def test_a_pull_scheme_is_one_kernel(queue, spelling):
    f, wall = floats(5, HEIGHT, WIDTH), floats(HEIGHT, WIDTH) > 1
    result = fused(queue, lambda **arrays: step(queue, program_for(spelling), **arrays), f=f, wall=wall, out=0 * f)
    assert groups(result) == [[0, 1, 2, 3]]
    assert result.report.eliminated_bytes == 6 * f[0].nbytes
    g = np.stack([np.roll(f[k], (DY[k], DX[k]), (0, 1)) for k in range(5)])
    assert np.allclose(result.out, np.where(wall, g[[0, 2, 1, 4, 3]], 0.5 * g + 0.1 * g.sum(0)), atol=1e-5)


@pytest.mark.parametrize("spelling", PULLS)
def test_no_table_and_no_division_is_left(spelling):
    queue, width, height = kfuse.Queue("sim"), 3001, 2000
    f, out = (queue.empty((5, height, width), np.float32) for _ in range(2))
    wall = queue.empty((height, width), bool)
    with queue.record() as graph:
        step(queue, program_for(spelling), f, wall, out, width, height)
    (kernel,) = graph.report.kernels
    assert kernel.local_bytes == 0
    assert not re.search(r"\b(div|rem)\.[su]", kernel.ptx)


def test_pulling_into_the_same_array_is_not_fused(queue):
    f, wall = floats(5, HEIGHT, WIDTH), floats(HEIGHT, WIDTH) > 1
    result = fused(queue, lambda f, wall: step(queue, program_for("local"), f, wall, f), f=f, wall=wall)
    assert not any({0, 2} <= set(group) for group in groups(result))


def test_a_table_of_data_stays_unknown(queue):
    program = cuda("""
    KERNEL twice(const float* x, float* t, int n) {
        ID; if (i < n) for (int k = 0; k < 3; k++) t[k * n + i] = 2 * x[i];
    }
    KERNEL pick(const float* t, const int* where, float* out, int n) {
        ID; if (i >= n) return;
        int from[] = {i, i, i};
        if (where[i] >= 0) from[where[i] % 3] = where[i];
        for (int k = 0; k < 3; k++) out[k * n + i] = t[k * n + from[k]];
    }""")
    n = 500
    x, where = floats(n), np.random.default_rng(0).integers(-n, n, n, dtype=np.int32)

    def script(x, where, out):
        t = queue.empty_like(out)
        queue.launch(program["twice"], 4, 128, x, t, n)
        queue.launch(program["pick"], 4, 128, t, where, out, n)

    result = fused(queue, script, x=x, where=where, out=floats(3, n))
    assert groups(result) == [[0], [1]]
    assert all(
        np.array_equal(result.out[k], 2 * np.where((where >= 0) & (where % 3 == k), x[where], x)) for k in range(3)
    )
