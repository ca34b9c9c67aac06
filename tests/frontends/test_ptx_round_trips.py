"""CUDA C++ to PTX, to IR and back to PTX, which must assemble, hold the expected instructions, and lift again."""

import functools
import re

import pytest

from kfuse.backends.nvptx.codegen import assemble, emit_ptx
from kfuse.frontends.cuda.nvrtc import Unit, compile_unit
from kfuse.frontends.ptx import lift_kernel, parse_ptx

PRELUDE = """
struct Record { float* p; int n; double d; char c; };
__constant__ float weights[4] = {1, 2, 3, 4};
__device__ int counter;
__device__ int* counter_address = &counter;
__device__ __noinline__ Record bump(Record r, float x) { r.n += x; return r; }
__device__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
__device__ float halve(float x) { return x / 2; }
__device__ float square(float x) { return x * x; }
__device__ float (*functions[])(float) = {halve, square};
"""
PARAMETERS = "float* f, double* d, int* n, unsigned* u, unsigned long long* l, const Record r, short s"

# Each kernel's body, and patterns for instructions that must come out.
KERNELS = {
    "exact": (
        "f[i] = fminf(f[i], f[1]) / sqrtf(f[2]) + 1 / f[3]; d[i] = fma(d[i], fabs(d[1]), copysign(floor(d[2]), d[3]));",
        "min.f32 div.rn.f32 sqrt.rn.f32 rcp.rn.f32 fma.rn.f64 abs.f64 cvt.rmi.f64.f64",
    ),
    "rounding": (
        "f[i] = __fadd_rz(f[i], __fmul_ru(f[1], __saturatef(f[2]))); d[i] = __ddiv_rd(d[i], __int2float_ru(n[i]));",
        "add.rz.f32 mul.rp.f32 cvt.sat.f32.f32 div.rm.f64 cvt.rp.f32.s32",
    ),
    "library": (
        "f[i] = sinf(f[i]) + expf(f[1]) + tanhf(f[2]); d[i] = cos(d[i]) + rsqrt(d[1]);",
        "ex2.approx.ftz.f32 fma.rn.f64",
    ),
    "conversions": (
        "n[i] = f[i]; l[i] = d[i]; u[i] = __float2uint_rn(f[1]); d[i] = l[1]; f[i] = s;",
        "cvt.rzi.s32.f32 cvt.rzi.u64.f64 cvt.rni.u32.f32 cvt.rn.f64.u64 cvt.rn.f32.s16",
    ),
    "integers": (
        """n[i] = n[1] / n[2] + __mulhi(n[3], n[4]) + __popc(u[0]) + __clz(n[5]) + __dp4a(n[6], n[7], 1);
        u[i] = (u[1] << u[2]) + __brev(u[3]) + __funnelshift_l(u[4], u[5], u[6]) + __byte_perm(u[7], u[8], 0x5140);
        l[i] = __umul64hi(l[1], l[2]) + __vaddss4(u[9], u[10]);""",
        "div.s32 mul.hi.s32 popc.b32 clz.b32 brev.b32 shf.l.wrap.b32 mul.hi.u64",
    ),
    "vectors": (
        "((float4*)f)[i] = __ldg((float4*)d + i); ((uchar4*)u)[i] = ((uchar4*)n)[i]; ((volatile int*)n)[1] = 0;",
        r"ld.global.nc.v(4.b32|2.b64) st.global.v(4.b32|2.b64) st.volatile.global.b32",
    ),
    "atomics": (
        """n[1] = atomicAdd(f, 1) + atomicAdd(d, 1) + atomicMin(n, i) + atomicMax(u, i) + atomicInc(u, 9)
            + atomicDec(u, 9) + atomicExch(l, 1) + atomicCAS(u, 1, 2) + atomicXor(counter_address, 1);
        __threadfence(); n[2] = 0; __threadfence_block(); n[3] = 0; __threadfence_system();""",
        r"""atom.global.add.f32 atom.global.add.f64 atom.global.min.s32 atom.global.max.u32 atom.global.inc.u32
        atom.global.dec.u32 atom.global.exch.b64 atom.relaxed.gpu.global.cas.b32 atom.xor.b32
        fence.sc.gpu fence.sc.cta fence.sc.sys""",
    ),
    "ordered": (
        """n[1] = __nv_atomic_load_n(n, __NV_ATOMIC_ACQUIRE, __NV_THREAD_SCOPE_DEVICE);
        __nv_atomic_store_n(u, 1, __NV_ATOMIC_RELEASE, __NV_THREAD_SCOPE_SYSTEM);
        n[2] = __nv_atomic_fetch_add(n, 1, __NV_ATOMIC_ACQ_REL, __NV_THREAD_SCOPE_BLOCK);""",
        r"ld.acquire.gpu\S* st.release.sys\S* fence.acq_rel.cta atom\S*add.u32",
    ),
    "warps": (
        """f[i] = __shfl_down_sync(~0, f[i], 1) + __shfl_xor_sync(~0, d[i], 2); __syncwarp();
        u[i] = __ballot_sync(~0, n[i]) + __any_sync(~0, s) + __activemask() + __match_any_sync(~0, l[i])
            + __reduce_max_sync(~0, u[i]) + __match_all_sync(~0, u[1], n) + clock64();""",
        """shfl.sync.down.b32 shfl.sync.bfly.b32 bar.warp.sync vote.sync.ballot.b32 vote.sync.any.pred activemask.b32
        match.any.sync.b64 match.all.sync.b32 redux.sync.max.u32""",
    ),
    "blocks": (
        """__shared__ float tile[64]; extern __shared__ int rest[]; tile[i] = f[i]; rest[i] = s; __syncthreads();
        f[i] = tile[63 - i] + rest[n[i]] + __syncthreads_count(n[i]) + __syncthreads_or(s);""",
        "st.shared.b32 ld.shared.b32 bar.sync bar.red.popc.u32 bar.red.or.pred",
    ),
    "locals": (
        "float a[32]; for (int j = 0; j < 32; j++) a[j] = f[j] * weights[j & s]; f[i] = a[n[i]] + (&r.c)[s];",
        r"st.local\S* ld.local.b32 ld.const.b32",
    ),
    "calls": (
        """Record b = bump(r, f[i]); b.p[i] = functions[s](b.d) + fibonacci(b.n);
        printf("%d %f\\n", i, d[i]); assert(s); if (n[i]) __trap();""",
        "call call.uni trap",
    ),
    "cases": (
        """switch (n[i]) { case 0: f[0] = 1; break; case 1: d[1] = 2; break; case 2: u[2] = 3; break;
        case 3: l[3] = 4; break; case 4: n[4] = 5; break; case 5: f[9] = s; break; case 6: d[7] = s; }""",
        "st.global.b32 st.global.b64",
    ),
    "kept": (
        """__shared__ float4 tile[8]; unsigned at = __cvta_generic_to_shared(tile + i), a, b;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16; cp.async.wait_all;" :: "r"(at), "l"(f) : "memory");
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(a), "=r"(b) : "r"(at));
        asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%0, %1}, {%2}, {%0, %1};"
            : "+r"(a), "+r"(b) : "r"(u[i]));
        __nanosleep(a); f[i] = tex2D<float>(l[0], a, b) + __isShared((void*)l[1]);""",
        r"cp.async.cg.shared.global ldmatrix\S+ mma.sync\S+ nanosleep.u32 tex.2d\S+ isspacep.shared",
    ),
}
HALF_KERNELS = {
    "halves": (
        """__half2* p = (__half2*)u; __half* h = (__half*)n;
        p[i] = __hfma2(p[i], p[1], __hmax2(p[2], p[3])) + __floats2half2_rn(f[0], f[1]) + __hlt2(p[4], p[5]);
        h[i] = h[i] < h[1] ? hexp(h[2]) : __hadd_sat(h[3], __float2half(f[i])); n[9] = h[4]; atomicAdd(h, h[5]);""",
        r"""fma.rn.f16x2 max.f16x2 add.rn.f16x2 cvt.rn.f16x2.f32 setp.\w+.f16 add.rn.sat.f16 cvt.rn.f16.f32
        cvt.rzi.s32.f16 atom\S*.add.noftz.f16""",
    ),
    "brains": (
        """__nv_bfloat162* p = (__nv_bfloat162*)u; __nv_bfloat16* b = (__nv_bfloat16*)n;
        p[i] = __hfma2(p[i], p[1], p[2]); b[i] = b[i] * __float2bfloat16(f[i]); f[i] = b[1];
        ((__nv_fp8x2_e4m3*)l)[i] = __nv_fp8x2_e4m3(((float2*)d)[i]);""",
        "fma.rn.bf16x2 mul.rn.bf16 cvt.rn.bf16.f32 cvt.rn.satfinite.e4m3x2.f32",
    ),
}


@functools.cache
def compiled(with_halves, *options):
    source = "#include <cuda_fp8.h>" if with_halves else PRELUDE
    source += "\nstruct Record {};" * with_halves
    for name, (body, _) in (HALF_KERNELS if with_halves else KERNELS).items():
        source += f'\nextern "C" __global__ void {name}({PARAMETERS}) {{ int i = threadIdx.x; {body} }}'
    return parse_ptx(compile_unit(Unit(source, "k.cu", {}, ("-arch=compute_90", *options))).ptx)


def round_trip(ptx, name):
    text = emit_ptx(lift_kernel(ptx, name), "sm_90")
    assemble(text, name, "sm_90")
    return text


def missing(patterns, text):
    mnemonics = set(re.findall(r"^\s+(?:@\S+\s+)?([a-z][\w.:]*)", text, re.MULTILINE))
    return [pattern for pattern in patterns.split() if not any(re.fullmatch(pattern, each) for each in mnemonics)]


@pytest.mark.parametrize("name", [*KERNELS, *HALF_KERNELS])
def test_instructions_survive_two_round_trips(name):
    _, patterns = (KERNELS | HALF_KERNELS)[name]
    once = round_trip(compiled(name in HALF_KERNELS), name)
    assert missing(patterns, once) == []
    assert missing(patterns, round_trip(parse_ptx(once), name)) == []


@pytest.mark.parametrize("name", ["exact", "blocks", "calls"])
@pytest.mark.parametrize("option", ["-G", "-lineinfo"])
def test_debug_builds(name, option):
    assert f".entry {name}(" in round_trip(compiled(False, option), name)


@pytest.mark.parametrize(
    ("option", "patterns"),
    [
        ("--use_fast_math", "sqrt.approx.ftz.f32 div.approx.ftz.f32 min.ftz.f32 add.rn.ftz.f32"),
        ("-ftz=true", "sqrt.rn.ftz.f32 div.rn.ftz.f32 rcp.rn.ftz.f32 add.rn.ftz.f32"),
    ],
)
def test_options_that_change_the_arithmetic_are_kept(option, patterns):
    assert missing(patterns, round_trip(compiled(False, option), "exact")) == []


def test_system_calls_take_pointers():
    functions = lift_kernel(compiled(False), "calls").functions
    assert [str(parameter.type) for parameter in functions["vprintf"].parameters] == ["ptr", "ptr"]
    assert [str(p.type) for p in functions["__assertfail"].parameters] == ["ptr", "ptr", "i32", "ptr", "i64"]
