"""Hand-fused loops for the CPU."""

import numba
import numpy as np

f32 = np.float32


@numba.njit(parallel=True)
def chain(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> None:
    for i in numba.prange(x.size):
        u = min(max(f32(1.5) * x[i] + y[i], f32(-2)), f32(2))
        z[i] = f32(0.25) * (u * u) + x[i]


@numba.njit(parallel=True, error_model="numpy")
def adam(g: np.ndarray, p: np.ndarray, m: np.ndarray, v: np.ndarray) -> None:
    for i in numba.prange(p.size):
        decayed = g[i] + f32(0.01) * p[i]
        first = f32(0.9) * m[i] + f32(0.1) * decayed
        second = f32(0.99) * v[i] + f32(0.01) * decayed * decayed
        m[i], v[i] = first, second
        p[i] -= f32(0.001) * (first / (np.sqrt(second) + f32(1e-8)))


LOOPS = {"chain": chain, "adam": adam}
