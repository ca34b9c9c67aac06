"""The golden files: the plans and the fused PTX of every workload and hazard on sim. Run this to write them anew."""

import importlib.metadata
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import check
from hazards import HAZARDS
from workloads import TEST_SIZE, WORKLOADS

FOLDER = Path(__file__).with_name("golden")
CASES = WORKLOADS | HAZARDS
TOOLS = ("islpy", "llvmlite", "numba-cuda", "nvidia-cuda-nvrtc", "nvidia-nvjitlink", "nvidia-nvvm")


def toolchain():
    """Return the releases of the compilers, each of which may change the code."""
    versions = {each.name.replace("_", "-").lower(): each.version for each in importlib.metadata.distributions()}
    return "".join(f"{name} {versions.get(name)}\n" for name in TOOLS)


def files_of(name):
    """Return the text of a case's files, by their names."""
    workload = CASES[name](np.random.default_rng(TEST_SIZE), TEST_SIZE)
    with (
        tempfile.TemporaryDirectory() as dumps,
        mock.patch.dict(os.environ, KFUSE_DUMP=dumps),
        mock.patch.object(check, "kernels_of", check.kernels_of.__wrapped__),  # new kernels have no plans yet
    ):
        _, report, _ = check.run(workload, "sim", True)
        plans = sorted(path.read_text() for path in Path(dumps).glob("*.plan"))
    codes = dict.fromkeys(kernel.ptx for kernel in report.kernels if kernel.name.startswith("fused"))
    return {f"{name}.plan": "\n".join(plans)} | ({f"{name}.ptx": "\n".join(codes)} if codes else {})


def main():
    files = {file: text for name in CASES for file, text in files_of(name).items()} | {"toolchain.txt": toolchain()}
    shutil.rmtree(FOLDER)
    FOLDER.mkdir()
    for file, text in files.items():
        (FOLDER / file).write_text(text)


if __name__ == "__main__":
    main()
