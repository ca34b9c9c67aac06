"""Show the versions, the devices, and which libraries and tools are found or missing."""

import argparse
import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable

from kfuse.backends.cuda import driver
from kfuse.backends.nvptx import codegen
from kfuse.backends.registry import find_device
from kfuse.errors import DeviceError, Error
from kfuse.frontends.architectures import ARCHITECTURES
from kfuse.frontends.binaries import ptxas
from kfuse.frontends.cuda import nvrtc
from kfuse.interop.cudart.build import find_nvcc
from kfuse.interop.driver.attaching import FORWARDER, find_driver
from kfuse.ir import llvm

_PACKAGES = ("kfuse", "llvmlite", "islpy", "networkx", "numpy", "cuda-bindings")
_OPTIONAL_PACKAGES = ("numba-cuda", "cupy-cuda13x")

Row = tuple[str, str]


def configure(parser: argparse.ArgumentParser) -> None:
    """There are no options."""


def run(arguments: argparse.Namespace) -> None:
    versions = [(name, package_version(name)) for name in (*_PACKAGES, *_OPTIONAL_PACKAGES)]
    _print_section("Versions", [*versions, ("LLVM", llvm.version()), ("Python", platform.python_version())])
    _print_section("Devices", _devices())
    _print_section("Libraries", _libraries())
    _print_section("For kfuse exec, and for kfuse.fuse() on a GPU", _forwarding())
    if settings := sorted((name, value) for name, value in os.environ.items() if name.startswith("KFUSE_")):
        _print_section("Settings", settings)


def package_version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _print_section(title: str, rows: Iterable[Row]) -> None:
    print(title)
    for name, text in rows:
        print(f"  {name:<14} {text}")


def _devices() -> list[Row]:
    return [
        *_gpus(),
        ("cpu", _unless_unusable(lambda: find_device("cpu").description)),
        ("sim", f"GPU code, simulated on the host: {', '.join(ARCHITECTURES)}"),
        ("default", _unless_unusable(lambda: find_device().name)),
    ]


def _gpus() -> list[Row]:
    try:
        names = [f"cuda:{ordinal}" for ordinal in range(driver.gpu_count())]
    except Error as error:
        return [("cuda", f"unusable: {error}. See what nvidia-smi says; 'cpu' and 'sim' need no GPU")]
    if not names:
        return [("cuda", "none: it needs an NVIDIA GPU and a driver for CUDA 13; 'cpu' and 'sim' need neither")]
    return [(name, _describe_gpu(name)) for name in names]


def _describe_gpu(name: str) -> str:
    major, minor = divmod(driver.driver_version() // 10, 100)
    return _unless_unusable(lambda: f"{find_device(name).description}, with a driver for CUDA {major}.{minor}")


def _unless_unusable(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except Error as error:
        return f"unusable: {error}"


def _libraries() -> list[Row]:
    def toolkit(extras: str) -> str:
        return f"pip install 'cuda-toolkit[{extras}]<14'"

    return [
        _library("NVRTC", _nvrtc, "CUDA C++", toolkit("nvrtc")),
        _library("nvJitLink", _nvjitlink, "'cuda' and 'sim'", toolkit("nvjitlink")),
        _library("libdevice", _libdevice, "maths functions in LLVM IR", toolkit("nvvm")),
        _library(
            "CUDA headers", lambda: _headers("cudart"), "#include <cuda_fp16.h> and its like", toolkit("cudart,crt")
        ),
        _library("CCCL headers", lambda: _headers("cccl"), "CUB and libcu++", toolkit("cccl")),
        _library("nvcc", find_nvcc, "kfuse run", "pip install 'kfuse[run]'"),
        _library("g++", lambda: shutil.which("g++"), "kfuse run", "install the system's package"),
    ]


def _forwarding() -> list[Row]:
    def assemblers() -> str:
        versions = ((ptxas.version_of(each), each) for each in ptxas.installed())
        return ", ".join(f"{version // 1000}.{version % 1000 // 10} ({each})" for version, each in versions if version)

    return [
        ("forwarder", _unless_unusable(_load_forwarder)),
        ("driver", find_driver() or "none: programs run as they are, or on --device sim"),
        _library("ptxas", assemblers, "proving FMAs", "install the toolkit that built the program"),
    ]


def _load_forwarder() -> str:
    """In another process, since it takes the driver's name."""
    command = [sys.executable, "-I", "-S", "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", str(FORWARDER)]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        cause = done.stderr.strip().rpartition("OSError: ")[2]
        raise DeviceError(f"{cause}. Install kfuse again with pip, which compiles it")
    return f"loads: {FORWARDER}"


def _library(name: str, find: Callable[[], str | None], purpose: str, remedy: str) -> Row:
    try:
        found = find()
    except (Error, ImportError, OSError, RuntimeError):
        found = None
    return name, found or f"missing, and needed for {purpose}: {remedy}"


def _nvjitlink() -> str:
    major, minor = codegen.assembler_version()
    return f"{major}.{minor}"


def _nvrtc() -> str:
    major, minor = nvrtc.version()
    return f"{major}.{minor}"


def _libdevice() -> str:
    from cuda.pathfinder import find_bitcode_lib

    return str(find_bitcode_lib("device"))


def _headers(library: str) -> str | None:
    from cuda.pathfinder import find_nvidia_header_directory

    folder: str | None = find_nvidia_header_directory(library)
    return folder
