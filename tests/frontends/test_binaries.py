"""Kernels from what nvcc has built."""

import contextlib
import pickle
import random
import subprocess

import numpy as np
import pytest

import kfuse
from kfuse.cli import main
from kfuse.frontends import program as programs
from kfuse.frontends.binaries import contraction, guesses, ptxas
from kfuse.frontends.binaries.binary import Binary
from kfuse.frontends.binaries.fmas import Unproved
from kfuse.interop.cudart import build

SOURCES = {
    "one.cu": """
        static __device__ float bias = 2;
        __device__ float only_here = 5;
        __global__ void shift(float* a) { a[threadIdx.x] += bias++ + only_here; }
        extern "C" __global__ void cross(const float* a, float* b) { b[0] = a[0] * a[1] - a[2] * a[3]; }
        extern "C" __global__ void signs(const double* a, double* b) {
            b[0] = a[0] - 4 * a[1], b[1] = -(a[2] * a[3]) - a[4];
        }""",
    "two.cu": "static __device__ float bias = 3;\n__global__ void scale(float* a) { a[threadIdx.x] *= bias++; }",
}


@pytest.fixture(scope="module")
def nvcc(tmp_path_factory):
    try:
        tool = build.find_tools()[0]
    except kfuse.CompileError as error:
        pytest.skip(str(error))
    folder = tmp_path_factory.mktemp("binaries")
    for name, text in SOURCES.items():
        (folder / name).write_text(text)

    def run(output, words):
        if not (folder / output).exists():
            subprocess.run([tool, "-Xcompiler=-fPIC", *words.split(), "-o", output], cwd=folder, check=True)
        return folder / output

    return run


@pytest.fixture
def fatbin(nvcc):
    return nvcc("one.fatbin", "-arch=sm_90 -fatbin one.cu")


@pytest.fixture
def library(nvcc):
    return nvcc("libboth.so.1", "-arch=sm_80 -shared -cudart=none one.cu two.cu")


def after(queue, *kernels):
    a = queue.array(np.ones(4, np.float32))
    with queue.fusion() as region:
        for kernel in kernels:
            queue.launch(kernel, 1, 1, a)
    return a.numpy()[0], len(region.report.kernels)


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("one.fatbin", "-arch=sm_90 -fatbin"),
        ("lz4.fatbin", "-arch=sm_90 -fatbin --compress-mode=speed -Xfatbin=-compress-all"),
        ("plain.fatbin", "-arch=compute_80 -fatbin --no-compress"),
        ("lines.cubin", "-arch=sm_90 -cubin -lineinfo"),
        ("one.o", "-arch=sm_90 -dc"),
    ],
)
def test_each_kind_of_binary_gives_its_kernels(nvcc, queue, output, words):
    program = kfuse.Program.from_file(nvcc(output, f"{words} one.cu"))
    assert (sorted(program), program.log) == (["cross", "shift", "signs"], "")
    assert after(queue, program["shift"])[0] == 8


def test_the_files_of_a_library_fuse_and_keep_their_own_variables(queue, library):
    program = kfuse.Program.from_file(library)
    assert after(queue, program["shift"], program["scale"]) == (24, 1)
    assert program._variable("only_here").initial == np.float32(5).tobytes()
    for name, count in (("bias", "2"), ("absent", "none")):
        with pytest.raises(kfuse.LaunchError, match=f"{count} of the program's files have a variable '{name}'"):
            program._variable(name)


def test_only_a_program_of_several_files_needs_the_second_format(library, fatbin):
    several, one = (kfuse.Program.from_file(each).__reduce__()[1][0] for each in (library, fatbin))
    assert (several["version"], one["version"]) == (2, 1)
    elsewhere = pickle.loads(pickle.dumps(several)) | {"identity": "another process's"}
    assert sorted(kfuse._load_program(elsewhere)) == ["cross", "scale", "shift", "signs"]


def test_machine_code_alone_names_the_option_that_adds_ptx(nvcc):
    bare = nvcc("bare.o", "-gencode=arch=compute_90,code=sm_90 -c two.cu")
    with pytest.raises(kfuse.CompileError, match=r"bare\.o has only machine code.*code=compute_XX"):
        kfuse.Program.from_file(bare)
    program = kfuse.Program.from_file(nvcc("mixed.so", "-arch=sm_90 -shared -cudart=none one.cu bare.o"))
    assert "scale" not in program
    assert "only machine code for scale(float*): build with" in program.log


def test_ir_for_the_linker_alone_names_it_too(nvcc):
    with pytest.raises(kfuse.CompileError, match=r"only IR for the linker.*without -dlto"):
        kfuse.Program.from_file(nvcc("lto.fatbin", "-gencode=arch=compute_90,code=lto_90 -rdc=true -fatbin two.cu"))


def test_linked_relocatable_code_does_not_lack_its_ptx(nvcc):
    program = kfuse.Program.from_file(nvcc("rdc.so", "-arch=sm_90 -rdc=true -shared -cudart=none two.cu"))
    assert (list(program), program.log) == (["scale"], "")


@pytest.mark.parametrize(("start", "cause"), [(b"!<arch>\n", "static library.*ar x"), (b"MZ\x90\0", "Windows")])
def test_other_binaries_are_told_for_what_they_are(tmp_path, start, cause):
    (tmp_path / "a").write_bytes(start)
    with pytest.raises(kfuse.CompileError, match=cause):
        kfuse.Program.from_file(tmp_path / "a")


def test_a_binary_without_kernels():
    with pytest.raises(kfuse.CompileError, match="has no CUDA kernels"):
        kfuse.Program.from_file("/bin/sh")


@pytest.mark.parametrize("name", ["fatbin", "library"])
def test_damage_gives_kernels_or_an_error(request, name):
    whole, rng = request.getfixturevalue(name).read_bytes(), random.Random(0)
    start = whole.index(b"\x50\xed\x55\xba")
    with pytest.raises(kfuse.CompileError, match="is damaged"):
        Binary(whole[: len(whole) // 2], name)
    for _ in range(300):
        data = bytearray(whole)
        for _ in range(3):
            near = rng.choice((0, start, whole.index(b"\x28\xb5\x2f\xfd", start) - 80, len(whole) - 200))
            data[near + rng.randrange(4, 200)] = rng.choice((0, 1, 255, rng.randrange(256)))
        with contextlib.suppress(kfuse.CompileError):
            assert Binary(bytes(data), name).ptx


def test_a_small_file_cannot_unpack_to_any_size(fatbin):
    data = bytearray(fatbin.read_bytes())
    entry = data.index(b"\1\0\1\1", 16)
    data[entry + 56 : entry + 64] = (200 << 20).to_bytes(8, "little")
    with pytest.raises(kfuse.CompileError, match="more than 2 GiB"):
        Binary((bytes(data) + bytes(1 << 20)) * 11, "many")


def fmas_of(path, symbol):
    return programs.binary_at(path).fmas_of(symbol)["sm_90"]


def test_the_proved_ptx_rounds_one_product_of_two(queue, fatbin):
    """Both products are 1 + 2^-11 + 2^-24, which is no float. What is left shows which one was rounded."""
    a, b = queue.array(np.full(4, 1 + 2.0**-12, np.float32)), queue.array(np.zeros(1, np.float32))
    results = []
    for program in (kfuse.Program.from_file(fatbin), kfuse.Program.from_ptx(fmas_of(fatbin, "cross"))):
        queue.launch(program["cross"], 1, 1, a, b)
        results.append(b.numpy()[0])
    assert results == [0, 2.0**-24]


def test_signs_go_into_an_fma(fatbin):
    assert fmas_of(fatbin, "signs").count("fma.rn.f64") == 2


@pytest.mark.parametrize("side", [None, 1], ids=["neither product", "the other product"])
def test_a_wrong_choice_is_refused(fatbin, monkeypatch, side):
    def wrong(self):
        yield {start: each for start, each in self._products if each == side}

    monkeypatch.setattr(guesses.Contractions, "_choices", wrong)
    assert fmas_of(fatbin, "cross") == Unproved("no choice that was tried gives that code")


@pytest.mark.parametrize(
    ("code", "is_closed"),
    [
        ("div.full.f32 %p, %a, %b; mul.f32 %r, %p, %a;", True),
        ("div.full.f32 %p, %a, %b; add.f32 %r, %p, 0f3F800000;", False),
        ("div.full.f32 %p, %a, %b; mul.f32 %q, %p, %a; mov.f32 %r, %p;", False),
        ("mov.f32 %c, 0f40000000; div.full.f32 %p, %a, %b; mul.f32 %r, %p, %c;", True),
        ("mov.b32 %a, 0; ld.global.b32 {%a}, [%x]; div.full.f32 %p, 1.0, %a; mul.f32 %r, %p, %a;", True),
        ("mov.f32 %c, 0fBF800000; div.full.f32 %p, %a, %b; mul.rn.f32 %r, %p, %c;", False),
        ("mov.f32 %c, 0f3F000000; add.f32 %d, %c, %c; div.full.f32 %p, %a, %b; mul.f32 %r, %d, %p;", False),
        ("ex2.approx.f32 %p, %a; add.f32 %r, %p, 0f3F800000;", True),
        ("ex2.approx.f32 %p, %a; add.f32 %r, %p, 0f00800000;", False),
        ("ex2.approx.f32 %p, %a; add.f32 %r, %p, 0f80000001;", False),
        ("ex2.approx.f32 %p, %a; add.f32 %r, %p, %b;", False),
        ("ex2.approx.ftz.f32 %p, %a; add.f32 %r, %p, %b;", True),
    ],
)
def test_a_multiply_inside_an_instruction_counts_if_it_can_change_a_sum(code, is_closed):
    assert (contraction.with_rounded_products(f".entry k() {{ {code} }}", "k") is not None) == is_closed


@pytest.mark.parametrize("product", ["x[0] * x[1]", "__fdividef(x[0], 3.0f)"])
def test_a_product_times_one_is_not_taken_for_rounded(nvcc, tmp_path, product):
    """The assembler drops the second multiply, and then contracts the first with the sum."""
    text = f'extern "C" __global__ void k(float* x) {{ x[3] = __fmul_rn({product}, 1.0f) + x[2]; }}'
    (source := tmp_path / "one.cu").write_text(text)
    assert isinstance(fmas_of(nvcc(f"{tmp_path.name}.fatbin", f"-arch=sm_90 -fatbin {source}"), "k"), Unproved)


def test_a_sigmoid_is_proved(nvcc, tmp_path):
    """With contraction off, the assembler no longer sees that the divisor is at least 1."""
    (source := tmp_path / "sigmoid.cu").write_text("""
    extern "C" __global__ void silu(float* x) {
        float share, v = x[threadIdx.x];
        asm("div.full.f32 %0, 1.0, %1;" : "=f"(share) : "f"(1 + __expf(-v)));
        x[threadIdx.x] = v * share;
    }""")
    assert "fma." not in fmas_of(nvcc("sigmoid.fatbin", f"-arch=sm_90 -fatbin {source}"), "silu")


def test_the_assemblers_options_count(nvcc):
    path = nvcc("apart.fatbin", "-arch=sm_90 -fatbin -fmad=false -Xptxas=-O1 -maxrregcount=32 one.cu")
    assert "fma." not in fmas_of(path, "cross")


def test_options_that_could_name_files_are_dropped():
    given = "-o /tmp/x --fmad false --options-file=y -O2 -maxrregcount=40 -O2x"
    assert ptxas.known_options(given) == ["--fmad=false", "-O2", "-maxrregcount=40"]


def test_inspect_says_whether_the_fmas_are_known(fatbin, capsys, monkeypatch):
    assert main(["inspect", str(fatbin)]) == 0
    assert capsys.readouterr().out.count("FMAs of its machine code for sm_90: proved") == 3
    monkeypatch.setattr(ptxas, "installed", list)
    assert main(["inspect", str(fatbin)]) == 0
    assert capsys.readouterr().out.count("sm_90: not known, since no ptxas here gives that code again") == 3
