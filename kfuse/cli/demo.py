"""Run a chain of CUDA C++ kernels and a time loop, unfused and fused, and compare the two."""

import argparse
import importlib.resources
import math
import statistics
import time

import numpy as np

from kfuse.backends.device import Device
from kfuse.backends.registry import find_device
from kfuse.cli import options
from kfuse.errors import Error
from kfuse.frontends.program import Program
from kfuse.report import Report
from kfuse.saving import check_destination
from kfuse.scheduler.array import Array
from kfuse.scheduler.queue import Queue

_PIXELS = {"cuda": 1 << 26, "cpu": 1 << 23, "sim": 1 << 14}
"""Far more than the caches hold, except on the simulator, which is slow."""
_ROUNDS = 15
_THREADS = 256
_WHITE = 4095
_SIDE, _STEPS, _BLOCK = 256, 24, (32, 8)

_STORY = """\
Five CUDA C++ kernels develop a raw photograph of {pixels:,} pixels on {device.name} ({device.description}):

  decode -> subtract_dark -> expose -> compress -> add_contrast

One by one, each stores a whole image for the next to load. Inside `with queue.fusion():` the same launches
become one kernel, and the four images between them stay in registers.
"""
_LOOP_STORY = """
A time loop takes {steps} steps of the heat equation on {device.name}. Each step reads its neighbours' last results, so
kfuse runs several on a tile that stays in registers, and computes the tile's border again.
"""


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)
    parser.add_argument("--html", metavar="PATH", help="save the report as a page")


def run(arguments: argparse.Namespace) -> None:
    if arguments.html is not None:
        check_destination(arguments.html)
    device = find_device(arguments.device)
    _show_chain(device, arguments.html)
    _show_loop(device if device.target.is_gpu else find_device("sim"))


def _show_chain(device: Device, html: str | None) -> None:
    kind = device.name.partition(":")[0]
    print(_STORY.format(pixels=_PIXELS[kind], device=device), flush=True)
    with Queue(device.name) as queue:
        darkroom = _Darkroom(queue, _PIXELS[kind])
        unfused, fused = queue.zeros_like(darkroom.dark), queue.zeros_like(darkroom.dark)
        darkroom.develop(unfused, fuse=False)
        report = darkroom.develop(fused, fuse=True)
        print(report, end="\n\n", flush=True)
        if html is not None:
            report.save_html(html)
        _require_same_bits(unfused, fused)
        # Taking turns spreads a busy machine's noise over both.
        rounds = [(darkroom.time(unfused, fuse=False), darkroom.time(fused, fuse=True)) for _ in range(_ROUNDS)]
    before, after = map(statistics.median, zip(*rounds, strict=True))
    print(f"Medians of {_ROUNDS} runs: unfused {before * 1e3:.2f} ms, fused {after * 1e3:.2f} ms.")
    print(f"Speed-up: {before / after:.1f}x" + (" (of the simulator, not of a GPU)" if kind == "sim" else ""))


def _show_loop(device: Device) -> None:
    print(_LOOP_STORY.format(steps=_STEPS, device=device), flush=True)
    heat, plate = _program("heat.cu")["heat"], np.random.default_rng(0).random((_SIDE, _SIDE), np.float32)
    grid, results = tuple(_SIDE // each for each in _BLOCK), []
    with Queue(device.name) as queue:
        for fuse in (False, True):
            u, other = queue.array(plate), queue.array(plate)
            with queue.fusion(fuse) as region:
                for _ in range(_STEPS):
                    queue.launch(heat, grid, _BLOCK, u, other, _SIDE)
                    u, other = other, u
            results.append(u)
        print(region.report, end="\n\n")
        _require_same_bits(*results)


def _program(file: str) -> Program:
    return Program.from_cuda(importlib.resources.files("kfuse.cli").joinpath(file).read_bytes())


class _Darkroom:
    """The kernels of `develop.cu`, and a random frame for them to work on."""

    def __init__(self, queue: Queue, pixels: int) -> None:
        random = np.random.default_rng(0)
        self.queue = queue
        self.program = _program("develop.cu")
        self.raw = queue.array(random.integers(_WHITE, size=pixels, dtype=np.uint16, endpoint=True))
        self.dark = queue.array(random.random(pixels, np.float32) / 50)

    def develop(self, picture: Array, *, fuse: bool) -> Report:
        with self.queue.fusion(fuse) as region:
            image = self._step("decode", self.raw, _WHITE)
            image = self._step("subtract_dark", image, self.dark)
            image = self._step("expose", image, 2.5)
            image = self._step("compress", image)
            self._step("add_contrast", image, out=picture)
            del image
        return region.report

    def time(self, picture: Array, *, fuse: bool) -> float:
        self.queue.wait()
        start = time.perf_counter()
        self.develop(picture, fuse=fuse)
        self.queue.wait()
        return time.perf_counter() - start

    def _step(self, kernel: str, *inputs: Array | float, out: Array | None = None) -> Array:
        out = self.queue.empty_like(self.dark) if out is None else out
        self.queue.launch(self.program[kernel], math.ceil(out.size / _THREADS), _THREADS, *inputs, out, out.size)
        return out


def _require_same_bits(unfused: Array, fused: Array) -> None:
    if differing := np.count_nonzero(unfused.view(np.uint32).numpy() != fused.view(np.uint32).numpy()):
        raise Error(f"fusion changed {differing:,} of {fused.size:,} pixels, which is a bug in kfuse: please report it")
    print("The results are bit-identical.", flush=True)
