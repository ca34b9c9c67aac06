"""`kfuse exec`: the forwarder and its session, on sim and on a GPU."""

import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import kfuse
from build_support.libraries import LIBRARIES, compile_library
from harness import environment_with_kfuse
from kfuse.interop.cudart import build
from kfuse.interop.driver import start

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
FUSING = ["chain", "floats", "time loop", "transfers", "variables", "aliases", "streams", "threads", "devices"]
FUSING += ["polling", "invalid launch", "fork", "another name", "graph", "allocating graph"]
EXEC = [sys.executable, "-m", "kfuse", "exec"]
SAYS_WHAT_RAN = """
import kfuse.interop.driver.accounts as a; note_run = a.Accounts.note_run
def say(self, entrant, submission):
    note_run(self, entrant, submission)
    if any(len(kernel.members) > 1 for kernel in submission.kernels):
        print("ran fused", file=sys.stderr, flush=True)
a.Accounts.note_run = say
"""
HOLDS_TRIALS = """
import kfuse.interop.driver.device as d, kfuse.interop.driver.trials as t; init = d.RemoteDevice.__init__
d.RemoteDevice.__init__ = lambda self, *given: init(self, *given) or setattr(self, "is_hardware", True)
"""
SPARES_THE_COMPARISON = """
import kfuse.interop.driver.offers as o
o.Trial = lambda *given, compares, least: t.Trial(*given, compares=compares, least=100)
"""


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    if not (nvcc := build.find_nvcc()):
        pytest.skip("needs nvcc")
    folder = tmp_path_factory.mktemp("scenarios")

    @functools.cache
    def built(device, *options):
        program = folder / f"scenarios{built.cache_info().currsize}"
        target = ["-arch=sm_90", "-cudart=none", f"-Xlinker={start.RUNTIME}"] if device == "sim" else ["-DON_A_GPU"]
        source = Path(__file__).with_name("programs") / "scenarios.cu"
        subprocess.run([nvcc, *target, *options, source, "-ldl", "-o", program], check=True)
        return program

    return built


class Runner:
    def __init__(self, program, device, folder):
        self.program, self.device, self.folder = program, device, folder
        self.launcher = EXEC
        self.environment = environment_with_kfuse() | {"KFUSE_SIM_DEVICES": "2", "KFUSE_SIM_MEMORY_MB": "64"}

    def use_a_cache(self):
        self.environment |= {"KFUSE_CACHE_DIR": str(self.folder / "cache"), "KFUSE_CACHE_MB": "64"}

    def command(self, options, *words):
        return [*self.launcher, "--device", self.device, *options, "--", self.program, *words]

    def output(self, scenario, *options):
        done = subprocess.run(self.command(options, scenario), env=self.environment, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return done.stdout

    def with_report(self, scenario, *options):
        return self.output(scenario, "--json", self.folder / "report.json", *options), self.report()

    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    def as_written(self, scenario):
        if self.device == "cuda" and scenario != "another name":
            return subprocess.check_output([self.program, scenario], text=True)
        return self.output(scenario, "--no-fusion")

    @contextlib.contextmanager
    def repeating(self, scenario, *options):
        """The program compares each round with its first, and goes on for some after this block."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = self.environment | {"KFUSE_LOG": "1"}
        with subprocess.Popen(
            self.command(options, scenario, "repeat"), env=environment, text=True, **pipes
        ) as running:
            try:
                yield running
                errors = running.communicate()[1]
            except BaseException:
                running.kill()
                raise
        assert running.returncode == 0, errors
        assert "Warning" not in errors


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def runner(request, builder, tmp_path):
    options = ["-arch=sm_90"] if request.param == "cuda" else []
    return Runner(builder(request.param, *options), request.param, tmp_path)


@pytest.fixture
def on_sim(builder, tmp_path):
    return Runner(builder("sim"), "sim", tmp_path)


def fused(report):
    return [kernel["member_names"] for kernel in report["kernels"] if len(kernel["members"]) > 1]


def reasons(report):
    return {refusal["reason"] for refusal in report["refusals"]}


def wait_for_a_plan(running):
    assert any("kept" in line or "dropped" in line for line in running.stderr)


def wait_for_a_fused_run(running):
    """A plan alone may never run: where a busy host pauses, it cuts the launches into other pieces."""
    assert any("ran fused" in line for line in running.stderr)


def launcher_after(code):
    return [sys.executable, "-c", f"import sys, kfuse.cli\n{code}\nsys.exit(kfuse.cli.main())", "exec"]


UPDATED = ["updated graph", "updated allocating graph"]


@pytest.mark.parametrize("scenario", [*FUSING, *UPDATED, "neighbours", "printing", "reset", "abandoned capture"])
def test_waiting_for_plans_fuses_and_changes_nothing(runner, scenario):
    output, report = runner.with_report(scenario, "--wait")
    assert output == runner.as_written(scenario)
    assert fused(report)
    assert "INTERNAL_ERROR" not in reasons(report)


@pytest.mark.parametrize("scenario", FUSING)
def test_rounds_with_plans_equal_the_first_without(runner, scenario):
    runner.launcher = launcher_after(SAYS_WHAT_RAN)
    with runner.repeating(scenario, "--json", runner.folder / "report.json") as running:
        wait_for_a_fused_run(running)
    assert fused(runner.report())


def test_the_page_of_a_program_has_its_time_loop(on_sim):
    on_sim.output("time loop", "--wait", "--html", on_sim.folder / "report.html")
    page = (on_sim.folder / "report.html").read_text(encoding="utf-8")
    assert ("A time loop: " in page, "early submission" in page) == (True, True)


def test_a_signals_handler_may_exit_while_a_plan_is_waited_for(on_sim):
    assert on_sim.output("exit in a handler", "--wait") == "ended\n"


def test_a_plan_that_counts_on_an_index_going_forwards_is_not_used_for_a_negative_one(runner):
    output, report = runner.with_report("look-ups", "--wait")
    assert output == runner.as_written("look-ups")
    firsts = [kernel["members"][0] for kernel in report["kernels"] if kernel["member_names"][0] == "look_up"]
    assert sum(first < 202 for first in firsts) < 20
    assert sum(first >= 202 for first in firsts) > 90


def let_allocations_touch(runner):
    """As a GPU's do."""
    runner.device = "cpu"
    runner.launcher = launcher_after("import kfuse.interop.emulator.memory as m; m._MARGIN = 0")


def test_an_array_right_behind_pinned_memory_fuses_unless_a_write_may_reach_back(on_sim):
    let_allocations_touch(on_sim)
    output, report = on_sim.with_report("behind pinned memory", "--wait")
    assert output == on_sim.as_written("behind pinned memory")
    assert ["scale", "bump"] in fused(report)
    assert not any("scatter_to_the_end" in names for names in fused(report))


@pytest.mark.parametrize("scenario", ["neighbours", "two borders", "global indices"])
def test_a_pointer_that_may_be_meant_for_another_array_blocks_a_plan(runner, scenario):
    if runner.device == "sim":
        let_allocations_touch(runner)
    output, report = runner.with_report(scenario, "--wait")
    assert output == runner.as_written(scenario)
    assert any("may be meant for another of their arrays" in refusal["detail"] for refusal in report["refusals"])


@pytest.mark.parametrize("scenario", ["upload after a skipped wait", "upload under global indices"])
def test_an_upload_overtakes_no_launch_that_reads_its_target(runner, scenario):
    assert runner.output(scenario, "--wait", "--skip-syncs") == runner.as_written(scenario)


@pytest.mark.gpu
@pytest.mark.parametrize("scenario", ["resident kernel", "host pool"])
def test_what_only_a_gpu_has_is_heeded(builder, tmp_path, scenario):
    runner = Runner(builder("cuda", "-arch=sm_90"), "cuda", tmp_path)
    assert runner.output(scenario, "--wait", "--skip-syncs") == runner.as_written(scenario)


@pytest.mark.parametrize("scenario", ["floats", "time loop", "transfers", "variables", "neighbours", "graph"])
def test_verifying_lets_right_fusions_pass(runner, scenario):
    expected = runner.as_written(scenario)
    runner.environment["KFUSE_VERIFY"] = "1"
    output, report = runner.with_report(scenario)
    assert (output, bool(fused(report))) == (expected, True)


def test_verifying_ends_a_program_whose_fused_kernel_is_wrong(runner):
    """The fused kernel gets 1 for each of its scalars."""
    runner.launcher = launcher_after(
        "import kfuse.scheduler.plans.loaded as l; move = l.Loader._move\n"
        "l.Loader._move = lambda self, a, f: move(self, l.Constant(None, 1) if isinstance(a, l.Scalar) else a, f)"
    )
    environment = runner.environment | {"KFUSE_VERIFY": "1"}
    done = subprocess.run(runner.command([], "chain"), env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.match(r"kfuse: fusing start \+ scale .* changes byte 0 of bump's arg0", done.stderr)


def test_streams_are_held_apart(on_sim):
    groups = fused(on_sim.with_report("streams", "--wait")[1])
    assert ["scale"] * 6 in [group[-6:] for group in groups]
    assert ["bump"] * 6 in [group[-6:] for group in groups]


def test_a_write_that_the_host_may_poll_for_is_never_held(runner):
    report = runner.with_report("polling", "--wait")[1]
    assert all("raise_flag" not in group for group in fused(report))
    assert "FOREIGN_ARRAY" in reasons(report)


@pytest.mark.parametrize(("graph", "most", "saved"), [("graph", 8, 15 - 1), ("allocating graph", 20, 26 - 4)])
def test_a_graph_runs_as_its_twin_until_it_is_updated(runner, graph, most, saved):
    kernels = [len(runner.with_report(scenario, "--wait")[1]["kernels"]) for scenario in (graph, f"updated {graph}")]
    assert kernels[0] <= most
    assert kernels[1] == kernels[0] + saved  # its last launch has all of its nodes


def test_a_graph_that_is_updated_before_its_first_launch_is_reported(runner):
    output, report = runner.with_report("graph updated first", "--wait")
    assert output == runner.as_written("graph updated first")
    assert [each["name"] for each in report["kernels"]].count("a CUDA graph") == 3
    assert any("updated before its first launch" in each["detail"] for each in report["refusals"])


@pytest.mark.parametrize("case", ["released_context", "lowered_limit", "unloaded_module"])
def test_an_edited_instance_is_restored_in_time(device, case, tmp_path):
    program = kfuse.Program.from_cuda("""
    extern "C" __global__ void scale(int* x) { x[blockIdx.x * 128 + threadIdx.x] *= 3; }
    extern "C" __global__ void bump(int* x, int by) { x[blockIdx.x * 128 + threadIdx.x] += by; }""")
    (ptx := tmp_path / "kernels.ptx").write_text(program["scale"].original_ptx)
    runner = Runner(sys.executable, device, tmp_path)
    words = Path(__file__).with_name("programs") / "overlays.py", ptx, case
    expected, output = (
        subprocess.check_output(runner.command(options, *words), env=runner.environment)
        for options in (["--no-fusion"], ["--wait", "--json", tmp_path / "report.json"])
    )
    assert output == expected
    assert fused(runner.report())


def test_waits_are_skipped_only_on_request(runner):
    expected = runner.as_written("waits")
    output, report = runner.with_report("waits", "--wait")
    assert (output, fused(report)) == (expected, [["start", "scale"]])
    output, report = runner.with_report("waits", "--wait", "--skip-syncs")
    assert (output, len(report["kernels"])) == (expected, 2)


@pytest.mark.parametrize("scenario", ["printing", "streams", "polling", "threads", "devices"])
def test_a_wait_that_can_be_noticed_is_not_skipped(runner, scenario):
    assert runner.output(scenario, "--wait", "--skip-syncs") == runner.as_written(scenario)


def test_watching_says_what_would_fuse_and_what_skipping_would_gain(on_sim):
    report = on_sim.with_report("chain", "--no-fusion")[1]
    assert (len(report["kernels"]), report["launches"]) == (13, 13)
    assert report["advice"] == ["with fusion on, 13 launches of start, scale, bump would run as 1 kernel"]
    advice = on_sim.with_report("waits", "--no-fusion")[1]["advice"]
    assert advice[0].startswith("with --skip-syncs, 25 launches of start, scale, bump")


@pytest.mark.parametrize("scenario", ["full memory", "full memory after a graph"])
def test_scratch_gives_way_to_the_programs_arrays(on_sim, scenario):
    output, report = on_sim.with_report(scenario, "--wait")
    assert output == on_sim.as_written(scenario)
    assert report["scratch_bytes"]


@pytest.mark.parametrize("options", [[], ["--wait"], ["--skip-syncs"]])
def test_killing_the_session_changes_no_output(runner, options):
    runner.launcher = launcher_after(
        "import os, kfuse.interop.driver.session as s; run = s.Session.run\n"
        "s.Session.run = lambda self: (print('session', os.getpid(), file=sys.stderr), run(self))"
    )
    with runner.repeating("time loop", *options) as running:
        session = int(running.stderr.readline().split()[1])
        wait_for_a_plan(running)
        os.kill(session, signal.SIGKILL)


def test_plans_are_loaded_though_a_blocking_stream_keeps_the_legacy_one_busy(on_sim):
    on_sim.launcher = launcher_after(f"""{SAYS_WHAT_RAN}
from kfuse.interop.emulator import abi, streams
submit, busy = streams.Streams.submit, []
streams.Streams.submit = lambda self, on, work: busy.extend([on] * (not on.is_legacy)) or submit(self, on, work)
def query(self, stream: streams.Stream):
    abi.require(not (stream.is_legacy and busy), abi.Status.CUDA_ERROR_NOT_READY)
streams.Streams.cuStreamQuery = query
""")
    with on_sim.repeating("blocking stream", "--report") as running:
        wait_for_a_fused_run(running)


@pytest.mark.parametrize("scenario", ["chain", "graph"])
def test_the_next_run_gets_its_plans_before_the_compiler_is_loaded(on_sim, scenario):
    """Its session never gets to plan, and its driver says which kernels are loaded."""
    on_sim.use_a_cache()
    with on_sim.repeating(scenario) as running:
        wait_for_a_plan(running)
        while scenario == "graph" and not list((on_sim.folder / "cache").rglob("twin-*")):
            time.sleep(0.1)
    on_sim.launcher = launcher_after(
        "import kfuse.interop.driver.session as s, kfuse.backends.sim as sim; compile = sim.SimDevice.compile\n"
        f"note = lambda name: print(name, file=open({str(on_sim.folder / 'loaded')!r}, 'a'))\n"
        "sim.SimDevice.compile = lambda self, listing: note(listing.name) or compile(self, listing)\n"
        "s.Session._advance = lambda self: None"
    )
    (loaded := on_sim.folder / "loaded").touch()
    with on_sim.repeating(scenario) as running:
        while "fused_" not in loaded.read_text():
            assert running.poll() is None
            time.sleep(0.1)


@pytest.mark.parametrize(
    ("unfused", "holding", "is_kept"), [(1, 0.4, True), (0, 0, False), (0.499, 0.6, False), (1, 0.6, False)]
)
def test_a_trial_keeps_the_faster(on_sim, unfused, holding, is_kept):
    outcome = f"t.Outcome([*([0.5] for _ in self._rivals[1:]), [{unfused}]], {holding})"
    on_sim.launcher = launcher_after(f"{HOLDS_TRIALS}t.Trial.outcome = lambda self: {outcome}")
    with on_sim.repeating("chain", "--json", on_sim.folder / "report.json") as running:
        assert any(("kept 1 of 1" if is_kept else "dropped") in line for line in running.stderr)
    report = on_sim.report()
    assert (len(report["kernels"][-1]["members"]) > 1, "SLOWER" in reasons(report)) == (is_kept, not is_kept)
    for detail in (each["detail"] for each in report["refusals"] if each["reason"] == "SLOWER"):
        assert ("took 500000.0 us" in detail, "launches costs 600000.0 us" in detail) == (True, unfused > 0.5)


def test_a_trial_without_the_launches_as_written_is_concluded(on_sim):
    on_sim.launcher = launcher_after(HOLDS_TRIALS + SPARES_THE_COMPARISON)
    with on_sim.repeating("chain", "--json", on_sim.folder / "report.json") as running:
        assert any("kept as 1 kernel" in line for line in running.stderr)
    last = on_sim.report()["kernels"][-1]
    assert (len(last["members"]) > 1, last["seconds"] > 0, last["unfused_seconds"]) == (True, True, None)


def test_nothing_runs_as_written_while_the_verdict_that_would_spare_it_is_made(on_sim):
    on_sim.launcher = launcher_after(f"""{HOLDS_TRIALS}{SPARES_THE_COMPARISON}
import time, kfuse.interop.driver.accounts as a
t._MOST_PATIENCE_SECONDS, judge = 100, t.Trial._after_a_first_look
t.Trial._after_a_first_look = lambda self: time.sleep(1) or judge(self)
a.Accounts.note_run = lambda self, _, way: print("kernels:", len(way.kernels), file=sys.stderr, flush=True)
""")
    with on_sim.repeating("chain", "--report") as running:
        runs = (line for line in running.stderr if line.startswith("kernels:"))
        assert [next(runs), next(runs)] == ["kernels: 1\n"] * 2


def test_the_cost_of_holding_is_without_the_waits_for_a_kernel_to_load_and_for_a_verdict(on_sim):
    on_sim.launcher = launcher_after(f"""{HOLDS_TRIALS}{SPARES_THE_COMPARISON}
import time, kfuse.interop.emulator.modules as m
t._MOST_PATIENCE_SECONDS, text, note = 100, m.Modules._text, t.Trial.note
m.Modules._text = lambda self, name: time.sleep(3 * text(self, name).startswith("fused_")) or text(self, name)
def say(self, way, idle, seconds):
    print("idle", idle, file=sys.stderr, flush=True)
    return time.sleep(3 * self.is_first_look) or note(self, way, idle, seconds)
t.Trial.note = say
""")
    with on_sim.repeating("chain") as running:
        idle = (float(line.split()[1]) for line in running.stderr if line.startswith("idle"))
        assert [0 < next(idle) < 3 for _ in range(2)] == [True, True]


def test_a_short_run_leaves_its_plan_for_the_next(on_sim):
    on_sim.use_a_cache()
    on_sim.output("time loop")
    while not list((on_sim.folder / "cache").rglob("plan-*")):
        time.sleep(0.1)
    with on_sim.repeating("time loop") as running:
        assert "plan for 48 launches (smooth)" in running.stderr.readline()


def test_a_short_runs_first_plan_is_offered_before_its_others_are_made(on_sim):
    """The planner begins once the program has ended, and never gets to a second plan."""
    on_sim.use_a_cache()
    on_sim.launcher = launcher_after(
        "import threading, concurrent.futures as f, types, kfuse.interop.driver.session as s\n"
        "from kfuse.planner import client\n"
        "has_ended, fulfil, finish = threading.Event(), client.fulfil, s.Session._finish_planning\n"
        "client.fulfil = lambda *order: has_ended.wait() and fulfil(*order)\n"
        "def finish_planning(self):\n"
        "    stuck = types.SimpleNamespace(answer=f.Future())\n"
        "    self._contexts[0] = types.SimpleNamespace(orders={0: (stuck, [])}, collect=bool)\n"
        f"    s.Offers.add = lambda *_, **__: open({str(on_sim.folder / 'offered')!r}, 'w') and s.os._exit(0)\n"
        "    has_ended.set(), finish(self)\n"
        "s.Session._finish_planning, client.DEADLINE_SECONDS = finish_planning, 1e6"
    )
    on_sim.output("time loop")
    while not (on_sim.folder / "offered").exists():
        time.sleep(0.1)


def test_each_of_several_processes_has_its_own_report(on_sim):
    script = '"$0" chain && "$0" floats'
    command = [*EXEC, "--device=sim", "--wait", "--json=r.json", "--", "sh", "-c", script, on_sim.program]
    subprocess.run(command, env=on_sim.environment, cwd=on_sim.folder, check=True)
    reports = [json.loads(each.read_text()) for each in on_sim.folder.glob("r.*.json")]
    assert sorted(report["launches"] for report in reports) == [8, 13]
    assert not (on_sim.folder / "r.json").exists()


def test_eight_ranks_share_one_cache(on_sim):
    expected = on_sim.as_written("chain")
    on_sim.use_a_cache()
    script = 'for rank in 1 2 3 4 5 6 7 8; do "$0" chain & done; wait'
    command = [*EXEC, "--device=sim", "--wait", "--json=r.json", "--", "sh", "-c", script, on_sim.program]
    done = subprocess.run(command, env=on_sim.environment, cwd=on_sim.folder, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (8 * expected, "")
    assert [len(fused(json.loads(each.read_text()))) for each in on_sim.folder.glob("r.*.json")] == [1] * 8


def test_a_cache_folder_that_cannot_be_written_changes_nothing(on_sim):
    on_sim.environment |= {"KFUSE_CACHE_DIR": "/proc/self", "KFUSE_CACHE_MB": "64"}  # not even by root
    output, report = on_sim.with_report("chain", "--wait")
    assert (output, len(fused(report))) == (on_sim.as_written("chain"), 1)
    with on_sim.repeating("chain") as running:
        wait_for_a_plan(running)


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_the_forwarder_is_clean_under_sanitizers(builder, tmp_path, monkeypatch, sanitizer):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("CFLAGS", f"-g -fsanitize={sanitizer} -fno-sanitize-recover=all")
    (library,) = (each for each in LIBRARIES if "libforwarder" in each.path)
    compile_library(library, tmp_path / "libforwarder.so")
    options = [f"-Xcompiler=-fsanitize={each}" for each in sanitizer.split(",")]
    runner = Runner(builder("sim", *options), "sim", tmp_path)
    runner.use_a_cache()
    (tmp_path / "nvccs_own").write_text("race_top:__device_stub__\n")  # each launch stores its kernel's address
    runner.environment |= {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": f"suppressions={tmp_path}/nvccs_own"}
    runner.launcher = launcher_after(
        f"import kfuse.interop.driver.start as s; s.FORWARDER = s.Path({str(tmp_path)!r}, s.FORWARDER.name)"
    )
    for scenario in (
        "transfers",
        "variables",
        "streams",
        "threads",
        "devices",
        "reset",
        "full memory",
        *UPDATED,
        "allocating graph",
    ):
        assert fused(runner.with_report(scenario, "--wait", "--skip-syncs")[1])
    for scenario in ("time loop", "threads", "graph"):
        with runner.repeating(scenario) as running:
            wait_for_a_plan(running)


@pytest.mark.gpu
@pytest.mark.parametrize(("architecture", "reason"), [("-arch=native", "NO_PTX"), ("-arch=compute_75", None)])
def test_what_the_binary_holds_decides(builder, tmp_path, architecture, reason):
    runner = Runner(builder("cuda", architecture), "cuda", tmp_path)
    output, report = runner.with_report("floats", "--wait")
    assert output == runner.as_written("floats")
    assert (reason in reasons(report), bool(fused(report))) == (bool(reason), not reason)


# The command itself


def run(*words, **keywords):
    environment = environment_with_kfuse() | keywords.pop("env", {})
    return subprocess.run([*EXEC, *words], env=environment, capture_output=True, text=True, **keywords)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_streams_words_and_status_are_the_commands(device, tmp_path):
    script = 'cat; printf "%s|" "$@" "$LC_CTYPE"; ls /proc/self/fd | wc -l; echo oops >&2; exit 7'
    words = ["--device", device, "--report", "--json=r", "--", "sh", "-c", script, "sh", "--", "$(x)", "--wait"]
    done = run(*words, input="in:", cwd=tmp_path, env={"LC_ALL": "", "LANG": "C"})
    assert (done.returncode, done.stdout, done.stderr) == (7, "in:--|$(x)|--wait||4\n", "oops\n")
    assert not list(tmp_path.iterdir())


def test_the_command_ends_by_its_own_signal():
    assert run("--device=cpu", "--", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 1, "name the command"),
        (["--", "no-such-command"], 127, "cannot run no-such-command"),
        (["--", "/"], 126, "cannot run /"),
        (["--device", "tpu", "--", "true"], 1, "no device 'tpu'"),
        (["--device", "cuda:1", "--", "true"], 1, "CUDA_VISIBLE_DEVICES"),
        (["--json", "/no/such/folder/r.json", "--", "true"], 1, "its folder does not exist"),
    ],
)
def test_bad_input_is_named(words, status, message):
    done = run(*words)
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr


def test_the_command_does_not_wait_for_the_compiler_to_load():
    imported = run("--", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "kfuse.interop.driver.start" in imported
    assert "numpy" not in imported


def test_the_static_runtime_is_told_what_sim_needs(builder, tmp_path):
    done = run("--device=sim", "--", builder("static", "-arch=sm_90"), "chain")
    assert done.returncode
    assert "-cudart shared" in done.stderr


def test_a_program_still_finds_libraries_on_its_own_paths(tmp_path):
    (tmp_path / "plugin.c").write_text("int answer = 42;")
    (tmp_path / "main.c").write_text(
        '#include <dlfcn.h>\nint main(void) { return *(int*)dlsym(dlopen("plugin.so", 2), "answer"); }'
    )
    subprocess.run(["cc", "-shared", "-fPIC", "plugin.c", "-o", "plugin.so"], cwd=tmp_path, check=True)
    subprocess.run(["cc", "main.c", "-ldl", "-Wl,--enable-new-dtags,-rpath,$ORIGIN"], cwd=tmp_path, check=True)
    assert run("--device=cpu", "--", tmp_path / "a.out").returncode == 42


def test_a_launch_that_the_driver_refuses_is_not_reported(tmp_path):
    script = """if True:
        import ctypes as c
        cu, (context, module, kernel) = c.CDLL("libcuda.so.1"), (c.c_void_p() for _ in range(3))
        cu.cuInit(0), cu.cuDevicePrimaryCtxRetain(c.byref(context), 0), cu.cuCtxSetCurrent(context)
        ptx = b".version 8.0\\n.target sm_90\\n.address_size 64\\n.visible .entry k() .reqntid 64 { ret; }"
        cu.cuModuleLoadData(c.byref(module), ptx), cu.cuModuleGetFunction(c.byref(kernel), module, b"k")
        print(*(cu.cuLaunchKernel(kernel, 1, 1, 1, block, 1, 1, 0, None, None, None) for block in (32, 32, 32, 64)))
    """
    words = [*EXEC, "--device=sim", "--json", tmp_path / "r.json", "--", sys.executable, "-c", script]
    assert subprocess.check_output(words, env=environment_with_kfuse(), text=True) == "1 1 1 0\n"
    assert json.loads((tmp_path / "r.json").read_text())["launches"] == 1


def test_a_damaged_image_gets_the_drivers_own_answer():
    """Each ends where the memory does, and claims to go on."""
    script = """if True:
    import ctypes, mmap, struct
    driver, context, module = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    driver.cuInit(0), driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), driver.cuCtxSetCurrent(context)
    pages = mmap.mmap(-1, 8192)
    end = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + 4096
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), 4096, 0)
    fatbin = struct.pack("<IHHQHHIQ", 0xBA55ED50, 1, 16, 9000, 1, 0, 64, 8000)
    for image in (fatbin, b"\\x7fELF" + bytes(8), struct.pack("<IIQ", 0x466243B1, 1, end)):
        ctypes.memmove(end - len(image), image, len(image))
        print(driver.cuModuleLoadData(ctypes.byref(module), ctypes.c_void_p(end - len(image))) != 0)
    """
    done = run("--device=sim", "--", sys.executable, "-c", script)
    assert (done.returncode, done.stdout) == (0, "True\n" * 3), done.stderr
