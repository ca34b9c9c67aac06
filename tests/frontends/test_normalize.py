import struct

import numpy as np
import pytest

from frontends.bodies import (
    assembled,
    cuda_kernel,
    inputs_of,
    llvm_kernel,
    opcodes_of,
    ptx_kernel,
    roots_of,
    run,
    text_of,
)
from kfuse.errors import CompileError
from kfuse.frontends.normalize import division, normalize
from kfuse.frontends.program import Program
from kfuse.frontends.ptx import lift_kernel, parse_ptx

FIRST, SECOND = (0, 0), (1, 0)
TWO_WORDS = ".param .u64 a, .param .u64 b"
LOAD_WORDS = "ld.param.u64 %rd1, [a]; ld.param.u64 %rd2, [b]; mov.u32 %r1, %tid.x;"


def test_accesses_are_offsets_from_their_parameters():
    kernel = cuda_kernel("__global__ void k(const float* x, float* y, int unused, size_t n) { y[n] = x[threadIdx.x]; }")
    assert inputs_of(kernel) == {FIRST: "ptr", SECOND: "ptr", (3, 0): "i64"}
    assert roots_of(kernel) == [FIRST, SECOND]
    assert {"ptrtoint", "inttoptr", "addrspacecast"}.isdisjoint(opcodes_of(kernel))
    assert "ld.global" in assembled(kernel).ptx


def test_an_acquiring_load_stays_though_its_value_is_unused():
    kernel = ptx_kernel(
        TWO_WORDS,
        f"""{LOAD_WORDS}
        wait: ld.relaxed.gpu.u32 %r2, [%rd1]; setp.eq.u32 %p1, %r2, 0; @%p1 bra wait;
        ld.acquire.gpu.u32 %r3, [%rd1];
        ld.u32 %r4, [%rd2]; st.u32 [%rd2+4], %r4;""",
    )
    assert "ld.acquire.gpu" in assembled(kernel).ptx


def test_the_search_for_divisions_grows_with_the_length_of_a_chain(monkeypatch):
    learn, calls = division._Case.learn, []
    monkeypatch.setattr(division._Case, "learn", lambda *arguments: calls.append(1) or learn(*arguments))

    def work(steps):
        calls.clear()
        chain = "mad.lo.u32 %r1, %r1, 1664525, 1013904223;" * steps
        module = lift_kernel(
            parse_ptx(ptx_kernel(TWO_WORDS, f"{LOAD_WORDS} {chain} st.u32 [%rd1], %r1;").original_ptx), "k"
        )
        normalize(module, {}, {})
        return len(calls)

    assert 0 < work(100) < 2.5 * work(50)


def test_a_walked_pointer_keeps_its_root(queue):
    kernel = llvm_kernel(
        "ptr addrspace(1) %x, i64 %n",
        """entry:
        %end = getelementptr inbounds i32, ptr addrspace(1) %x, i64 %n
        br label %loop
        loop:
        %next = phi ptr addrspace(1) [ %end, %entry ], [ %p, %loop ]
        %p = getelementptr inbounds i32, ptr addrspace(1) %next, i64 -2
        %here = ptrtoint ptr addrspace(1) %next to i64
        %start = ptrtoint ptr addrspace(1) %x to i64
        %bytes = sub i64 %here, %start
        %value = trunc i64 %bytes to i32
        store i32 %value, ptr addrspace(1) %next
        %more = icmp uge ptr addrspace(1) %p, %x
        br i1 %more, label %loop, label %done
        done:""",
    )
    assert roots_of(kernel) == [FIRST]
    assert "ptrtoint" not in opcodes_of(kernel)
    assert run(queue, kernel, 1, np.zeros(6, np.int32), 5)[0].tolist() == [0, 4, 0, 12, 0, 20]


def test_a_shared_address_held_in_32_bits_keeps_its_root(queue):
    kernel = ptx_kernel(
        ".param .u64 a",
        """.shared .align 16 .b8 tile[16]; ld.param.u64 %rd1, [a]; mov.u32 %r1, %tid.x;
        mov.u32 %r2, tile; shl.b32 %r3, %r1, 2; add.s32 %r4, %r3, %r2; st.shared.u32 [%r4], %r1; bar.sync 0;
        sub.s32 %r5, %r2, %r3; ld.shared.u32 %r6, [%r5+12];
        cvt.u64.u32 %rd2, %r3; add.s64 %rd3, %rd1, %rd2; st.global.u32 [%rd3], %r6;""",
    )
    (tile,) = kernel.body.module.variables
    assert roots_of(kernel) == [tile, tile, FIRST]
    assert run(queue, kernel, 4, np.zeros(4, np.int32))[0].tolist() == [3, 2, 1, 0]


def test_dynamic_shared_arrays_are_one_root():
    kernel = llvm_kernel(
        "ptr %x, i64 %i",
        """store i32 1, ptr addrspace(3) @words
        %real = getelementptr double, ptr addrspace(3) @reals, i64 %i
        store double 2.0, ptr addrspace(3) %real
        %word = load i32, ptr addrspace(3) @words
        store i32 %word, ptr %x""",
        "@words = external addrspace(3) global [0 x i32]\n@reals = external addrspace(3) global [0 x double]",
    )
    (shared,) = kernel.body.module.variables
    assert roots_of(kernel) == [shared, shared, shared, FIRST]


def test_a_choice_of_roots_is_a_choice_of_pointers(queue):
    kernel = cuda_kernel("""__global__ void k(volatile int* a, volatile int* b, int n) {
        for (int i = 0; i < n; i++) { b[threadIdx.x] = a[threadIdx.x] + 1; auto t = a; a = b; b = t; }
    }""")
    assert roots_of(kernel) == ["phi", "phi"]
    assert "inttoptr" not in opcodes_of(kernel)
    a, b = run(queue, kernel, 2, np.int32([10, 20]), np.int32([0, 0]), 3)
    assert (a.tolist(), b.tolist()) == ([12, 22], [13, 23])


@pytest.mark.parametrize(
    "address",
    [
        "add.s64 %rd3, %rd1, %rd2;",
        "cvta.to.global.u64 %rd4, %rd1; and.b64 %rd3, %rd4, -16;",
        "cvta.to.global.u64 %rd4, %rd1; cvta.to.global.u64 %rd5, %rd2; "
        "sub.s64 %rd6, %rd5, %rd4; shr.s64 %rd6, %rd6, 1; add.s64 %rd3, %rd4, %rd6;",
        "cvta.to.global.u64 %rd4, %rd1; and.b64 %rd5, %rd4, 12; sub.s64 %rd3, %rd4, %rd5;",
        "ld.global.u64 %rd4, [%rd1]; add.s64 %rd3, %rd4, %rd2;",
    ],
    ids=["either could be the base", "masked", "two addresses", "offset from the address", "loaded"],
)
def test_an_uncertain_root_is_not_guessed(address):
    kernel = ptx_kernel(TWO_WORDS, f"{LOAD_WORDS} {address} st.global.u32 [%rd3], %r1;")
    assert roots_of(kernel)[-1] == "inttoptr"


def test_a_word_is_a_pointer_only_if_nothing_else_can_be():
    scaled = "shl.b64 %rd3, %rd2, 2; add.s64 %rd4, %rd3, %rd1; st.global.u32 [%rd4], %r1;"
    assert inputs_of(ptx_kernel(TWO_WORDS, LOAD_WORDS + scaled)) == {FIRST: "ptr", SECOND: "i64"}
    summed = "add.s64 %rd4, %rd2, %rd1; st.global.u32 [%rd4], %r1;"
    assert inputs_of(ptx_kernel(TWO_WORDS, LOAD_WORDS + summed)) == {FIRST: "i64", SECOND: "i64"}


def test_declared_types_tell_the_base_from_the_distance():
    kernel = cuda_kernel("__global__ void k(size_t n, char* x) { *(volatile char*)(n + (size_t)x) = 1; }")
    assert roots_of(kernel) == [SECOND]


def test_an_address_that_escapes_stays_visible():
    kernel = cuda_kernel("__global__ void k(int* x, size_t* out) { *out = (size_t)(x + 1) >> 2; }")
    assert "ptrtoint" in opcodes_of(kernel)


def test_a_struct_becomes_the_fields_that_are_read():
    kernel = cuda_kernel("""struct View { char unused; float* data; short step; double scale; };
        __global__ void k(View v) { v.data[threadIdx.x * v.step] = v.scale; }""")
    assert inputs_of(kernel) == {(0, 8): "ptr", (0, 16): "i16", (0, 24): "double"}
    assert roots_of(kernel) == [(0, 8)]


def test_a_struct_that_is_indexed_is_rebuilt(queue):
    kernel = llvm_kernel(
        "ptr byval({ i8, [5 x i16] }) align 2 %s, ptr %out",
        """%i = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
        %from = getelementptr { i8, [5 x i16] }, ptr %s, i32 0, i32 1, i32 %i
        %value = load i16, ptr %from
        %to = getelementptr i16, ptr %out, i32 %i
        store i16 %value, ptr %to""",
        "declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()",
    )
    record = np.array((0, [5, 6, 7, 8, 9]), np.dtype([("tag", "i1"), ("items", "i2", 5)], align=True))[()]
    assert run(queue, kernel, 5, record, np.zeros(5, np.int16))[0].tolist() == [5, 6, 7, 8, 9]


def test_a_local_array_with_fixed_indices_becomes_registers():
    kernel = ptx_kernel(
        TWO_WORDS,
        f""".local .align 8 .b8 depot[16]; {LOAD_WORDS} mov.u64 %rd3, depot; cvta.local.u64 %rd4, %rd3;
        add.u64 %rd5, %rd4, 8; st.u64 [%rd5], %rd1; or.b64 %rd6, %rd3, 4; st.local.u32 [%rd6], %r1;
        ld.local.u64 %rd7, [%rd3+8]; ld.u32 %r2, [%rd4+4]; st.u32 [%rd7], %r2;""",
    )
    assert roots_of(kernel) == [FIRST]


def test_variables_are_inputs_that_kernels_share(queue):
    program = Program.from_cuda("""
        __constant__ float table[2] = {1.5f, -2.0f};
        __device__ int counts[2] = {0, 7};
        __device__ int* cursor = &counts[1];
        __global__ void bump() { *cursor += 1; }
        __global__ void show(float* out) { out[threadIdx.x] = table[threadIdx.x] * counts[1]; }""")
    variables = {it.name: it for it in program["show"].body.inputs if hasattr(it, "name")}
    assert variables["table"].initial == struct.pack("<2f", 1.5, -2.0)
    assert program["bump"].body.inputs[0].pointers == [(0, variables["counts"], 4)]
    assert not program["show"].body.module.variables
    assert "addrspace(4)" not in text_of(program["show"])
    queue.launch(program["bump"], 1, 1)
    assert run(queue, program["show"], 2, np.zeros(2, np.float32))[0].tolist() == [12, -16]


def test_initial_values_keep_their_bytes():
    kernel = llvm_kernel(
        "ptr %out",
        "store ptr @v, ptr %out",
        """@v = addrspace(0) global { i8, half, float, [2 x i8], double, ptr }
        { i8 -1, half 0xH3C00, float 0x7FF4000000000000, [2 x i8] c"a\\00", double 2.5,
          ptr getelementptr ({ i8, i32 }, ptr @v, i64 1, i32 1) }""",
    )
    variable = kernel.body.inputs[-1]
    assert variable.initial == struct.pack("<bxHI2s6xdQ", -1, 0x3C00, 0x7FA00000, b"a", 2.5, 0)
    assert variable.pointers == [(24, variable, 12)]


def test_a_recursive_function_sees_variables(queue):
    kernel = cuda_kernel("""__device__ int leaf = 2;
        __device__ __noinline__ int fib(int n) { return n < 2 ? leaf : fib(n - 1) + fib(n - 2); }
        __global__ void k(int* x) { x[threadIdx.x] = fib(threadIdx.x); }""")
    assert run(queue, kernel, 6, np.zeros(6, np.int32))[0].tolist() == [2, 2, 4, 6, 10, 16]


def test_the_compilers_own_constants_stay_in_the_module():
    kernel = cuda_kernel('__global__ void k(float* x) { printf("%f\\n", sinf(*x)); }')
    assert list(inputs_of(kernel)) == [FIRST]
    variables = kernel.body.module.variables.values()
    assert {(it.constant, it.linkage) for it in variables} == {(True, "internal")}


def test_a_variable_that_holds_a_function_is_refused():
    kernel = cuda_kernel("""__device__ int one() { return 1; }
        __device__ int (*chosen)() = one;
        __global__ void k(int* x) { *x = chosen(); }""")
    with pytest.raises(CompileError, match="chosen holds the address of the function"):
        _ = kernel.body


def test_small_copies_become_aligned_accesses(queue):
    kernel = llvm_kernel(
        "ptr %x",
        """%from = getelementptr i8, ptr %x, i64 4
        call void @llvm.memmove.p0.p0.i64(ptr align 4 %from, ptr align 16 %x, i64 7, i1 false)
        call void @llvm.memset.p0.i64(ptr align 2 %x, i8 99, i64 3, i1 false)""",
    )
    assert "call" not in opcodes_of(kernel)
    assert run(queue, kernel, 1, np.arange(12, dtype=np.uint8))[0].tolist() == [99, 99, 99, 3, 0, 1, 2, 3, 4, 5, 6, 11]


def test_switches_are_lowered():
    kernel = llvm_kernel(
        "ptr %x, i32 %n",
        """switch i32 %n, label %done [ i32 1, label %a  i32 5, label %b  i32 9, label %c ]
        a: store i8 1, ptr %x  br label %done
        b: store i16 2, ptr %x  br label %done
        c: store i32 3, ptr %x  br label %done
        done:""",
    )
    assert "switch" not in opcodes_of(kernel)
    assert roots_of(kernel) == [FIRST] * 3


@pytest.mark.parametrize("name", ["a.b c", "1st", "é"])
def test_the_entry_gets_a_name_that_ptx_allows(name):
    kernel = Program.from_llvm(f'define ptx_kernel void @"{name}"(ptr %x) {{ store i8 1, ptr %x\nret void }}')[name]
    assert assembled(kernel).registers


def test_each_pass_can_be_dumped(monkeypatch, tmp_path):
    monkeypatch.setenv("KFUSE_DUMP", str(tmp_path / "passes"))
    text = text_of(llvm_kernel("ptr %x", "store i8 1, ptr %x"))
    assert max((tmp_path / "passes").iterdir()).read_text() == text
