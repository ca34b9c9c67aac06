"""Other people's libraries under `kfuse exec`, on a GPU."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import environment_with_kfuse

pytestmark = pytest.mark.gpu

PROGRAMS, BENCHMARKS = Path(__file__).with_name("programs"), Path(__file__).parents[2] / "benchmarks"
EXEC = [sys.executable, "-m", "kfuse", "exec"]


def run(*words, **variables):
    done = subprocess.run(words, env=environment_with_kfuse() | variables, input="\n", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def need(*tools):
    if not all(map(shutil.which, tools)):
        pytest.skip(f"needs {' and '.join(tools)}")


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_a_script_prints_the_same_and_no_launch_is_missed(library, tmp_path):
    need("nvcc")
    pytest.importorskip(library)
    run("nvcc", "-shared", "-Xcompiler=-fPIC", PROGRAMS / "count_kernels.cpp", "-lcupti", "-o", tmp_path / "count.so")
    script = [sys.executable, BENCHMARKS / "foreign_scripts.py", library, "20"]
    done = run(*EXEC, "--json", tmp_path / "r.json", "--", *script, CUDA_INJECTION64_PATH=str(tmp_path / "count.so"))
    assert done.stdout.split()[1] == run(*script).stdout.split()[1]
    kernels = json.loads((tmp_path / "r.json").read_text())["kernels"]
    launched = [each for each in kernels if each["name"] not in ("fill", "copy")]
    assert len(launched) == int(re.search(r"CUPTI counts (\d+)", done.stderr)[1]) > 20


@pytest.mark.parametrize("options", [[], ["--wait", "--skip-syncs"]])
def test_two_ranks_that_exchange_halos_give_their_native_result(options, tmp_path):
    need("nvcc", "mpicxx", "mpirun")
    run("nvcc", "-arch=sm_90", "-ccbin=mpicxx", PROGRAMS / "halos.cu", "-o", program := tmp_path / "halos")
    mpirun = [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
        "--mca",
        "btl",
        "self,vader",
        "-n",
        "2",
    ]
    fused = run(*mpirun, *EXEC, *options, "--json", tmp_path / "r.json", "--", program)
    assert fused.stdout == run(*mpirun, program).stdout != ""
    reports = [json.loads(each.read_text()) for each in tmp_path.glob("r.*.json")]
    assert [report["launches"] for report in reports] == [3602, 3602]
    assert not options or all(len(report["kernels"]) < 2000 for report in reports)
