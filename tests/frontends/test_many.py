import contextlib
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

from kfuse import CompileError, Program, compile_all, stats
from kfuse.ir import native

LLVM = "define ptx_kernel void @from_llvm(ptr %x) {\n  store i32 7, ptr %x\n  ret void\n}"
LOOP = 'extern "C" __global__ void k(float* x, int n) { for (int i = threadIdx.x; i < n; i += 32) x[i] = 1; }'


def storing(number):
    return f"__global__ void k(int* x) {{ *x = {number}; }}"


@pytest.mark.parametrize("jobs", [None, 1, np.int64(3)])
def test_programs_come_in_order(queue, jobs):
    programs, x = compile_all(map(storing, range(5)), jobs=jobs), queue.zeros(5, np.int32)
    for position, program in enumerate(programs):
        queue.launch(program["k"], 1, 1, x[position:])
    assert x.numpy().tolist() == [0, 1, 2, 3, 4]


def test_the_result_is_that_of_compiling_alone():
    alone = Program.from_cuda(LOOP)["k"]
    for program in compile_all([LOOP, LOOP]):
        assert (program["k"].original_ptx, program["k"].parameters) == (alone.original_ptx, alone.parameters)
        assert program.log == ""


def test_paths_and_every_language_mix(tmp_path, monkeypatch):
    (tmp_path / "name.h").write_text("#define NAME from_file")
    (tmp_path / "my kernel.cu").write_text('#include "name.h"\n__global__ void NAME() {}')
    monkeypatch.chdir(tmp_path)
    with native.parsed(LLVM) as module:
        bitcode = module.as_bitcode()
    ptx = Program.from_cuda(LOOP)["k"].original_ptx
    commented = f"/*\n{LLVM}\n*/ __global__ void cuda() {{}}"
    programs = compile_all(["my kernel.cu", tmp_path / "my kernel.cu", LLVM, bitcode, ptx, commented.encode()])
    assert [name for program in programs for name in program] == ["from_file"] * 2 + ["from_llvm"] * 2 + ["k", "cuda"]
    assert compile_all([]) == []


def test_a_second_batch_comes_from_the_disk_cache_unless_a_header_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("KFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("KFUSE_CACHE_MB")
    (header := tmp_path / "name.h").write_text("#define NAME old")
    (path := tmp_path / "k.cu").write_text('#include "name.h"\n__global__ void NAME() {}')
    compile_all([path, LOOP])
    before = stats().disk_hits
    assert "old" in compile_all([path, LOOP])[0]
    assert stats().disk_hits == before + 2
    header.write_text("#define NAME changed")
    assert "changed" in compile_all([path, LOOP])[0]


def test_a_failing_item_names_itself_and_loses_nothing_else(tmp_path):
    (bad := tmp_path / "bad.cu").write_text("\n__global__ void k() { oops; }")
    with pytest.raises(CompileError) as caught:
        compile_all([storing(0), bad, storing(2), "missing.cu", 4, ""])
    error = caught.value
    for words in (f"item 1 ({bad})", "item 3 (missing.cu): cannot read", "item 4: ", "not int", "item 5: ", "is empty"):
        assert words in str(error)
    assert (error.file, error.line, "oops" in error.log) == (str(bad), 2, True)
    assert [program and list(program) for program in error.programs] == [["k"], None, ["k"], None, None, None]


@pytest.mark.parametrize("jobs", [0, -1, 1.5, "2", True, np.array([1, 2])])
def test_bad_jobs_are_refused(jobs):
    with pytest.raises(CompileError, match="jobs must be a positive integer"):
        compile_all([storing(0)], jobs=jobs)


@pytest.mark.parametrize("items", [storing(0), b"k.cu", None, 3])
def test_items_must_be_a_list(items):
    with pytest.raises(CompileError, match="takes a list"):
        compile_all(items)


@pytest.fixture
def unguarded(tmp_path):
    """The command for a script that has no `__main__` guard, and no patience."""
    (script := tmp_path / "script.py").write_text(
        "import kfuse\nkfuse.workers.progress.PATIENCE_SECONDS = 0\nprint('top')\n"
        f"print(len(kfuse.compile_all({[storing(number) for number in range(3)]}, jobs=2)))"
    )
    return [sys.executable, script]


def test_a_script_needs_no_guard_and_a_pipe_gets_no_progress_bar(unguarded):
    done = subprocess.run(unguarded, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("top\n3\n", "")


def test_a_terminal_gets_a_progress_bar(unguarded):
    (screen, terminal), shown = pty.openpty(), b""
    with subprocess.Popen(
        unguarded, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ) as run:
        os.close(terminal)
        with os.fdopen(screen, "rb", 0) as reader, contextlib.suppress(OSError):  # which is how a terminal ends
            while text := reader.read(4096):
                shown += text
        assert run.stdout.read() == b"top\n3\n"
    assert b"kfuse is compiling" in shown
    assert b"3/3" in shown
