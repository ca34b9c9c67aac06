"""Workers keep the compilers' crashes from the user's process, and never outlive it."""

import os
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


def start(code, **keywords):
    command = [sys.executable, "-c", f"import os, sys, kfuse\nfrom kfuse import workers\n{textwrap.dedent(code)}"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **keywords)


def output_of(code):
    with start(code) as process:
        output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, errors
    return output.split(), errors


@pytest.fixture
def fifo(tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    return path


def endless(fifo):
    """Return code that tells its process through a FIFO, and then never ends."""
    return f"import os, time; open({str(fifo)!r}, 'w').write(str(os.getpid())); time.sleep({10 * PATIENCE})"


def test_a_call_runs_elsewhere_and_its_error_comes_back():
    assert workers.call(os.getpid) != os.getpid()
    assert workers.call(bytes, b"a" * 5_000_000) == b"a" * 5_000_000
    with pytest.raises(ValueError, match="invalid literal"):
        workers.call(int, "one")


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

    def sabotaged(function, *arguments):
        return call(*death) if text in str(arguments[:1]) else call(function, *arguments)

    monkeypatch.setattr(workers, "call", sabotaged)


def test_a_fused_kernel_whose_compiler_dies_runs_unfused(queue, monkeypatch):
    kernel = Program.from_cuda(PRELUDE + "KERNEL doomed(float* x, int n) { ID; if (i < n) x[i] += 3; }")["doomed"]
    dying_over(monkeypatch, "@fused_doomed", os.abort)
    with pytest.warns(InternalErrorWarning, match="signal 6"):
        result = fused(queue, lambda x: [each(queue, kernel, 500, x) for _ in range(2)], x=floats(500))
    assert groups(result) == [[0], [1]]
    assert [refusal.reason for refusal in result.report.refusals] == [Reason.INTERNAL_ERROR]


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


def test_a_busy_worker_ends_when_its_parent_is_killed(fifo):
    with start(f"workers.call(exec, {endless(fifo)!r})") as process:
        worker = int(fifo.read_text())
        process.kill()
    assert has_ended(worker)


def test_workers_end_quietly_at_exit_and_can_still_be_had_then():
    code = """
        import atexit
        atexit.register(lambda: print(*workers.run_each(lambda _: workers.call(os.getpid), [0, 1])))
        print(workers.call(os.getpid))
    """
    pids, errors = output_of(code)
    assert (len(pids), errors) == (3, "")
    assert all(has_ended(int(pid)) for pid in pids)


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


def test_few_workers_stay_idle(tmp_path):
    count = pool.MOST_IDLE + 2
    meet = (
        f"import os, time; open(f'{tmp_path}/{{os.getpid()}}', 'w')\n"
        f"while len(os.listdir('{tmp_path}')) < {count}: time.sleep(0.01)"
    )
    assert workers.run_each(lambda _: workers.call(exec, meet), range(count), count) == [None] * count
    assert sum(Path("/proc", path.name).exists() for path in tmp_path.iterdir()) <= pool.MOST_IDLE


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
