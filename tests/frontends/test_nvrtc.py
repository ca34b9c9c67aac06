"""NVRTC runs in a worker, so nothing that it does reaches the user's process."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cuda.bindings import nvrtc as bindings

from kfuse import CompileError, Program
from kfuse.frontends.cuda import nvrtc

FILL = "__global__ void k(int* x) { *x = 1; }"
LOOP = "__global__ void k(float* x, int n) { for (int i = threadIdx.x; i < n; i += 32) x[i] += 1; }"
JUMPS = "__global__ void k(float* x, int n) { int i = 0; again: x[i] += 1; if (++i < n) goto again; }"
BLOW_UP = (
    "#define A0 x[0] += 1;\n"
    + "".join(f"#define A{level + 1} A{level} A{level}\n" for level in range(30))
    + "__global__ void k(float* x) { A30 }"
)


def start(code, **settings):
    command = [sys.executable, "-c", f"import kfuse\n{code}"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, text=True, env=os.environ | settings, **pipes)


def children(pid):
    return [int(each) for path in Path(f"/proc/{pid}/task").glob("*/children") for each in path.read_text().split()]


def busy_nvrtc(parent):
    """Wait until a worker is deep in `BLOW_UP`, which shows in its memory, and return it."""
    while True:
        for pid in children(parent):
            maps, status = (Path(f"/proc/{pid}/{name}").read_text() for name in ("maps", "status"))
            if "libnvrtc" in maps and int(status.partition("VmData:")[2].split()[0]) > 150_000:
                return pid
        time.sleep(0.01)


def test_ctrl_c_stops_a_compilation():
    code = f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    kfuse.Program.from_cuda({BLOW_UP!r})
except KeyboardInterrupt:
    print(*kfuse.Program.from_cuda({FILL!r}), flush=True)
    input()
"""
    with start(code) as process:
        worker = busy_nvrtc(process.pid)
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "k\n"
        assert worker not in children(process.pid)
        assert process.communicate("\n") == ("", "")


@pytest.mark.parametrize("death", [signal.SIGSEGV, signal.SIGKILL])
def test_a_crash_is_a_compile_error_on_any_thread(death):
    code = f"""
from concurrent.futures import ThreadPoolExecutor
error = ThreadPoolExecutor().submit(kfuse.Program.from_cuda, {BLOW_UP!r}).exception()
print(isinstance(error, kfuse.CompileError), error.file, "signal {death:d}" in str(error))
print(*kfuse.Program.from_cuda({FILL!r}))
"""
    with start(code) as process:
        os.kill(busy_nvrtc(process.pid), death)
        assert process.communicate() == ("True <source> True\nk\n", "")


def test_a_macro_blow_up_meets_the_limit_of_memory(monkeypatch):
    monkeypatch.setattr(nvrtc, "MOST_MEMORY", 200 << 20)
    with ThreadPoolExecutor() as threads, pytest.raises(CompileError, match=r"out of memory.* 200 MiB"):
        threads.submit(Program.from_cuda, BLOW_UP).result()
    assert "k" in Program.from_cuda(FILL)


@pytest.mark.parametrize("mebibytes", ["0", "16"])
def test_the_program_loads_no_nvrtc_and_a_worker_no_driver(tmp_path, mebibytes):
    code = f"kfuse.Program.from_cuda({LOOP!r}); print(flush=True); input()"
    with start(code, KFUSE_CACHE_DIR=str(tmp_path), KFUSE_CACHE_MB=mebibytes) as process:
        process.stdout.readline()
        own, *others = (Path(f"/proc/{pid}/maps").read_text() for pid in (process.pid, *children(process.pid)))
        process.communicate("\n")
    assert "libnvrtc" not in own
    assert sum("libnvrtc" in maps for maps in others) == 1
    assert not any("libcuda.so" in maps for maps in others)


def test_a_cached_program_starts_no_worker(tmp_path):
    counts = []
    for _ in range(2):
        code = f"kfuse.Program.from_cuda({LOOP!r}); print(flush=True); input()"
        with start(code, KFUSE_CACHE_DIR=str(tmp_path), KFUSE_CACHE_MB="16") as process:
            process.stdout.readline()
            counts.append(len(children(process.pid)))
            process.communicate("\n")
    assert counts == [2, 0]


def test_a_result_does_not_depend_on_what_the_worker_compiled_before():
    code = f"for source in {[JUMPS, LOOP, JUMPS, LOOP]}: print(hash(kfuse.Program.from_cuda(source)['k'].original_ptx))"
    with start(code) as process:
        first, loop, *again = process.communicate()[0].split()
    assert again == [first, loop]
    assert Program.from_cuda(JUMPS)["k"].original_ptx.count("st.global") > 1  # so the setting would show


def test_other_users_of_nvrtc_still_get_unrolled_loops():
    Program.from_cuda(LOOP)
    _, program = bindings.nvrtcCreateProgram(LOOP.encode(), b"other.cu", 0, [], [])
    bindings.nvrtcCompileProgram(program, 2, [b"-arch=compute_90", b"--no-cache"])
    bindings.nvrtcGetPTX(program, ptx := bytearray(bindings.nvrtcGetPTXSize(program)[1]))
    bindings.nvrtcDestroyProgram(program)
    assert ptx.count(b"st.global") > 1
