"""Each example runs as a script, and what it prints is checked against NumPy."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from harness import environment_with_kfuse

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent


def run(example, *arguments, device="cuda"):
    finished = subprocess.run(
        [sys.executable, ROOT / "examples" / example, "--small", *arguments],
        env=environment_with_kfuse() | {"KFUSE_DEVICE": device},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert finished.returncode == 0, finished.stderr
    assert "InternalErrorWarning" not in finished.stderr
    return finished.stdout


def numbers(pattern, output):
    return [float(number) for number in re.search(pattern, output).groups()]


def test_dask_sweep(device):
    pytest.importorskip("distributed")
    output = run("dask_sweep.py", device=device)
    dampings, energies = np.array(re.findall(r"damping (\S+): energy (\S+)", output), float).T

    angle, speed = np.linspace(0, 3, 1000)[:, None], 0
    for _ in range(200):
        speed = speed + 0.01 * (-np.sin(angle) - dampings * speed)
        angle = angle + 0.01 * speed
    assert len(set(dampings)) == 6
    assert energies == pytest.approx(np.mean(speed**2 / 2 + 1 - np.cos(angle), axis=0), rel=1e-4)
    assert "3 launches -> 1 kernel" in output


def test_the_optimizers_kernels_are_adamw(queue):
    random = np.random.default_rng(0)
    weights = [random.standard_normal(shape, np.float32) for shape in [(64, 16), (64,), (1,)]]
    optimizer = runpy.run_path(ROOT / "examples/torch_optimizer.py")["AdamW"](queue, weights)
    expected, m, v = np.concatenate(weights, axis=None, dtype=float), 0, 0
    for step in range(1, 6):
        gradients = [random.standard_normal(weight.shape, np.float32) for weight in weights]
        report = optimizer.step(gradients)
        gradient = np.concatenate(gradients, axis=None, dtype=float)
        m, v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
        expected *= 1 - 1e-3 * 1e-2
        expected -= 1e-3 * m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)
    assert np.concatenate([weight.numpy() for weight in optimizer.weights], axis=None) == pytest.approx(
        expected, abs=1e-6
    )
    assert report.launches == 12
    assert len(report.kernels) <= len(weights)
    assert report.eliminated_bytes == sum(weight.nbytes for weight in weights)


@pytest.mark.gpu
def test_torch_optimizer():
    pytest.importorskip("torch")
    output = run("torch_optimizer.py")
    first, last = numbers(r"loss: (\S+) -> (\S+)", output)
    launches, kernels = numbers(r"(\d+) launches -> (\d+) kernel", output)
    assert last < 0.8 * first
    assert numbers(r"from torch: (\S+)", output)[0] < 1e-5
    assert launches == 16 and kernels <= 4


@pytest.mark.gpu
def test_cupy_heat():
    pytest.importorskip("cupy")
    output = run("cupy_heat.py")
    u = np.zeros((128, 128))
    u[0] = 100
    for _ in range(100):
        u[1:-1, 1:-1] = 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] + u[1:-1, 1:-1])
    launches, kernels = numbers(r"(\d+) launches -> (\d+) kernel", output)
    assert numbers(r"mean temperature: (\S+)", output) == pytest.approx([u.mean()], rel=1e-4)
    assert numbers(r"from CuPy: (\S+)", output)[0] < 1e-3
    assert launches >= 7 and kernels <= 2


def flow_in_numpy(solid, steps):
    """Return the velocity as the last step measures it."""
    directions = np.array([(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1)])  # reversed, they are their opposites
    weights = (4 / 9 / 4 ** abs(directions).sum(axis=1))[:, None, None]

    def equilibrium(density, velocity):
        along = 3 * np.tensordot(directions, velocity, 1)
        return weights * density * (1 + along + along**2 / 2 - 1.5 * (velocity**2).sum(axis=0))

    wind = equilibrium(1, np.array([0.1, 0])[:, None, None])
    f = wind * np.ones(solid.shape)
    for _ in range(steps):
        velocity = np.tensordot(directions.T, f, 1) / f.sum(axis=0)
        f = np.where(solid, f[::-1], f + (equilibrium(f.sum(axis=0), velocity) - f) / 0.56)
        f = np.array([np.roll(each, direction, axis=(1, 0)) for each, direction in zip(f, directions, strict=True)])
        f[:, :, :1] = wind
    return velocity


def test_numba_flow(device, tmp_path):
    pytest.importorskip("numba.cuda")
    images = pytest.importorskip("PIL.Image")
    output = run("numba_flow.py", "--output", tmp_path / "flow.png", device=device)
    example = runpy.run_path(ROOT / "examples/numba_flow.py")
    solid = example["cylinder"](40, 120)
    ux, uy = flow_in_numpy(solid, 100)
    with images.open(tmp_path / "flow.png", formats=["PNG"]) as image:
        saved = np.asarray(image, int)
    launches, kernels = numbers(r"(\d+) launches -> (\d+) kernel", output)

    assert numbers(r"fastest flow: (\S+)", output) == pytest.approx([np.hypot(ux, uy)[~solid].max()], rel=1e-4)
    assert abs(saved - np.asarray(example["picture"](ux, uy, solid))).max() <= 1
    redness = saved[..., 0] - saved[..., 2]
    assert redness[:19].max() > 100 and redness[20:].min() < -100  # the wind turns clockwise over the top
    assert launches == 401 and kernels <= 201
