"""Whole CUDA programs. Each run costs seconds, so a program makes many checks."""

import json
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import runtime

import kfuse
from harness import environment_with_kfuse
from kfuse.interop.cudart import build, linking, target
from kfuse.interop.cudart.inputs import Input
from kfuse.interop.cudart.target import Target
from kfuse.interop.emulator import error_texts

pytestmark = pytest.mark.slow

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


@pytest.mark.gpu
def test_a_program_may_lean_on_fresh_memory_and_read_just_outside_an_array(tools, tmp_path):
    (source := tmp_path / "careless.cu").write_text(r"""
    #include <cstdio>
    #include <cstdlib>
    #define I (int)(blockIdx.x * blockDim.x + threadIdx.x)
    __global__ void smooth(const int* u, int* v, int n) {
        int left = u[I - 1], right = u[I + 1];
        v[I] += u[I] + (I > 0) * left + (I < n - 1) * right;
    }
    __global__ void wrap(int* u, const int* v) { u[I] = (v[I] + I) % 1000; }
    int main() {
        const int n = 1024;
        int *unset = (int*)malloc(n * sizeof(int)), *before, *u, *v, sum = 0;
        for (int** each : {&before, &u, &v}) cudaMalloc(each, n * sizeof(int));
        cudaMemcpy(u, unset, n * sizeof(int), cudaMemcpyHostToDevice);
        for (int t = 0; t < 20; t++) smooth<<<n / 128, 128>>>(u, v, n), wrap<<<n / 128, 128>>>(u, v);
        cudaMemcpy(unset, u, n * sizeof(int), cudaMemcpyDeviceToHost);
        for (int i = 0; i < n; i++) sum += unset[i];
        printf("%d, %s\n", sum, cudaGetErrorString(cudaGetLastError()));
    }""")
    run = kfuse.run_cuda(source, device="cuda")
    assert (run.status, run.output, run.errors) == (0, output_under_nvcc(tools[0], source, tmp_path), "")
    assert run.output.endswith("no error\n")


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
        int count, warp;  // these need no context
        return cudaGetDeviceCount(&count) || cudaDeviceGetAttribute(&warp, cudaDevAttrWarpSize, 0) || warp != 32;
    }
    """
    run = kfuse.run_cuda(source, device=device)
    assert (run.status, run.output) == (0, "cudaErrorAssert\n" * 4)
    assert "n > 0" in run.errors


EVERY_ERROR = r"""
#include <cstdio>
#include <sys/wait.h>
#include <unistd.h>
int main() {
    cudaFree(0);
    if (fork()) return wait(0) < 0;  // the child has no emulated driver to ask
    for (int code = -1; code <= 10001; code++)
        printf("%s: %s\n", cudaGetErrorName(cudaError_t(code)), cudaGetErrorString(cudaError_t(code)));
}
"""


@pytest.mark.parametrize("devices", ["1", "0", "no number"])
def test_errors_have_the_texts_of_cudas_runtime(devices, monkeypatch):
    monkeypatch.setenv("KFUSE_SIM_DEVICES", devices)
    texts = [(runtime.cudaGetErrorName(code)[1], runtime.cudaGetErrorString(code)[1]) for code in range(-1, 10002)]
    expected = [b": ".join(pair).decode() for pair in texts]
    assert kfuse.run_cuda(EVERY_ERROR, device="sim").output.splitlines() == expected


def test_an_error_goes_by_its_name_where_the_runtime_cannot_be_asked(monkeypatch, tmp_path):
    monkeypatch.setenv("KFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(error_texts, "_SCRIPT", "raise ImportError")
    monkeypatch.setattr(error_texts, "descriptions", error_texts.descriptions.__wrapped__)
    assert error_texts.table().split(b"\0")[3:6] == [b"1", b"cudaErrorInvalidValue", b"cudaErrorInvalidValue"]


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


def test_a_frame_beyond_a_gpus_limit_fails_only_its_launch():
    source = """
    __global__ void vast(int* x, int k) { int a[1 << 20]; a[k] = 1; *x = a[*x]; }
    int main() {
        vast<<<1, 1>>>(nullptr, 0);
        const cudaError_t at_launch = cudaGetLastError(), at_wait = cudaDeviceSynchronize();
        return (at_launch ? at_launch : at_wait) != cudaErrorInvalidValue || cudaDeviceSynchronize();
    }
    """
    run = kfuse.run_cuda(source, device="cpu")
    assert run.status == 0
    assert "limit is 512 KiB" in run.errors


def test_a_fault_keeps_the_drivers_code():
    source = """
    #include <cstdio>
    __global__ void put(char* x) { *reinterpret_cast<int*>(x) = 1; }
    int main() {
        char* x;
        cudaMalloc(&x, 8);
        put<<<1, 1>>>(x + 1);
        printf("%d", cudaDeviceSynchronize());
    }
    """
    assert kfuse.run_cuda(source, device="sim").output == "716"


def test_each_device_has_its_own_variables_and_a_reset_leaves_it_usable(monkeypatch):
    source = r"""
    #include <cstdio>
    __device__ int total;
    __global__ void add(int* x, int n) { *x = total += n; }
    int main() {
        int *x[2], count, current, can, got[2];
        cudaGetDeviceCount(&count);
        cudaDeviceReset();
        for (int k = 0; k < count; ++k) {
            cudaSetDevice(k);
            cudaMalloc(&x[k], 8);
            add<<<1, 1>>>(x[k], 5 + k);
        }
        cudaGetDevice(&current);
        cudaDeviceCanAccessPeer(&can, 1, 0);
        cudaDeviceEnablePeerAccess(0, 0);
        cudaMemcpyPeer(x[1] + 1, 1, x[0], 0, 4);
        cudaMemcpy(got, x[1], 8, cudaMemcpyDeviceToHost);
        printf("%d %d %d %d %d", count, current, can, got[0], got[1]);
        if (cudaGetLastError() || cudaDeviceEnablePeerAccess(0, 0) != cudaErrorPeerAccessAlreadyEnabled) return 1;
        if (cudaSetDevice(0) || cudaDeviceReset() || cudaSetDevice(1)) return 2;
        if (cudaDeviceDisablePeerAccess(0) != cudaErrorPeerAccessNotEnabled) return 3;
        return cudaDeviceEnablePeerAccess(0, 0) || cudaDeviceDisablePeerAccess(0);
    }
    """
    monkeypatch.setenv("KFUSE_SIM_DEVICES", "2")
    run = kfuse.run_cuda(source, device="sim")
    assert (run.status, run.output, run.errors) == (0, "2 1 1 6 5", "")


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
        cudaFreeArray(nullptr);
        cudaDestroyTextureObject(flag);
    }
    """
    with pytest.raises(kfuse.CompileError, match=r"__managed__ .*, cudaDestroyTextureObject, cudaFreeArray$"):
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
        ([[]], {}, "the program is empty"),
        ([42], {}, "source text or a path"),
        ([[CALLS, 42]], {}, "a list of paths"),
        ([[CALLS, "missing.o"]], {}, "cannot read missing.o"),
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


def test_the_page_is_saved_though_nobody_reads_the_report(tmp_path):
    (tmp_path / "app.cu").write_text("int main() {}")
    words = [sys.executable, "-m", "kfuse", "run", "--device=cpu", "--report", "--html=r", "app.cu"]
    with subprocess.Popen(words, cwd=tmp_path, env=environment_with_kfuse(), stderr=subprocess.PIPE) as running:
        running.stderr.close()
    assert "0 launches" in (tmp_path / "r").read_text(encoding="utf-8")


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
        compiled = build.Build([], Target("cpu", 90), folder).compile(Input(source, "app.cu", "cu"))
        return kfuse.stats().disk_hits - hits, re.findall(rb"marker_\d", compiled.code)[0]

    assert compile_with("int marker_1 = 1;", "first") == (0, b"marker_1")
    assert compile_with("int marker_1 = 1;", "again") == (1, b"marker_1")
    assert compile_with("int marker_2 = 1;", "edited") == (0, b"marker_2")


def test_events_do_not_time_planning():
    source = r"""
    #include <chrono>
    #include <cstdio>
    __global__ void add(int* x) { ++*x; }
    int main() {
        int* x;
        float timed;
        cudaEvent_t start, stop;
        cudaMalloc(&x, 4);
        cudaMemset(x, 0, 4);
        cudaEventCreate(&start);
        cudaEventCreate(&stop);
        cudaEventRecord(start);
        const auto before = std::chrono::steady_clock::now();
        for (int k = 0; k < 2; ++k) add<<<1, 1>>>(x);
        cudaEventRecord(stop);
        cudaEventSynchronize(stop);
        cudaEventElapsedTime(&timed, start, stop);
        const std::chrono::duration<float, std::milli> passed = std::chrono::steady_clock::now() - before;
        printf("%f", timed / passed.count());
    }
    """
    assert 0 <= float(kfuse.run_cuda(source, device="cpu").output) < 0.5


def test_sources_objects_and_libraries_make_one_program(tools, tmp_path):
    launcher = "static __global__ void step(int* x) { *x = %s; }\nvoid %s(int* x) { step<<<1, 1>>>(x); }"
    texts = {
        "main.cpp": r"""
            #include <cstdio>
            #include <cuda_runtime.h>
            void first(int*), second(int*), third(int*);
            extern "C" int plain(), archived(), shared(), named();
            int main() {
                int *x, n = plain() + archived() + shared() + named();
                cudaMalloc(&x, 4);
                cudaMemcpy(x, &n, 4, cudaMemcpyHostToDevice);
                first(x), second(x), third(x);
                cudaMemcpy(&n, x, 4, cudaMemcpyDeviceToHost);
                printf("%d %s", n, __FILE__);
            }""",
        "first.cu": launcher % ("*x * 10", "first"),
        "second.cu": launcher % ("*x + 5", "second"),
        "third.cu": launcher % ("-*x", "third"),
        "plain.c": "int plain(void) { int class = 1000; return class; }",
        "archived.c": "int archived(void) { return 200; }",
        "shared.c": "int shared(void) { return 30; }",
        "named.c": "int named(void) { return 4; }",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    for line in (
        [tools[0], "-c", "third.cu", "archived.c"],
        ["ar", "rc", "libarchived.a", "archived.o"],
        *(
            ["gcc", "-shared", f"-Wl,-soname,lib{each}.so", f"{each}.c", f"-olib{each}.so"]
            for each in ("shared", "named")
        ),
    ):
        subprocess.run(line, cwd=tmp_path, check=True, timeout=600)
    files = ["libarchived.a", "main.cpp", "first.cu", "second.cu", "third.o", "plain.c", "libshared.so"]
    done = command(*files, "-L.", "-lnamed", "--nvcc=-std=c++20", "--device=sim", "--json=r", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "-12345 main.cpp", "")
    report = json.loads((tmp_path / "r").read_text())
    assert (report["launches"], len(report["kernels"])) == (3, 1)


def test_a_source_by_itself_is_cuda_whatever_it_is_called(tmp_path):
    (source := tmp_path / "app.cpp").write_text("__global__ void k() {}\nint main() { k<<<1, 1>>>(); }")
    assert kfuse.run_cuda([source], device="cpu").report.launches == 1


@pytest.mark.parametrize(("option", "kernels"), [("--skip-syncs", 1), ("--report", 2)])
def test_waits_are_skipped_on_request(option, kernels, tmp_path):
    (tmp_path / "app.cu").write_text("""
        __global__ void put(int* x, int n) { x[threadIdx.x] = n; }
        int main() {
            int* x;
            cudaMalloc(&x, 128);
            cudaDeviceSynchronize();
            for (int k = 0; k < 2; ++k) put<<<1, 32>>>(x, k), cudaDeviceSynchronize();
        }
    """)
    assert command("app.cu", option, "--device=sim", "--json=r", cwd=tmp_path).returncode == 0
    assert len(json.loads((tmp_path / "r").read_text())["kernels"]) == kernels


def test_a_gpu_gets_machine_code_beside_the_ptx_and_nvidias_runtime(tmp_path):
    source = Input(EXAMPLES / "reduction.cu", "reduction.cu", "cu")
    program, _ = build.Build(["-arch=sm_80", "-lcudart"], Target(None, 90), tmp_path).executable([source])
    assert b"-arch sm_90" in program.read_bytes()
    assert "libcudart" not in subprocess.run(["readelf", "-d", program], capture_output=True, text=True).stdout
    assert any("subtract" in name for name in kfuse.Program.from_file(program))


def test_a_library_from_a_wheel_is_found_under_its_version(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libcublas.so.13").touch()
    words = linking.libraries(["-lcublas", "-lz"], str(tmp_path / "bin" / "nvcc"), is_emulated=False)
    assert words[:2] == ["-l:libcublas.so.13", "-lz"]


def test_a_named_gpu_counts_those_that_are_visible(monkeypatch):
    monkeypatch.setattr(target.driver, "gpu_count", lambda: 2)
    monkeypatch.setattr(target, "_capability_of", lambda ordinal: 80 + ordinal)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert [target.find_target(name) for name in ("cuda", "cuda:1")] == [Target(None, 80), Target(None, 81, "1")]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert target.find_target("cuda:1").only_gpu == "5"


def test_the_program_does_not_outlive_the_command(tmp_path):
    source = '#include <cstdio>\n#include <unistd.h>\nint main() { puts("up"); fflush(stdout); sleep(300); }'
    (tmp_path / "app.cu").write_text(source)
    line = [sys.executable, "-m", "kfuse", "run", "app.cu", "--device=cpu"]
    environment = environment_with_kfuse() | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(line, cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"up\n"
        parent.kill()
        assert parent.communicate(timeout=60)[0] == b""


def test_only_a_normal_exit_leaves_a_report():
    source = "#include <unistd.h>\nint main(int count, char**) { if (count > 1) cudaFree(0), _exit(0); }"
    assert kfuse.run_cuda(source, device="cpu").report.launches == 0
    assert kfuse.run_cuda(source, ["abruptly"], device="cpu").report is None


def test_the_environment_can_turn_fusion_off(monkeypatch):
    monkeypatch.setenv("KFUSE_DISABLE", "1")
    report = kfuse.run_cuda(EXAMPLES / "reduction.cu", device="cpu").report
    assert len(report.kernels) == report.launches > 0
    assert "KFUSE_DISABLE" in str(report)


def test_source_text_runs_with_the_cache_on(tmp_path, monkeypatch):
    monkeypatch.setenv("KFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("KFUSE_CACHE_MB")
    assert [kfuse.run_cuda("int main() { return 7; }", device="cpu").status for _ in range(2)] == [7, 7]


def test_a_source_saved_as_utf_16_runs(tmp_path):
    (source := tmp_path / "app.cu").write_text("int main() { return 7; }  // é", encoding="utf-16")
    assert kfuse.run_cuda(source, device="cpu").status == 7


def test_a_kernel_that_the_device_cannot_run_is_a_compile_error():
    source = """
    __global__ void k(float* x, cudaTextureObject_t texture) { *x = tex1Dfetch<float>(texture, 0); }
    int main() { k<<<1, 1>>>(nullptr, 0); for (;;) cudaDeviceSynchronize(); }
    """
    with pytest.raises(kfuse.CompileError, match="tex"):
        kfuse.run_cuda(source, device="sim")
