"""Measures how long compiling takes. Each timing comes from a new process with an empty disk cache."""

import argparse
import contextlib
import ctypes
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

KERNELS = Path(__file__).parent / "kernels"
PROGRAMS = 64
PTX_HEADER = ".version 8.0\n.target sm_80\n.address_size 64\n"
SHAPES = {  # a kernel's head, its step number #, and its tail
    "cuda": (
        'extern "C" __global__ void NAME(float* x, float* y, float a) { x += threadIdx.x; y += threadIdx.x;',
        "float v# = x[#] * a; if (v# > a) y[#] = v#;",
        "}",
    ),
    "ptx": (
        """.visible .entry NAME(.param .u64 px, .param .u64 py, .param .f32 pa) {
        .reg .b64 x, y, i; .reg .b32 t; .reg .f32 a; mov.u32 t, %tid.x; mul.wide.u32 i, t, 4; ld.param.f32 a, [pa];
        ld.param.u64 x, [px]; ld.param.u64 y, [py]; add.s64 x, x, i; add.s64 y, y, i;""",
        """.reg .f32 v#; .reg .pred p#; ld.f32 v#, [x+4*#]; mul.f32 v#, v#, a; setp.gt.f32 p#, v#, a;
        @!p# bra next#; st.f32 [y+4*#], v#; next#:""",
        "ret; }",
    ),
    "llvm": (
        """define ptx_kernel void @NAME(ptr %px, ptr %py, float %a) { %t = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
        %x = getelementptr float, ptr %px, i32 %t  %y = getelementptr float, ptr %py, i32 %t""",
        """%x# = getelementptr float, ptr %x, i64 #  %u# = load float, ptr %x#  %v# = fmul float %u#, %a
        %p# = fcmp ogt float %v#, %a  br i1 %p#, label %then#, label %next#
        then#: %y# = getelementptr float, ptr %y, i64 #  store float %v#, ptr %y#  br label %next#  next#:""",
        "ret void }",
    ),
}


def programs() -> list[str]:
    """The workloads' sources in turn, each with a kernel of its own, so that no two are the same."""
    texts = [path.read_text() for path in sorted(KERNELS.glob("*.cu"))]
    own = "\n__global__ void wave_{0}(double* x) {{ x[threadIdx.x] = sin({0}.5 * x[threadIdx.x]) + exp(x[{0}]); }}\n"
    return [texts[number % len(texts)] + own.format(number) for number in range(PROGRAMS)]


def time_compile_all(jobs: int) -> None:
    """The workers' start and the loading of NVRTC count. The driver's start, which any use of a GPU pays, does not."""
    import kfuse
    from kfuse.backends.cuda import driver

    sources = programs()
    driver.gpu_count()
    start, busy = time.perf_counter(), time.process_time()
    compiled = kfuse.compile_all(sources, jobs=jobs)
    print(time.perf_counter() - start, time.process_time() - busy)
    assert all(f"wave_{number}" in program for number, program in enumerate(compiled))


def in_new_process(call: str) -> list[float]:
    """Return the numbers that a function of this file prints."""
    script = f"import sys; sys.path.append({str(KERNELS.parent)!r}); import compiling; compiling.{call}"
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"KFUSE_CACHE_DIR": cache}
        output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    return [float(word) for word in output.split()]


def parallel() -> str:
    (eight, serial), (one, _) = (in_new_process(f"time_compile_all({jobs})") for jobs in (8, 1))
    times = f"{one:.2f} s with 1 job, {eight:.2f} s with 8 ({one / eight:.1f} x)"
    return f"{PROGRAMS} programs on {len(os.sched_getaffinity(0))} cores: {times}, {serial:.2f} s of it in the parent"


def kernel_text(language: str, name: str, steps: int) -> str:
    """A kernel whose every step loads, computes, and stores under a condition."""
    head, step, tail = SHAPES[language]
    return "\n".join([head.replace("NAME", name), *(step.replace("#", str(k + 1)) for k in range(steps)), tail])


def cpu_seconds(process: int) -> float:
    """The process's own clock is exact. The counts in /proc are in ticks of 10 ms, a tenth of the shortest timing."""
    clock = ctypes.c_int()
    if failure := ctypes.CDLL(None).clock_getcpuclockid(process, ctypes.byref(clock)):
        raise OSError(failure, os.strerror(failure))
    return time.clock_gettime(clock.value)


def spent() -> tuple[float, float]:
    """Return the CPU seconds and the peak MiB of this process and its workers, as Linux counts them."""
    seconds, peak = 0.0, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            parent = int((process / "stat").read_text().rpartition(")")[2].split()[1])
            if parent == os.getpid():
                seconds += cpu_seconds(int(process.name))
                peak += int((process / "status").read_text().partition("VmHWM:")[2].split()[0])
    return seconds + time.process_time(), peak / 1024


def time_size(language: str, kernels: int, steps: int) -> None:
    """From text to the program, its normalised bodies, and their cubins. The compilers' start does not count."""
    import kfuse
    from kfuse.backends.nvptx import codegen

    def program_of(name: str, kernels: int, steps: int) -> kfuse.Program:
        text = "\n".join(kernel_text(language, f"{name}{number}", steps) for number in range(kernels))
        return getattr(kfuse.Program, f"from_{language}")(PTX_HEADER * (language == "ptx") + text)

    codegen.build(program_of("first", 1, 1)["first0"].body.listing, "sm_90")
    start = spent()[0]
    program = program_of("k", kernels, steps)
    read = spent()[0]
    bodies = [kernel.body for kernel in program.kernels.values()]
    normalised = spent()[0]
    for body in bodies:
        codegen.build(body.listing, "sm_90")
    end, peak = spent()
    print(read - start, normalised - start, end - start, peak)


def time_tools(steps: int) -> None:
    """From CUDA C++ to PTX with NVRTC, and from that to a cubin with nvJitLink. kfuse is not even imported."""
    from cuda.bindings import nvjitlink, nvrtc

    def compile_and_assemble(steps: int) -> tuple[float, float]:
        start = time.process_time()
        _, program = nvrtc.nvrtcCreateProgram(kernel_text("cuda", "k", steps).encode(), b"k.cu", 0, [], [])
        (status,) = nvrtc.nvrtcCompileProgram(program, 2, [b"-arch=compute_90", b"--no-cache"])
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, status
        ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, ptx)
        compiled = time.process_time()
        linker = nvjitlink.create(2, ["-arch=sm_90", "-no-cache"])
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, bytes(ptx), len(ptx), "k")
        nvjitlink.complete(linker)
        return compiled - start, time.process_time() - compiled

    compile_and_assemble(1)
    compiling, assembling = compile_and_assemble(steps)
    print(compiling, assembling, compiling + assembling)


def least(runs: Sequence[list[float]]) -> list[float]:
    return [min(figures) for figures in zip(*runs, strict=True)]


def growth(usual_call: str, large_call: str) -> str:
    """Compare the least figures of three runs of each call. The calls take turns, so that both meet the same load."""
    runs = [(in_new_process(usual_call), in_new_process(large_call)) for _ in range(3)]
    usual, large = (least(side) for side in zip(*runs, strict=True))
    return " | ".join(f"{one:.3g} -> {ten:.3g} ({ten / one:.1f} x)" for one, ten in zip(usual, large, strict=True))


def size() -> str:
    lines = ["ten times the source: CPU seconds to a program | to normalised IR | to a cubin | peak MiB"]
    for language in SHAPES:
        for what, sizes in {"kernels": ((10, 5), (100, 5)), "length": ((1, 50), (1, 500))}.items():
            calls = (f"time_size({language!r}, *{each})" for each in sizes)
            lines.append(f"{'':10} {language:4} {what:7}  {growth(*calls)}")
    return "\n".join(lines)


def tools() -> str:
    heading = "ten times the length, without kfuse: CPU seconds of NVRTC | of the assembler | of both"
    return f"{heading}\n{'':10} {growth('time_tools(50)', 'time_tools(500)')}"


CASES = {case.__name__: case for case in (parallel, size, tools)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default all")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    for name in arguments.names or CASES:
        print(f"{name:10}", CASES[name](), flush=True)


if __name__ == "__main__":
    main()
