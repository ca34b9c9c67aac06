"""NVRTC's output is reused only while everything that it read, or would now read, is unchanged."""

import os

import numpy as np
import pytest

import kfuse
from kfuse.frontends.cuda import source
from kfuse.frontends.kernel import interface_of

KERNEL = "\n__global__ void k(int* out) { *out = VALUE; }\n"


@pytest.fixture
def build(monkeypatch, tmp_path):
    """Return what a program's kernel stores, and whether NVRTC was run for it."""
    runs, compile_unit = [], source.compile_unit
    monkeypatch.setattr(source, "compile_unit", lambda *a, **k: runs.append(a) or compile_unit(*a, **k))
    monkeypatch.chdir(tmp_path)

    def build(start, **keywords):
        runs.clear()
        write("source/main.cu", start + KERNEL)
        queue, program = kfuse.Queue("cpu"), kfuse.Program.from_file("source/main.cu", **keywords)
        queue.launch(program["k"], 1, 1, out := queue.zeros(1, np.int32))
        return out.item(), bool(runs)

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        os.utime(name, (0, 0))  # neither time nor size gives an edit away

    build.write = write
    return build


@pytest.mark.parametrize(
    ("start", "options"),
    [
        ('#include "../lib/outer.h"', []),
        ("#include <outer.h>", ["-Ilib"]),
        ("#include <outer.h>", ["--include-path=lib"]),
        ("#include <outer.h>", ["-I", "lib"]),
        ("/* a */ # /* b */ inc\\\nlude /* c */ <outer.h>", ["-Ilib"]),
        ("", ["--pre-include=lib/outer.h"]),
    ],
)
def test_an_edited_header_misses(build, start, options):
    build.write("lib/outer.h", '#pragma once\n#include "deep/inner.h"')
    build.write("lib/deep/inner.h", '#pragma once\n#include "../outer.h"\n#define VALUE 1')
    assert [build(start, options=options) for _ in range(2)] == [(1, True), (1, False)]
    build.write("lib/deep/inner.h", '#pragma once\n#include "../outer.h"\n#define VALUE 2')
    assert [build(start, options=options) for _ in range(2)] == [(2, True), (2, False)]


def test_a_new_header_that_shadows_another_misses(build):
    build.write("second/value.h", "#define VALUE 1")
    start, options = "#include <value.h>", ["-Ifirst", "-Isecond"]
    assert [build(start, options=options) for _ in range(2)] == [(1, True), (1, False)]
    build.write("first/value.h", "#define VALUE 2")
    assert build(start, options=options) == (2, True)


def test_a_new_header_that_shadows_one_within_the_toolkit_misses(build):
    start = "#include <cuComplex.h>\n#ifndef VALUE\n#define VALUE 1\n#endif"
    assert [build(start) for _ in range(2)] == [(1, True), (1, False)]
    build.write("source/unrelated.h", "")
    assert build(start) == (1, False)
    build.write("source/vector_types.h", "")
    assert build(start)[1]


def test_a_header_that_was_asked_about_and_has_appeared_misses(build):
    start = '#if __has_include("new.h")\n#define VALUE 2\n#else\n#define VALUE 1\n#endif'
    assert [build(start) for _ in range(2)] == [(1, True), (1, False)]
    build.write("source/new.h", "")
    assert build(start) == (2, True)


def test_a_header_whose_name_is_computed_is_always_read(build):
    for value in (1, 2):
        build.write("source/value.h", f"#define VALUE {value}")
        assert build('#define NAME "value.h"\n#include NAME') == (value, True)


def test_a_header_edited_while_nvrtc_runs_is_not_taken_for_what_was_compiled(build, monkeypatch):
    build.write("source/value.h", "#define VALUE 1")
    compile_unit = source.compile_unit

    def edit_and_compile(*arguments):
        build.write("source/value.h", "#define VALUE 2")
        return compile_unit(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(source, "compile_unit", edit_and_compile)
        assert build('#include "value.h"') == (2, True)
    build.write("source/value.h", "#define VALUE 1")
    assert build('#include "value.h"') == (1, True)


def test_options_and_headers_in_memory_are_part_of_the_key(build):
    for value, compiles in ((1, True), (2, True), (1, False)):
        assert build("", options=[f"-DVALUE={value}"]) == (value, compiles)
        assert build('#include "v.h"', headers={"v.h": f"#define VALUE {value}"}) == (value, compiles)


def test_warnings_instances_and_declared_types_are_kept():
    source = """template <class T> __global__ void t(T* x) { int unused; }
    extern "C" { __global__ void plain(unsigned count) {} }"""
    hits = kfuse.stats().disk_hits
    cold, warm = (kfuse.Program.from_cuda(source, instantiate=["t<float>"]) for _ in range(2))
    assert kfuse.stats().disk_hits > hits
    assert "unused" in warm.log
    assert all(interface_of(warm[name]) == interface_of(cold[name]) for name in ("t<float>", "plain"))
    assert warm["plain"].parameters[0].spelling == "unsigned int"


def test_variables_stay_one_copy_for_each_program(queue):
    source = """__device__ int counts[3] = {0, 5}; __device__ int* second = counts + 1;
    __global__ void bump() { ++*second; }
    __global__ void show(int* out) { *out = counts[1]; }"""
    out = queue.zeros(1, np.int32)
    queue.launch(kfuse.Program.from_cuda(source)["bump"], 1, 1)
    for bumps in (2, 3):  # first one kernel comes from the disk, and then both
        program = kfuse.Program.from_cuda(source)
        with queue.fusion():
            for _ in range(bumps):
                queue.launch(program["bump"], 1, 1)
            queue.launch(program["show"], 1, 1, out)
        assert out.item() == 5 + bumps
        assert queue.variable(program, "counts", np.int32).numpy().tolist() == [0, 5 + bumps, 0]
