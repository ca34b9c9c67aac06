import numpy as np
import pytest

from frontends.bodies import assembled, inputs_of, llvm_kernel, opcodes_of, run, text_of
from kfuse.errors import CompileError
from kfuse.frontends.kernel import Kind
from kfuse.frontends.program import Program
from kfuse.ir import native

OLD_DIALECT = """
target triple = "nvptx64-nvidia-cuda"
define internal float @_Z6scaledff(float %a, float %x) #0 {
  %slot = alloca float
  store float %x, float* %slot
  %again = load float, float* %slot
  %product = fmul fast float %a, %again
  ret float %product
}
define void @_Z5saxpyfPKfPfjb(float %a, float* noalias readonly %x, float* %y, i32 %n, i1 zeroext %on) #0 {
  %i = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  call void @llvm.nvvm.barrier0()
  %inside = icmp ult i32 %i, %n
  %go = and i1 %inside, %on
  br i1 %go, label %work, label %done
work:
  call void @llvm.assume(i1 %go)
  %from = getelementptr inbounds float, float* %x, i32 %i
  %to = getelementptr inbounds float, float* %y, i32 %i
  %xi = load float, float* %from
  %yi = load float, float* %to
  %product = call float @_Z6scaledff(float %a, float %xi)
  %sum = fsub fast float %yi, %product
  store float %sum, float* %to
  br label %done
done:
  ret void
}
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
declare void @llvm.nvvm.barrier0()
declare void @llvm.assume(i1)
attributes #0 = { noinline optnone "unsafe-fp-math"="true" "target-cpu"="sm_52" }
!nvvm.annotations = !{!0, !1}
!0 = !{void (float, float*, float*, i32, i1)* @_Z5saxpyfPKfPfjb, !"kernel", i32 1}
!1 = !{void (float, float*, float*, i32, i1)* @_Z5saxpyfPKfPfjb, !"maxntidx", i32 128}
"""
FLUSH = '"denormal-fp-math-f32"="preserve-sign,preserve-sign"'


def elementwise(of, code, outside="", attributes="", result=None):
    """Return a kernel in which each thread computes %r from its elements %a and %b."""
    result = result or of
    body = f"""%i = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
        %pa = getelementptr {of}, ptr %x, i32 %i  %a = load {of}, ptr %pa
        %pb = getelementptr {of}, ptr %y, i32 %i  %b = load {of}, ptr %pb
        {code}
        %pr = getelementptr {result}, ptr %out, i32 %i  store {result} %r, ptr %pr"""
    return llvm_kernel("ptr %out, ptr %x, ptr %y", body, outside, attributes)


def apply(queue, kernel, a, b, dtype=None):
    return run(queue, kernel, len(a), np.zeros(a.shape, dtype or a.dtype), a, b)[0]


def as_bitcode(text):
    with native.parsed(text) as module:
        return module.as_bitcode()


@pytest.mark.parametrize("encode", [str, str.encode, as_bitcode])
def test_the_old_dialect_is_groomed(encode):
    kernel = Program.from_llvm(encode(OLD_DIALECT))["saxpy"]
    assert [it.kind for it in kernel.parameters] == [Kind.FLOAT, Kind.POINTER, Kind.POINTER, Kind.UNSIGNED, Kind.BOOL]
    assert list(inputs_of(kernel).values()) == ["float", "ptr", "ptr", "i32", "i8"]
    assert (kernel.max_threads, kernel.body.module.entry.attributes) == (128, ('"nvvm.maxntid"="128"',))
    text = text_of(kernel)
    assert "llvm.fma" in text
    assert not [word for word in ("fast", "noalias", "readonly", "assume", "alloca", "scaled") if word in text]


def test_the_old_dialect_runs(queue):
    kernel = Program.from_llvm(OLD_DIALECT)["saxpy"]
    _, y = run(queue, kernel, 4, 2.0, np.float32([1, 2, 3, 4]), np.float32([10] * 4), 3, True)
    assert y.tolist() == [8, 6, 4, 10]


def test_a_required_block_is_reported():
    assert llvm_kernel("", "", attributes='"nvvm.reqntid"="16,8"').required_block == (16, 8, 1)


@pytest.mark.parametrize(
    ("code", "fuses"),
    [
        ("%p = fmul contract float %a, %a  %r = fadd contract float %p, %b", True),
        ("%r = call float @llvm.fmuladd.f32(float %a, float %a, float %b)", True),
        ("%p = fmul float %a, %a  %r = fadd contract float %p, %b", False),
        ("%p = fmul contract float %a, %a  %s = fadd contract float %p, %b  %r = fdiv float %s, %p", False),
    ],
)
def test_fused_multiply_adds_are_chosen_once(code, fuses):
    assert ("fma.rn.f32" in assembled(elementwise("float", code)).ptx) == fuses


def test_fast_math_does_not_survive_to_be_folded():
    kernel = elementwise("float", "%s = fadd fast float %a, %b  %r = fsub fast float %s, %b")
    assert {"fadd", "fsub"} <= set(opcodes_of(kernel))


def test_flushing_to_zero_stays(queue):
    kernel = elementwise("float", "%r = fmul float %a, %b", attributes=FLUSH)
    assert "mul.rn.ftz.f32" in assembled(kernel).ptx
    assert apply(queue, kernel, np.float32([1e-30, 3]), np.float32([1e-10, 2])).tolist() == [0, 6]


@pytest.mark.parametrize(
    ("flag", "instruction"),
    [("", "sqrt.rn.f32"), ('!llvm.module.flags = !{!0}\n!0 = !{i32 4, !"nvvm-reflect-ftz", i32 1}', "sqrt.rn.ftz.f32")],
)
def test_the_librarys_square_root_is_precise(flag, instruction):
    kernel = elementwise("float", "%r = call float @__nv_sqrtf(float %a)", f"declare float @__nv_sqrtf(float)\n{flag}")
    assert instruction in assembled(kernel).ptx


@pytest.mark.parametrize(
    ("of", "dtype", "code", "expected"),
    [
        ("float", np.float32, "%r = call float @llvm.sin.f32(float %a)", lambda a, b: np.sin(a)),
        ("double", np.float64, "%r = call double @llvm.exp.f64(double %a)", lambda a, b: np.exp(a)),
        ("half", np.float16, "%r = call half @llvm.log.f16(half %a)", lambda a, b: np.log(a)),
        ("float", np.float32, "%r = frem float %a, %b", np.fmod),
        ("float", np.float32, "%r = call float @llvm.maxnum.f32(float %a, float %b)", np.fmax),
        ("float", np.float32, "%r = call float @llvm.nvvm.div.approx.f(float %a, float %b)", np.divide),
    ],
)
def test_maths_that_nvptx_lacks_is_mapped(queue, of, dtype, code, expected):
    a, b = np.array([0.5, 1.25, 7, 300], dtype), np.array([3, 0.5, 2, 0.7], dtype)
    result = apply(queue, elementwise(of, code), a, b)
    np.testing.assert_allclose(result, expected(a, b), rtol=4 * np.finfo(dtype).eps)


def test_vector_maths_goes_lane_by_lane(queue):
    kernel = elementwise("<2 x float>", "%r = call <2 x float> @llvm.exp2.v2f32(<2 x float> %a)")
    a = np.float32([[1, 2], [3, 4]])
    np.testing.assert_allclose(apply(queue, kernel, a, a), 2**a, rtol=1e-6)


@pytest.mark.parametrize(
    ("code", "a", "b", "expected"),
    [
        ("%r = shl nsw i32 %a, %b", [1, 1], [4, 40], [16, 0]),
        ("%r = ashr i32 %a, 40", [-8, 8], [0, 0], [-1, 0]),
        ("%r = sdiv i32 %a, %b", [-(2**31), 7], [-1, 2], [-(2**31), 3]),
        ("%r = fptosi float 4294967296.0 to i32", [0], [0], [2**31 - 1]),
        ("%r = call i32 @llvm.ctlz.i32(i32 0, i1 true)", [0], [0], [32]),
        ('%r = call i32 asm "mad.lo.s32 $0, $1, $2, 1;", "=r,r,r"(i32 %a, i32 %b)', [2, 3], [5, 7], [11, 22]),
    ],
)
def test_integers_have_their_ptx_meaning(queue, code, a, b, expected):
    assert apply(queue, elementwise("i32", code), np.int32(a), np.int32(b)).tolist() == expected


def test_nvvms_own_warp_intrinsics_are_mapped(queue):
    kernel = elementwise(
        "i32",
        """%pair = call { i32, i1 } @llvm.nvvm.shfl.sync.i32(i32 -1, i32 3, i32 %a, i32 1, i32 31)
        %other = extractvalue { i32, i1 } %pair, 0
        %low = icmp ult i32 %a, 3
        %vote = call { i32, i1 } @llvm.nvvm.vote.sync(i32 -1, i32 3, i1 %low)
        %ballot = extractvalue { i32, i1 } %vote, 0
        %r = mul i32 %other, %ballot""",
        "declare { i32, i1 } @llvm.nvvm.shfl.sync.i32(i32, i32, i32, i32, i32)\n"
        "declare { i32, i1 } @llvm.nvvm.vote.sync(i32, i32, i1)",
    )
    lanes = np.arange(32, dtype=np.int32)
    assert apply(queue, kernel, lanes, lanes).tolist() == ((lanes ^ 1) * 7).tolist()


def test_a_rare_intrinsic_is_translated_in_another_process():
    kernel = elementwise("i32", "%r = call i32 @llvm.nvvm.fns(i32 %a, i32 %b, i32 1)")
    assert "llvm.nvvm.fns" not in text_of(kernel)
    assert "fns.b32" in assembled(kernel).ptx


def test_read_only_loads_are_marked():
    declaration = "declare i32 @llvm.nvvm.ldg.global.i.i32.p0(ptr, i32)"
    kernel = elementwise("i32", "%r = call i32 @llvm.nvvm.ldg.global.i.i32.p0(ptr %x, i32 4)", declaration)
    assert [it.invariant for it in kernel.body.module.entry.instructions() if it.opcode == "load"] == [True]


@pytest.mark.parametrize(
    ("body", "outside"),
    [
        ('fence syncscope("singlethread") acquire', ""),
        ("store ptr @a, ptr %p", "@a = constant ptr @b\n@b = constant ptr @a"),
        ("%f = load float, ptr %p  %r = call i64 @llvm.lround.i64.f32(float %f)  store i64 %r, ptr %p", ""),
    ],
)
def test_what_llvm_would_abort_on_is_rewritten(body, outside):
    assert assembled(llvm_kernel("ptr %p", body, outside)).registers


@pytest.mark.parametrize(
    ("body", "outside", "cause"),
    [
        ("call void @elsewhere()", "declare void @elsewhere()", "elsewhere, which is not defined"),
        ("call void @llvm.made.up()", "declare void @llvm.made.up()", "cannot compile llvm.made.up"),
        ("call i32 @llvm.nvvm.shfl.down.i32(i32 1, i32 1, i32 31)", "", "cannot compile llvm.nvvm.shfl.down"),
        ("call double @__nv_sinf(double 1.0)", "declare double @__nv_sinf(double)", r"libdevice has float\(float\)"),
        ("store i32 1, ptr @v", "@v = external global i32", "declared but not defined"),
        ("%x = load fp128, ptr %p", "", "fp128"),
        ("", "declare fp128 @wide()", "fp128"),
        ("%x = load i128, ptr %p  %f = sitofp i128 %x to float  store float %f, ptr %p", "", "more than 64 bits"),
        ("atomicrmw add ptr %p, i128 1 monotonic", "", "more than 8 bytes"),
        ("atomicrmw add ptr %p, i32 1 monotonic, align 2", "", "misaligned"),
        ('fence syncscope("agent") acquire', "", "scope that NVPTX lacks"),
        ("store i32 1, ptr addrspace(4) @c", "@c = addrspace(4) global i32 0", "writes to constant memory"),
        ('call void asm sideeffect "st.u32 [$1], 0;", "l"(ptr %p)', "", "operand it is not given"),
        ('call void asm sideeffect "pmevent $0;", "n"(ptr %p)', "", "needs a constant"),
    ],
)
def test_what_llvm_would_abort_on_is_refused(body, outside, cause):
    with pytest.raises(CompileError, match=cause):
        _ = llvm_kernel("ptr %p", body, outside).body


def test_a_bad_kernel_does_not_spoil_its_neighbours():
    program = Program.from_llvm("""declare void @elsewhere()
        define ptx_kernel void @bad() { call void @elsewhere()  ret void }
        define ptx_kernel void @good() { ret void }""")
    assert list(program["good"].body.module.functions) == ["good"]


def test_a_syntax_error_has_its_line():
    with pytest.raises(CompileError, match="expected") as caught:
        Program.from_llvm("define ptx_kernel void @k() {\n  %x = nonsense\n}")
    assert caught.value.line == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('target triple = "x86_64-pc-linux-gnu"\ndefine void @main() { ret void }', "is for x86_64"),
        ("define void @helper() { ret void }", "has no kernel"),
        (
            "define ptx_kernel void @k() { %a = add i32 %a, 1  ret void }\n"
            '!llvm.module.flags = !{!0}\n!0 = !{i32 2, !"Debug Info Version", i32 3}',
            "own value",
        ),
    ],
)
def test_a_module_that_is_no_gpu_program_is_refused(text, cause):
    with pytest.raises(CompileError, match=cause):
        Program.from_llvm(text)
