"""One application in many processes, with a cache that is empty, warm, shared, damaged or partly gone."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import kfuse
from harness import environment_with_kfuse
from kfuse.cache import store

pytestmark = pytest.mark.slow

APPLICATION = Path(__file__).with_name("application.py")


def start(device, *options, size=500, **settings):
    environment = environment_with_kfuse() | settings
    command = [sys.executable, APPLICATION, device, str(size), *options]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def outcome(process):
    output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    return json.loads(output)


def run(*arguments, **settings):
    return outcome(start(*arguments, **settings))


def test_a_warm_process_compiles_nothing_and_sees_the_same(device):
    cold, warm = run(device), run(device, "--no-compiling")
    assert warm["seen"] == cold["seen"]
    assert warm["seen"]["warnings"] == ["ReplayWarning"]
    assert warm["seen"]["reports"][0]["refusals"]
    assert cold["compiles"] > 0
    assert (warm["compiles"], warm["compilers"]) == (0, [])
    assert warm["disk_hits"] > cold["disk_hits"]


def test_eight_processes_fill_one_empty_cache():
    processes = [start("cpu") for _ in range(8)]
    outcomes = [*map(outcome, processes), run("cpu", "--no-compiling")]
    assert [each["seen"] for each in outcomes] == [run("cpu", KFUSE_CACHE_MB="0")["seen"]] * 9
    assert all(store.read(file.path.name) for file in store.files())


def test_every_entry_truncated_costs_only_a_recompile(device):
    cold = run(device)
    for file in store.files():
        os.truncate(file.path, file.path.stat().st_size // 2)
    assert run(device) == cold
    assert run(device, "--no-compiling")["seen"] == cold["seen"]


@pytest.mark.parametrize("evicted", [("cubin", "host"), ("plan", "analysis"), ("ptx", "ir")])
def test_any_stage_can_start_from_what_the_one_before_it_stored(evicted):
    cold = run("sim")
    store.remove(doomed := [file for file in store.files() if file.path.name.startswith(evicted)])
    assert {file.path.name.partition("-")[0] for file in doomed} == set(evicted)
    assert run("sim")["seen"] == cold["seen"]


def test_other_sizes_and_devices_get_plans_of_their_own():
    run("sim")
    for device, size in (("sim", 300), ("sim:sm_80", 500), ("cpu", 500)):
        assert run(device, size=size)["seen"] == run(device, size=size, KFUSE_CACHE_MB="0")["seen"]


def test_an_extension_of_numba_is_noticed_and_numba_itself_is_none():
    pytest.importorskip("numba.cuda")
    script = """if True:
        import numpy, kfuse
        from numba import cuda
        from numba.cuda.extending import overload
        from kfuse.frontends.numba.keys import Key

        @cuda.jit
        def kernel(out):
            out[cuda.grid(1)] = numpy.sin(max(1, 2))

        queue = kfuse.Queue("cpu")
        queue.launch(kernel, 1, 1, queue.zeros(1, float))
        assert Key(kernel, ()).text
        overload(numpy.sin)(lambda x: None)
        assert Key(kernel, ()).text is None
    """
    subprocess.run([sys.executable, "-c", script], cwd=Path(kfuse.__file__).parent.parent, check=True)
