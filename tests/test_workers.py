"""Workers keep the compilers' crashes from the user's process, and never outlive it."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kfuse
from harness import PRELUDE, each, floats, fused, groups, run
from kfuse import CompileError, Program, Reason, workers
from kfuse.errors import InternalErrorWarning
from kfuse.ir import llvm, native
from kfuse.workers import pool

PATIENCE = 60
NATIVE = f"ctypes.PyDLL(None).sleep({10 * PATIENCE})"  # holds the GIL, as isl does
STAGE = """
import os, pathlib, signal
from kfuse import workers
HERE, seen = pathlib.Path(__file__).parent, []
if workers.in_worker():
    with open(HERE / "imports", "a") as file:
        print(__name__, os.getpid(), file=file)
def count():
    seen.append(0)
    return len(seen)
def stop():
    signal.raise_signal(signal.SIGSTOP)
def run(code):
    exec(code, {})
"""
COPY = "define ptx_kernel void @k(ptr %x) {\n  store i32 1, ptr %x\n  ret void\n}"
BROKEN_WITH_DEBUG_INFO = """
define ptx_kernel void @k() {
  %a = add i32 %b, 1
  %b = add i32 %a, 1
  ret void
}
!llvm.module.flags = !{!0}
!0 = !{i32 2, !"Debug Info Version", i32 3}
"""
UNSELECTABLE = """
define float @f(float %x) {
  %y = call float @llvm.sin.f32(float %x)
  ret float %y
}
"""


def has_ended(pid):
    """Wait for a process to end. Nobody may be there to reap an orphan."""
    for _ in range(100 * PATIENCE):
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z"):
                return True
        except (FileNotFoundError, ProcessLookupError):
            return True
        time.sleep(0.01)
    return False


def start(code, stderr=subprocess.PIPE, **keywords):
    command = [sys.executable, "-c", f"import os, sys, kfuse\nfrom kfuse import workers\n{textwrap.dedent(code)}"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True, **keywords)


def output_of(code):
    with start(code) as process:
        output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, errors
    return output.split(), errors


@pytest.fixture
def fifo(tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    return path


def endless(fifo, wait=f"time.sleep({10 * PATIENCE})"):
    """Return code that tells its process through a FIFO, and then never ends."""
    return f"import ctypes, os, time; open({str(fifo)!r}, 'w').write(str(os.getpid())); {wait}"


@pytest.fixture
def stages(tmp_path):
    """Code that imports `planner` and `compiler`, two modules that note in `imports` each process that loads them."""
    for name in ("planner", "compiler"):
        (tmp_path / f"{name}.py").write_text(STAGE)
    return f"sys.path.append({str(tmp_path)!r}); import planner, compiler"


def test_a_call_runs_elsewhere_and_its_error_comes_back():
    assert workers.call(os.getpid) != os.getpid()
    assert workers.call(bytes, b"a" * 5_000_000) == b"a" * 5_000_000
    with pytest.raises(ValueError, match="invalid literal"):
        workers.call(int, "one")


@pytest.mark.parametrize(("limit", "counts"), [(128 << 20, "1 2 1 2"), (1, "1 1 1 1")], ids=["grown", "born too large"])
def test_a_worker_that_has_grown_too_large_is_replaced(stages, limit, counts):
    code = f"""
        {stages}
        workers.pool.MOST_RESIDENT_BYTES = {limit}
        print(workers.call(planner.count), workers.call(planner.count))
        workers.call(planner.run, "import sys; sys.kept = b'x' * (128 << 20)")
        print(workers.call(planner.count), workers.call(planner.count))
    """
    assert output_of(code)[0] == counts.split()


def test_a_talkative_worker_does_not_block():
    assert workers.call(print, "noise" * 1_000_000) is None


def test_a_worker_imports_nothing_heavy():
    code = """
        from kfuse.backends.nvptx import assembler
        from kfuse.frontends.cuda import includes
        from kfuse.frontends.cuda import nvrtc
        from kfuse.ir import native
        for function in (assembler.assemble, includes.dependencies, nvrtc.compile_unit, native.reprint):
            workers.call(callable, function)
        print(*workers.call(eval, "list(__import__('sys').modules)"))
    """
    modules = set(output_of(code)[0])
    assert {"kfuse.backends.nvptx.assembler", "kfuse.frontends.cuda.nvrtc", "kfuse.ir.native"} <= modules
    assert not modules & {"numpy", "islpy", "networkx", "rich", "kfuse.scheduler"}


def test_the_planner_collects_garbage_but_not_among_its_modules():
    code = """
        workers.call(exec, "from kfuse.planner import starting; starting._get_ready()", {})
        print(*workers.call(eval, "(gc := __import__('gc')).isenabled(), gc.get_freeze_count() > 10_000", {}))
    """
    assert output_of(code)[0] == ["True", "True"]


def test_numpy_starts_no_threads_in_a_worker():
    code = """
        workers.call(exec, "import numpy", {})
        print(workers.call(eval, "len(__import__('os').listdir('/proc/self/task'))", {}))
    """
    assert output_of(code)[0] == ["1"]


def test_importing_starts_no_worker_but_a_queue_does():
    code = """
        def has_child():
            try:
                return os.waitpid(-1, os.WNOHANG) == (0, 0)
            except ChildProcessError:
                return False
        print(has_child(), "rich" in sys.modules, kfuse.Queue("cpu").device, has_child())
    """
    assert output_of(code)[0] == ["False", "False", "cpu", "True"]


def test_an_abort_in_the_parser_is_a_compile_error():
    with pytest.raises(CompileError, match="does not dominate") as caught:
        Program.from_llvm(BROKEN_WITH_DEBUG_INFO)
    assert "LLVM ERROR" in caught.value.log
    assert "k" in Program.from_llvm(COPY)


def test_an_abort_in_the_code_generator_gives_its_last_words():
    with pytest.raises(CompileError, match="LLVM ERROR"):
        llvm.emit_ptx(UNSELECTABLE, "sm_90", 88)
    assert ".entry k" in llvm.emit_ptx(COPY, "sm_90", 88)


def test_damaged_bitcode_is_read_or_refused():
    with native.parsed(COPY) as module:
        bitcode = module.as_bitcode()
    refused = 0
    for position in range(40, len(bitcode), 29):
        try:
            Program.from_llvm(bitcode[:position] + b"\xff" + bitcode[position + 1 :])
        except CompileError:
            refused += 1
    assert refused


def test_a_worker_killed_in_a_call_is_a_compile_error(fifo):
    with ThreadPoolExecutor() as threads:
        call = threads.submit(workers.call, exec, endless(fifo))
        os.kill(int(fifo.read_text()), signal.SIGKILL)
        with pytest.raises(CompileError, match="signal 9"):
            call.result()
    assert "k" in Program.from_llvm(COPY)


def test_a_worker_killed_while_idle_is_replaced():
    os.kill(killed := workers.call(os.getpid), signal.SIGKILL)
    assert workers.call(os.getpid) not in (killed, os.getpid())


def dying_over(monkeypatch, text, *death):
    """Make a real worker die instead of each call that is given `text`."""
    call = workers.call

    def sabotaged(function, *arguments, **keywords):
        return call(*death) if text in str(arguments[:1]) else call(function, *arguments, **keywords)

    monkeypatch.setattr(workers, "call", sabotaged)


@pytest.mark.usefixtures("plans_here")
def test_a_fused_kernel_whose_compiler_dies_runs_unfused(queue, monkeypatch):
    kernel = Program.from_cuda(PRELUDE + "KERNEL doomed(float* x, int n) { ID; if (i < n) x[i] += 3; }")["doomed"]
    dying_over(monkeypatch, "@fused_doomed", os.abort)
    with pytest.warns(InternalErrorWarning, match="signal 6"):
        result = fused(queue, lambda x: [each(queue, kernel, 500, x) for _ in range(2)], x=floats(500))
    assert groups(result) == [[0], [1]]
    assert [refusal.reason for refusal in result.report.refusals] == [Reason.INTERNAL_ERROR]


@pytest.mark.usefixtures("plans_here")
def test_a_graph_whose_compiler_dies_replays_unfused(queue, monkeypatch):
    kernel = Program.from_cuda(PRELUDE + "KERNEL fated(float* x, int n) { ID; if (i < n) x[i] += 4; }")["fated"]
    dying_over(monkeypatch, "@fused_fated", os.abort)
    x = queue.zeros(500, "float32")
    with pytest.warns(InternalErrorWarning, match="signal 6"):
        with queue.record() as graph:
            each(queue, kernel, 500, x)
            each(queue, kernel, 500, x)
        graph.replay()
    assert set(x.numpy()) == {8}


def test_a_killed_worker_is_not_held_against_the_kernel(queue, monkeypatch):
    kernel = Program.from_cuda(PRELUDE + "KERNEL unlucky(float* x, int n) { ID; if (i < n) x[i] += 5; }")["unlucky"]

    def script(x):
        each(queue, kernel, 500, x)
        each(queue, kernel, 500, x)

    with monkeypatch.context() as patch:
        dying_over(patch, "@unlucky", signal.raise_signal, signal.SIGKILL)
        with pytest.raises(CompileError, match="signal 9"):
            run(queue, script, True, {"x": floats(500)})
    assert groups(fused(queue, script, x=floats(500))) == [[0, 1]]


def test_the_kernels_of_a_plan_are_compiled_together_and_once_each(queue, monkeypatch):
    source = """
        KERNEL up(float* x, int n) { ID; if (i < n) x[i] += 17; }
        KERNEL down(float* x, int n) { ID; if (i < n) x[i] -= 19; }
        KERNEL turn(const float* x, float* y, int n) { ID; if (i < n) y[i] = x[(int)fabsf(x[i]) % n]; }
    """
    program, batches, run_each = Program.from_cuda(PRELUDE + source), [], workers.run_each
    monkeypatch.setattr(workers, "run_each", lambda *given: batches.append(len(given[1])) or run_each(*given))

    def script(x, y):
        for first, second, source, target in (("up", "up", x, y), ("down", "up", y, x), ("down", "down", x, y)):
            each(queue, program[first], 700, source)
            each(queue, program[second], 700, source)
            each(queue, program["turn"], 700, source, target)

    host, before = {"x": floats(700), "y": floats(700)}, kfuse.stats().compiles
    kernels = run(queue, script, True, host).report.kernels
    assert kfuse.stats().compiles - before == len({kernel.llvm_ir for kernel in kernels}) >= 3
    assert max(batches) >= 3
    fused(queue, script, **host)


@pytest.mark.parametrize("action", ["workers.call(exec, code)", "workers.run_each(first_waits, [0, 1], 1)"])
def test_ctrl_c_ends_the_call_and_the_next_one_works(fifo, action):
    code = f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        code = {endless(fifo)!r}
        first_waits = lambda item: print("too late") if item else workers.call(exec, code)
        try:
            {action}
        except KeyboardInterrupt:
            print(workers.call(len, "four"), flush=True)
            input()
    """
    with start(code, stdin=subprocess.PIPE, start_new_session=True) as process:
        worker = int(fifo.read_text())
        os.killpg(process.pid, signal.SIGINT)
        assert process.stdout.readline() == "4\n"
        assert has_ended(worker)
        assert process.communicate("\n", PATIENCE) == ("", "")


@pytest.mark.parametrize("state", ["sleeping", "native", "stopped", "nested"])
def test_a_busy_worker_ends_when_its_parent_is_killed(fifo, state):
    code = endless(fifo, NATIVE) if state == "native" else endless(fifo)
    if state == "nested":
        code = f"from kfuse import workers; workers.run_each(lambda _: workers.call(exec, {code!r}), [0, 1], 1)"
    with start(f"workers.call(exec, {code!r}, {{}})") as process:
        worker = int(fifo.read_text())
        if state == "stopped":
            os.kill(worker, signal.SIGSTOP)
        process.kill()
    assert has_ended(worker)


@pytest.mark.parametrize("action", ["workers.call(exec, code)", "workers.run_each(wait, [0, 1], 1)"])
def test_a_daemon_thread_in_a_call_does_not_hold_up_the_exit(fifo, action):
    code = f"""
        import threading
        code = {endless(fifo)!r}
        wait = lambda _: workers.call(exec, code)
        threading.Thread(target=lambda: {action}, daemon=True).start()
        print(open({str(fifo)!r}).read())
    """
    (worker,), errors = output_of(code)
    assert (has_ended(int(worker)), errors) == (True, "")


def test_workers_end_quietly_at_exit_and_can_still_be_had_then():
    code = """
        import atexit
        atexit.register(lambda: print(*workers.run_each(lambda _: workers.call(os.getpid), [0, 1])))
        print(workers.call(os.getpid))
    """
    pids, errors = output_of(code)
    assert (len(pids), errors) == (3, "")
    assert all(has_ended(int(pid)) for pid in pids)


def test_a_worker_that_gets_ready_during_exit_ends_quietly():
    code = """
        import atexit, functools, threading, time
        def wait_for_the_worker():
            while threading.active_count() > 1:
                time.sleep(0.01)
            print(len(workers.pool.pool_for(time.sleep)._all))
        atexit.register(wait_for_the_worker)
        from kfuse import workers
        chore = functools.partial(time.sleep, 0.5)
        chore.__module__ = "time"
        workers.warm_up(chore)
    """
    ended = subprocess.run([sys.executable, "-W", "error", "-c", textwrap.dedent(code)], capture_output=True, text=True)
    assert (ended.stdout, ended.stderr) == ("0\n", "")


def test_a_forked_child_has_workers_of_its_own():
    code = """
        before = workers.call(os.getpid)
        if os.fork() == 0:
            sys.exit(workers.call(os.getppid) != os.getpid())
        print(os.wait()[1], workers.call(os.getpid) == before)
    """
    assert output_of(code)[0] == ["0", "True"]


def test_a_call_follows_the_current_folder_but_imports_nothing_from_it(tmp_path, monkeypatch):
    (tmp_path / "colorsys.py").write_text("raise SystemExit('shadowed')")
    workers.call(os.getpid)
    monkeypatch.chdir(tmp_path)
    assert workers.call(os.getcwd) == str(tmp_path)
    assert workers.call(eval, "__import__('colorsys').ONE_THIRD") == 1 / 3


def test_a_call_follows_the_environment(monkeypatch):
    for value in ("one", "tw\udcf6", None):
        monkeypatch.setenv("KFUSE_TEST", value) if value else monkeypatch.delenv("KFUSE_TEST")
        assert workers.call(os.getenv, "KFUSE_TEST") == value


@pytest.mark.parametrize("wait", [NATIVE, "os.kill(os.getpid(), 19)", "[print('noise') for _ in iter(int, 1)]"])
def test_a_call_ends_at_its_deadline(wait):
    worker = workers.call(eval, "__import__('os').getpid()", deadline=1e30)
    with pytest.raises(workers.WorkerOverranError, match=r"deadline of 0\.2 s") as caught:
        workers.call(exec, f"import ctypes, os; {wait}", {}, deadline=0.2)
    assert isinstance(caught.value, workers.WorkerKilledError)
    assert has_ended(worker)
    assert workers.call(len, "four", deadline=PATIENCE) == 4


def test_a_deadline_covers_a_worker_that_is_stuck_while_it_warms_up(stages):
    code = f"""
        {stages}
        workers.warm_up(planner.stop)
        try:
            workers.call(planner.count, deadline=0.5)
        except workers.WorkerOverranError:
            print(workers.call(planner.count))
    """
    assert output_of(code) == (["1"], "")


def test_a_worker_runs_its_own_calls_except_in_a_batch(stages):
    inside = """
        import os
        from kfuse import workers
        assert workers.call(os.getpid) == os.getpid()
        assert not workers.pool._pools
        assert workers.run_each(lambda _: workers.call(os.getppid), [0, 1]) == [os.getpid()] * 2
    """
    output_of(f"{stages}; workers.call(planner.run, {textwrap.dedent(inside)!r})")


def test_a_stage_keeps_the_worker_that_warmed_up_for_it(stages, tmp_path):
    code = f"""
        {stages}
        workers.call(compiler.count)
        workers.warm_up(planner.count)
        print(workers.call(planner.count))
        workers.run_each(lambda _: workers.call(compiler.run, {meeting(tmp_path, 6)!r}), range(6), 6)
        workers.warm_up(planner.count)
        print(workers.call(planner.count))
    """
    assert output_of(code)[0] == ["2", "3"]
    imports = [line.split() for line in (tmp_path / "imports").read_text().splitlines()]
    assert [name for name, _ in imports].count("planner") == 1
    assert len({pid for _, pid in imports}) == len(imports)


def test_the_most_used_worker_outlasts_those_of_concurrent_callers(stages, tmp_path):
    code = f"""
        {stages}
        print(workers.call(planner.count), workers.call(planner.count))
        workers.run_each(lambda _: workers.call(planner.run, {meeting(tmp_path, 6)!r}), range(6), 6)
        print(workers.call(planner.count))
    """
    assert output_of(code)[0] == ["1", "2", "3"]


def test_a_process_left_behind_holds_nothing_of_the_program(fifo, tmp_path):
    tell = f"import os; open({str(fifo)!r}, 'w').write(os.environ['KFUSE_CACHE_DIR'] + ' ' + str(os.getpid()))"
    calls = f"[('1 / 0',), ('#' * 5_000_000,), ({tell!r},), ({f'open({str(fifo)!r}).read()'!r},)]"
    code = f"""
        import atexit, warnings
        warnings.simplefilter("error")
        os.chdir({str(tmp_path)!r})
        os.environ["KFUSE_CACHE_DIR"] = "cache"
        os.set_inheritable(os.open("held", os.O_CREAT), True)
        atexit.register(workers.leave_behind, exec, {calls}, {PATIENCE})
    """
    assert output_of(code) == ([], "")  # which waits until nobody has the pipes
    folder, pid = fifo.read_text().split()
    assert folder == str(tmp_path / "cache")
    assert Path(f"/proc/{pid}/cwd").readlink() == Path("/")
    assert os.getsid(int(pid)) == int(pid)
    assert not [link for link in Path(f"/proc/{pid}/fd").iterdir() if link.resolve() == tmp_path / "held"]
    fifo.write_text("the last call may end")
    assert has_ended(int(pid))


def test_a_process_left_behind_ends_at_its_deadline():
    code = f"""
        import signal
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
        workers.leave_behind(exec, [("import ctypes; {NATIVE}",)], 0.5)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert output_of(code)[0] == [str(-signal.SIGALRM)]


def test_leaving_behind_never_raises(monkeypatch):
    workers.leave_behind(lambda: "cannot be pickled", [()], 1)
    monkeypatch.setattr(sys, "executable", "/missing/python")
    workers.leave_behind(print, [()], 1)


def test_only_a_terminal_sees_a_long_wait_and_only_the_outermost():
    code = """
        with workers.waiting("being brief"):
            pass
        workers.progress.PATIENCE_SECONDS = 0
        with workers.waiting("planning [48] launches"), workers.waiting("nested"):
            workers.run_each(abs, [0, 1])
            input()
    """
    with start(code, stdin=subprocess.PIPE) as process:
        assert process.communicate("\n", PATIENCE) == ("", "")
    (screen, terminal), shown = pty.openpty(), b""
    with start(code, stdin=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        with os.fdopen(screen, "rb", 0) as reader, contextlib.suppress(OSError):  # which is how a terminal ends
            while b"0:00:0" not in shown:
                shown += reader.read(4096)
            print(file=process.stdin, flush=True)
            while text := reader.read(4096):
                shown += text
    assert b"kfuse is planning [48] launches ..." in shown
    assert not [word for word in (b"brief", b"nested", b"compiling") if word in shown]
    assert shown.endswith(b"\x1b[2K")  # the line is erased


def meeting(folder, count):
    """Return code that ends once `count` processes run it."""
    (folder := folder / "meeting").mkdir()
    return (
        f"import os, time; open(f'{folder}/{{os.getpid()}}', 'w')\n"
        f"while len(os.listdir('{folder}')) < {count}: time.sleep(0.01)"
    )


def test_few_workers_stay_idle(tmp_path):
    count = pool.MOST_IDLE + 2
    meet = meeting(tmp_path, count)
    assert workers.run_each(lambda _: workers.call(exec, meet), range(count), count) == [None] * count
    assert sum(Path("/proc", path.name).exists() for path in (tmp_path / "meeting").iterdir()) <= pool.MOST_IDLE


@pytest.mark.parametrize(
    "obstacle",
    [
        "sys.executable = ''",
        "sys.executable = '/missing/python'",
        "sys.frozen = True",
        "os.environ['PYTHONHOME'] = '/no'",
    ],
)
def test_a_process_that_cannot_start_workers_compiles_by_itself(obstacle):
    code = f"""
        {obstacle}
        programs, queue = kfuse.compile_all([{COPY!r}, "__global__ void k() {{}}"]), kfuse.Queue("cpu")
        queue.launch(programs[0]["k"], 1, 1, x := queue.zeros(1, "int32"))
        print(int(x))
    """
    output, errors = output_of(code)
    assert output == ["1"]
    assert errors.count("cannot start a worker") == 1
