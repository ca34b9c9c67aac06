import codecs
import subprocess
import sys
from pathlib import Path

import pytest

from frontends.bodies import PTX_HEADER, cuda_kernel, ptx_kernel
from kfuse.errors import CompileError, UnknownKernelError
from kfuse.frontends.cuda import nvrtc
from kfuse.frontends.kernel import Kind
from kfuse.frontends.program import Program

FILL = 'extern "C" __global__ void k(int* x) { *x = 1; }\n'
STRIDED = """extern "C" __global__ void k(float* x, int n) {
    int stride = blockDim.x * gridDim.x;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += stride) x[i] += 1;
}"""


@pytest.fixture(scope="module")
def named():
    source = """
    namespace ns { template <class T, unsigned N = 4> __global__ void scale(T* x, T a) { *x *= a + N; } }
    namespace { __global__ void hidden(int* x) { *x = 1; } }
    __global__ void twice(int* x) { *x *= 2; }
    __global__ void twice(float* x) { *x *= 2; }
    __global__ void nothing() {}
    """
    return Program.from_cuda(source, instantiate=["ns::scale<float>", "ns::scale<unsigned, 2>", "hidden"])


def test_kernels_are_listed_by_their_names_in_the_source(named):
    expected = {"ns::scale<float, 4u>", "ns::scale<unsigned int, 2u>", "twice(int*)", "twice(float*)"}
    assert set(named.kernels) == expected | {"hidden", "nothing"}


def test_a_kernel_of_a_lambda_is_named_without_parameters_unless_they_tell_it_apart():
    names = {
        "_Z4eachIZ4stepRK4GridPFviEEUliE0_EvT_": "each<step::lambda#2>",
        "_Z4eachIZNK6Solver3runEiEUliiE_EvT_": "each<Solver::run::lambda#1>",
        "_Z4eachIZ4fillPfEUliE_EvT_": "each<fill(float*)::{lambda(int)#1}>",
        "_Z4eachIZ4fillPiEUliE_EvT_": "each<fill(int*)::{lambda(int)#1}>",
    }
    program = Program.from_ptx(PTX_HEADER + "".join(f".entry {each}(.param .b8 f[1]) {{ ret; }}\n" for each in names))
    assert {each.symbol: each.name for each in program.kernels.values()} == names
    assert program["each<Solver::run(int) const::{lambda(int, int)#1}>"] is program["each<Solver::run::lambda#1>"]


def test_a_kernel_shows_only_what_is_public(named):
    kernel = named["ns::scale<float>"]
    assert repr(kernel) == "<kfuse.Kernel ns::scale<float, 4u>(x, a)>"
    assert dir(kernel) == ["name", "parameters", "symbol"]
    assert [(each.name, each.spelling, each.size) for each in kernel.parameters] == [
        ("x", "float*", 8),
        ("a", "float", 4),
    ]


def test_only_a_parameter_without_a_name_keeps_the_compilers():
    parameters = "const float* __restrict__ x, int, unsigned int, const size_t, float* const, long long n, float a[3]"
    kernel = cuda_kernel(f'extern "C" __global__ void k({parameters}) {{}}')
    assert [each.name for each in kernel.parameters] == ["x", *(f"k_param_{k}" for k in range(1, 5)), "n", "a"]


def test_source_given_to_the_constructor_is_sent_to_from_cuda():
    with pytest.raises(CompileError, match=r"with Program\.from_cuda"):
        Program(FILL)


@pytest.mark.parametrize("name", ["ns::scale<float>", " ns :: scale< float,4 >", "::ns::scale<float, 4u>"])
def test_every_spelling_gives_the_same_kernel(named, name):
    assert named[name] is named[named["ns::scale<float>"].symbol]
    assert name in named


def test_an_overload_needs_its_parameter_types(named):
    with pytest.raises(UnknownKernelError, match=r"overloaded.*twice\(float\*\)"):
        named["twice"]
    assert named["twice(int *)"].symbol == "_Z5twicePi"


def test_an_unknown_name_lists_the_kernels(named):
    with pytest.raises(UnknownKernelError, match=r"no kernel 'thrice'.*nothing"):
        named["thrice"]
    with pytest.raises(UnknownKernelError, match="instantiate"):
        named["ns::scale<double>"]
    with pytest.raises(UnknownKernelError, match="must be a str"):
        named[0]


@pytest.mark.parametrize("head", ["__global__ void k", 'extern "C" __global__ void k', "KERNEL k"])
def test_parameters_have_their_declared_kinds(head):
    kernel = cuda_kernel(f"""
#include <cuda_fp16.h>
#define KERNEL extern "C" __global__ void
#define T 1
enum class Wide : long long {{ A }};
template <class A, class B> struct Pair {{ A a; B b; }};
{head}(const float* __restrict__ x, size_t n, short s, bool on, __half h, double d, Wide w, Pair<int*, char> p,
       float (*rows)[4]) {{}}""")
    assert [(it.kind, it.size) for it in kernel.parameters] == [
        *((Kind.POINTER, 8), (Kind.UNSIGNED, 8), (Kind.SIGNED, 2), (Kind.BOOL, 1), (Kind.FLOAT, 2), (Kind.FLOAT, 8)),
        *((Kind.INTEGER, 8), (Kind.STRUCT, 16), (Kind.POINTER, 8)),
    ]


def test_parameters_are_named_and_spelled_as_in_the_source():
    assert [(it.name, it.spelling) for it in cuda_kernel(STRIDED).parameters] == [("x", "float*"), ("n", "int")]


def test_a_kernel_that_cannot_be_probed_still_compiles():
    program = Program.from_cuda(f'#if 0\n{FILL}#endif\nnamespace ns {{ extern "C" __global__ void j(long n) {{}} }}')
    assert [it.kind for it in program["j"].parameters] == [Kind.WORD]


def test_ptx_parameters_admit_all_that_the_code_allows():
    kernel = ptx_kernel(
        ".param .u64 out, .param .b32 a, .param .b32 n, .param .f64 d, .param .align 4 .b8 s[12]",
        """ld.param.u64 %rd1, [out]; ld.param.b32 %r1, [a]; ld.param.b32 %r2, [n];
        add.f32 %r3, %r1, %r1; add.s32 %r4, %r2, %r3; st.global.b32 [%rd1], %r4;""",
    )
    pointer, *rest = (it.kind for it in kernel.parameters)
    assert pointer in (Kind.WORD, Kind.POINTER)
    assert rest == [Kind.FLOAT, Kind.INTEGER, Kind.FLOAT, Kind.STRUCT]


def test_a_compile_error_names_the_users_file_and_line(tmp_path):
    path = tmp_path / "bad (1).cu"
    path.write_text('extern "C" __global__ void k(int* x) {\n  for (;;) *x = missing;\n}')
    with pytest.raises(CompileError, match="missing") as caught:
        Program.from_file(path)
    assert (caught.value.file, caught.value.line) == (str(path), 2)
    assert "kfuse_type_of" not in caught.value.log


def test_an_error_in_a_header_names_the_header():
    with pytest.raises(CompileError) as caught:
        Program.from_cuda('#include "mine.h"', headers={"mine.h": "\n\nint x = ;"})
    assert (caught.value.file, caught.value.line) == ("mine.h", 3)


def test_warnings_go_to_the_log():
    assert "unused" in Program.from_cuda("__global__ void k() { int unused; }").log


@pytest.mark.parametrize("options", [["-arch=compute_80"], ["--gpu-architecture", "compute_80"], ["-arch=sm_80"]])
def test_the_users_architecture_wins(options):
    program = Program.from_cuda(STRIDED, options=options)
    assert ".target sm_80" in program["k"].original_ptx
    assert not program.log


def test_a_loop_of_unknown_length_stays_rolled():
    assert cuda_kernel(STRIDED).original_ptx.count("st.global") == 1


@pytest.mark.parametrize(
    "setting", [("_TO_OPTIMIZER", "-Xnvvm=-Xopt-gone"), ("_UNROLL", "-Xnvvm=-unroll-runtime-gone")]
)
def test_an_nvrtc_without_the_unrolling_setting_still_compiles(monkeypatch, setting):
    monkeypatch.setattr(nvrtc, *setting)
    program = Program.from_cuda(STRIDED)
    assert "st.global" in program["k"].original_ptx
    assert not program.log


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(codecs.BOM_UTF8, "utf-8"), (b"", "utf-16"), (codecs.BOM_UTF16_BE, "utf-16-be"), (b"", "latin-1")],
)
def test_files_are_decoded_whatever_saved_them(tmp_path, mark, encoding):
    (tmp_path / "beside.h").write_text("#define ONE 1\n")
    source = f'#include "beside.h"\n// café\n#define TWO \\\n 2\n{FILL}'.replace("\n", "\r\n")
    (tmp_path / "fill.CU").write_bytes(mark + source.encode(encoding))
    assert list(Program.from_file(tmp_path / "fill.CU").kernels) == ["k"]


def test_ptx_and_ir_files_are_told_by_their_extension(tmp_path):
    (tmp_path / "a.PTX").write_text(PTX_HEADER + ".entry from_ptx() { ret; }")
    (tmp_path / "a.ll").write_text("define ptx_kernel void @from_ir() { ret void }")
    assert list(Program.from_file(tmp_path / "a.PTX")) == ["from_ptx"]
    assert list(Program.from_file(str(tmp_path / "a.ll"))) == ["from_ir"]
    with pytest.raises(CompileError, match="only for CUDA"):
        Program.from_file(tmp_path / "a.ll", options=["-DX"])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("absent.cu", None, "No such file"),
        ("empty.cu", b" \n", "is empty"),
        ("empty.bc", b"", "is empty"),
        ("a.cubin", b"\x7fELF", "is damaged"),
        ("disguised.ptx", b"\x7fELF\x02\x01", "cubin"),
        ("cut.bc", b"BC\xc0\xde\x35\x14", "not valid"),
        ("binary.cu", b"a\0b", "not text"),
        ("a.txt", b"x", "must end in"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(CompileError, match=cause) as caught:
        Program.from_file(tmp_path / name)
    assert name in str(caught.value)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Program.from_cuda(None), "str or bytes"),
        (lambda: Program.from_cuda(Path("a.cu")), "from_file"),
        (lambda: Program.from_cuda("kernels/a.cu"), "from_file"),
        (lambda: Program.from_file(FILL), "from_cuda"),
        (lambda: Program.from_file(3), "path must be"),
        (lambda: Program.from_llvm(3), "str or bytes"),
        (lambda: Program.from_cuda(FILL, options="-DX"), "list of str"),
        (lambda: Program.from_cuda(FILL, options=["--no-such"]), "--no-such"),
        (lambda: Program.from_cuda(FILL, options=["-dlto", "-rdc=true"]), "no PTX"),
        (lambda: Program.from_cuda(FILL, instantiate=["gone<int>"]), "gone"),
        (lambda: Program.from_cuda(FILL, headers=["a.h"]), "map names"),
        (lambda: Program.from_cuda(FILL, headers={"a.h": 1}), "header a.h"),
    ],
)
def test_a_wrong_argument_is_a_kfuse_error(call, cause):
    with pytest.raises(CompileError, match=cause):
        call()


def test_importing_loads_no_cuda_library():
    script = "import kfuse.frontends.program; print(open('/proc/self/maps').read())"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "libnvrtc" not in loaded
    assert "libcuda.so" not in loaded
