"""Whole CUDA programs. Each run costs seconds, so a program makes many checks."""

import re
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import kfuse
from harness import environment_with_kfuse
from kfuse.interop.cudart import build
from kfuse.interop.cudart.clock import Clock
from kfuse.interop.cudart.queries import status_of
from kfuse.planner import client
from kfuse.scheduler import hooks

ROOT = Path(__file__).parents[2]
EXAMPLES, CALLS = ROOT / "examples" / "programs", Path(__file__).with_name("programs") / "calls.cu"
CALLS_OUTPUT = "cudaErrorInvalidValue: invalid argument\nhost 1\ndevice 1\nhost 2\n"


@pytest.fixture(autouse=True)
def tools():
    try:
        return build.find_tools()
    except kfuse.CompileError as error:
        pytest.skip(str(error))


def checksum(values):
    return int(values.ravel() @ np.arange(1, values.size + 1))


def reduction():
    i = np.arange(100_000)
    return f"squared distance of 100000 elements: {((i % 1009 - i % 97) ** 2).sum()}"


def matrix_product():
    def sawtooth(rows, columns, period):
        return np.arange(rows * columns).reshape(rows, columns) % period - period // 2

    layer = np.maximum(sawtooth(70, 50, 7) @ sawtooth(50, 90, 11) + sawtooth(1, 90, 5), 0)
    return f"checksum of 70 x 90: {checksum(layer)}"


def time_loop():
    i = np.arange(4096)
    u = i * i % 1000
    for step in range(40):
        left, middle, right = (4, 8, 4) if step < 20 else (9, 6, 1)
        u = (left * np.roll(u, 1) + middle * u + right * np.roll(u, -1) >> 4) + (100 + step) * (i % 64 == 0)
    return f"checksum after 40 steps: {checksum(u)}"


FUSED = {reduction: ("subtract", "square"), matrix_product: ("add_bias", "rectify"), time_loop: ("diffuse", "heat")}


def command(*words, **keywords):
    environment = environment_with_kfuse() | keywords.pop("env", {})
    line = [sys.executable, "-m", "kfuse", "run", *words]
    return subprocess.run(line, env=environment, capture_output=True, text=True, timeout=600, **keywords)


def output_under_nvcc(nvcc, source, folder):
    subprocess.run([nvcc, "-arch=native", source, "-o", folder / "app"], check=True, timeout=600)
    return subprocess.run([folder / "app"], capture_output=True, text=True, check=True, timeout=600).stdout


@pytest.mark.parametrize("example", FUSED)
def test_an_example_prints_the_right_values_and_fuses(example, device):
    run = kfuse.run_cuda(EXAMPLES / f"{example.__name__}.cu", device=device)
    assert (run.status, run.output, run.errors) == (0, f"{example()}\nno error\n", "")
    groups = [set(kernel.member_names) for kernel in run.report.kernels if FUSED[example][0] in kernel.member_names]
    assert groups
    assert all(group >= set(FUSED[example]) for group in groups)
    assert list(run.report.early_submissions.values()) == [1]
    if example is reduction and device != "cpu":
        assert run.report.eliminated_bytes == 400_000


@pytest.mark.gpu
@pytest.mark.parametrize("example", FUSED)
def test_an_example_prints_the_same_when_nvcc_builds_it(example, tools, tmp_path):
    assert output_under_nvcc(tools[0], EXAMPLES / f"{example.__name__}.cu", tmp_path) == f"{example()}\nno error\n"


def test_the_everyday_calls(device):
    run = kfuse.run_cuda(CALLS, device=device)
    assert (run.status, run.output, run.errors) == (0, CALLS_OUTPUT, "")


def test_the_everyday_calls_without_fusion():
    run = kfuse.run_cuda(CALLS, device="sim", fuse=False, options=["--default-stream", "per-thread"])
    assert (run.status, run.output, run.errors) == (0, CALLS_OUTPUT, "")
    assert len(run.report.kernels) == run.report.launches


@pytest.mark.gpu
def test_the_everyday_calls_answer_as_cudas_own_do(tools, tmp_path):
    assert output_under_nvcc(tools[0], CALLS, tmp_path) == CALLS_OUTPUT


def test_variants_and_hints_do_what_the_plain_calls_do():
    source = r"""
    #include <cstdio>
    __device__ int table[4];
    __global__ void add(int* x) { x[threadIdx.x] += table[1]; }
    int main() {
        cudaStream_t stream;
        cudaEvent_t event;
        int *managed, *pinned;
        float milliseconds = -1;
        const cudaMemLocation here = {cudaMemLocationTypeDevice, 0};
        cudaSetDeviceFlags(cudaDeviceMapHost);
        cudaDeviceSetCacheConfig(cudaFuncCachePreferL1);
        cudaFuncSetCacheConfig(add, cudaFuncCachePreferShared);
        cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, -1);
        cudaEventCreate(&event);
        cudaMallocManaged(&managed, 16);
        cudaMallocHost(&pinned, 16);
        cudaMemAdvise(managed, 16, cudaMemAdviseSetPreferredLocation, here);
        cudaMemPrefetchAsync(managed, 16, here, 0, stream);
        pinned[0] = 5;
        cudaMemset2DAsync(managed, 8, 0, 8, 2, stream);
        cudaMemcpyToSymbolAsync(table, pinned, 4, 4, cudaMemcpyHostToDevice, stream);
        add<<<1, 4, 0, stream>>>(managed);
        cudaMemcpyFromSymbolAsync(pinned + 1, table, 4, 4, cudaMemcpyDeviceToHost, stream);
        cudaMemcpy2DAsync(pinned + 2, 4, managed, 8, 4, 2, cudaMemcpyDeviceToHost, stream);
        add<<<1, 4, 0, stream>>>(managed);
        cudaEventRecordWithFlags(event, stream, cudaEventRecordDefault);
        cudaEventQuery(event);
        cudaEventElapsedTime(&milliseconds, event, event);
        cudaStreamDestroy(stream);
        printf("%d %d %d %g", pinned[1], pinned[3], managed[3], milliseconds);
        return cudaGetLastError();
    }
    """
    run = kfuse.run_cuda(source, device="sim")
    assert (run.status, run.output, run.errors) == (0, "5 5 10 0", "")


def test_a_fault_is_sticky(device):
    source = """
    #include <cassert>
    #include <cstdio>
    #include <initializer_list>
    __global__ void check(int n) { assert(n > 0); }
    int main() {
        check<<<1, 1>>>(0);
        void* x;
        for (cudaError_t status : {cudaDeviceSynchronize(), cudaGetLastError(), cudaMalloc(&x, 4), cudaGetLastError()})
            puts(cudaGetErrorName(status));
    }
    """
    run = kfuse.run_cuda(source, device=device)
    assert (run.status, run.output) == (0, "cudaErrorAssert\n" * 4)
    assert "n > 0" in run.errors


def test_a_stray_access_is_told_in_the_authors_names():
    source = """
    extern "C" __global__ void first(int* index) { *index = 70; }
    template <int N> static __global__ void put(const int* index, float* target) { target[*index] = N; }
    int main() {
        int* i;
        float* x;
        cudaMalloc(&i, 4);
        cudaMalloc(&x, 256);
        first<<<1, 1>>>(i);
        put<2><<<1, 1>>>(i, x);
        return cudaDeviceSynchronize() == cudaErrorIllegalAddress ? 0 : 1;
    }
    """
    run = kfuse.run_cuda(source, device="sim")
    assert run.status == 0
    assert "target[70]" in run.errors


def test_a_gpus_fault_keeps_the_drivers_code():
    fault = kfuse.DeviceError("the GPU could not finish its work: misaligned address (CUDA_ERROR_MISALIGNED_ADDRESS)")
    assert status_of(fault) == 716


def test_exit_finishes_pending_work_after_the_programs_destructors():
    source = r"""
    #include <cstdio>
    #include <cstdlib>
    __global__ void say(const int* x) {
    #ifdef __CUDA_ARCH__
        printf("%d on %d\n", *x, __CUDA_ARCH__);
    #endif
    }
    struct Owner {
        int* x;
        Owner() { cudaMalloc(&x, 4); }
        ~Owner() { say<<<1, 1>>>(x); }
    } owner;
    int step(int n) { return n + 1; }  // libc has one too
    int main(int, char** argv) {
        int n = 0;
        scanf("%d", &n);
        n = step(n);
        cudaMemcpy(owner.x, &n, 4, cudaMemcpyHostToDevice);
        fprintf(stderr, "%s", argv[1]);
        exit(3);
    }
    """
    run = kfuse.run_cuda(source, ["a b"], device="sim:sm_80", input="41")
    assert (run.status, run.output, run.errors, run.report.launches) == (3, "42 on 800\n", "a b", 1)


def test_freed_memory_does_not_pile_up_behind_pending_launches():
    source = """
    __global__ void touch(char* x) { *x = 1; }
    int main() {
        for (int k = 0; k < 8; ++k) {
            char* x;
            cudaMalloc(&x, 100 << 20);
            touch<<<1, 1>>>(x);
            cudaFree(x);
        }
        return cudaGetLastError();
    }
    """
    run = kfuse.run_cuda(source, device="cpu")
    assert (run.status, run.report.early_submissions) == (0, {"freed memory piling up": 2})


def test_a_crash_does_not_end_the_caller():
    run = kfuse.run_cuda("#include <cstdlib>\nint main() { int unused; abort(); }", device="cpu")
    assert (run.status, run.report) == (-signal.SIGABRT, None)
    assert "unused" in run.log


def test_unsupported_calls_are_named_before_anything_runs(tmp_path):
    source = """
    #include <cstdio>
    __managed__ int flag;
    int main(int, char** argv) {
        fopen(argv[1], "w");
        cudaGraph_t graph;
        cudaGraphCreate(&graph, 0);
        cudaDeviceEnablePeerAccess(1, flag);
    }
    """
    with pytest.raises(kfuse.CompileError, match=r"__managed__ .*, cudaDeviceEnablePeerAccess, cudaGraphCreate$"):
        kfuse.run_cuda(source, [tmp_path / "ran"], device="cpu")
    assert not (tmp_path / "ran").exists()


def test_a_compile_error_has_the_users_file_and_line(tmp_path):
    (file := tmp_path / "app.cu").write_text("int main() {\n    return nothing;\n}\n")
    with pytest.raises(kfuse.CompileError, match="nothing") as caught:
        kfuse.run_cuda(file, device="cpu")
    assert (caught.value.file, caught.value.line) == (str(file), 2)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (["missing.cu"], {}, "cannot read missing.cu"),
        ([""], {}, "the program is empty"),
        (["int main() {}"], {"device": threading.Lock()}, "device must be a name"),
        ([42], {}, "source text or a path"),
        (["int main() {}", "abc"], {}, "args must be a list"),
        (["int main() {}"], {"options": ["-Xcompiler=$(true)"]}, "to a shell"),
        (["int main() {}"], {"options": ["-rdc=true"]}, "cannot take the option -rdc"),
        (["int main() {}"], {"device": "tpu"}, "no device 'tpu'"),
        (["__global__ void k() {}"], {}, "no main function"),
    ],
)
def test_bad_input_is_named(arguments, keywords, message):
    with pytest.raises(kfuse.Error, match=message):
        kfuse.run_cuda(*arguments, **{"device": "cpu"} | keywords)


def test_missing_tools_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(build, "find_nvcc", lambda: None)
    with pytest.raises(kfuse.CompileError, match=r"needs nvcc \(pip install 'kfuse\[run\]'\) and g\+\+"):
        build.find_tools()


def test_the_command_passes_everything_through_and_text_stays_text(tmp_path):
    odd = 'it\'s "a" $(touch ran), `b`'
    (folder := tmp_path / odd).mkdir()
    (headers := folder / "more").mkdir()
    (folder / "beside.h").write_text("#define FIRST 1\n")
    (headers / "far.h").write_text("#define SECOND 2\n")
    (folder / f"{odd}.cu").write_text(r"""
        #include <iostream>
        #include "beside.h"
        #include <far.h>
        __global__ void add(int* x, int n) { *x += n; }
        int main(int argc, char** argv) {
            std::ios::sync_with_stdio(false);
            int n, *x;
            std::cin >> n;
            cudaMalloc(&x, 4);
            cudaMemcpy(x, &n, 4, cudaMemcpyHostToDevice);
            add<<<1, 1>>>(x, FIRST);
            add<<<1, 1>>>(x, SECOND);
            cudaMemcpy(&n, x, 4, cudaMemcpyDeviceToHost);
            for (int k = 1; k < argc; ++k) std::cout << argv[k] << "|";
            std::cout << TEXT << "|" << __FILE__;
            return n;
        }
    """)
    file, text = f"{odd}/{odd}.cu", "$HOME, it's `x`"
    options = ["-I", f"{odd}/more", f'-DTEXT="{text}"', "--device", "cpu", "--no-fusion", "--report", "--html=r"]
    done = command(file, *options, "--", "--report", "--", "", input="4", cwd=tmp_path, env={"TMPDIR": str(headers)})
    assert (done.returncode, done.stdout) == (7, f"--report|--||{text}|{file}"), done.stderr
    assert done.stderr.startswith("2 launches -> 2 kernels (fusion is off)")
    assert "2 launches → 2 kernels" in (tmp_path / "r").read_text(encoding="utf-8")
    assert not list(tmp_path.rglob("ran"))
    assert [each.name for each in headers.iterdir()] == ["far.h"]


def test_the_command_ends_by_the_programs_signal(tmp_path):
    (tmp_path / "app.cu").write_text("#include <csignal>\nint main() { raise(SIGPIPE); }")
    done = command("app.cu", "--device", "cpu", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, "")


def test_nvccs_output_is_cached_until_a_header_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("KFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("KFUSE_CACHE_MB", "64")
    (source := tmp_path / "app.cu").write_text('#ifndef __CUDA_ARCH__\n#include "host.h"\n#endif\nint main() {}\n')

    def compile_with(header, name):
        (tmp_path / "host.h").write_text(header)
        (folder := tmp_path / name).mkdir()
        hits = kfuse.stats().disk_hits
        compiled = build.Build(source, "app.cu", [], 90, folder).compile()
        return kfuse.stats().disk_hits - hits, re.findall(rb"marker_\d", compiled.host_code)[0]

    assert compile_with("int marker_1 = 1;", "first") == (0, b"marker_1")
    assert compile_with("int marker_1 = 1;", "again") == (1, b"marker_1")
    assert compile_with("int marker_2 = 1;", "edited") == (0, b"marker_2")


def test_the_clock_stands_still_while_kfuse_plans(monkeypatch):
    seconds, clock, prepare = [0], Clock(), client.ask

    def prepare_slowly(*arguments):
        seconds[0] += 10
        with clock.stopped():
            seconds[0] += 100
        return prepare(*arguments)

    monkeypatch.setattr("kfuse.interop.cudart.clock.time", SimpleNamespace(perf_counter=lambda: seconds[0]))
    monkeypatch.setattr(client, "ask", prepare_slowly)
    monkeypatch.setattr(hooks, "AROUND_PLANNING", [clock.stopped])
    queue, kernel = kfuse.Queue("cpu"), kfuse.Program.from_cuda("__global__ void k(int* x) { ++*x; }")["k"]
    x = queue.zeros(1, np.int32)
    with queue.fusion():
        seconds[0] += 3
        for _ in range(2):
            queue.launch(kernel, 1, 1, x)
    assert (x.item(), seconds[0], clock.now()) == (2, 113, 3)


def test_source_text_runs_with_the_cache_on(tmp_path, monkeypatch):
    monkeypatch.setenv("KFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("KFUSE_CACHE_MB")
    assert [kfuse.run_cuda("int main() { return 7; }", device="cpu").status for _ in range(2)] == [7, 7]


def test_a_source_saved_as_utf_16_runs(tmp_path):
    (source := tmp_path / "app.cu").write_text("int main() { return 7; }  // é", encoding="utf-16")
    assert kfuse.run_cuda(source, device="cpu").status == 7
