"""`kfuse.fuse()` around other libraries' launches. Each case has a process of its own, where kfuse comes first."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness import environment_with_kfuse
from kfuse.interop.driver import start

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).with_name("programs")
EXEC = [sys.executable, "-m", "kfuse", "exec"]
ON_SIM = """if "kfuse_session" in __import__("sys")._xoptions:
    from kfuse.interop.driver.settings import Settings
    Settings.__new__.__defaults__ = ("sim", *Settings.__new__.__defaults__[1:])
    exec(__import__("os").environ.get("IN_THE_SESSION", ""))
"""
ROUTES = ["attached to sim", "exec on sim", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("attached", "exec"))]


def run(route, folder, *words, **variables):
    """On sim, `cupy` is a toy. Attached to it, the process has the emulator for its driver, and nothing preloaded."""
    environment = environment_with_kfuse() | variables
    environment.pop("KFUSE_DEVICE", None)
    paths = [environment["PYTHONPATH"], *[str(PROGRAMS / "toy")] * route.endswith("sim")]
    launcher = {"attached": [], "exec": [*EXEC, "--"]}.get(route, [*EXEC, "--device=sim", "--"])
    if route == "attached to sim":
        (folder / "libcuda.so.1").unlink(missing_ok=True)
        (folder / "libcuda.so.1").symlink_to(start.EMULATOR)
        (folder / "sitecustomize.py").write_text(ON_SIM)
        launcher += ["env", "-uLD_PRELOAD", "-uKFUSE_FORWARDER", "-uKFUSE_DRIVER", f"LD_LIBRARY_PATH={folder}"]
        launcher.append(f"PYTHONPATH={':'.join([str(folder), *paths])}")
    environment["PYTHONPATH"] = ":".join(paths)
    done = subprocess.run([*launcher, sys.executable, *words], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(params=ROUTES)
def route(request):
    if not request.param.endswith("sim"):
        pytest.importorskip("cupy")
    return request.param


@pytest.fixture(params=[ROUTES[0], ROUTES[2]])
def attached(request):
    return request.param


@pytest.mark.parametrize("case", ["a_short_region_is_one_kernel", "each_region_reports_its_own"])
def test_a_region_by_any_route(route, tmp_path, case):
    assert not run(route, tmp_path, PROGRAMS / "regions.py", case).stderr


@pytest.mark.parametrize(
    "case",
    [
        "a_region_starts_no_compiler_of_its_own",
        "a_step_keeps_no_temporary",
        "a_result_may_get_the_memory_that_its_kernel_reads",
        "a_read_among_the_first_launches_does_not_wait",
        "a_long_region_fuses_once_its_plan_is_there",
        "what_lies_between_two_loops_fuses_too",
        "a_plan_that_two_regions_share_names_the_lines_of_each",
        "a_refused_launch_has_its_error_and_is_not_reported",
        "shared_memory_is_named_after_many_plain_launches",
        "only_launches_with_fusion_on_miss_a_plan",
        "a_queues_graph_is_not_reported_as_the_programs",
        "the_pool_is_heard_only_while_that_is_of_use",
        "a_region_that_waits_hears_the_pool_again",
        "another_thread_may_use_the_pool",
        "another_thread_may_drop_an_older_array",
        "finding_a_line_runs_no_python",
        "random_programs",
        "asking_about_an_address_submits_only_its_free",
        "waits_are_skipped_on_request",
        "the_driver_is_the_forwarder_by_any_name",
    ],
)
def test_array_expressions(attached, tmp_path, case):
    assert not run(attached, tmp_path, PROGRAMS / "regions.py", case).stderr


@pytest.mark.parametrize(
    "case",
    [
        "launches_fuse_with_numbas_own_bits",
        "a_loop_whose_window_moves_is_tiled",
        "a_read_among_the_first_launches_waits",
        "a_host_array_that_is_only_read_fuses",
        "a_host_array_is_copied_back_until_its_use_is_known",
        "a_large_integer_does_not_type_the_next",
        "a_declared_signature_needs_no_copy_of_a_table",
        "compiling_sees_the_launch",
        "a_bad_launch_is_numbas_error",
    ],
)
def test_numba(attached, tmp_path, case):
    pytest.importorskip("numba_cuda")
    assert not run(attached, tmp_path, PROGRAMS / "numba_regions.py", case).stderr


@pytest.mark.gpu
def test_numba_on_other_libraries_arrays(tmp_path):
    for name in ("cupy", "torch"):
        pytest.importorskip(name)
    assert not run("attached", tmp_path, PROGRAMS / "numba_regions.py", "cupys_and_torchs_arrays_fuse").stderr


def test_a_short_region_fuses_with_a_warm_cache_too(attached, tmp_path):
    for _ in range(2):
        words = PROGRAMS / "regions.py", "a_short_region_is_one_kernel"
        assert not run(attached, tmp_path, *words, KFUSE_CACHE_DIR=str(tmp_path / "cache")).stderr


def test_a_first_run_with_cupy_loads_the_compiler_before_any_region(tmp_path):
    script = "import os, time, kfuse, cupy, numpy; cupy.asarray(numpy.ones((4, 4)))\n"
    script += f"while not os.path.exists({str(tmp_path / 'loaded')!r}): time.sleep(0.1)"
    noting = "import kfuse.interop.driver.reception as r\n"
    noting += f"r.starting.warm_up = lambda **_: open({str(tmp_path / 'loaded')!r}, 'w').close()"
    assert not run(ROUTES[0], tmp_path, "-c", script, IN_THE_SESSION=noting).stderr
    assert (tmp_path / "loaded").exists()


def test_a_dead_session_changes_no_result(attached, tmp_path):
    script = "import os, sys; sys.path += [os.environ['MINE'], sys.argv[1]]; import regions\n"
    script += "regions.a_region_warns_that_the_session_has_died()"
    assert not run(attached, tmp_path, "-c", script, PROGRAMS, MINE=str(tmp_path)).stderr


def test_verifying_follows_buffers_that_move(attached, tmp_path):
    assert not run(attached, tmp_path, PROGRAMS / "regions.py", "random_programs", "0", "2", KFUSE_VERIFY="1").stderr


def test_verifying_raises_at_the_end_of_a_region(tmp_path):
    """The fused kernel gets 1 for each of its scalars."""
    fault = "import kfuse.scheduler.plans.loaded as l; move = l.Loader._move\n"
    fault += "l.Loader._move = lambda self, a, f: move(self, l.Constant(None, 1) if isinstance(a, l.Scalar) else a, f)"
    words = PROGRAMS / "regions.py", "a_wrong_fusion_is_raised_at_the_end"
    done = run(ROUTES[0], tmp_path, *words, KFUSE_VERIFY="1", IN_THE_SESSION=fault)
    assert done.stdout.startswith("fusing cupy_multiply + cupy_add changes byte 0"), done.stdout


def test_an_untested_release_of_cupy_warns_once(tmp_path):
    assert not run(
        ROUTES[0], tmp_path, PROGRAMS / "regions.py", "an_untested_release_warns_once", TOY_RELEASE="99.1"
    ).stderr


def test_a_script_fuses_with_no_region_and_without_importing_kfuse(tmp_path):
    script = "import sys, numpy, cupy; x = cupy.asarray(numpy.ones((4, 4)))\n"
    script += "print((2 * x + 1).get()[0, 0], 'kfuse' in sys.modules)"
    (tmp_path / "sitecustomize.py").write_text("print('the user has one too')")
    environment = environment_with_kfuse()
    environment["PYTHONPATH"] += f":{PROGRAMS / 'toy'}"
    command = [
        *EXEC,
        "--device=sim",
        "--wait",
        "--report",
        "--",
        "sh",
        "-c",
        'PYTHONPATH=$PYTHONPATH:$0 "$@"',
        tmp_path,
    ]
    done = subprocess.run([*command, sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout == "the user has one too\n3.0 False\n"
    assert done.stderr.startswith("2 launches -> 1 kernel, 128 bytes of temporaries eliminated"), done.stderr


@pytest.mark.parametrize(
    ("first", "variables", "cause"),
    [
        ("import ctypes; ctypes.CDLL('libcuda.so.1')", {}, "the CUDA driver was loaded before kfuse"),
        ("pass", {"KFUSE_ATTACH": "0"}, "KFUSE_ATTACH is 0"),
    ],
)
def test_without_the_forwarder_the_first_region_warns(attached, tmp_path, first, variables, cause):
    script = f"{first}\nimport kfuse\nfor _ in range(2):\n  with kfuse.fuse(): pass"
    errors = run(attached, tmp_path, "-Walways", "-c", script, **variables).stderr
    assert errors.count(f"<string>:4: RuntimeWarning: {cause}") == errors.count("Warning") == 1, errors
    assert "import kfuse before" in errors
    assert "kfuse exec" in errors


@pytest.mark.parametrize(
    "first",
    ["import ctypes; ctypes.CDLL('libcuda.so.1')", "import os; del os.environ['LD_LIBRARY_PATH']"],
    ids=["the driver came first", "no driver is found"],
)
def test_a_missing_forwarder_is_not_looked_for_again(tmp_path, first):
    """Each region and each Numba launch asks for it, and a look costs as much as the launch."""
    script = f"""if True:
    {first}
    import sys, kfuse
    with kfuse.fuse(): pass
    sys.addaudithook(lambda event, arguments: event == "ctypes.dlopen" and print(arguments))
    with kfuse.fuse(): print("inside")
    """
    assert run("attached to sim", tmp_path, "-c", script, KFUSE_DEVICE="cpu").stdout == "inside\n"


def test_importing_starts_nothing_and_a_queue_needs_no_session(attached, tmp_path):
    script = """if True:
    import os, psutil, sys
    sys.path.append(os.environ["MINE"])
    import kfuse
    from cuda.bindings import driver
    assert driver.cuCtxGetCurrent()[0] == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED
    with kfuse.fuse() as region:
        x = region.queue.zeros(4, "f4")
    assert region.report.launches == 0, region.report
    commands = (each.info["cmdline"] or [] for each in psutil.process_iter(["cmdline"]))
    assert not any("kfuse_session" in words and os.environ["MINE"] in words[-1] for words in commands)
    """
    assert not run(attached, tmp_path, "-c", script, MINE=str(tmp_path)).stderr
