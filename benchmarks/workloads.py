"""Ten kernel pipelines as their authors would launch them, with reference formulas.

A workload is plain data, so the same one can be run by kfuse, by the bare driver or by a peer.
`formula(xp, arrays)` takes NumPy or CuPy as `xp`, and most take torch or jax.numpy too.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

f32, f64, i32, u64 = np.float32, np.float64, np.int32, np.uint64
KERNELS = Path(__file__).parent / "kernels"


class View(NamedTuple):
    array: str
    part: slice


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    args: tuple[Any, ...]  # a str names an array, a View part of one; anything else is a typed scalar
    shared_bytes: int = 0


@dataclass
class Workload:
    file: Path  # CUDA C++, or a Python module of Numba kernels
    inputs: dict[str, np.ndarray]  # arrays that hold data before the first launch
    fresh: dict[str, tuple[Any, type]]  # arrays that start uninitialised: shape, dtype
    outputs: list[str]
    launches: list[Launch]
    formula: Callable[[Any, dict[str, Any]], dict[str, Any]]
    floor_bytes: int = 0  # each input read once and each output written once
    most_kernels: int | None = 1  # what a GPU should run after fusion; None: any number

    @property
    def dead(self) -> list[str]:
        """The arrays that are written but that nobody reads afterwards."""
        return [name for name in self.fresh if name not in self.outputs]


def flat(kernel: str, n: int, *args: Any, block: int = 256) -> Launch:
    return Launch(kernel, (-(-n // block),), (block,), args)


def tiled(kernel: str, w: int, h: int, *args: Any) -> Launch:
    return Launch(kernel, (-(-w // 32), -(-h // 8)), (32, 8), args)


def normal(rng: np.random.Generator, n: int, dtype: type = f32) -> np.ndarray:
    return rng.standard_normal(n, dtype=dtype)


def uniform(rng: np.random.Generator, n: int, low: float, high: float) -> np.ndarray:
    return rng.random(n, dtype=f32) * f32(high - low) + f32(low)


def chain(rng: np.random.Generator, n: int) -> Workload:
    def formula(xp, a):
        u = xp.clip(1.5 * a["x"] + a["y"], -2.0, 2.0)
        return {"z": 0.25 * (u * u) + a["x"]}

    size = i32(n)
    launches = [
        flat("scale", n, "x", f32(1.5), "t0", size),
        flat("add", n, "t0", "y", "t1", size),
        flat("clip", n, "t1", f32(-2), f32(2), "t2", size),
        flat("mul", n, "t2", "t2", "t3", size),
        flat("scale", n, "t3", f32(0.25), "t4", size),
        flat("add", n, "t4", "x", "z", size),
    ]
    fresh = dict.fromkeys(("t0", "t1", "t2", "t3", "t4", "z"), (n, f32))
    return Workload(
        KERNELS / "chain.cu", {"x": normal(rng, n), "y": normal(rng, n)}, fresh, ["z"], launches, formula, 12 * n
    )


def adam(rng: np.random.Generator, n: int) -> Workload:
    def formula(xp, a):
        g = a["g"] + 0.01 * a["p"]
        m, v = 0.9 * a["m"] + 0.1 * g, 0.99 * a["v"] + 0.01 * g * g
        return {"m": m, "v": v, "p": a["p"] - 0.001 * (m / (xp.sqrt(v) + 1e-8))}

    shape, size = ((min(2048, n // 1024 + 1),), (256,)), i32(n)
    launches = [
        Launch("decay", *shape, ("g", "p", f32(0.01), "gd", size)),
        Launch("first_moment", *shape, ("m", "gd", f32(0.9), size)),
        Launch("second_moment", *shape, ("v", "gd", f32(0.99), size)),
        Launch("direction", *shape, ("m", "v", f32(1e-8), "d", size)),
        Launch("descend", *shape, ("p", "d", f32(0.001), size)),
    ]
    inputs = {"g": normal(rng, n), "p": normal(rng, n), "m": normal(rng, n), "v": uniform(rng, n, 0.1, 1)}
    return Workload(
        KERNELS / "adam.cu", inputs, {"gd": (n, f32), "d": (n, f32)}, ["p", "m", "v"], launches, formula, 28 * n
    )


def erf(xp, x):
    if xp.__name__ == "torch":
        return xp.erf(x)
    package = {"numpy": "scipy", "cupy": "cupyx.scipy", "jax.numpy": "jax.scipy"}[xp.__name__]
    return __import__(f"{package}.special", fromlist=["erf"]).erf(x)


def options(rng: np.random.Generator, n: int) -> Workload:
    def formula(xp, a):
        s, k, t = a["s"], a["k"], a["t"]
        spread = 0.3 * xp.sqrt(t)
        d1 = (xp.log(s / k) + (0.02 + 0.5 * 0.3 * 0.3) * t) / spread
        n1, n2 = (0.5 * (1 + erf(xp, d * 0.70710678)) for d in (d1, d1 - spread))
        kd = k * xp.exp(-0.02 * t)
        call = s * n1 - kd * n2
        return {"call": call, "put": call - s + kd}

    size = u64(n)
    launches = [
        flat("moneyness", n, "s", "k", "t", f32(0.02), f32(0.3), "d1", "d2", size, block=128),
        flat("normal_cdf", n, "d1", "n1", size),
        flat("normal_cdf", n, "d2", "n2", size),
        flat("discount", n, "k", "t", f32(0.02), "kd", size, block=512),
        flat("call_price", n, "s", "kd", "n1", "n2", "call", size),
        flat("put_price", n, "call", "s", "kd", "put", size),
    ]
    inputs = {"s": uniform(rng, n, 5, 30), "k": uniform(rng, n, 1, 100), "t": uniform(rng, n, 0.25, 10)}
    fresh = dict.fromkeys(("d1", "d2", "n1", "n2", "kd", "call", "put"), (n, f32))
    return Workload(KERNELS / "options.cu", inputs, fresh, ["call", "put"], launches, formula, 20 * n)


def cg(rng: np.random.Generator, n: int) -> Workload:
    def formula(xp, a):
        r = a["r"] - 0.125 * a["ap"]
        return {"x": a["x"] + 0.125 * a["p"], "r": r, "rr": a["rr"] + xp.sum(r * r)}

    n //= 2
    size = i32(n)
    launches = [
        flat("axpy", n, f64(0.125), "p", "x", size),
        flat("axpy", n, f64(-0.125), "ap", "r", size),
        flat("product", n, "r", "r", "sq", size),
        Launch("total", (min(2048, n // 1024 + 1),), (256,), ("sq", "rr", size), 256 * 8),
    ]
    inputs = {name: normal(rng, n, f64) for name in ("x", "p", "r", "ap")} | {"rr": np.zeros(1)}
    return Workload(KERNELS / "cg.cu", inputs, {"sq": (n, f64)}, ["x", "r", "rr"], launches, formula, 48 * n)


def layernorm(rng: np.random.Generator, n: int) -> Workload:
    cols = 2048
    rows = max(1, n // cols)
    n = rows * cols

    def formula(xp, a):
        h = (a["x"] + a["y"]).reshape(rows, cols)
        d = h - h.mean(1)[:, None]
        u = d / xp.sqrt((d * d).mean(1)[:, None] + 1e-5) * a["gain"]
        return {"out": (u / (1 + xp.exp(-u))).reshape(n)}

    launches = [
        flat("residual", n, "x", "y", "h", i32(n)),
        Launch("row_mean", (rows,), (256,), ("h", "mean", i32(cols))),
        Launch("row_variance", (rows,), (256,), ("h", "mean", "var", i32(cols))),
        flat("normalise", n, "h", "mean", "var", "gain", "u", i32(cols), i32(n)),
        flat("silu", n, "u", "out", i32(n)),
    ]
    inputs = {"x": normal(rng, n), "y": normal(rng, n), "gain": uniform(rng, cols, 0.5, 1.5)}
    fresh = {"h": (n, f32), "u": (n, f32), "out": (n, f32), "mean": (rows, f32), "var": (rows, f32)}
    return Workload(KERNELS / "layernorm.cu", inputs, fresh, ["out"], launches, formula, 12 * n)


def harris(rng: np.random.Generator, n: int) -> Workload:
    w = math.isqrt(n)

    def formula(xp, a):
        def at(image, dy, dx):
            return image[dy : image.shape[0] - 2 + dy, dx : image.shape[1] - 2 + dx]

        g = (0.299 * a["r"] + 0.587 * a["g"] + 0.114 * a["b"]).reshape(w, w)
        gx = at(g, 0, 2) - at(g, 0, 0) + 2 * (at(g, 1, 2) - at(g, 1, 0)) + at(g, 2, 2) - at(g, 2, 0)
        gy = at(g, 2, 0) - at(g, 0, 0) + 2 * (at(g, 2, 1) - at(g, 0, 1)) + at(g, 2, 2) - at(g, 0, 2)
        xx, yy, xy = (sum(at(p, dy, dx) for dy in range(3) for dx in range(3)) for p in (gx * gx, gy * gy, gx * gy))
        return {"out": (xx * yy - xy * xy - 0.04 * (xx + yy) * (xx + yy)).reshape(-1)}

    def stage(kernel: str, side: int, *arrays: str) -> Launch:
        return tiled(kernel, side, side, *arrays, i32(side), i32(side))

    launches = [
        stage("gray", w, "r", "g", "b", "gray"),
        stage("sobel", w - 2, "gray", "gx", "gy"),
        *(stage("product", w - 2, f"g{p}", f"g{q}", p + q) for p, q in ("xx", "yy", "xy")),
        *(stage("box", w - 4, name, f"s{name}") for name in ("xx", "yy", "xy")),
        stage("response", w - 4, "sxx", "syy", "sxy", "out"),
    ]
    fresh = {"gray": (w * w, f32)}
    fresh |= dict.fromkeys(("gx", "gy", "xx", "yy", "xy"), ((w - 2) ** 2, f32))
    fresh |= dict.fromkeys(("sxx", "syy", "sxy", "out"), ((w - 4) ** 2, f32))
    inputs = {name: uniform(rng, w * w, 0, 1) for name in "rgb"}
    return Workload(KERNELS / "harris.cu", inputs, fresh, ["out"], launches, formula, 12 * w * w + 4 * (w - 4) ** 2)


def fdtd(rng: np.random.Generator, n: int) -> Workload:
    """Bound by launches, not bytes: the grid stays small whatever `n` is."""
    side = min(256, math.isqrt(n))
    steps = 100 if side == 256 else 5
    source, receiver = side * (side // 2) + side // 2, side * (side // 2) + side // 2 + 2
    pulse = [math.sin(0.3 * step) for step in range(steps)]

    def formula(xp, a):
        ez, hx, hy, loss = (a[name].reshape(side, side) * 1 for name in ("ez", "hx", "hy", "loss"))
        trace = []
        for amplitude in pulse:  # updates in place, so not for jax.numpy
            hx[:-1] -= 0.5 * (ez[1:] - ez[:-1])
            hy[:, :-1] += 0.5 * (ez[:, 1:] - ez[:, :-1])
            ez[1:, 1:] += 0.5 * (hy[1:, 1:] - hy[1:, :-1] - hx[1:, 1:] + hx[:-1, 1:])
            ez *= loss
            ez[divmod(source, side)] += amplitude
            trace.append(ez[divmod(receiver, side)] * 1)
        return {"ez": ez.reshape(-1), "hx": hx.reshape(-1), "hy": hy.reshape(-1), "trace": xp.stack(trace)}

    launches = []
    for step, amplitude in enumerate(pulse):
        launches += [
            tiled("update_hx", side, side, "hx", "ez", i32(side)),
            tiled("update_hy", side, side, "hy", "ez", i32(side)),
            tiled("update_ez", side, side, "ez", "hx", "hy", i32(side)),
            tiled("damp", side, side, "ez", "loss", i32(side)),
            Launch("inject", (1,), (1,), ("ez", i32(source), f32(amplitude))),
            Launch("probe", (1,), (1,), ("ez", i32(receiver), "trace", i32(step))),
        ]
    cells = side * side
    inputs = {name: normal(rng, cells) for name in ("ez", "hx", "hy")} | {"loss": uniform(rng, cells, 0.99, 1)}
    outputs = ["ez", "hx", "hy", "trace"]
    return Workload(
        KERNELS / "fdtd.cu", inputs, {"trace": (steps, f32)}, outputs, launches, formula, 28 * cells, 2 * steps + 1
    )


def tensors(rng: np.random.Generator, n: int) -> Workload:
    """Bound by launches, not bytes: 96 tensors of at most 16,384 elements whatever `n` is."""
    sizes = [int(size) for size in rng.integers(1, min(16384, n // 8) + 1, 96)]

    def formula(xp, a):
        v = {f"v{k}": 0.9 * a[f"v{k}"] + a[f"g{k}"] for k in range(len(sizes))}
        return v | {f"p{k}": a[f"p{k}"] - 0.01 * v[f"v{k}"] for k in range(len(sizes))}

    launches, inputs = [], {}
    for k, size in enumerate(sizes):
        inputs |= {f"{name}{k}": normal(rng, size) for name in "pvg"}
        launches += [
            flat("momentum", size, f"v{k}", f"g{k}", f32(0.9), i32(size)),
            flat("descend", size, f"p{k}", f"v{k}", f32(0.01), i32(size)),
        ]
    outputs = [name for name in inputs if name[0] in "pv"]
    return Workload(KERNELS / "tensors.cu", inputs, {}, outputs, launches, formula, 20 * sum(sizes))


def particles(rng: np.random.Generator, n: int) -> Workload:
    cells, size = 4096, i32(n)

    def formula(xp, a):  # without `count`, since one rounding can move a particle to the next cell
        v = a["v"] + 0.1 * xp.interp(a["x"], xp.arange(cells + 1.0), a["field"])
        return {"v": v, "x": xp.clip(a["x"] + 0.1 * v, 0, cells - 1)}

    launches = [
        flat("gather", n, "x", "field", "force", size),
        flat("kick", n, "v", "force", f32(0.1), size),
        flat("drift", n, "x", "v", f32(0.1), size),
        flat("confine", n, "x", f32(cells - 1), size),
        flat("count_tracers", n, "x", "count", size),
    ]
    inputs = {
        "x": np.linspace(0, cells - 1, n, dtype=f32),
        "v": normal(rng, n),
        "field": normal(rng, cells + 1),
        "count": np.zeros(cells, i32),
    }
    return Workload(
        KERNELS / "particles.cu", inputs, {"force": (n, f32)}, ["x", "v", "count"], launches, formula, 16 * n
    )


def lbm(rng: np.random.Generator, n: int) -> Workload:
    """Numba kernels, indexed [i, j] with i from threadIdx.x as most Numba code is."""
    nx, ny = math.isqrt(n // 4), math.isqrt(n // 16) + 3
    cx, cy = (0, 1, 0, -1, 0, 1, -1, -1, 1), (0, 0, 1, 0, -1, 1, 1, -1, -1)
    weight, opposite = (4 / 9, *[1 / 9] * 4, *[1 / 36] * 4), (0, 3, 4, 1, 2, 7, 8, 5, 6)

    def formula(xp, a):
        f = a["f"] * 1
        for k in (3, 6, 7):
            f[k, -1] = f[k, -2]
        rho = f.sum(0)
        ux, uy = (sum(c[k] * f[k] for k in range(9)) / rho for c in (cx, cy))
        rho[0], ux[0], uy[0] = 1, 0.04, 0
        moved = []
        for k in range(9):
            cu = 3 * (cx[k] * ux + cy[k] * uy)
            feq = rho * weight[k] * (1 + cu + 0.5 * cu * cu - 1.5 * (ux * ux + uy * uy))
            post = xp.where(a["solid"], f[opposite[k]], f[k] - 1.7 * (f[k] - feq))
            moved.append(xp.roll(post, (cx[k], cy[k]), (0, 1)))
        return {"next": xp.stack(moved)}

    plane, edge = ((-(-nx // 16), -(-ny // 16)), (16, 16)), ((-(-ny // 64),), (64,))
    launches = [
        Launch("outflow", *edge, ("f",)),
        Launch("moments", *plane, ("f", "rho", "u")),
        Launch("inflow", *edge, ("rho", "u", f32(0.04))),
        Launch("equilibrium", *plane, ("rho", "u", "feq")),
        Launch("collide", *plane, ("f", "feq", f32(1.7), "post")),
        Launch("bounce", *plane, ("f", "solid", "post")),
        Launch("stream", *plane, ("post", "next")),
    ]
    f = uniform(rng, 9 * nx * ny, 0.9, 1.1).reshape(9, nx, ny) * np.array(weight, f32)[:, None, None]
    inputs = {"f": f, "solid": rng.random((nx, ny)) < 0.05}
    fresh = dict.fromkeys(("feq", "post", "next"), ((9, nx, ny), f32))
    fresh |= {"rho": ((nx, ny), f32), "u": ((2, nx, ny), f32)}
    return Workload(KERNELS / "lbm.py", inputs, fresh, ["next"], launches, formula, 73 * nx * ny, 2)


WORKLOADS = {w.__name__: w for w in (chain, adam, options, particles, cg, layernorm, harris, fdtd, tensors, lbm)}
TEST_SIZE, CPU_SIZE, GPU_SIZE = 10_007, 1 << 24, 1 << 26
